// Runs a generated function over a warp's accumulators, slice by slice, between its ports.
#pragma once

#include "kernels/hopper/pipeline.cuh"
#include "kernels/hopper/ports.cuh"

namespace jc::hopper {

// A warp's staging memory is kLoadBuffers buffers for inputs, then kStoreBuffers for results.
//
// With kDeferStores the results stay in registers, and leave one slice at a time during the next tile's
// main loop. That hides the stores of a cooperative kernel, whose tensor cores would idle meanwhile.
template <class C, class Function, class... Ports>
struct Epilogue : Ports... {
  using S = Slices<C>;
  static constexpr int kLoadBytes = (Ports::kLoadBytes + ...);

  const Function& function;
  const Warp warp;
  Tile tile, held_tile;
  int unsent = 0;  // slices of held_tile
  int store_buffer = 0;
  Cursor<most(C::kLoadBuffers, 1)> loading;

  // `origin` is the warp's first row and the tile's first column.
  JC_INLINE void begin(const Tile& origin) {
    tile = origin;
    if constexpr (kLoadBytes > 0) {
      auto ahead = loading;
#pragma unroll
      for (int slice = 0; slice < least(C::kLoadBuffers, S::kCount); ++slice, ahead.advance())
        request(slice, ahead.slot);
    }
    (Ports::begin(warp, tile), ...);
  }

  template <class Accumulators>
  JC_INLINE void run(const Accumulators& acc) {
    store_all();
#pragma unroll
    for (int slice = 0; slice < S::kCount; ++slice) {
      typename Function::Values values[S::kPerThread];
      if constexpr (kLoadBytes > 0) warp.loaded[loading.slot].wait(loading.phase);
      (Ports::read(warp, tile, slice, load_buffer(loading.slot), values), ...);
#pragma unroll
      for (int e = 0; e < S::kPerThread; ++e) {
        values[e].acc0 = acc[S::block(slice)][S::left(slice) / 2 + e];
        function(values[e]);
      }
      (Ports::write(warp, tile, slice, values), ...);
      if constexpr (kLoadBytes > 0) {
        cutlass::arch::fence_view_async_shared();  // the reads are over before TMA refills the buffer
        __syncwarp();
        if (slice + C::kLoadBuffers < S::kCount) request(slice + C::kLoadBuffers, loading.slot);
        loading.advance();
      }
      if constexpr (!C::kDeferStores) store_slice(tile, slice);
    }
    if constexpr (C::kDeferStores) held_tile = tile, unsent = S::kCount;
  }

  JC_INLINE void store_some() {
    if constexpr (C::kDeferStores) {
      if (unsent == 0) return;
      const int next = S::kCount - unsent--;
      char* buffer = claim_buffer();
#pragma unroll  // registers take only constant indices
      for (int slice = 0; slice < S::kCount; ++slice)
        if (slice == next) (Ports::stage(warp, slice, buffer), ...);
      send(held_tile, next, buffer);
    }
  }

  // Shared memory must outlive the stores that read it.
  JC_INLINE void close() {
    store_all();
    if (warp.lane == 0) cute::tma_store_wait<0>();
    __syncwarp();
  }

  JC_INLINE char* load_buffer(int index) const { return warp.staging + index * C::kLoadBufferBytes; }

  JC_INLINE void request(int slice, int index) {
    if (warp.lane != 0) return;
    warp.loaded[index].arrive_and_expect_tx(kLoadBytes);
    (Ports::request(tile, slice, load_buffer(index), warp.loaded[index]), ...);
  }

  JC_INLINE void store_all() {
    if constexpr (C::kDeferStores) {
#pragma unroll 1
      while (unsent > 0) store_some();
    }
  }

  JC_INLINE void store_slice(const Tile& origin, int slice) {
    char* buffer = claim_buffer();
    (Ports::stage(warp, slice, buffer), ...);
    send(origin, slice, buffer);
  }

  JC_INLINE char* claim_buffer() {
    if (++store_buffer == C::kStoreBuffers) store_buffer = 0;
    if (warp.lane == 0) cute::tma_store_wait<C::kStoreBuffers - 1>();
    __syncwarp();
    return load_buffer(C::kLoadBuffers) + store_buffer * C::kStoreBufferBytes;
  }

  JC_INLINE void send(const Tile& origin, int slice, char* buffer) {
    cute::tma_store_fence();
    __syncwarp();
    (Ports::send(warp, origin, slice, buffer), ...);
    if (warp.lane == 0) cute::tma_store_arrive();
  }
};

}  // namespace jc::hopper
