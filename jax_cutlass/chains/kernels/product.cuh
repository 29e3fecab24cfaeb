// Products of at most 16 rows by some weights. A cluster takes one tile of one weight's columns, and its blocks divide
// the terms.
//
// Nothing in a chain writes its weights, so one thread starts to fill a ring with them at once, while the other warps
// wait for the earlier launches and then compute the rows from their results. A block takes over half of a
// multiprocessor's shared memory. So the next launch's blocks start one by one as these exit, and none shares a
// multiprocessor with another of its own grid.
#pragma once

#include "chains/kernels/passes.cuh"
#include "chains/kernels/weights.cuh"

namespace jc::chain {

// `Work` is generated: see kernels/passes.py.
template <class C, class Weight, class Work>
struct Product {
  static constexpr int kThreads = 32 * C::kWarps, kStrips = C::kTileN / 32, kShares = C::kWarps / kStrips;
  static constexpr int kSteps = C::kTileK / 16 / kShares;  // a warp has so many in each slot
  static constexpr int kHalves = ceil_div(C::kRows, 8), kQuads = C::kRows * C::kTileN / 4;
  static constexpr int kChunkTerms = C::kChunkSlots * C::kTileK;
  static constexpr int kPitch = kChunkTerms / 8 + 1;  // the extra 16 bytes put the rows in different banks
  using Sums = float[kHalves][2][4];
  static_assert(kSteps % 2 == 0);

  struct Shared {
    union {
      char ring[C::kSlots][C::kSlotBytes];
      Vector<float, 4> shares[kShares][kQuads];  // the first of these becomes the tile's sums
    };
    Vector<uint32_t, 4> rows[C::kRows * kPitch + 16];
    Vector<float, 4> inbox[(C::kCluster - 1) * kQuads + 1];  // the other blocks send their sums to the first one's
    Barrier full[C::kSlots], empty[C::kSlots], arrived;
    typename Work::Totals totals;
  };
  static_assert(sizeof(Shared) <= C::kSharedBytes);

  const Work& work;
  Shared& shared;
  const int member;
  const unsigned tile, first, count;  // the block has so many tiles of terms, from the first on

  // `releases` is false in a chain's last launch, since XLA's kernels must not start early: see threads.cuh.
  static JC_INLINE void run(const TensorMap* maps, const Work& work, int releases) {
    constexpr unsigned kTiles = ceil_div(C::kTerms, C::kTileK);
    const unsigned tile = blockIdx.x / C::kCluster, rank = blockIdx.x % C::kCluster,
                   first = rank * kTiles / C::kCluster;
    const int member = C::member_of(tile);
    const Product block{work,  *reinterpret_cast<Shared*>(shared_memory()), member, tile - C::first_tile(member),
                        first, (rank + 1) * kTiles / C::kCluster - first};
    if (releases) start_own_successor<true>();
    if (threadIdx.x == kThreads) block.start_barriers();
    __syncthreads();
    if constexpr (C::kCluster > 1) arrive_in_cluster();
    if (threadIdx.x < kThreads)
      block.consume(rank);
    else if (threadIdx.x == kThreads)
      block.produce(maps + member * Weight::kMaps);
  }

  JC_INLINE void start_barriers() const {
#pragma unroll
    for (int slot = 0; slot < C::kSlots; ++slot) shared.full[slot].start(1), shared.empty[slot].start(C::kWarps);
    shared.arrived.start(1), shared.arrived.arrive_expecting((C::kCluster - 1) * kQuads * 16);
    publish_barriers();
  }

  // A few slots in flight keep the memory busy. More would only lengthen its queues, in which the rows wait too.
  JC_INLINE void produce(const TensorMap* maps) const {
#pragma unroll 1
    for (unsigned index = 0; index < count; ++index) {
      const unsigned slot = index % C::kSlots, early = index - C::kInFlight;
      if (index >= C::kInFlight) shared.full[early % C::kSlots].wait(early / C::kSlots % 2);
      if (index >= C::kSlots) shared.empty[slot].wait((index / C::kSlots + 1) % 2);
      shared.full[slot].arrive_expecting(Weight::kFetchedBytes);
      const auto load = [&](Box box, int offset) { box.load(shared.ring[slot] + offset, shared.full[slot]); };
      Weight::for_each_box(maps, tile * C::kTileN, (first + index) * C::kTileK, C::run_of(member), load);
    }
  }

  JC_INLINE void consume(int rank) const {
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, origin = warp % kStrips * 32, share = warp / kStrips;
    work.prefetch_arrays();
    await_predecessor<true>();
    work.reduce_inputs(shared.totals);
    Sums sums{};
#pragma unroll 1
    for (unsigned index = 0; index < count; ++index) {
      if (index % C::kChunkSlots == 0) compute_rows(index);
      const unsigned slot = index % C::kSlots;
      shared.full[slot].wait(index / C::kSlots % 2);
      multiply(sums, {shared.ring[slot], origin, lane}, index, share * kSteps, lane);
      if (index + C::kSlots >= count) continue;
      finish_shared_loads();
      __syncwarp();
      if (lane == 0) shared.empty[slot].arrive();
    }
    meet<kThreads>();
    hand_over(sums, {nullptr, origin, lane}, share, lane);
    add_shares(rank);
    if (rank == 0) work.finish(shared.totals, member, tile, reinterpret_cast<const char*>(shared.shares));
    work.store_aside(shared.totals);
  }

  // Computes a chunk of the left operand, which starts at this tile of terms. Past the last term it has zeros.
  JC_INLINE void compute_rows(unsigned index) const {
    constexpr unsigned kVectors = kChunkTerms / 8, kCount = C::kRows * kVectors;
    if (index) meet<kThreads>();
#pragma unroll 4
    for (unsigned start = 0; start < kCount; start += kThreads) {
      const unsigned own = kCount % kThreads ? least(start + threadIdx.x, kCount - 1) : start + threadIdx.x;
      const unsigned row = own / kVectors, vector = (first + index) * (C::kTileK / 8) + own % kVectors;
      Vector<uint32_t, 4> items = work.operand(shared.totals, row, least(vector, C::kTerms / 8 - 1));
      if (C::kTerms % C::kTileK && vector >= C::kTerms / 8) items = {};
      if (start + threadIdx.x < kCount) shared.rows[row * kPitch + own % kVectors] = items;
    }
    meet<kThreads>();
  }

  // The weight is the MMA's left operand, so that eight rows are enough for it. In place of those past the last, it
  // gets whatever lies in their banks, and nothing reads their sums.
  JC_INLINE void multiply(Sums& sums, typename Weight::Strip strip, unsigned index, int first_step, int lane) const {
    const int vector = index % C::kChunkSlots * (C::kTileK / 8) + 2 * first_step + lane / 8;
#pragma unroll
    for (int step = 0; step < kSteps; step += 2) {
      uint32_t rows[kHalves][4];
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        const int row = 8 * half + lane % 8;
        const auto& own = shared.rows[(row < C::kRows ? row * kPitch : row) + vector + 2 * step];
        load_matrices<false>(reinterpret_cast<const char*>(&own), rows[half]);
      }
#pragma unroll
      for (int later = 0; later < 2; ++later) {
        const auto add = [&](Sums& own, const uint32_t (&columns)[2][4]) {
#pragma unroll
          for (int i = 0; i < 2 * kHalves; ++i)
            add_product<typename C::Element>(own[i / 2][i % 2], columns[i % 2],
                                             {rows[i / 2][2 * later], rows[i / 2][2 * later + 1]});
        };
        strip.template multiply<kSteps>(sums, tile * C::kTileN, (first + index) * C::kTileK, first_step, step + later,
                                        add);
      }
    }
  }

  JC_INLINE void hand_over(const Sums& sums, typename Weight::Strip strip, int share, int lane) const {
    float* const own = reinterpret_cast<float*>(shared.shares[share]);
#pragma unroll
    for (int i = 0; i < 8 * kHalves; ++i) {
      const int row = i / 8 * 8 + lane % 4 * 2 + i % 2;
      if (row < C::kRows) own[row * C::kTileN + strip.column(i / 2 % 4)] = sums[i / 8][i / 4 % 2][i % 4];
    }
  }

  // Adds all shares in a fixed order, into the first of the cluster's first block.
  JC_INLINE void add_shares(int rank) const {
    meet<kThreads>();
    if constexpr (C::kCluster > 1) wait_in_cluster();
    if constexpr (C::kCluster * kShares > 1) {
      if (rank == 0) shared.arrived.wait(0);
      share<kThreads, 1, kQuads>([&](unsigned quad) {
        Vector<float, 4> total = shared.shares[0][quad];
        const auto add = [&](Vector<float, 4> part) {
#pragma unroll
          for (int i = 0; i < 4; ++i) total.items[i] += part[i];
        };
#pragma unroll
        for (int other = 1; other < kShares; ++other) add(shared.shares[other][quad]);
        if (rank > 0) return shared.arrived.send(shared.inbox + (rank - 1) * kQuads + quad, total);
#pragma unroll
        for (int other = 1; other < C::kCluster; ++other) add(shared.inbox[(other - 1) * kQuads + quad]);
        shared.shares[0][quad] = total;
      });
      meet<kThreads>();
    }
  }
};

}  // namespace jc::chain
