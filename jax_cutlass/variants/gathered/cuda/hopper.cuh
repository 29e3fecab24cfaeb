// The loader of a ragged product that gathers one operand's rows by an index. TMA takes a whole instruction for each
// such row, so the producer's warpgroup copies them by cp.async, and TMA loads only the other operand.
#pragma once

#include "backends/hopper/policies.cuh"
#include "variants/gathered/cuda/lines.cuh"

namespace jc::hopper {

// Both operands. The kernel's entry makes this from its parameters, as a temporary that lives until the kernel ends.
struct GatheredOperands {
  GatheredRows rows;
  const TensorMap* maps[2];  // of A, or of each part of B

  JC_INLINE const void* address() const { return this; }
};

template <class C>
JC_INLINE const GatheredOperands& operands_of(const Block<C>& block) {
  return *static_cast<const GatheredOperands*>(block.parameter);
}

// Only the loader of A runs in all the producer's threads, so it loads both operands.
template <class C>
struct GatheringLoader {
  static_assert(C::kItemBytes == 2);
  using Layout = typename TiledLoaderA<C>::Layout;
  using Source = Either<C::kGathersA, const char*, TensorMap>;
  static constexpr int kCopyingThreads = 128;

  static JC_INLINE void prefetch(const Source& a) {
    if constexpr (!C::kGathersA) prefetch_map(a);
  }
  static JC_INLINE int bytes(const Extents&) { return C::kGathersA ? 0 : Layout::kBytes; }

  // Under any other condition than an election, ptxas puts a loop over the lanes around each of TMA's instructions.
  static JC_INLINE void fetch_other(const Block<C>& block, const Tile& tile, int k, Destination into) {
    if (threadIdx.x >= 32 || !cute::elect_one_sync()) return;
    const auto& maps = operands_of(block).maps;
    const Destination b{into.to + Layout::kBytes, into.full, block.same_columns()};
    if constexpr (!C::kGathersA)
      TiledLoaderA<C>{}.fetch(block, *maps[0], tile, k, into);
    else if constexpr (C::kPartsB == 1)
      TiledLoaderB<C>::fetch(block, {maps[0]}, {}, tile, k, b);
    else
      TiledLoaderB<C>::fetch(block, maps, {}, tile, k, b);
  }

  // A thread must not exit while its copies are in flight.
  static JC_INLINE void finish() { commit_copies(), await_copies<0>(); }
};

// In an M-grouped product, a stage has a line for each row of the tile.
template <class C>
struct RowGatherer : GatheringLoader<C> {
  Lines<C::kTileM> lines;
  int rows;  // how many the group has from this thread's first line on

  JC_INLINE void start(const Block<C>& block, const char*, const Tile& tile) {
    const GatheredRows& from = operands_of(block).rows;
    rows = tile.m - tile.row - lines.line(0);
#pragma unroll
    for (int pass = 0; pass < lines.kPasses; ++pass)
      lines.rows[pass] = from.chunk_of(pass * 16 < rows ? (from.indices + tile.row)[lines.line(pass)] : 0);
  }

  JC_INLINE void fetch(const Block<C>& block, const char* a, const Tile& tile, int k, Destination into) const {
    this->fetch_other(block, tile, k, into);
    const int item = k + lines.chunk() * 8, present = item < block.extents.k ? rows : 0;
    lines.template copy<1>(into.to, a + 2ll * item, [&](int pass, int) { return pass * 16 < present; });
    arrive_after_copies(into.full);
  }
};

// In a K-grouped product, it has a line for each term in each box of 64 rows or columns. GatheredK sets their rows.
template <class C>
struct TermGatherer : GatheringLoader<C> {
  using Base = GatheringLoader<C>;
  static constexpr unsigned kNone = ~0u;  // stands for the row of a line that has no term
  Lines<C::kTileK> lines;
  const char* first;  // this thread's chunk in the array's first row
  int items;          // how many a row has from there on

  JC_INLINE void start(const Block<C>& block, const typename Base::Source&, const Tile& tile) {
    const int item = (C::kGathersA ? tile.row : tile.column) + lines.chunk() * 8;
    first = operands_of(block).rows.data + 2ll * item;
    items = (C::kGathersA ? block.extents.m : block.extents.n) - item;
  }

  JC_INLINE void fetch(const Block<C>& block, const auto&, const Tile& tile, int k, Destination into) const {
    Base::fetch_other(block, tile, k, into);
    const auto exists = [&](int pass, int box) { return lines.rows[pass] != kNone && box * 64 < items; };
    constexpr int kBoxes = (C::kGathersA ? C::kTileM : C::kTileN) / 64;
    lines.template copy<kBoxes>(into.to + (C::kGathersA ? 0 : Base::Layout::kBytes), first, exists);
    arrive_after_copies(into.full);
  }
};

// Stands for the loader of B, and tells how many of its bytes come by TMA.
template <class C>
struct IdleLoaderB : TiledLoaderB<C> {
  using Base = TiledLoaderB<C>;
  using Source = Either<C::kGathersA, typename Base::Source, const char*>;
  struct Layout : Base::Layout {
    static constexpr int kFetchedBytes = C::kGathersA ? Base::Layout::kBytes : 0;
  };
  static_assert(C::kGathersA || (C::kPartsB == 1 && C::kTileN % 64 == 0));

  static JC_INLINE void prefetch(const Source& b, const auto& scales) {
    if constexpr (C::kGathersA) Base::prefetch(b, scales);
  }
  static JC_INLINE void fetch(const Block<C>&, const Source&, const auto&, const Tile&, int, Destination) {}
};

// Gives the loader the rows of each step's terms, for the lines of the stage where TMA puts the other operand's, which
// k_window.cuh decides. The indices of a step are loaded while the one before it runs.
template <class C>
struct GatheredK : GroupedK<C> {
  using Own = Lines<C::kTileK>;
  const Block<C>* block;
  int indices[Own::kPasses];  // of the next step
  int low, high;              // the lines that have terms in that step
  int next;                   // the first term that has not been requested

  JC_INLINE void start(const Block<C>& own, const WorkTile& work, Tile& tile, auto& loader) {
    GroupedK<C>::start(own, work, tile, loader);
    block = &own, next = work.first;
    request();
    advance(tile, loader);
  }

  JC_INLINE bool has_term(int pass) const { return Own::line(pass) >= low && Own::line(pass) < high; }

  JC_INLINE void request() {
    const int width = KWindow::width(block->extents.k, C::kTileK);
    const KWindow window = KWindow::over(next, this->last, block->extents.k, C::kTileK);
    const int* const all = operands_of(*block).rows.indices + (window.start + window.k);
    low = -window.k, high = width - window.k, next += least(width, this->last - next);
#pragma unroll
    for (int pass = 0; pass < Own::kPasses; ++pass) indices[pass] = has_term(pass) ? all[Own::line(pass)] : 0;
  }

  JC_INLINE void advance(Tile&, auto& loader) {
#pragma unroll
    for (int pass = 0; pass < Own::kPasses; ++pass)
      loader.lines.rows[pass] = has_term(pass) ? operands_of(*block).rows.chunk_of(indices[pass]) : loader.kNone;
    request();
  }
};

// One thread claims each tile, and the producer's others learn of it as the consumers do. They must all arrive on a
// stage before it is full, so none is further behind the claims than a consumer is.
template <class C>
struct GatheringScheduler : DynamicScheduler<C> {
  using Base = DynamicScheduler<C>;
  using Base::Base;

  template <bool Producer>
  JC_INLINE bool done(typename Base::Storage& queue) {
    if constexpr (Producer) {
      if (threadIdx.x == 0) Base::template done<true>(queue);
      __syncwarp();
    }
    return Base::template done<false>(queue);
  }
};

template <class C>
struct OwnPolicies : Policies<C> {
  using Scheduler = GatheringScheduler<C>;
  using KIterator = Either<C::kKGrouped, GatheredK<C>, LinearK<C>>;
  using LoaderA = Either<C::kKGrouped, TermGatherer<C>, RowGatherer<C>>;
  using LoaderB = IdleLoaderB<C>;
};

}  // namespace jc::hopper
