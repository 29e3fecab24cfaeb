// The tile scheduler of a symmetric product, which visits the lower triangle. mirror.cuh writes the upper one.
#pragma once

#include "backends/hopper/policies.cuh"
#include "variants/symmetric/cuda/mirror.cuh"
#include "variants/symmetric/cuda/triangle.cuh"

namespace jc::hopper {

template <class C>
struct TriangleScheduler : DenseScheduler<C> {
  static_assert(!C::kSplitK && C::kClusterK == 1 && C::kHalves == 1 && !C::kSwapAB);
  using DenseScheduler<C>::DenseScheduler;

  JC_INLINE Tile tile(const WorkTile& work) const {
    constexpr int kHeight = C::kTileM * C::kClusterM, kWidth = C::kTileN * C::kClusterN;
    Tile tile = locate_in_triangle<C::kBatched, kHeight, kWidth>(this->block.extents, work.tile);
    tile.row = tile.row * kHeight + this->block.rank_m() * C::kTileM;
    tile.column = tile.column * kWidth + this->block.rank_n() * C::kTileN;
    return tile;
  }
};

template <class C>
struct OwnPolicies : Policies<C> {
  using Scheduler = TriangleScheduler<C>;
};

}  // namespace jc::hopper
