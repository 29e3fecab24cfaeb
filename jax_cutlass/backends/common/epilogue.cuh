// Runs a generated function over a warp's accumulators, slice by slice, between ports that the threads serve.
#pragma once

#include "backends/common/loads.cuh"
#include "backends/common/reductions.cuh"
#include "backends/common/scattered.cuh"

namespace jc {

// One slice of the widest items that are staged. The results take turns with it.
constexpr int kDirectStagingBytes = 16 * 32 * 4;

template <class C, class Function, class... Ports>
struct DirectEpilogue : Ports... {
  using S = Slices<C>;

  const Function& function;
  const Warp warp;
  Tile tile;

  // `origin` is the warp's first row and column.
  JC_INLINE void begin(const Tile& origin) {
    tile = origin;
    (Ports::begin(warp, tile), ...);
  }

  JC_INLINE void run(const typename S::Accumulators& acc) {
#pragma unroll(C::kUnrolled ? S::kCount : 1)
    for (int slice = 0; slice < S::kCount; ++slice) {
      typename Function::Values values[S::kPerThread];
      S::as_constant(slice, [&](int slice) {
        (Ports::read(warp, tile, slice, nullptr, values), ...);
        S::take(acc, slice, warp.lane, values);
      });
#pragma unroll
      for (auto& element : values) function(element);
      __syncwarp();  // a result may overwrite an input that another lane reads
      S::as_constant(slice, [&](int slice) {
        (Ports::write(warp, tile, slice, values), ...);
        (send<Ports>(slice), ...);
      });
    }
  }

  template <class P>
  JC_INLINE void send(int slice) {
    if constexpr (P::kStaged) {
      P::stage(warp, slice, warp.staging);
      __syncwarp();
      P::send(warp, tile, slice, warp.staging);
      __syncwarp();
    }
  }
};

}  // namespace jc
