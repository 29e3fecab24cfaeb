// The loads of the arrays that an epilogue closes over.
#pragma once

#include "backends/common/epilogue_op.cuh"

namespace jc {

// An array with a value for each group gives 0 to the rows that are in none.
template <class C, class Bits>
JC_INLINE Bits load_for_group(const View<Bits>& view, const Warp& warp, const Tile& tile, int column) {
  const bool has_none = C::kMGrouped && view.strides.outer[0] != 0 && tile.outer[0] == warp.extents.batch[0];
  return has_none ? Bits{} : *view.at(0, column, tile.outer);
}

// One value for the whole tile.
template <class C, class F>
struct ScalarLoad : EpilogueOp<F> {
  View<typename F::Bits> view;
  Word<typename F::Bits> bits;

  JC_INLINE void begin(const Warp& warp, const Tile& tile) { bits = load_for_group<C>(view, warp, tile, 0); }

  JC_INLINE void read(const Warp&, const Tile&, int, char*, auto& values) {
#pragma unroll
    for (auto& element : values) F::set(element, bits);
  }
};

// A value for each column. The lanes fetch a tile's values between them, and pass them round for each subtile.
template <class C, class F>
struct RowVectorLoad : EpilogueOp<F> {
  using S = Subtiles<C>;
  View<typename F::Bits> view;
  Word<typename F::Bits> held[ceil_div(S::kColumns, 64)][2];

  JC_INLINE void begin(const Warp& warp, const Tile& tile) {
#pragma unroll
    for (int i = 0; i < ceil_div(S::kColumns, 64) * 2; ++i) {
      const int column = tile.column + i / 2 * 64 + warp.lane * 2 + i % 2;
      held[i / 2][i % 2] = load_for_group<C>(view, warp, tile, least(column, warp.extents.n - 1));
    }
  }

  JC_INLINE void read(const Warp& warp, const Tile&, int subtile, char*, auto& values) {
#pragma unroll
    for (int e = 0; e < S::kPerThread; e += 4) {
      const int left = S::left(subtile) + S::column(e, 0), holder = left % 64 / 2 + warp.lane % 4;
      const auto& pair = held[left / 64];
      Word<typename F::Bits> first, second;
      if constexpr (sizeof(typename F::Bits) < 4)
        first = shuffle(pair[0] | pair[1] << 16, holder), second = first >> 16;
      else
        first = shuffle(pair[0], holder), second = shuffle(pair[1], holder);
#pragma unroll
      for (int i = 0; i < 4; ++i) F::set(values[e + i], i % 2 ? second : first);
    }
  }
};

// A value for each row.
template <class C, class F>
struct ColumnVectorLoad : EpilogueOp<F> {
  using S = Subtiles<C>;
  View<typename F::Bits> view;
  Word<typename F::Bits> held[C::kRowBlocks][2];

  JC_INLINE void begin(const Warp& warp, const Tile& tile) {
#pragma unroll
    for (int i = 0; i < C::kRowBlocks * 2; ++i) {
      const int row = tile.row + i / 2 * C::kBlockPitch + S::row(2 * i, warp.lane);
      held[i / 2][i % 2] = *view.at(least(row, warp.extents.m - 1), 0, tile.outer);
    }
  }

  JC_INLINE void read(const Warp&, const Tile&, int subtile, char*, auto& values) {
#pragma unroll
    for (int e = 0; e < S::kPerThread; ++e) F::set(values[e], held[S::block(subtile)][e / 2 % 2]);
  }
};

// A matrix of which each thread reads its own elements.
template <class C, class F>
struct DirectLoad : EpilogueOp<F> {
  using S = Subtiles<C>;
  View<typename F::Bits> view;

  JC_INLINE void read(const Warp& warp, const Tile& tile, int subtile, char*, auto& values) {
    const int top = tile.row + S::top(subtile) + S::row(0, warp.lane);
    const int left = tile.column + S::left(subtile) + S::column(0, warp.lane);
    const auto* first = view.at(top, left, tile.outer);
#pragma unroll
    for (int e = 0; e < S::kPerThread; ++e) {
      const int down = S::row(e, 0), along = S::column(e, 0);
      const bool inside = top + down < warp.extents.m && left + along < warp.extents.n;
      F::set(values[e], inside ? first[down * view.strides.row + along * view.strides.column] : typename F::Bits{});
    }
  }
};

}  // namespace jc
