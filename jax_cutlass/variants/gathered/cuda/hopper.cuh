// The loader of a ragged product that gathers one operand's rows by an index. TMA takes a whole instruction for each
// such row, so the producer's warpgroup copies them by cp.async, and TMA loads only the other operand.
#pragma once

#include "backends/hopper/policies.cuh"

namespace jc::hopper {

// The array that the rows come from. The kernel's entry makes this from its parameters, as a temporary that lives until
// the kernel ends.
struct GatheredRows {
  const char* data;
  const int* indices;  // one for each place along the ragged axis
  unsigned pitch;      // in bytes. Rows are padded with zeros to a multiple of 16.
  int count;

  JC_INLINE const void* address() const { return this; }
};

// Copies lines of 128 bytes into a stage, swizzled as TMA would leave them. Eight threads share a line, so the
// warpgroup takes 16 lines at a time. An M-grouped product has a line for each row of its tile. A K-grouped one has a
// line for each term, in each box of 64 rows or columns.
template <class C>
struct RowCopier {
  static_assert(C::kItemBytes == 2);
  static constexpr int kExtent = C::kGathersA ? C::kTileM : C::kTileN;
  static constexpr int kPasses = (C::kMGrouped ? C::kTileM : C::kTileK) / 16, kBoxes = C::kMGrouped ? 1 : kExtent / 64;

  int rows[kPasses];  // the index of this thread's line in each pass
  unsigned lines;     // has a bit for each pass whose line is not zeros

  static JC_INLINE const GatheredRows& source(const Block<C>& block) {
    return *static_cast<const GatheredRows*>(block.parameter);
  }

  // Loads the indices for the lines from `low` to `high`, where line 0 is at place `first`. The others get zeros.
  // Nothing waits for these loads until the next copy().
  JC_INLINE void request(const Block<C>& block, int first, int low, int high) {
    const int line = threadIdx.x / 8;
    const int* indices = source(block).indices + first + line;
    lines = 0;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const bool inside = line + pass * 16 >= low && line + pass * 16 < high;
      rows[pass] = inside ? indices[pass * 16] : 0;
      lines |= inside << pass;
    }
  }

  // Copies each line from item `first` of its row on. The rows have `width` items. Each thread arrives on the barrier
  // when its copies have landed.
  JC_INLINE void copy(const Block<C>& block, int first, int width, char* stage, FullBarrier& full) const {
    const GatheredRows& from = source(block);
    const unsigned line = threadIdx.x / 8, chunk = threadIdx.x % 8;
    const int item = first + chunk * 8;
    char* to = stage + line * 128 + (chunk ^ line % 8) * 16;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const unsigned row = least(most(rows[pass], 0), from.count - 1);  // XLA's gather clamps its indices too
      const char* start = from.data + item * 2ll + uint64_t(row) * from.pitch;
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        const bool inside = lines >> pass & 1 && box * 64 < width - item;
        copy_async<16>(to + (box * 64 + pass * 16) * 128, start + box * 128, inside ? 16 : 0);
      }
    }
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(cute::cast_smem_ptr_to_uint(&full))
                 : "memory");
  }
};

// Only the loader of A runs in all the producer's threads, so it copies the gathered operand even if that is B.
template <class C>
struct GatheringLoader {
  using Tiled = TiledLoaderA<C>;
  using Layout = typename Tiled::Layout;
  using Source = Either<C::kGathersA, const char*, TensorMap>;
  static constexpr int kCopyingThreads = 128;

  RowCopier<C> copier;

  static JC_INLINE void prefetch(const Source& a) {
    if constexpr (!C::kGathersA) Tiled::prefetch(a);
  }
  static JC_INLINE int bytes(const Extents&) { return C::kGathersA ? 0 : Layout::kBytes; }

  JC_INLINE void start(const Block<C>& block, const Source&, const Tile& tile) {
    if constexpr (C::kMGrouped) copier.request(block, tile.row, 0, tile.m - tile.row);
  }

  JC_INLINE void fetch(const Block<C>& block, const Source& a, const Tile& tile, int k, Destination into) const {
    if constexpr (C::kMGrouped) {
      copier.copy(block, k, block.extents.k, into.to, into.full);
    } else if constexpr (C::kGathersA) {
      copier.copy(block, tile.row, block.extents.m, into.to, into.full);
    } else {
      if (threadIdx.x == 0) Tiled{}.fetch(block, a, tile, k, into);
      copier.copy(block, tile.column, block.extents.n, into.to + Layout::kBytes, into.full);
    }
  }

  // A thread must not exit while its copies are in flight.
  static JC_INLINE void finish() { commit_copies(), await_copies<0>(); }
};

// Stands for the loader of a B that GatheringLoader copies.
template <class C>
struct GatheredLoaderB : TiledLoaderB<C> {
  using Source = const char*;
  using Scales = typename TiledLoaderB<C>::Scales;
  struct Layout : TiledLoaderB<C>::Layout {
    static constexpr int kFetchedBytes = 0;
  };
  static_assert(C::kPartsB == 1 && C::kTileN % 64 == 0);

  static JC_INLINE void prefetch(const Source&, const Scales&) {}
  static JC_INLINE void fetch(const Block<C>&, const Source&, const Scales&, const Tile&, int, Destination) {}
};

// Requests the indices of each step's terms during the step before. They go to the lines of the stage where TMA puts
// the other operand's terms, which k_window.cuh decides.
template <class C>
struct GatheredK : GroupedK<C> {
  const Block<C>* block;
  int next;  // the first term that has not been requested

  JC_INLINE void start(const Block<C>& own, const WorkTile& work, Tile& tile, auto& loader) {
    GroupedK<C>::start(own, work, tile, loader);
    block = &own, next = work.first;
    advance(tile, loader);
  }

  JC_INLINE void advance(Tile&, auto& loader) {
    const int width = KWindow::width(block->extents.k, C::kTileK);
    const KWindow window = KWindow::over(next, this->last, block->extents.k, C::kTileK);
    loader.copier.request(*block, window.start + window.k, -window.k, width - window.k);
    next += least(width, this->last - next);
    // A producer that has fallen behind could not catch up if each step waited for L2.
    if (int(threadIdx.x) < this->last - next)
      asm volatile("prefetch.global.L1 [%0];" ::"l"(RowCopier<C>::source(*block).indices + next + threadIdx.x));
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
  using LoaderA = GatheringLoader<C>;
  using LoaderB = Either<C::kGathersA, TiledLoaderB<C>, GatheredLoaderB<C>>;
};

}  // namespace jc::hopper
