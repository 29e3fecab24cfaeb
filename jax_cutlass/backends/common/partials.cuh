// Split-K and stream-K. Each work tile of a tile leaves its sums in a workspace, and a second kernel adds them in a
// fixed order and runs the epilogue. No block waits for another, and nothing is read that was not written.
#pragma once

#include "backends/common/epilogue.cuh"

namespace jc {

// A slot has the subtiles of one tile. A subtile has kQuads quads for each lane, as that lane holds them.
template <class C>
struct Partials {
  using S = Subtiles<C>;
  using Quad = Vector<typename C::Sum, 4>;
  static constexpr int kQuads = 4 * C::kHalves;
  Quad* quads;

  static JC_INLINE int subtiles_across(const Extents& extents) { return extents.tile_width / 32; }
  static JC_INLINE int subtiles(const Extents& extents) {
    return ceil_div(extents.tile_height, 16) * subtiles_across(extents);
  }

  // Lets the kernel that adds the partial sums start early. A stream-K launch whose tiles fill whole waves has no
  // spans, and then that kernel does not follow.
  static JC_INLINE void start_reduction(const Extents& extents) {
    if (C::kSplitK && extents.spans > 0) start_own_successor<C::kOverlaps>();
  }

  // `origin` is the warp's first row and column. What lies outside the matrix is left out.
  JC_INLINE void store(const Extents& extents, int slot, const Tile& origin, int lane, const auto& acc) const {
    const int first = unsigned(origin.row) % extents.tile_height / 16 * subtiles_across(extents) +
                      unsigned(origin.column) % extents.tile_width / 32;
    Quad* own = quads + (int64_t(slot) * subtiles(extents) + first) * (kQuads * 32) + lane;
#pragma unroll
    for (int subtile = 0; subtile < S::kCount; ++subtile) {
      struct {
        typename C::Sum acc0, acc1;
      } values[S::kPerThread];
      S::take(acc, subtile, lane, values);
      Quad* to = own + (S::top(subtile) / 16 * subtiles_across(extents) + S::left(subtile) / 32) * (kQuads * 32);
      if (origin.row + S::top(subtile) + lane / 4 < extents.m && origin.column + S::left(subtile) < extents.n) {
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

// A block finishes one subtile. Each team of 128 threads adds some of its slots, and the first warp adds the teams'.
template <class C>
struct SplitKReduction {
  using P = Partials<C>;
  using Quad = typename P::Quad;
  static constexpr int kAhead = C::kAheadBytes / sizeof(Quad) / C::kHalves;  // slots whose loads are in flight

  static JC_INLINE void add(Quad& total, const Quad& part) {
#pragma unroll
    for (int i = 0; i < 4; ++i) total.items[i] = total.items[i] + part.items[i];
  }

  template <class Function, class... Ops>
  static JC_INLINE void run(const Extents& extents, P partials, const Function& function, Ops... ops) {
    __shared__ Quad totals[C::kMaxTeams][P::kQuads * 32];
    __shared__ __align__(16) char staging[kDirectStagingBytes];
    const unsigned subtiles = P::subtiles(extents), subtile = blockIdx.x % subtiles;
    const unsigned index = extents.whole_tiles + blockIdx.x / subtiles;
    const int lane = threadIdx.x % 32, member = threadIdx.x % 128, team = threadIdx.x / 128, teams = blockDim.x / 128;
    Tile tile = locate<C::kBatched>(extents, index);
    tile.row = tile.row * extents.tile_height + subtile / P::subtiles_across(extents) * 16;
    tile.column = tile.column * extents.tile_width + subtile % P::subtiles_across(extents) * 32;
    int first, count;
    Spans{extents}.slots(index, first, count);
    await_predecessor<C::kOverlaps>();
    if (tile.row >= extents.m || tile.column >= extents.n) return;

    Extents rows = extents;  // a tile may have fewer than a subtile
    rows.m = least(extents.m, tile.row + C::kPartRows);
    DirectEpilogue<C, Function, Ops...> epilogue{ops..., function, {rows, staging, lane}};
    if (threadIdx.x < 32) epilogue.begin(tile);
    if (tile.row + lane / 4 >= rows.m) count = 0;
    const int64_t pitch = subtiles * (P::kQuads * 32);
    const Quad* own = partials.quads + first * pitch + subtile * (P::kQuads * 32) + member;
    Quad sums[C::kHalves] = {};
#pragma unroll 1
    for (int slot = team; slot < count; slot += kAhead * teams) {
      Quad parts[kAhead][C::kHalves] = {};
#pragma unroll
      for (int i = 0; i < kAhead * C::kHalves; ++i) {
        const int each = slot + i / C::kHalves * teams;
        if (each < count) parts[i / C::kHalves][i % C::kHalves] = own[each * pitch + i % C::kHalves * 128];
      }
#pragma unroll
      for (int i = 0; i < kAhead * C::kHalves; ++i) add(sums[i % C::kHalves], parts[i / C::kHalves][i % C::kHalves]);
    }
#pragma unroll
    for (int half = 0; half < C::kHalves; ++half) totals[team][half * 128 + member] = sums[half];
    __syncthreads();
    if (threadIdx.x >= 32) return;

    Quad quads[P::kQuads] = {};
#pragma unroll 1
    for (int each = 0; each < teams; ++each)
#pragma unroll
      for (int quad = 0; quad < P::kQuads; ++quad) add(quads[quad], totals[each][quad * 32 + lane]);
    typename Subtiles<C>::Accumulators acc;
#pragma unroll
    for (int i = 0; i < P::kQuads * 4; ++i) acc[0][i] = quads[i / 4].items[i % 4];
    epilogue.run(acc);
  }
};

}  // namespace jc
