// The instructions of the decoding kernel that C++ lacks. Tests replace this file to run that kernel on the host.
#pragma once

#include "backends/common/elements.cuh"

namespace jc::attention {

// Returns the four words at an address, or zeros if it is not to be read. They are read once, so L1 need not keep them.
JC_INLINE Vector<uint32_t, 4> load_chunk(const uint16_t* address, bool exists) {
  Vector<uint32_t, 4> chunk{};
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.L1::no_allocate.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4]; }"
      : "+r"(chunk.items[0]), "+r"(chunk.items[1]), "+r"(chunk.items[2]), "+r"(chunk.items[3])
      : "l"(address), "r"(int(exists)));
  return chunk;
}

JC_INLINE void prefetch_line(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

JC_INLINE char* shared_memory() {
  extern __shared__ __align__(1024) char memory[];
  return memory;
}

// What follows up to the MMA exists from sm90 on.

JC_INLINE uint32_t address_of(const void* shared) { return cute::cast_smem_ptr_to_uint(shared); }

// A phase ends when all its threads have arrived, and all the bytes that they expect have landed.
struct Barrier {
  uint64_t state;

  JC_INLINE void start(int threads) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address_of(this)), "r"(threads) : "memory");
  }
  JC_INLINE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address_of(this)) : "memory");
  }
  JC_INLINE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address_of(this)), "r"(bytes)
                 : "memory");
  }
  JC_INLINE void wait(int parity) {
    asm volatile(
        "{ .reg .pred ended; again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1; @!ended bra again; }" ::
            "r"(address_of(this)),
        "r"(parity)
        : "memory");
  }

  // Writes floats to the same place in the cluster's first block, whose barrier counts their bytes as they land.
  JC_INLINE void send(Vector<float, 4>* to, Vector<float, 4> quad) {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(
            in_first_block(to)),
        "f"(quad[0]), "f"(quad[1]), "f"(quad[2]), "f"(quad[3]), "r"(in_first_block(this))
        : "memory");
  }

  static JC_INLINE uint32_t in_first_block(const void* own) {
    uint32_t address;
    asm("mapa.shared::cluster.u32 %0, %1, 0;" : "=r"(address) : "r"(address_of(own)));
    return address;
  }
};

// Shows barriers that have just been started to TMA and to the cluster.
JC_INLINE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// These are the two halves of a barrier for all threads of the cluster. It orders no memory.
JC_INLINE void arrive_in_cluster() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
JC_INLINE void wait_in_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

#define JC_MMA(type)                                                                  \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

// Adds the warp's product of a 16 × 16 and a 16 × 8 matrix to its sums.
template <class Element>
JC_INLINE void add_product(float (&sums)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  if constexpr (Element::kMantissa == BFloat16::kMantissa)
    JC_MMA("bf16");
  else
    JC_MMA("f16");
}

#undef JC_MMA

}  // namespace jc::attention
