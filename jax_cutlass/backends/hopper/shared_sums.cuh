// The two reductions over K that go through shared memory: sliced-K among the warps of one block, and
// split-K among the blocks of a cluster. They need no workspace, and add in a fixed order.
#pragma once

#include "backends/hopper/pipeline.cuh"
#include "epilogue/math.cuh"

namespace jc::hopper {

// Adds `Slots` sets of partial sums to a warp's accumulators. A slot holds them four of each lane at a time.
template <int Slots, class T, int Blocks, int Count>
JC_INLINE void add_slots(T (&acc)[Blocks][Count], const Vector<T, 4>* slots) {
  constexpr int kSums = Blocks * Count;
#pragma unroll(kSums <= 16 ? Slots : 1)
  for (int slot = 0; slot < Slots; ++slot) {
#pragma unroll
    for (int first = 0; first < kSums; first += 4) {
      const Vector<T, 4> part = slots[(slot * kSums + first) * 8];
#pragma unroll
      for (int i = 0; i < 4; ++i) acc[first / Count][first % Count + i] += part.items[i];
    }
  }
}

// A kernel with one K slice and one split has no such reduction, and calls neither of the two that add.
template <class C>
struct SharedReduction {
  // Nothing guards a second use of the sums' memory, so a block that reduces has a single work tile.
  static constexpr bool kActive = C::kClusterK > 1 || C::kSlicedK > 1;
  // Blocks that have no room beside their stages receive the other blocks' sums in the stages.
  static constexpr bool kInStages = C::kClusterK > 1 && C::kSplitSumBytes == 0;

  static JC_INLINE void init(auto& shared) {
    if constexpr (C::kClusterK > 1)
      for (auto& barrier : shared.summed) barrier.init(1);
  }

  // Returns whether the block of this split finishes this warp's rows. The blocks take turns, to share the epilogue.
  static JC_INLINE bool owns(int warp, int split) { return warp % C::kClusterK == split; }

  // Every thread of the cluster calls this once it has finished with the stages, the producer's too. No warp reads them
  // and TMA never fills them afterwards, so the other blocks' sums may overwrite them with no further fence.
  static JC_INLINE void leave_stages() {
    if constexpr (kInStages) meet_cluster();
  }

  // Sliced-K: adds the other K slices' accumulators to those of the first. `warp` counts within its K slice.
  template <class T, int Blocks, int Count>
  static JC_INLINE void add_k_slices(T (&acc)[Blocks][Count], auto& shared, int k_slice, int warp, int lane) {
    constexpr int kQuads = Blocks * Count / 4;
    char* scratch = shared.sums + C::kSplitSumBytes;
    auto* slots = reinterpret_cast<Vector<T, 4>*>(scratch) + warp * (C::kSlicedK - 1) * kQuads * 32 + lane;
    if (k_slice > 0) {
#pragma unroll
      for (int i = 0; i < 4 * kQuads; i += 4) {
        const T* own = acc[i / Count] + i % Count;
        slots[((k_slice - 1) * kQuads + i / 4) * 32] = {own[0], own[1], own[2], own[3]};
      }
      asm volatile("bar.arrive %0, %1;" ::"r"(1 + warp), "n"(32 * C::kSlicedK) : "memory");
    } else {
      asm volatile("bar.sync %0, %1;" ::"r"(1 + warp), "n"(32 * C::kSlicedK) : "memory");
      add_slots<C::kSlicedK - 1>(acc, slots);
    }
  }

  // Split-K in a cluster: sends a warp's accumulators to the block that owns its rows, or adds the other blocks' there.
  // The memory that receives them must be free in every block. The ranks of neighbouring splits are kRankStep apart.
  template <class T, int Blocks, int Count>
  static JC_INLINE void add_blocks(T (&acc)[Blocks][Count], auto& shared, int rank, int warp, int lane) {
    char* scratch = kInStages ? shared.stages[0] : shared.sums;
    FullBarrier& arrived = shared.summed[warp];
    constexpr int kSplits = C::kClusterK, kQuads = Count / 4, kRankStep = C::kClusterM * C::kClusterN;
    const int split = rank / kRankStep, owner = warp % kSplits;
    auto* slots =
        reinterpret_cast<Vector<T, 4>*>(scratch) + warp / kSplits * (kSplits - 1) * Blocks * kQuads * 32 + lane;

    if (split != owner) {
      const auto at_owner = [&](const void* local) {
        return cute::set_block_rank(cute::cast_smem_ptr_to_uint(local), rank % kRankStep + owner * kRankStep);
      };
      const uint32_t slot = at_owner(slots + (split - (split > owner)) * Blocks * kQuads * 32);
      const uint32_t done = at_owner(&arrived);
#pragma unroll
      for (int quad = 0; quad < Blocks * kQuads; ++quad) {
        const auto word = [&](int i) { return math::bit_cast<uint32_t>(acc[quad / kQuads][quad % kQuads * 4 + i]); };
        asm volatile(
            "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(
                slot + quad * 512),
            "r"(word(0)), "r"(word(1)), "r"(word(2)), "r"(word(3)), "r"(done)
            : "memory");
      }
      return;
    }
    if (lane == 0) arrived.arrive_and_expect_tx((kSplits - 1) * Blocks * kQuads * 512);
    arrived.wait(0);
    add_slots<kSplits - 1>(acc, slots);
  }
};

}  // namespace jc::hopper
