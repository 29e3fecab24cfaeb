// Chooses the parts of a multistage kernel from its constants. A new loader, tile scheduler or MMA policy is a struct
// with the interface of the last one in its list, and a line here.
#pragma once

#include "backends/common/tile_schedulers.cuh"
#include "backends/warp/loaders/gather.cuh"
#include "backends/warp/loaders/quantized.cuh"
#include "backends/warp/loaders/skewed.cuh"
#include "backends/warp/mma.cuh"

namespace jc::warp {

template <class C>
struct Policies {
  // clang-format off
  using Scheduler = FirstOf<When<C::kPhased, PhasedScheduler<C>>,
                            DenseScheduler<C>>;

  using KIterator = FirstOf<When<kSumsTaps<C>, TapK<C>>,
                            LinearK<C>>;

  using LoaderA = FirstOf<When<(C::kSpatialAxes > 0), GatherLoader<C>>,
                          TiledLoader<C, C::kTileM, C::kKMajorA, C::kAlignmentA>>;

  using LoaderB = FirstOf<When<C::kDequantizes, QuantizedLoader<C>>,
                          When<C::kSkewed, SkewedLoader<C, C::kTileN / C::kPartsB>>,
                          TiledLoader<C, C::kTileN / C::kPartsB, C::kKMajorB, C::kAlignmentB>>;

  using Mma = FirstOf<When<C::kDequantizes, DequantizingMma<C>>,
                      When<C::kPromotes, PromotedMma<C>>,
                      DirectMma<C>>;
  // clang-format on
};

}  // namespace jc::warp
