// The stores of an epilogue's full-size results.
#pragma once

#include "backends/common/epilogue_op.cuh"

namespace jc {

// A full-size result on its way to shared memory, `Offset` bytes into each store buffer.
template <class C, class F, int Offset>
struct StagedStore : EpilogueOp<F> {
  using S = Subtiles<C>;
  using Staged = StagedBox<C, F>;
  static constexpr bool kStaged = true;
  uint32_t held[S::kCount][Staged::kWords];

  JC_INLINE void write(const Warp&, const Tile&, int subtile, const auto& values) {
#pragma unroll
    for (int w = 0; w < Staged::kWords; ++w) {
      if constexpr (Staged::kItem == 4)
        held[subtile][w] = F::encode(values[w]);
      else
        held[subtile][w] = F::pack(values[2 * w], values[2 * w + 1]);
    }
  }

  JC_INLINE void stage(const Warp& warp, int subtile, char* buffer) {
    Staged{buffer + Offset}.put(held[subtile], subtile, warp.lane);
  }
};

// A result whose rows start and end at multiples of 16 bytes.
template <class C, class F, int Offset>
struct VectorStore : StagedStore<C, F, Offset> {
  using S = Subtiles<C>;
  static constexpr int kItems = 16 / sizeof(typename F::Bits), kLanes = C::kBoxN / kItems;  // along a row
  ResultView<C, typename F::Bits> destination;

  JC_INLINE void send(const Warp& warp, const Tile& tile, int box, char* buffer) {
    const int top = tile.row + S::top(box * S::kPerBox), left = tile.column + S::left(box * S::kPerBox);
    const int column = warp.lane % kLanes * kItems;
    const auto view = destination.of(tile);
    auto* to = view.at(top, left + column, tile.outer);
#pragma unroll
    for (int first = 0; first < 16; first += 32 / kLanes) {
      const int row = first + warp.lane / kLanes;
      const uint4 items = StagedBox<C, F>{buffer + Offset}.template at<uint4>(row, column);
      if (top + row < S::row_end(warp, tile) && left + column < S::column_end(warp, tile))
        *reinterpret_cast<uint4*>(to + row * view.strides.row) = items;
    }
  }
};

// A result with any strides: the warp writes it a row at a time.
template <class C, class F, int Offset>
struct DirectStore : StagedStore<C, F, Offset> {
  using S = Subtiles<C>;
  ResultView<C, typename F::Bits> destination;

  JC_INLINE void send(const Warp& warp, const Tile& tile, int box, char* buffer) {
    const int top = tile.row + S::top(box * S::kPerBox), left = tile.column + S::left(box * S::kPerBox) + warp.lane;
    const StagedBox<C, F> staged{buffer + Offset};
    const auto view = destination.of(tile);
    auto* to = view.at(top, left, tile.outer);
    const int rows = S::row_end(warp, tile) - top, columns = S::column_end(warp, tile) - left;
#pragma unroll 1
    for (int first = 0; first < least(rows, 16); first += 8) {
      typename F::Bits items[8][S::kPerBox];  // all read first, so that no store waits for its load
#pragma unroll
      for (int row = 0; row < 8; ++row)
#pragma unroll
        for (int part = 0; part < S::kPerBox; ++part) items[row][part] = staged.at(first + row, warp.lane + part * 32);
#pragma unroll
      for (int row = 0; row < 8; ++row, to += view.strides.row)
#pragma unroll
        for (int part = 0; part < S::kPerBox; ++part)
          if (first + row < rows && part * 32 < columns) to[part * 32 * view.strides.column] = items[row][part];
    }
  }
};

// A result of more than 32 bits. A thread's own elements fill whole sectors, so nothing is staged.
template <class C, class F>
struct WideStore : EpilogueOp<F> {
  using S = Subtiles<C>;
  ResultView<C, typename F::Bits> destination;

  JC_INLINE void write(const Warp& warp, const Tile& tile, int subtile, const auto& values) {
    const int top = tile.row + S::top(subtile) + S::row(0, warp.lane);
    const int left = tile.column + S::left(subtile) + S::column(0, warp.lane);
    const auto view = destination.of(tile);
    auto* first = view.at(top, left, tile.outer);
#pragma unroll
    for (int e = 0; e < S::kPerThread; ++e) {
      const int down = S::row(e, 0), along = S::column(e, 0);
      if (top + down < S::row_end(warp, tile) && left + along < S::column_end(warp, tile))
        first[down * view.strides.row + along * view.strides.column] = F::encode(values[e]);
    }
  }
};

}  // namespace jc
