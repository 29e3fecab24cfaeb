// Sums the accumulators of blocks that split K, through the cluster's shared memory. It needs no
// workspace, and adds in a fixed order.
#pragma once

#include "epilogue/math.cuh"
#include "kernels/hopper/pipeline.cuh"

namespace jc::hopper {

// Each multiplying warp's rows are finished in one of the blocks, so that all of them share the epilogue.
template <int Splits>
JC_INLINE bool finishes(int warp, int split) {
  return warp % Splits == split;
}

// Every thread of the cluster must match the meet_cluster call here. `scratch` is the stages' memory,
// and blocks of neighbouring splits are `RankStep` apart.
template <int Splits, int RankStep, class T, int Blocks, int Count>
JC_INLINE void sum_splits(T (&acc)[Blocks][Count], char* scratch, FullBarrier& arrived, int warp, int lane, int rank) {
  constexpr int kQuads = Count / 4;
  const int split = rank / RankStep, owner = warp % Splits;
  auto* slots = reinterpret_cast<Vector<T, 4>*>(scratch) + warp / Splits * (Splits - 1) * Blocks * kQuads * 32 + lane;

  meet_cluster();  // no block reads its stages any more
  if (split != owner) {
    const auto at_owner = [&](const void* local) {
      return cute::set_block_rank(cute::cast_smem_ptr_to_uint(local), rank % RankStep + owner * RankStep);
    };
    const uint32_t slot = at_owner(slots + (split - (split > owner)) * Blocks * kQuads * 32), done = at_owner(&arrived);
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
  if (lane == 0) arrived.arrive_and_expect_tx((Splits - 1) * Blocks * kQuads * 512);
  arrived.wait(0);
#pragma unroll 1
  for (int other = 0; other < Splits - 1; ++other) {
#pragma unroll
    for (int quad = 0; quad < Blocks * kQuads; ++quad) {
      const Vector<T, 4> part = slots[(other * Blocks * kQuads + quad) * 32];
#pragma unroll
      for (int i = 0; i < 4; ++i) acc[quad / kQuads][quad % kQuads * 4 + i] += part.items[i];
    }
  }
}

}  // namespace jc::hopper
