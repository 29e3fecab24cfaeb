// Runs a generated function over a warp's accumulators, subtile by subtile, between loads and stores by the threads.
#pragma once

#include "backends/common/loads.cuh"
#include "backends/common/reductions.cuh"
#include "backends/common/segments.cuh"
#include "backends/common/stores.cuh"

namespace jc {

// One subtile of the widest items that are staged. The results take turns with it.
constexpr int kDirectStagingBytes = 16 * 32 * 4;

template <class C, class Function, class... Ops>
struct DirectEpilogue : Ops... {
  using S = Subtiles<C>;

  const Function& function;
  const Warp warp;
  Tile tile;

  // `origin` is the warp's first row and column.
  JC_INLINE void begin(const Tile& origin) {
    tile = origin;
    (Ops::begin(warp, tile), ...);
  }

  JC_INLINE void run(const typename S::Accumulators& acc) {
    Segments<C, Function> segments;
    if constexpr (kHasSegments<C>) segments.reduce(warp, tile, function, acc, static_cast<Ops&>(*this)...);
#pragma unroll(C::kUnrolled ? S::kCount : 1)
    for (int subtile = 0; subtile < S::kCount; ++subtile) {
      typename Function::Values values[S::kPerThread];
      S::as_constant(subtile, [&](int subtile) {
        (Ops::read(warp, tile, subtile, nullptr, values), ...);
        S::take(acc, subtile, warp.lane, values);
        if constexpr (kHasSegments<C>) segments.give(acc, subtile, values);
      });
#pragma unroll
      for (auto& element : values) function(element);
      __syncwarp();  // a result may overwrite an input that another lane reads
      S::as_constant(subtile, [&](int subtile) {
        (Ops::write(warp, tile, subtile, values), ...);
        (send<Ops>(subtile), ...);
      });
    }
  }

  template <class P>
  JC_INLINE void send(int subtile) {
    if constexpr (P::kStaged) {
      P::stage(warp, subtile, warp.staging);
      __syncwarp();
      P::send(warp, tile, subtile, warp.staging);
      __syncwarp();
    }
  }
};

}  // namespace jc
