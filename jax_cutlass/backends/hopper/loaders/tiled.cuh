// The loaders of plain matrices, which one thread fetches by TMA's tiled mode. Their members are the interfaces of
// every loader of A and of B, and LinearK's are that of every K iterator.
#pragma once

#include "backends/common/tile_schedulers.cuh"
#include "backends/hopper/k_window.cuh"
#include "backends/hopper/operand.cuh"

namespace jc::hopper {

// A K iterator tells both loaders the coordinates of each step of a work tile. This one runs straight along K. Where
// the sum also covers the first outer coordinate, it runs along K once for each value of that.
template <class C>
struct LinearK {
  static constexpr bool kRepeats = C::kBatched && !C::kHasTileList;
  int steps_per_repeat, k_step;

  JC_INLINE void start(const Block<C>&, const WorkTile& work, Tile& tile, auto& loader_a) {
    k_step = C::kHasTileList ? 0 : work.first;
    if constexpr (kRepeats) tile.outer[0] += k_step / steps_per_repeat, k_step %= steps_per_repeat;
  }

  // Returns the K coordinate of a step of the work tile, whose other coordinates are in `tile`. Steps come in order,
  // with advance() after each.
  JC_INLINE int k(const Block<C>&, const WorkTile& work, int, Tile&) const {
    return k_step * C::kTileK + (C::kHasTileList ? work.first : 0);
  }

  JC_INLINE void advance(Tile& tile, auto& loader_a) {
    if (++k_step == steps_per_repeat && kRepeats) k_step = 0, ++tile.outer[0];
  }
};

// The K iterator of a K-grouped product, whose loads must not reach into the next group.
template <class C>
struct GroupedK : LinearK<C> {
  int last;  // where the group ends

  JC_INLINE void start(const Block<C>& block, const WorkTile& work, Tile&, auto&) { last = block.list[work.tile].last; }

  JC_INLINE int k(const Block<C>& block, const WorkTile& work, int step, Tile& tile) const {
    const int first = work.first + step * KWindow::width(block.extents.k, C::kTileK);
    const KWindow window = KWindow::over(first, last, block.extents.k, C::kTileK);
    tile.outer[0] = window.start;
    return window.k;
  }
};

// Each member of a grouped product has tensor maps of its own, of which `first` is the first.
template <class C>
JC_INLINE const TensorMap& map_of(const TensorMap& first, const Tile& tile) {
  return (&first)[C::kGrouped ? tile.outer[0] : 0];
}

template <class C>
struct TiledLoaderA {
  using Layout = Operand<C::kItemBytes, C::kTileM, C::kKMajorA, C::kClusterN>;
  using Source = TensorMap;  // the type of the kernel's parameter
  // So many threads copy by cp.async, and arrive on each full barrier. With none, one thread runs the producer.
  static constexpr int kCopyingThreads = 0;
  // TMA is slow to fill rows beyond A's with zeros, so a kernel for few rows has a box of only the rows that exist.
  // Whatever a stage holds in the other rows reaches no result.
  static constexpr bool kTrimsRows = C::kWarpwise && !C::kHasTileList && Block<C>::kSharers == 1;

  static JC_INLINE void prefetch(const Source& map) { prefetch_map(map); }

  // Returns how many bytes TMA delivers to each stage.
  static JC_INLINE int bytes(const Extents& extents) {
    return kTrimsRows ? least(extents.m, C::kTileM) * 128 : Layout::kBytes;
  }

  // The producer calls start() for each work tile, fetch() for each of its steps, and finish() before it exits.
  JC_INLINE void start(const Block<C>&, const Source&, const Tile&) {}
  JC_INLINE void fetch(const Block<C>& block, const Source& map, const Tile& tile, int k, Destination into) const {
    Layout::template fetch<C::kBatched>(map_of<C>(map, tile), tile.row, k, tile.outer, block.rank_n(), into);
  }
  static JC_INLINE void finish() {}
};

// A gated product whose two weights lie apart has two parts of B side by side in a stage, which one wgmma spans.
template <class C>
struct TiledLoaderB {
  using Layout = Operand<C::kItemBytes, C::kTileN / C::kPartsB, C::kKMajorB, C::kClusterM>;  // of one part
  using Source = const TensorMap * [C::kPartsB];
  using Scales =
      ScaleFactors[most(C::kFactorArrays, 1)];  // any scale factors are read by the main loop, from global memory
  static constexpr bool kPinsSharedAddress = false;

  static JC_INLINE void prefetch(const Source& maps, const Scales&) {
    for (const TensorMap* map : maps) prefetch_map(*map);
  }

  static JC_INLINE void fetch(const Block<C>& block, const Source& maps, const Scales&, const Tile& tile, int k,
                              Destination into) {
#pragma unroll
    for (int part = 0; part < C::kPartsB; ++part)
      Layout::template fetch<C::kBatched>(map_of<C>(*maps[part], tile), tile.column * (C::kHalves / C::kPartsB), k,
                                          tile.outer, block.rank_m(),
                                          {into.to + part * Layout::kBytes, into.full, into.sharers});
  }
};

}  // namespace jc::hopper
