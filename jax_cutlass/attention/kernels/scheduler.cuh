// The order of attention's work tiles, and the blocks of columns that each one visits.
//
// A work tile is 128 rows of a plane: queries, or keys where the scores are transposed. Tiles differ much in length, so
// blocks take them from a counter. Which block computes a tile has no effect on its bits.
#pragma once

#include "attention/kernels/arrays.cuh"

namespace jc::attention {

// What the launches of one call share. The call's first kernel clears it.
struct Counters {
  int tiles[3];  // one for each later launch
  int any_dense;
};

struct alignas(16) WorkTile {
  Plane plane;
  int row;  // negative once there is no more work
};

// A block of columns.
struct alignas(16) Block {
  int column, group;
  int is_partial;  // whether it has masked scores, or reaches past the last column
  int is_last;
};

// What is known of a mask. Each entry of `table` has a bit for a kept score, and one for a masked score.
// A granule of queries is `dense` if the skipped blocks could change one of its rows. It then visits all keys.
struct Mask {
  static constexpr int kKept = 1, kMasked = 2;
  Array<const uint8_t> table;
  uint32_t* dense;  // each of a warpgroup's warps writes one byte

  static JC_INLINE int64_t granule(const Extents& extents, Plane plane, int query) {
    return plane.index(extents) * (ceil_div(extents.queries, kTileRows) * 2) + query / kGranule;
  }
};

template <class C>
struct Scheduler {
  const Extents& extents;
  const Mask& mask;

  JC_INLINE int rows() const { return C::kTransposed ? extents.keys : extents.queries; }
  JC_INLINE int columns() const { return C::kTransposed ? extents.queries : extents.keys; }
  JC_INLINE int tiles() const { return extents.planes * ceil_div(rows(), kTileRows); }

  // A section's planes share L2. Within one, the tiles that a causal mask leaves longest come first.
  JC_INLINE WorkTile tile(unsigned index) const {
    const unsigned count = ceil_div(rows(), kTileRows), whole = extents.section * count;
    const unsigned first = index / whole * extents.section, planes = least(extents.section, extents.planes - first);
    const unsigned place = index % whole / planes, plane = first + index % whole % planes;
    const unsigned parts = extents.groups / extents.tile_groups, head = plane / parts;
    return {{int(head / extents.heads), int(head % extents.heads), int(plane % parts * extents.tile_groups)},
            int(C::kTransposed ? place : count - 1 - place) * kTileRows};
  }

  JC_INLINE bool is_dense(Plane plane, int query, int count) const {
    const uint32_t* flags = mask.dense + Mask::granule(extents, plane, query);
    return flags[0] || (count > kGranule && flags[1]);
  }

  // Returns Mask's bits for one block.
  JC_INLINE int classify(Plane plane, int row, int column) const {
    if (column >= columns()) return 0;
    int bits = column + C::kColumns > columns() ? Mask::kMasked : 0;
    if constexpr (!C::kMasked) return bits | Mask::kKept;
#pragma unroll
    for (int down = 0; down < kTileRows; down += kGranule) {
#pragma unroll
      for (int across = 0; across < C::kColumns; across += kGranule) {
        const int i = least(row + down, rows() - 1) / kGranule, j = least(column + across, columns() - 1) / kGranule;
        bits |= *(C::kTransposed ? mask.table.at(plane, j, i) : mask.table.at(plane, i, j));
      }
    }
    const bool knows_dense = !C::kForward || extents.repeats;
    const bool dense =
        knows_dense && (C::kTransposed ? is_dense(plane, column, C::kColumns) : is_dense(plane, row, kTileRows));
    return dense ? bits | Mask::kKept : bits;
  }

  // A whole warp calls this, and each lane looks at one block. It calls `visit` for all but the tile's last block, and
  // returns that. A tile with nothing kept still has one block.
  JC_INLINE Block scan(const WorkTile& tile, int lane, auto visit) const {
    Block pending{0, tile.plane.group, true, false};
    bool found = false;
    for (Plane plane = tile.plane; plane.group < tile.plane.group + extents.tile_groups; ++plane.group) {
      for (int first = 0; first < columns(); first += 32 * C::kColumns) {
        const int bits = classify(plane, tile.row, first + lane * C::kColumns);
        const unsigned partial = __ballot_sync(~0u, bits & Mask::kMasked);
#pragma unroll 1
        for (unsigned kept = __ballot_sync(~0u, bits & Mask::kKept); kept; kept &= kept - 1, found = true) {
          if (found) visit(pending);
          const int next = __ffs(kept) - 1;
          pending = {first + next * C::kColumns, plane.group, int(partial >> next & 1), false};
        }
      }
    }
    pending.is_last = true;
    return pending;
  }
};

}  // namespace jc::attention
