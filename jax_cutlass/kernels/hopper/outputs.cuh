// The ports for full-size results.
#pragma once

#include "kernels/hopper/port.cuh"

namespace jc::hopper {

// A full-size result on its way to shared memory, `Offset` bytes into each store buffer.
template <class C, class F, int Offset>
struct Output : Port<F> {
  using S = Slices<C>;
  using Staged = StagedBox<C, F>;
  uint32_t held[S::kCount][Staged::kWords];

  template <class Values>
  JC_INLINE void write(const Warp&, const Tile&, int slice, const Values& values) {
    Staged::pack(held[slice], values);
  }

  JC_INLINE void stage(const Warp& warp, int slice, char* buffer) {
    Staged{buffer + Offset}.put(held[slice], slice, warp.lane);
  }
};

template <class C, class F, int Offset>
struct MappedOutput : Output<C, F, Offset> {
  using S = Slices<C>;
  const TensorMap& map;

  JC_INLINE void send(const Warp& warp, const Tile& tile, int box, char* buffer) {
    if (warp.lane == 0) store(map, S::corner(tile, box), buffer + Offset);
  }
};

// A result whose strides TMA does not take: the warp writes it a row at a time.
template <class C, class F, int Offset>
struct DirectOutput : Output<C, F, Offset> {
  using S = Slices<C>;
  View<typename F::Bits> view;

  JC_INLINE void send(const Warp& warp, const Tile& tile, int box, char* buffer) {
    const int top = S::corner(tile, box).y, left = S::corner(tile, box).x + warp.lane;
    const StagedBox<C, F> staged{buffer + Offset};
    auto* to = view.at(top, left, tile.outer);
    const int rows = warp.extents.m - top, columns = warp.extents.n - left;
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

}  // namespace jc::hopper
