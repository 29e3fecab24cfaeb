// What attention's persistent, warp-specialised kernels share. Each keeps a work tile's rows of one or two arrays in
// shared memory, and streams the blocks of two others past them. One warp produces, and two warpgroups consume.
//
//   kernel        rows of         blocks of
//   forward       Q               K and V
//   dQ            Q and dO        K and V
//   dK and dV     K and V         Q and dO
#pragma once

#include "attention/kernels/scheduler.cuh"
#include "attention/kernels/tiles.cuh"
#include "backends/hopper/pipeline.cuh"
// After the declarations that it needs.
#include <cutlass/arch/reg_reconfig.h>

namespace jc::attention {

using hopper::Cursor;

constexpr int kConsumerWarps = 8;
constexpr int kStatistics = 3;  // each query has a maximum, the base-2 logarithm of a sum, and the sum of dO * O

// The first of each pair has the width of the queries, and the second that of the values.
struct Maps {
  const TensorMap &rows, &second_rows, &columns, &second_columns, &statistics;
};

template <class C>
struct Shared {
  template <int Stages>
  using Pipeline = hopper::Pipeline<Stages, kConsumerWarps, 1>;

  Tile<C::kColumns, C::kWidth> columns[C::kStages];
  Tile<C::kColumns, C::kValueWidth> second_columns[C::kStages];
  Tile<kTileRows, C::kWidth> rows[C::kRowStages];
  Either<C::kHasSlopes, Tile<kTileRows, C::kValueWidth>, char> second_rows[C::kRowStages];
  alignas(128) float statistics[C::kTransposed ? C::kStages : 1][kStatistics][C::kColumns];
  WorkTile tiles[C::kRowStages];
  Block blocks[C::kStages];
  Pipeline<C::kRowStages> of_rows;
  Pipeline<C::kStages> of_columns, of_second_columns;  // the two are free at different times
};

// A consumer warp's place in the pipelines.
template <class C>
struct Consumer {
  Shared<C>& shared;
  const Extents& extents;
  const int warp, lane;
  Cursor<C::kRowStages> rows_at;
  Cursor<C::kStages> at;

  JC_INLINE int warpgroup() const { return warp / 4; }
  JC_INLINE int row(const WorkTile& tile, int half) const { return tile.row + warp * 16 + half * 8 + lane / 4; }

  // Only the lane that releases a stage reads what the producer wrote beside it. The shuffles show ptxas that the
  // values are uniform. They also wait for the loads, which a release would not.
  JC_INLINE WorkTile next_tile() {
    shared.of_rows.wait(rows_at);
    const auto [plane, row] = lane == 0 ? shared.tiles[rows_at.slot] : WorkTile{};
    return {{shuffle(plane.batch, 0), shuffle(plane.head, 0), shuffle(plane.group, 0)}, shuffle(row, 0)};
  }
  JC_INLINE Block next_block() {
    shared.of_columns.wait(at);
    const Block block = lane == 0 ? shared.blocks[at.slot] : Block{};
    const int flags = shuffle(block.is_partial | block.is_last << 1, 0);
    return {shuffle(block.column, 0), C::kTransposed ? shuffle(block.group, 0) : 0, flags & 1, flags >> 1};
  }

  JC_INLINE void release_rows() { shared.of_rows.release(rows_at.slot, lane, 0), rows_at.advance(); }
  JC_INLINE void release_columns(int slot) { shared.of_columns.release(slot, lane, 0); }
  JC_INLINE void release_second_columns(int slot) { shared.of_second_columns.release(slot, lane, 0); }

  // Forward, the warpgroups take turns to issue their products, so that each one's softmax runs under the other's.
  // Backward, turns gain nothing.
  JC_INLINE void await_turn() const {
    if constexpr (C::kForward) asm volatile("bar.sync %0, 256;" ::"r"(1 + warpgroup()) : "memory");
  }
  JC_INLINE void pass_turn() const {
    if constexpr (C::kForward) asm volatile("bar.arrive %0, 256;" ::"r"(2 - warpgroup()) : "memory");
  }

  // Calls the template `body` for the block's kind, so that only the blocks that need them test masks and bounds.
  JC_INLINE void specialise(const Block& block, auto body) const {
    if (!block.is_partial)
      body.template operator()<false, false>();
    else if (C::kMasked && block.column + C::kColumns <= (C::kTransposed ? extents.queries : extents.keys))
      body.template operator()<true, false>();
    else
      body.template operator()<true, true>();
  }

  // Returns the place of one of this thread's sums. Only a block at the edge reaches past the last column.
  template <bool AtEdge>
  JC_INLINE Position position(const WorkTile& tile, const Block& block, int index) const {
    using Scores = Sums<C::kColumns>;
    const int own_row = row(tile, Scores::half(index)), column = block.column + lane % 4 * 2 + Scores::column(index);
    const int rows = C::kTransposed ? extents.keys : extents.queries;
    const int columns = C::kTransposed ? extents.queries : extents.keys;
    const bool has_row = own_row < rows, has_column = !AtEdge || column < columns;
    const int i = least(own_row, rows - 1), j = has_column ? column : columns - 1;
    if constexpr (C::kTransposed) return {{tile.plane.batch, tile.plane.head, block.group}, j, i, has_column, has_row};
    return {tile.plane, i, j, has_row, has_column};
  }
};

// The producer warp finds the blocks together, and one of its threads loads them.
template <class C>
JC_INLINE void produce(Shared<C>& shared, const Scheduler<C>& scheduler, int& counter, const Maps& maps, int lane) {
  Cursor<C::kRowStages> rows_at;
  Cursor<C::kStages> at;
  const auto load_rows = [&](const WorkTile& tile) {
    if (lane == 0) {
      const int slot = rows_at.slot;
      FullBarrier& full = shared.of_rows.acquire(rows_at, 0, false);
      shared.tiles[slot] = tile;
      if (tile.row < 0) {
        full.arrive();
      } else {
        full.arrive_and_expect_tx(sizeof shared.rows[0] + (C::kHasSlopes ? sizeof shared.second_rows[0] : 0));
        const Plane plane{tile.plane.batch, tile.plane.head, C::kTransposed ? 0 : tile.plane.group};
        shared.rows[slot].fetch(maps.rows, plane, tile.row, full);
        if constexpr (C::kHasSlopes) shared.second_rows[slot].fetch(maps.second_rows, plane, tile.row, full);
      }
    }
    __syncwarp(), rows_at.advance();
  };
  const auto load_block = [&](const WorkTile& tile, const Block& block) {
    if (lane == 0) {
      const Plane plane{tile.plane.batch, tile.plane.head, C::kTransposed ? block.group : 0};
      FullBarrier& full = shared.of_columns.acquire(at, 0, false);
      shared.blocks[at.slot] = block;
      full.arrive_and_expect_tx(sizeof shared.columns[0] + (C::kTransposed ? sizeof shared.statistics[0] : 0));
      shared.columns[at.slot].fetch(maps.columns, plane, block.column, full);
      if constexpr (C::kTransposed) {
        const int outer[] = {plane.group, plane.head, plane.batch};
        hopper::Box<true>{maps.statistics, block.column, 0, outer}.load(shared.statistics[at.slot], full);
      }
      FullBarrier& second = shared.of_second_columns.acquire(at, sizeof shared.second_columns[0], true);
      shared.second_columns[at.slot].fetch(maps.second_columns, plane, block.column, second);
    }
    __syncwarp(), at.advance();
  };
  const auto take = [&] { return lane == 0 ? gridDim.x + atomicAdd(&counter, 1) : 0; };

  for (unsigned index = blockIdx.x, next = 0; index < scheduler.tiles(); index = shuffle(next, 0)) {
    const WorkTile tile = scheduler.tile(index);
    if (C::kForward && scheduler.extents.repeats &&
        !shuffle(int(scheduler.is_dense(tile.plane, tile.row, kTileRows)), 0)) {
      next = take();
      continue;
    }
    load_rows(tile);
#pragma unroll 1
    for (int visits = C::kPrecise ? 2 : 1; visits > 0; --visits) {
      const Block last = scheduler.scan(tile, lane, [&](const Block& block) { load_block(tile, block); });
      if (visits == 1) next = take();  // the wait for a free stage hides its latency
      load_block(tile, last);
    }
  }
  load_rows({{}, -1});
}

// Runs one launch. `consume` is called with a Consumer and each of the block's work tiles.
template <class C>
JC_INLINE void run(const Extents& extents, Counters* counters, const Mask& mask, const Maps& maps, auto consume) {
  static_assert(sizeof(Shared<C>) <= C::kSharedBytes);
  extern __shared__ __align__(1024) char memory[];
  Shared<C>& shared = *reinterpret_cast<Shared<C>*>(memory);
  const int warp = shuffle(threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  if (threadIdx.x == 0) {
    hopper::prefetch_map(maps.rows), hopper::prefetch_map(maps.columns), hopper::prefetch_map(maps.second_columns);
    shared.of_rows.init(0), shared.of_columns.init(0), shared.of_second_columns.init(0);
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();
  await_predecessor<true>();
  if (C::kForward && extents.repeats && !counters->any_dense) return;

  if (warp < 4) {
    cutlass::arch::warpgroup_reg_dealloc<C::kProducerRegisters>();
    if (warp == 0) produce<C>(shared, {extents, mask}, counters->tiles[C::kCounter + extents.repeats], maps, lane);
  } else {
    cutlass::arch::warpgroup_reg_alloc<C::kRegisters>();
    Consumer<C> consumer{shared, extents, warp - 4, lane};
    if (consumer.warpgroup() == 1) consumer.pass_turn();
    for (WorkTile tile; (tile = consumer.next_tile()).row >= 0;) consume(consumer, tile);
  }
}

// This is a call's first kernel. The next may start at once, since it waits for this one to end.
JC_INLINE void start(Counters* counters) {
  await_predecessor<true>();
  start_own_successor<true>();
  *counters = {};
}

}  // namespace jc::attention
