// The list of work tiles of a grouped product, whose tiles arithmetic cannot find. TileListBuilder writes the list on
// the device from ragged group sizes, and the host writes it for members of static shapes.
#pragma once

#include "backends/common/view.cuh"

namespace jc {

struct ListedTile {
  static constexpr int kUnused = 0, kEnd = -1;  // values of `steps` that mark a gap and the list's end

  Tile tile;        // a cluster's tile, in elements. Its first outer coordinate is its group or its member.
  int first, last;  // the range of K that is summed. An empty sum takes one step over zeros.
  int steps;

  // A ragged product's list is followed by the count of tiles that hopper/schedulers.cuh has handed out.
  static JC_INLINE int* claims(const ListedTile* list, const Extents& extents) {
    return reinterpret_cast<int*>(const_cast<ListedTile*>(list) + extents.items);
  }
};

// A small kernel ahead of the one that multiplies lists the tiles of a ragged product, and the host passes it this.
// The ragged axis is cut into runs: any rows ahead of the first group, the groups, and the rows that are left.
// A negative size counts as 0, and a run stops at the axis's end.
struct Groups {
  int64_t strides[kOuterRank - 1];  // of the sizes, along the outer coordinates after the group's
  int lead;                         // 1 if the first size is of rows in no group
  int step;                         // how many terms one takes
};

// A block lists one run of one batch entry. Each entry has a part of the list that is long enough for any sizes.
template <class C>
struct TileListBuilder {
  struct Run {
    unsigned start, end;
    unsigned tile_rows;  // of all the runs before it
  };

  // Each lane takes some neighbours among the earlier runs. Sums stop at `total`, so they cannot overflow.
  static JC_INLINE Run find(const int* sizes, int count, int run, unsigned total, unsigned height) {
    const auto after = [&](unsigned start, int index) {
      return min(start + (index < count ? unsigned(most(sizes[index], 0)) : total), total);
    };
    const int lane = threadIdx.x % 32, share = ceil_div(run, 32);
    const int first = least(lane * share, run), last = least(first + share, run);
    unsigned end = 0, tile_rows = 0;
    for (int index = first; index < last; ++index) end = after(end, index);
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const unsigned earlier = __shfl_up_sync(~0u, end, distance);
      if (lane >= distance) end = min(end + earlier, total);
    }
    if constexpr (C::kMGrouped) {
      unsigned at = __shfl_up_sync(~0u, end, 1) * (lane > 0);
      for (int index = first; index < last; ++index) {
        const unsigned next = after(at, index);
        tile_rows += (next - at + height - 1) / height, at = next;
      }
    }
    const unsigned start = shuffle(end, 31);
    return {start, after(start, run), __reduce_add_sync(~0u, tile_rows)};
  }

  static JC_INLINE void run(const Extents& extents, const int* sizes, const Groups& groups, ListedTile* list) {
    const int count = extents.batch[0], runs = C::kMGrouped ? groups.lead + count + 1 : count;
    const int entry = blockIdx.x / runs, group = int(blockIdx.x % runs) - C::kMGrouped * groups.lead;
    const int z1 = entry % extents.batch[1], z2 = entry / extents.batch[1];
    const int entries = extents.batch[1] * extents.batch[2], length = extents.items / entries;
    await_predecessor<C::kOverlaps>();
    start_own_successor<C::kOverlaps>();  // the kernel that multiplies always follows
    if (blockIdx.x == 0 && threadIdx.x == 0) *ListedTile::claims(list, extents) = 0;
    const Run run = find(sizes + z1 * groups.strides[0] + z2 * groups.strides[1], groups.lead + count,
                         groups.lead + group, C::kMGrouped ? extents.m : extents.k, extents.tile_height);

    // Rows in no group get the group after the last, and terms beyond the end of K.
    const bool grouped = group >= 0 && group < count;
    ListedTile listed{{0, 0, {grouped ? group : count, z1, z2}, extents.m, extents.n}};
    Extents own = extents;
    int top = 0, before = group * extents.tile_rows * extents.tile_columns;
    if constexpr (C::kMGrouped) {
      top = run.start, listed.tile.m = run.end, before = run.tile_rows * extents.tile_columns;
      listed.first = grouped ? 0 : extents.steps * groups.step, listed.last = extents.k;
      own.tile_rows = (run.end - run.start + extents.tile_height - 1) / extents.tile_height;
      // A narrow last band would read the group's whole weight once more.
      if (own.bands_of_rows)
        own.raster_swizzle =
            ceil_div(own.tile_rows, most((own.tile_rows + own.raster_swizzle / 2) / own.raster_swizzle, 1));
    } else {
      listed.first = run.start, listed.last = run.end;
    }
    listed.steps = most(ceil_div(listed.last - listed.first, groups.step), 1);

    list += int64_t(entry) * length + before;
    const int tiles = own.tile_rows * own.tile_columns;
    for (int index = threadIdx.x; index < tiles; index += blockDim.x) {
      const Tile place = locate<false>(own, index);
      listed.tile.row = top + place.row * extents.tile_height, listed.tile.column = place.column * extents.tile_width;
      list[index] = listed;
    }
    if (group == count)
      for (int index = tiles + threadIdx.x; index < length - before; index += blockDim.x)
        list[index].steps = entry == entries - 1 ? ListedTile::kEnd : ListedTile::kUnused;
  }
};

}  // namespace jc
