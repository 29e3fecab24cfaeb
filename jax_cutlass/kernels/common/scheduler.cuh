// The order in which a kernel visits its tiles. This file also compiles for the host.
#pragma once

#include "kernels/common/meta.cuh"

namespace jc {

// Every array is indexed by a row, a column and up to three outer coordinates.
constexpr int kOuterRank = 3;

// Written by _extents in kernels/hopper/launch.py.
struct Extents {
  int m, n, k;
  int k_repeats;                       // where this exceeds 1, the first outer coordinate is summed over too
  int batch[kOuterRank];               // 1 for a coordinate that is unused or summed over
  int tile_rows, tile_columns, tiles;  // counted in clusters' tiles
  int band;                            // how many tiles a band spans across its width
  int bands_of_rows;                   // whether a band is a few rows of tiles, or a few columns
};

struct Tile {
  int row, column;
  int outer[kOuterRank];
};

// Tiles are numbered band by band, across the band first, so that the tiles which run together share
// their operands in L2. Every other band runs backwards and so starts on operands that are still there.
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
  const unsigned band = index / (extents.band * length), within = index % (extents.band * length);
  const unsigned edge = band * extents.band, width = least(extents.band, breadth - edge);
  const int across = edge + within % width, along = band % 2 ? length - 1 - within / width : within / width;
  tile.row = extents.bands_of_rows ? across : along;
  tile.column = extents.bands_of_rows ? along : across;
  return tile;
}

}  // namespace jc
