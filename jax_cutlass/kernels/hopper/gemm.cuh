// The persistent, warp-specialised GEMM for Hopper. One warpgroup feeds the pipeline by TMA, and the others
// multiply and run the epilogue: two or three on parts of one tile (cooperative), or two on alternate tiles
// (ping-pong), so that one's epilogue hides behind the other's products.
#pragma once

#include "kernels/hopper/epilogue.cuh"
#include "kernels/hopper/operand.cuh"
#include "kernels/hopper/pipeline.cuh"
#include "kernels/hopper/split_k.cuh"

namespace jc::hopper {

// `C` holds a Config's constants and the resources planned for it: see kernels/hopper/source.py.
template <class C>
struct Gemm {
  static constexpr int kTileM = 64 * C::kRowBlocks * (C::kPingPong ? 1 : C::kGroups);
  static constexpr int kWarps = 4 * C::kGroups;  // that multiply
  static constexpr int kSharers = C::kClusterM * C::kClusterN, kCluster = kSharers * C::kSplitK;
  using A = Operand<kTileM, C::kKMajorA, C::kClusterN>;
  // A gated product whose weights lie apart has two parts of B side by side, which one wgmma spans.
  static constexpr int kPartsB = C::kInterleaved ? 1 : C::kSides;
  using B = Operand<C::kTileN / kPartsB, C::kKMajorB, C::kClusterM>;
  using MapsB = const TensorMap* [kPartsB];
  using Atom = typename C::template Atom<A::kMajor, B::kMajor>;
  using Accumulators = float[C::kRowBlocks][C::kTileN / 2];
  static constexpr int kStageBytes = A::kBytes + kPartsB * B::kBytes;
  // The epilogue's inputs are requested this many steps before they are needed.
  static constexpr int kLead = 6;

  struct Shared {
    char stages[C::kStages][kStageBytes];
    char staging[kWarps][C::kStagingBytes];
    Pipeline<C::kStages, C::kPingPong ? 4 : kWarps, kSharers> pipeline;
    FullBarrier loaded[kWarps][most(C::kLoadBuffers, 1)];
    FullBarrier summed[kWarps];
  };
  static_assert(sizeof(Shared) <= C::kSharedBytes);

  // What this block has to do. Ranks in a cluster run along M first, then N, then K.
  struct Work {
    const Extents& extents;
    const int rank = blockIdx.x % kCluster;
    const unsigned first = blockIdx.x / kCluster, stride = gridDim.x / kCluster;
    const int repeats = C::kBatched ? extents.k_repeats : 1;
    // A split without a step of its own multiplies zeros from beyond the end of K.
    const int steps_per_repeat = most(ceil_div(extents.k, kTileK), repeats < C::kSplitK ? C::kSplitK : 1);
    const int first_step = share_of_steps(split()), steps = share_of_steps(split() + 1) - first_step;

    JC_INLINE int rank_m() const { return rank % C::kClusterM; }
    JC_INLINE int rank_n() const { return rank / C::kClusterM % C::kClusterN; }
    JC_INLINE int split() const { return C::kSplitK > 1 ? rank / kSharers : 0; }
    JC_INLINE int share_of_steps(int splits) const {
      return uint64_t(steps_per_repeat * repeats) * splits / C::kSplitK;
    }
    // This block's part of the cluster's tile, in elements.
    JC_INLINE Tile tile(unsigned index) const {
      Tile tile = locate<C::kBatched>(extents, index);
      tile.row = (tile.row * C::kClusterM + rank_m()) * kTileM;
      tile.column = (tile.column * C::kClusterN + rank_n()) * Slices<C>::kColumns;
      return tile;
    }
  };

  static JC_INLINE void produce(Shared& shared, const Work& work, const TensorMap& a, const MapsB& b) {
    const uint16_t same_rows = (C::kClusterN > 1 ? 1 | 1 << C::kClusterM : 1)
                               << (work.rank - work.rank_n() * C::kClusterM);
    const uint16_t same_columns = ((1 << C::kClusterM) - 1) << (work.rank - work.rank_m());
    Cursor<C::kStages> cursor;
    for (unsigned index = work.first; index < work.extents.tiles; index += work.stride) {
      Tile tile = work.tile(index);
      int k_step = work.first_step;
      if constexpr (C::kBatched) tile.outer[0] += k_step / work.steps_per_repeat, k_step %= work.steps_per_repeat;
#pragma unroll 1  // unrolled, this loop spills under the producer's register limit
      for (int step = 0; step < work.steps; ++step, cursor.advance()) {
        FullBarrier& done = shared.pipeline.acquire(cursor, kStageBytes);
        char* stage = shared.stages[cursor.slot];
        A::template fetch<C::kBatched>(a, tile.row, k_step * kTileK, tile.outer, stage, done, work.rank_n(), same_rows);
#pragma unroll
        for (int part = 0; part < kPartsB; ++part)
          B::template fetch<C::kBatched>(*b[part], tile.column * (C::kSides / kPartsB), k_step * kTileK, tile.outer,
                                         stage + A::kBytes + part * B::kBytes, done, work.rank_m(), same_columns);
        if (++k_step == work.steps_per_repeat && C::kBatched) k_step = 0, ++tile.outer[0];
      }
    }
    shared.pipeline.drain(cursor);
  }

  template <int... I>
  static JC_INLINE void wgmma(uint64_t a, uint64_t b, float (&acc)[sizeof...(I)], bool add, Indices<I...>) {
    using cute::SM90::GMMA::ScaleOut;
    Atom::fma(a, b, acc[I]..., add ? ScaleOut::One : ScaleOut::Zero);
  }

  // The first wgmma of a tile ignores the accumulators, but ptxas sees it read them. Unless they are set, it keeps
  // all of them through the epilogue, which then has too few registers to overlap its instructions.
  static JC_INLINE void clear(Accumulators& acc) {
#pragma unroll
    for (auto& block : acc)
#pragma unroll
      for (float& value : block) value = 0, cute::warpgroup_fence_operand(value);
  }

  // Starts the products of one stage.
  static JC_INLINE void multiply(uint32_t stage, int first_block, Accumulators& acc, bool add) {
    const uint64_t a = A::descriptor(stage) + A::offset(0, first_block), b = B::descriptor(stage + A::kBytes);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kTileK / kStepK; ++step)
#pragma unroll
      for (int block = 0; block < C::kRowBlocks; ++block)
        wgmma(a + A::offset(step, block), b + B::offset(step), acc[block], add || step, indices<C::kTileN / 2>());
    cute::warpgroup_commit_batch();
  }

  // `warp` counts the multiplying warps.
  template <class Epilogue>
  static JC_INLINE void consume(Shared& shared, const Work& work, int warp, int lane, Epilogue epilogue) {
    const int group = warp / 4, first_block = C::kPingPong ? 0 : group * C::kRowBlocks;
    const bool finishing = finishes<C::kSplitK>(warp, work.split());
    const uint32_t stages = cute::cast_smem_ptr_to_uint(shared.stages);
    const auto release = [&](int stage) { shared.pipeline.release(stage, lane, work.split() * kSharers); };
    Cursor<C::kStages> cursor;
    const auto await_turn = [&] { asm volatile("bar.sync %0, 256;" ::"r"(1 + group) : "memory"); };
    const auto pass_turn = [&] {
      asm volatile("bar.arrive %0, 256;" ::"r"(2 - group) : "memory");
      cursor.advance(work.steps);  // over the other group's stages
    };
    if (C::kPingPong && group == 1) pass_turn();

    constexpr int kTurns = C::kPingPong ? 2 : 1;
    for (unsigned index = work.first + group % kTurns * work.stride; index < work.extents.tiles;
         index += kTurns * work.stride) {
      Accumulators acc;
      if constexpr (C::kClears) clear(acc);
      int previous = 0;
      if constexpr (C::kPingPong) await_turn();
#pragma unroll 1
      for (int step = 0; step < work.steps; ++step, previous = cursor.slot, cursor.advance()) {
        shared.pipeline.wait(cursor);
        multiply(stages + cursor.slot * kStageBytes, first_block, acc, step > 0);
        cute::warpgroup_wait<1>();
        if (step > 0) release(previous);
        // The tensor cores are busy now, so what follows costs nothing.
        epilogue.store_some();
        if (step == most(work.steps - kLead, 0) && finishing) {
          Tile tile = work.tile(index);
          tile.row += first_block * 64 + warp % 4 * 16;
          epilogue.begin(tile);
        }
      }
      if constexpr (C::kPingPong) pass_turn();
      cute::warpgroup_wait<0>();
      release(previous);
#pragma unroll
      for (auto& block : acc)
#pragma unroll
        for (float& value : block) cute::warpgroup_fence_operand(value);

      if constexpr (C::kSplitK > 1)
        sum_splits<C::kSplitK, kSharers>(acc, shared.stages[0], shared.summed[warp], warp, lane, work.rank);
      if (finishing) epilogue.run(acc);
      if constexpr (C::kSplitK > 1) break;  // the sums have overwritten the stages: one tile to a cluster
    }
    epilogue.close();
  }

  template <class Function, class... Ports>
  static JC_INLINE void run(const Extents& extents, const TensorMap& a, const MapsB& b, const Function& function,
                            Ports... ports) {
    extern __shared__ __align__(1024) char memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
    if (threadIdx.x == 0) {
      prefetch_map(a);
      for (const TensorMap* map : b) prefetch_map(*map);
      shared.pipeline.init();
      for (auto& barriers : shared.loaded)
        for (int buffer = 0; buffer < C::kLoadBuffers; ++buffer) barriers[buffer].init(1);
      if constexpr (C::kSplitK > 1)
        for (auto& barrier : shared.summed) barrier.init(1);
      cutlass::arch::fence_barrier_init();
    }
    if constexpr (kCluster > 1)
      meet_cluster();
    else
      __syncthreads();
    // Only the set-up above overlaps the kernel before this one: no global memory was touched.
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;");

    const Work work{extents};
    if (warp < 4) {
      cutlass::arch::warpgroup_reg_dealloc<C::kProducerRegisters>();
      if (warp == 0 && cute::elect_one_sync()) produce(shared, work, a, b);
      __syncwarp();
      if constexpr (C::kSplitK > 1) meet_cluster();  // that of sum_splits
    } else {
      cutlass::arch::warpgroup_reg_alloc<C::kRegisters>();
      const Warp context{extents, shared.staging[warp - 4], shared.loaded[warp - 4], lane};
      consume(shared, work, warp - 4, lane, Epilogue<C, Function, Ports...>{ports..., function, context});
    }
  }
};

}  // namespace jc::hopper
