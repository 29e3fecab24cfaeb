// The lines of a stage that the producer's warpgroup copies from gathered rows by cp.async.
//
// A warp runs these instructions one after another, beside the consumers, so their count can bound a step's time. All
// that is the same for several steps is therefore computed once.
#pragma once

#include "backends/hopper/tma.cuh"

namespace jc::hopper {

// The array that the rows come from.
struct GatheredRows {
  const char* data;
  const int* indices;  // one for each place along the ragged axis
  unsigned pitch;      // in chunks of 16 bytes. Rows are padded with zeros to whole chunks.
  int count;

  // Returns the first chunk of a row. XLA's gather clamps its indices too.
  JC_INLINE unsigned chunk_of(int index) const { return least(most(index, 0), count - 1) * pitch; }
};

// Eight threads share a line of 128 bytes, so the warpgroup copies 16 of its `Count` lines in each pass.
template <int Count>
struct Lines {
  static constexpr int kPasses = Count / 16;

  static JC_INLINE int line(int pass) { return threadIdx.x / 8 + pass * 16; }
  static JC_INLINE int chunk() { return threadIdx.x % 8; }

  unsigned rows[kPasses];  // the first chunk of the row for each of this thread's lines

  // Copies the chunk at `first` in the array's first row from each line's own row, swizzled as TMA would leave it. Each
  // further box of 64 lines gets the next 128 bytes. Where `exists(pass, box)` is false, it writes zeros.
  template <int Boxes>
  JC_INLINE void copy(char* stage, const char* first, auto exists) const {
    const uint32_t to = cute::cast_smem_ptr_to_uint(stage) + line(0) * 128 + (chunk() ^ line(0) % 8) * 16;
    const char* from[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)  // In C++ this is split up, and takes several times the instructions.
      asm volatile("mad.wide.u32 %0, %1, 16, %2;" : "=l"(from[pass]) : "r"(rows[pass]), "l"(first));
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
#pragma unroll
      for (int box = 0; box < Boxes; ++box)
        asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to + (box * 64 + pass * 16) * 128),
                     "l"(from[pass] + box * 128), "r"(exists(pass, box) ? 16 : 0));
  }
};

// Has the thread arrive on the barrier when its copies have landed.
JC_INLINE void arrive_after_copies(FullBarrier& full) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(cute::cast_smem_ptr_to_uint(&full))
               : "memory");
}

}  // namespace jc::hopper
