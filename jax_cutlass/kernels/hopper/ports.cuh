// Ports move one array between global memory and one member of the epilogue function's Values.
#pragma once

#include "kernels/common/view.cuh"
#include "kernels/hopper/slice.cuh"

namespace jc::hopper {

// The hooks that Epilogue calls on every port, in this order. A port hides those that it needs.
// `Member` also makes each port a distinct base class.
template <auto Member>
struct Port {
  static constexpr int kLoadBytes = 0;  // what request() fetches

  // During the main loop, for the whole tile.
  JC_INLINE void begin(const Warp&, const Tile&) {}
  // By one thread, some slices ahead.
  JC_INLINE void request(const Tile&, int slice, char* buffer, FullBarrier&) {}
  // Before and after the function runs on a slice.
  template <class Values>
  JC_INLINE void read(const Warp&, const Tile&, int slice, char* buffer, Values&) {}
  template <class Values>
  JC_INLINE void write(const Warp&, const Tile&, int slice, const Values&) {}
  // From registers to shared memory, and on from there.
  JC_INLINE void stage(const Warp&, int slice, char* buffer) {}
  JC_INLINE void send(const Warp&, const Tile&, int slice, char* buffer) {}
};

// One value for the whole tile.
template <class C, class T, auto Member>
struct ScalarInput : Port<Member> {
  View<typename T::Bits> view;
  uint32_t bits;

  JC_INLINE void begin(const Warp&, const Tile& tile) { bits = *view.at(0, 0, tile.outer); }

  template <class Values>
  JC_INLINE void read(const Warp&, const Tile&, int, char*, Values& values) {
#pragma unroll
    for (auto& element : values) element.*Member = T::decode(bits);
  }
};

// A matrix that TMA can fetch. It lies `Offset` bytes into each load buffer.
template <class C, class T, auto Member, int Offset>
struct MappedInput : Port<Member> {
  using S = Slices<C>;
  using Staged = StagedSlice<C, T>;
  static constexpr int kLoadBytes = Staged::kBytes;
  const TensorMap& map;

  static JC_INLINE Corner<C::kBatched> corner(const Tile& tile, int slice) {
    return {tile.column + S::left(slice), tile.row + S::top(slice), tile.outer};
  }

  // The slices that find no free buffer yet come as far as L2.
  JC_INLINE void begin(const Warp& warp, const Tile& tile) {
    if (warp.lane == 0) {
#pragma unroll 1
      for (int slice = C::kLoadBuffers; slice < S::kCount; ++slice) prefetch_to_l2(map, corner(tile, slice));
    }
  }

  JC_INLINE void request(const Tile& tile, int slice, char* buffer, FullBarrier& done) {
    load(map, corner(tile, slice), buffer + Offset, done);
  }

  template <class Values>
  JC_INLINE void read(const Warp& warp, const Tile&, int, char* buffer, Values& values) {
    uint32_t words[Staged::kWords];
    Staged{buffer + Offset}.get(words, warp.lane);
#pragma unroll
    for (int e = 0; e < S::kPerThread; ++e) values[e].*Member = Staged::unpack(words, e);
  }
};

// A matrix whose strides TMA does not take: each thread reads its own elements.
template <class C, class T, auto Member>
struct DirectInput : Port<Member> {
  using S = Slices<C>;
  View<typename T::Bits> view;

  template <class Values>
  JC_INLINE void read(const Warp& warp, const Tile& tile, int slice, char*, Values& values) {
    const int top = tile.row + S::top(slice) + S::row(0, warp.lane);
    const int left = tile.column + S::left(slice) + S::column(0, warp.lane);
    const auto* first = view.at(top, left, tile.outer);
#pragma unroll
    for (int e = 0; e < S::kPerThread; ++e) {
      const int down = S::row(e, 0), along = S::column(e, 0);
      const bool inside = top + down < warp.extents.m && left + along < warp.extents.n;
      values[e].*Member = T::decode(inside ? first[down * view.strides.row + along * view.strides.column] : 0);
    }
  }
};

// A full-size result on its way to shared memory, `Offset` bytes into each store buffer.
template <class C, class T, auto Member, int Offset>
struct Output : Port<Member> {
  using S = Slices<C>;
  using Staged = StagedSlice<C, T>;
  uint32_t held[S::kCount][Staged::kWords];

  template <class Values>
  JC_INLINE void write(const Warp&, const Tile&, int slice, const Values& values) {
    Staged::pack(held[slice], [&](int e) { return values[e].*Member; });
  }

  JC_INLINE void stage(const Warp& warp, int slice, char* buffer) {
    Staged{buffer + Offset}.put(held[slice], warp.lane);
  }
};

template <class C, class T, auto Member, int Offset>
struct MappedOutput : Output<C, T, Member, Offset> {
  using S = Slices<C>;
  const TensorMap& map;

  JC_INLINE void send(const Warp& warp, const Tile& tile, int slice, char* buffer) {
    const Corner<C::kBatched> corner{tile.column + S::left(slice), tile.row + S::top(slice), tile.outer};
    if (warp.lane == 0) store(map, corner, buffer + Offset);
  }
};

// A result whose strides TMA does not take: the warp writes it a row at a time.
template <class C, class T, auto Member, int Offset>
struct DirectOutput : Output<C, T, Member, Offset> {
  using S = Slices<C>;
  View<typename T::Bits> view;

  JC_INLINE void send(const Warp& warp, const Tile& tile, int slice, char* buffer) {
    const int top = tile.row + S::top(slice), left = tile.column + S::left(slice) + warp.lane;
    const StagedSlice<C, T> staged{buffer + Offset};
    auto* to = view.at(top, left, tile.outer);
    const int rows = warp.extents.m - top, columns = warp.extents.n - left;
#pragma unroll 1
    for (int first = 0; first < least(rows, 16); first += 8) {
      typename T::Bits items[8][C::kSliceN / 32];  // all read first, so that no store waits for its load
#pragma unroll
      for (int row = 0; row < 8; ++row)
#pragma unroll
        for (int part = 0; part < C::kSliceN / 32; ++part)
          items[row][part] = staged.at(first + row, warp.lane + part * 32);
#pragma unroll
      for (int row = 0; row < 8; ++row, to += view.strides.row)
#pragma unroll
        for (int part = 0; part < C::kSliceN / 32; ++part)
          if (first + row < rows && part * 32 < columns) to[part * 32 * view.strides.column] = items[row][part];
    }
  }
};

}  // namespace jc::hopper
