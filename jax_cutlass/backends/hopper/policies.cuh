// Chooses the parts of a Hopper kernel from its constants. A new loader, tile scheduler or main loop is a struct with
// the interface of the last one in its list, and a line here.
#pragma once

#include "backends/hopper/loaders/gather.cuh"
#include "backends/hopper/loaders/quantized.cuh"
#include "backends/hopper/mainloops/swap_ab.cuh"
#include "backends/hopper/schedulers.cuh"

namespace jc::hopper {

template <class C>
struct Policies {
  // clang-format off
  using Scheduler = FirstOf<When<C::kMGrouped || C::kKGrouped, DynamicScheduler<C>>,
                            When<C::kHasTileList, TileListScheduler<C>>,
                            When<C::kPhased, PhasedScheduler<C>>,
                            DenseScheduler<C>>;

  using KIterator = FirstOf<When<C::kKGrouped, GroupedK<C>>,
                            When<kSumsTaps<C>, TapK<C>>,
                            LinearK<C>>;

  using LoaderA = FirstOf<When<C::kPacksTaps, GatherLoaderA<C>>,
                          When<kSumsTaps<C>, Im2colLoaderA<C>>,
                          When<(C::kSpatialAxes > 0), WgradLoaderA<C>>,
                          TiledLoaderA<C>>;

  using LoaderB = FirstOf<When<C::kDequantizes, QuantizedLoaderB<C>>,
                          TiledLoaderB<C>>;

  using A = typename LoaderA::Layout;
  using B = typename LoaderB::Layout;
  using MainLoop = FirstOf<When<C::kWarpwise, WarpwiseLoop<C, A, B>>,
                           When<C::kComplex, ComplexLoop<C, A, B>>,
                           When<C::kSwapAB, SwapABLoop<C, A, B>>,
                           When<C::kPromotes, PromotedLoop<C, A, B>>,
                           StraightLoop<C, A, B>>;
  // clang-format on
};

}  // namespace jc::hopper
