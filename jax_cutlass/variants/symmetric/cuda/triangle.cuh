// The order of the tiles of a symmetric product, which cover its lower triangle. This file also compiles for the host.
#pragma once

#include "backends/common/scheduler.cuh"

namespace jc {

// Returns the row and the column of a cell of a lower triangle, whose cells are numbered row by row.
JC_INLINE Tile triangle_cell(unsigned index) {
  unsigned row = 0;
#pragma unroll 1
  for (unsigned bit = 1 << 15; bit > 0; bit /= 2)
    if ((row + bit) * (row + bit + 1) / 2 <= index) row += bit;
  return {int(row), int(index - row * (row + 1) / 2)};
}

// Returns the row and column, counted in tiles, of the tile with this index. The triangle consists of squares, each of
// which is one tile of `Height` by `Width`, or several side by side. They are numbered band by band, down the band
// first, so that the tiles which run together share their operands in L2. A band ends with its part of the diagonal.
template <bool Batched, unsigned Height, unsigned Width>
JC_INLINE Tile locate_in_triangle(const Extents& extents, unsigned index) {
  constexpr unsigned kSide = most(Height, Width), kDown = kSide / Height, kAcross = kSide / Width;
  static_assert(kSide % Height == 0 && kSide % Width == 0);
  const unsigned side = (extents.m + kSide - 1) / kSide, area = side * (side + 1) / 2;
  const unsigned part = index % (kDown * kAcross), entry = Batched ? index / (kDown * kAcross) / area : 0;
  const unsigned square = index / (kDown * kAcross) - entry * area;
  const unsigned top = triangle_cell(square).row / extents.raster_swizzle * extents.raster_swizzle;
  const unsigned height = least(extents.raster_swizzle, side - top), within = square - top * (top + 1) / 2;
  Tile cell{int(within % height), int(within / height)};
  if (within >= top * height) cell = triangle_cell(within - top * height), cell.column += top;
  Tile tile{int((top + cell.row) * kDown + part % kDown), int(cell.column * kAcross + part / kDown)};
  if constexpr (Batched) {
    tile.outer[0] = entry % extents.batch[0], tile.outer[1] = entry / extents.batch[0] % extents.batch[1];
    tile.outer[2] = entry / extents.batch[0] / extents.batch[1];
  }
  return tile;
}

}  // namespace jc
