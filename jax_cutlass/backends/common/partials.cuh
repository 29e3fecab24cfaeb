// Split-K and stream-K. Each segment of a tile leaves its sums in a workspace, and a second kernel adds them in a
// fixed order and runs the epilogue. No block waits for another, and nothing is read that was not written.
#pragma once

#include "backends/common/epilogue.cuh"

namespace jc {

// A slot has the slices of one tile. A slice has kQuads quads for each lane, as that lane holds them.
template <class C>
struct Partials {
  using S = Slices<C>;
  using Quad = Vector<typename C::Sum, 4>;
  static constexpr int kQuads = 4 * C::kSides;
  Quad* quads;

  static JC_INLINE int slices_across(const Extents& extents) { return extents.tile_width / 32; }
  static JC_INLINE int slices(const Extents& extents) {
    return ceil_div(extents.tile_height, 16) * slices_across(extents);
  }

  // Lets the kernel that adds the partial sums start early. A stream-K launch whose tiles fill whole waves has no
  // spans, and then that kernel does not follow.
  static JC_INLINE void start_reduction(const Extents& extents) {
    if (C::kSplits && extents.spans > 0) start_own_successor<C::kOverlaps>();
  }

  // `origin` is the warp's first row and column. What lies outside the matrix is left out.
  JC_INLINE void store(const Extents& extents, int slot, const Tile& origin, int lane, const auto& acc) const {
    const int first = unsigned(origin.row) % extents.tile_height / 16 * slices_across(extents) +
                      unsigned(origin.column) % extents.tile_width / 32;
    Quad* own = quads + (int64_t(slot) * slices(extents) + first) * (kQuads * 32) + lane;
#pragma unroll
    for (int slice = 0; slice < S::kCount; ++slice) {
      struct {
        typename C::Sum acc0, acc1;
      } values[S::kPerThread];
      S::take(acc, slice, lane, values);
      Quad* to = own + (S::top(slice) / 16 * slices_across(extents) + S::left(slice) / 32) * (kQuads * 32);
      if (origin.row + S::top(slice) + lane / 4 < extents.m && origin.column + S::left(slice) < extents.n) {
#pragma unroll
        for (int quad = 0; quad < kQuads; ++quad) {
          Quad sums;
#pragma unroll
          for (int i = 0; i < 4; ++i)
            sums.items[i] = quad < 4 ? values[quad * 4 + i].acc0 : values[quad * 4 - 16 + i].acc1;
          to[quad * 32] = sums;
        }
      }
    }
  }
};

// A block finishes one slice. Each team of 128 threads adds some of its slots, and the first warp adds the teams'.
template <class C>
struct Finish {
  using P = Partials<C>;
  using Quad = typename P::Quad;
  static constexpr int kAhead = C::kAheadBytes / sizeof(Quad) / C::kSides;  // slots whose loads are in flight

  static JC_INLINE void add(Quad& total, const Quad& part) {
#pragma unroll
    for (int i = 0; i < 4; ++i) total.items[i] = total.items[i] + part.items[i];
  }

  template <class Function, class... Ports>
  static JC_INLINE void run(const Extents& extents, P partials, const Function& function, Ports... ports) {
    __shared__ Quad totals[C::kMaxTeams][P::kQuads * 32];
    __shared__ __align__(16) char staging[kDirectStagingBytes];
    const unsigned slices = P::slices(extents), slice = blockIdx.x % slices;
    const unsigned index = extents.whole_tiles + blockIdx.x / slices;
    const int lane = threadIdx.x % 32, member = threadIdx.x % 128, team = threadIdx.x / 128, teams = blockDim.x / 128;
    Tile tile = locate<C::kBatched>(extents, index);
    tile.row = tile.row * extents.tile_height + slice / P::slices_across(extents) * 16;
    tile.column = tile.column * extents.tile_width + slice % P::slices_across(extents) * 32;
    int first, count;
    Spans{extents}.slots(index, first, count);
    await_predecessor<C::kOverlaps>();
    if (tile.row >= extents.m || tile.column >= extents.n) return;

    Extents rows = extents;  // a tile may have fewer than a slice
    rows.m = least(extents.m, tile.row + C::kPartRows);
    DirectEpilogue<C, Function, Ports...> epilogue{ports..., function, {rows, staging, lane}};
    if (threadIdx.x < 32) epilogue.begin(tile);
    if (tile.row + lane / 4 >= rows.m) count = 0;
    const int64_t pitch = slices * (P::kQuads * 32);
    const Quad* own = partials.quads + first * pitch + slice * (P::kQuads * 32) + member;
    Quad sums[C::kSides] = {};
#pragma unroll 1
    for (int slot = team; slot < count; slot += kAhead * teams) {
      Quad parts[kAhead][C::kSides] = {};
#pragma unroll
      for (int i = 0; i < kAhead * C::kSides; ++i) {
        const int each = slot + i / C::kSides * teams;
        if (each < count) parts[i / C::kSides][i % C::kSides] = own[each * pitch + i % C::kSides * 128];
      }
#pragma unroll
      for (int i = 0; i < kAhead * C::kSides; ++i) add(sums[i % C::kSides], parts[i / C::kSides][i % C::kSides]);
    }
#pragma unroll
    for (int side = 0; side < C::kSides; ++side) totals[team][side * 128 + member] = sums[side];
    __syncthreads();
    if (threadIdx.x >= 32) return;

    Quad quads[P::kQuads] = {};
#pragma unroll 1
    for (int each = 0; each < teams; ++each)
#pragma unroll
      for (int quad = 0; quad < P::kQuads; ++quad) add(quads[quad], totals[each][quad * 32 + lane]);
    typename Slices<C>::Accumulators acc;
#pragma unroll
    for (int i = 0; i < P::kQuads * 4; ++i) acc[0][i] = quads[i / 4].items[i % 4];
    epilogue.run(acc);
  }
};

}  // namespace jc
