// The epilogue of a Hopper kernel, whose matrices TMA moves while the warp computes.
#pragma once

#include "backends/common/epilogue.cuh"
#include "backends/hopper/pipeline.cuh"

namespace jc::hopper {

// Returns where one of a warp's boxes lies in the array of `map`.
template <class C>
JC_INLINE Box<C::kBatched> box_of(const TensorMap& map, const Tile& tile, int box) {
  using S = Subtiles<C>;
  return {map, tile.column + S::left(box * S::kPerBox), tile.row + S::top(box * S::kPerBox), tile.outer};
}

// An epilogue input that TMA loads. Its box lies `Offset` bytes into each load buffer.
template <class C, class F, int Offset>
struct TmaLoad : EpilogueOp<F> {
  static constexpr int kLoadBytes = StagedBox<C, F>::kBytes;
  const TensorMap& map;

  JC_INLINE void request(const Tile& tile, int box, char* buffer, FullBarrier& done) {
    box_of<C>(map, tile, box).load(buffer + Offset, done);
  }

  JC_INLINE void read(const Warp& warp, const Tile&, int subtile, char* buffer, auto& values) {
    StagedBox<C, F>{buffer + Offset}.get(values, subtile, warp.lane);
  }
};

// A result that TMA stores.
template <class C, class F, int Offset>
struct TmaStore : StagedStore<C, F, Offset> {
  const TensorMap& map;

  JC_INLINE void send(const Warp& warp, const Tile& tile, int box, char* buffer) {
    if (warp.lane == 0) box_of<C>(map, tile, box).store(buffer + Offset);
  }
};

// TMA knows nothing of where a group's rows end, so the warp itself writes a box that reaches beyond them.
template <class C, class F, int Offset>
struct ClippedTmaStore : VectorStore<C, F, Offset> {
  const TensorMap& map;

  JC_INLINE void send(const Warp& warp, const Tile& tile, int box, char* buffer) {
    const int rows = tile.m - box_of<C>(map, tile, box).y;
    if (rows >= 16 && warp.lane == 0) box_of<C>(map, tile, box).store(buffer + Offset);
    if (rows > 0 && rows < 16) VectorStore<C, F, Offset>::send(warp, tile, box, buffer);
  }
};

// A warp's staging memory is kLoadBuffers buffers for inputs, then kStoreBuffers for results.
//
// With kDeferStores the results stay in registers, and leave one box at a time during the next tile's
// main loop. That hides the stores of a cooperative kernel, whose tensor cores would idle meanwhile.
template <class C, class Function, class... Ops>
struct Epilogue : Ops... {
  using S = Subtiles<C>;
  static constexpr int kLoadBytes = (Ops::kLoadBytes + ... + 0);

  const Function& function;
  const Warp warp;
  FullBarrier* const loaded;  // one for each load buffer
  Tile tile, held_tile;
  int unsent = 0;  // boxes of held_tile
  int storing = 0;
  Cursor<most(C::kLoadBuffers, 1)> loading;

  // `origin` is the warp's first row and the tile's first column.
  JC_INLINE void begin(const Tile& origin) {
    tile = origin;
    if constexpr (kLoadBytes > 0) {
      auto ahead = loading;
#pragma unroll
      for (int box = 0; box < least(C::kLoadBuffers, S::kBoxes); ++box, ahead.advance()) request(box, ahead.slot);
    }
    (Ops::begin(warp, tile), ...);
  }

  // A long function has one copy in a loop, or compiling would take minutes and the code overflow its cache.
  JC_INLINE void run(const auto& acc) {
    store_all();
    Segments<C, Function> segments;
    if constexpr (kHasSegments<C>) segments.reduce(warp, tile, function, acc, static_cast<Ops&>(*this)...);
#pragma unroll(C::kUnrolled ? S::kCount : 1)
    for (int subtile = 0; subtile < S::kCount; ++subtile) {
      typename Function::Values values[S::kPerThread];
      if (kLoadBytes > 0 && S::place(subtile) == 0) loaded[loading.slot].wait(loading.phase);
      S::as_constant(subtile, [&](int subtile) {
        (Ops::read(warp, tile, subtile, load_buffer(loading.slot), values), ...);
        S::take(acc, subtile, warp.lane, values);
        if constexpr (kHasSegments<C>) segments.give(acc, subtile, values);
      });
      // Asking early means holding all of a subtile's inputs at once. The first subtile frees the registers for that.
      const bool early = C::kUnrolled && subtile > 0;
      if (early) refill(subtile);
#pragma unroll
      for (auto& element : values) function(element);
      S::as_constant(subtile, [&](int subtile) {
        (Ops::write(warp, tile, subtile, values), ...);
        if (!early) refill(subtile);
        if constexpr (!C::kDeferStores && C::kStoreBufferBytes > 0) {
          if (S::place(subtile) == 0) claim_buffer();
          (Ops::stage(warp, subtile, store_buffer()), ...);
          if (S::place(subtile) == S::kPerBox - 1) send(tile, S::box(subtile));
        }
      });
    }
    if constexpr (C::kDeferStores) held_tile = tile, unsent = S::kBoxes;
  }

  JC_INLINE void store_some() {
    if constexpr (C::kDeferStores) {
      if (unsent == 0) return;
      const int box = S::kBoxes - unsent--;
      claim_buffer();
#pragma unroll
      for (int subtile = 0; subtile < S::kCount; ++subtile)
        if (S::box(subtile) == box) (Ops::stage(warp, subtile, store_buffer()), ...);
      send(held_tile, box);
    }
  }

  // Shared memory must outlive the stores that read it.
  JC_INLINE void close() {
    store_all();
    if (warp.lane == 0) cute::tma_store_wait<0>();
    __syncwarp();
  }

  JC_INLINE char* load_buffer(int index) const { return warp.staging + index * C::kLoadBufferBytes; }

  JC_INLINE char* store_buffer() const { return load_buffer(C::kLoadBuffers) + storing * C::kStoreBufferBytes; }

  JC_INLINE void request(int box, int index) {
    if (warp.lane != 0) return;
    loaded[index].arrive_and_expect_tx(kLoadBytes);
    (Ops::request(tile, box, load_buffer(index), loaded[index]), ...);
  }

  // Hands on the buffer that `subtile` was read from, if that was the last of its box.
  JC_INLINE void refill(int subtile) {
    if (kLoadBytes == 0 || S::place(subtile) != S::kPerBox - 1) return;
    cutlass::arch::fence_view_async_shared();  // the reads are over before TMA writes
    __syncwarp();
    if (S::box(subtile) + C::kLoadBuffers < S::kBoxes) request(S::box(subtile) + C::kLoadBuffers, loading.slot);
    loading.advance();
  }

  JC_INLINE void store_all() {
#pragma unroll 1
    while (C::kDeferStores && unsent > 0) store_some();
  }

  // Moves on to the next store buffer, and waits until TMA has read what that held.
  JC_INLINE void claim_buffer() {
    if (++storing == C::kStoreBuffers) storing = 0;
    if (warp.lane == 0) cute::tma_store_wait<C::kStoreBuffers - 1>();
    __syncwarp();
  }

  JC_INLINE void send(const Tile& origin, int box) {
    cute::tma_store_fence();  // each lane's writes to the buffer are visible before TMA reads it
    __syncwarp();
    (Ops::send(warp, origin, box, store_buffer()), ...);
    if (warp.lane == 0) cute::tma_store_arrive();
  }
};

}  // namespace jc::hopper
