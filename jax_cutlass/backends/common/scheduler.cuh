// The arithmetic under the tile schedulers of tile_schedulers.cuh: the raster order of the output tiles, and how
// split-K and stream-K cut them into work tiles. This file also compiles for the host.
#pragma once

#include "backends/common/meta.cuh"

namespace jc {

// Every array is indexed by a row, a column and up to three outer coordinates.
constexpr int kOuterRank = 3;

// The problem's sizes and its division into tiles, which the host passes to every kernel. A step is one tile of K.
struct Extents {
  int m, n, k;
  int k_repeats;                       // where this exceeds 1, the first outer coordinate is summed over too
  int batch[kOuterRank];               // 1 for a coordinate that is unused or summed over
  int tile_rows, tile_columns, tiles;  // counted in clusters' tiles
  int raster_swizzle;                  // how many tiles wide a band is: see locate()
  int bands_of_rows;                   // whether a band is a few rows of tiles, or a few columns
  int tile_height, tile_width;         // the rows and columns of one cluster's tile
  int steps_per_repeat, steps;         // the steps in one repeat of K, and in a tile's whole sum
  // These are the fields of Split in plan/split_k.py.
  int whole_tiles, spans, span_tiles, span_parts, items;
  int part_steps, longer_parts;  // the first few parts of a span have one step more
};

// The position of an output tile.
struct Tile {
  int row, column;
  int outer[kOuterRank];
  int m, n;  // where its group or its member ends, if it comes from a list
};

// Applies the raster swizzle: returns the row and column, counted in tiles, of the tile with this index. Tiles are
// numbered band by band, across the band first, so that the tiles which run together share their operands in L2. Every
// other band runs backwards and so starts on operands that are still there.
template <bool Batched>
JC_INLINE Tile locate(const Extents& extents, unsigned index) {
  Tile tile{};
  if constexpr (Batched) {
    const unsigned area = extents.tile_rows * extents.tile_columns;
    unsigned batch = index / area;
    index %= area;
    for (int axis = 0; axis < kOuterRank - 1; ++axis) {
      tile.outer[axis] = batch % unsigned(extents.batch[axis]);
      batch /= unsigned(extents.batch[axis]);
    }
    tile.outer[kOuterRank - 1] = batch;
  }
  const unsigned breadth = extents.bands_of_rows ? extents.tile_rows : extents.tile_columns;
  const unsigned length = extents.bands_of_rows ? extents.tile_columns : extents.tile_rows;
  const unsigned band = index / (extents.raster_swizzle * length), within = index % (extents.raster_swizzle * length);
  const unsigned edge = band * extents.raster_swizzle, width = least(extents.raster_swizzle, breadth - edge);
  const int across = edge + within % width, along = band % 2 ? length - 1 - within / width : within / width;
  tile.row = extents.bands_of_rows ? across : along;
  tile.column = extents.bands_of_rows ? along : across;
  return tile;
}

// A work tile is the range of steps along K of one output tile that one cluster sums.
struct WorkTile {
  unsigned tile;     // the output tile's index, or its place in a list
  int first, steps;  // `first` counts steps, or elements of K if the tile comes from a list
  int slot;          // where the workspace keeps its partial sums, or -1 if it is a whole tile
};

// Split-K and stream-K group the tiles after the whole ones into spans. The steps of a span are laid end to end, and
// cut evenly into parts.
struct Spans {
  const Extents& extents;

  JC_INLINE unsigned start(unsigned part) const {
    return part * extents.part_steps + least(part, extents.longer_parts);
  }

  JC_INLINE unsigned owner(unsigned step) const {
    const unsigned longer = extents.longer_parts, steps = extents.part_steps;
    return step < longer * (steps + 1) ? step / (steps + 1) : (step - longer) / steps;
  }

  // Each next work tile is in the next part, the next tile or both, so no two have the same slot.
  JC_INLINE int slot(unsigned span, unsigned part, unsigned tile) const {
    return span * (extents.span_parts + extents.span_tiles - 1) + part + tile;
  }

  // The slots of a tile that is not whole are `count` from `first` on.
  JC_INLINE void slots(unsigned tile, int& first, int& count) const {
    const unsigned span = (tile - extents.whole_tiles) / extents.span_tiles;
    const unsigned within = (tile - extents.whole_tiles) % extents.span_tiles, part = owner(within * extents.steps);
    first = slot(span, part, within), count = owner((within + 1) * extents.steps - 1) - part + 1;
  }
};

// Returns a cluster's first work item. A GPU's multiprocessors form GPCs, and each GPC merges its requests
// for the same cache lines. Single blocks fill one GPC after another, but clusters are dealt out to the GPCs in
// turn. This permutation undoes that, so that a GPC has neighbouring items in both cases.
JC_INLINE unsigned first_item(unsigned cluster, unsigned clusters) {
  constexpr unsigned kGpcs = 8;
  const unsigned gpc = cluster % kGpcs;
  return gpc * (clusters / kGpcs) + least(gpc, clusters % kGpcs) + cluster / kGpcs;
}

// Yields the work tiles of every `stride`th work item. An item is a whole tile, or a part of a span, which reaches into
// two tiles at most. What is summed together does not depend on how many clusters there are.
template <bool SplitK>
struct WorkIterator {
  const Extents& extents;
  unsigned item, stride;
  bool second = false;  // whether the current item's second work tile comes next

  JC_INLINE bool done() const { return item >= extents.items; }

  JC_INLINE WorkTile take() {
    WorkTile work{item, 0, extents.steps, -1};
    if (SplitK && item >= extents.whole_tiles) {
      const Spans spans{extents};
      // Neighbouring items are the same part of different spans, and so share operands.
      const unsigned span = (item - extents.whole_tiles) % extents.spans;
      const unsigned part = (item - extents.whole_tiles) / extents.spans;
      const unsigned start = spans.start(part), tile = start / extents.steps + second;
      const int left = spans.start(part + 1) - tile * extents.steps;
      work.tile = extents.whole_tiles + span * extents.span_tiles + tile;
      work.first = second ? 0 : start - tile * extents.steps;
      work.steps = least(left, extents.steps) - work.first;
      work.slot = spans.slot(span, part, tile);
      second = left > extents.steps;
    }
    if (!second) item += stride;
    return work;
  }
};

}  // namespace jc
