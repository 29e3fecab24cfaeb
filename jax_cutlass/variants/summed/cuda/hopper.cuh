// The loaders of a sum of products, whose K is that of each product in turn, rounded up to whole steps.
//
// All pairs of tensor maps have the same boxes, and TMA fills what lies beyond a product's K with zeros. So every stage
// has the same layout and receives the same count of bytes, and the main loop cannot tell the products apart. The
// choice of a map depends on the K coordinate alone, so a work tile of split-K or stream-K may start in any product.
#pragma once

#include "backends/hopper/policies.cuh"

namespace jc::hopper {

struct Summand {
  const TensorMap *a, *b;
  int start;  // the K coordinate of its first term, which is a multiple of kTileK
};

// The products after the first. The kernel's entry makes this from its parameters, as a temporary that lives until the
// kernel ends.
template <int Count>
struct LaterSummands {
  Summand summands[Count];

  JC_INLINE const void* address() const { return this; }
};

template <class C>
JC_INLINE const auto& later_summands(const Block<C>& block) {
  return static_cast<const LaterSummands<C::kLaterSummands>*>(block.parameter)->summands;
}

// Returns the product that holds this K coordinate, given the first.
template <class C>
JC_INLINE Summand summand_at(const Block<C>& block, Summand found, int k) {
#pragma unroll
  for (const Summand& later : later_summands(block)) {
    const bool reached = k >= later.start;
    found = {reached ? later.a : found.a, reached ? later.b : found.b, reached ? later.start : found.start};
  }
  return found;
}

template <class C>
struct SummedLoaderA : TiledLoaderA<C> {
  // The kernel prefetches only the first product's maps. A tile's earlier steps hide the fetch of the others.
  JC_INLINE void start(const Block<C>& block, const TensorMap&, const Tile&) {
#pragma unroll
    for (const Summand& later : later_summands(block)) prefetch_map(*later.a), prefetch_map(*later.b);
  }

  JC_INLINE void fetch(const Block<C>& block, const TensorMap& first, const Tile& tile, int k, Destination into) const {
    const Summand summand = summand_at(block, {&first, nullptr, 0}, k);
    TiledLoaderA<C>::fetch(block, *summand.a, tile, k - summand.start, into);
  }
};

template <class C>
struct SummedLoaderB : TiledLoaderB<C> {
  using Base = TiledLoaderB<C>;
  static_assert(C::kPartsB == 1 && C::kItemBytes == 2 && !C::kKGrouped && !C::kGrouped);

  static JC_INLINE void fetch(const Block<C>& block, const typename Base::Source& first,
                              const typename Base::Scales& scales, const Tile& tile, int k, Destination into) {
    const Summand summand = summand_at(block, {nullptr, first[0], 0}, k);
    Base::fetch(block, {summand.b}, scales, tile, k - summand.start, into);
  }
};

template <class C>
struct OwnPolicies : Policies<C> {
  using LoaderA = SummedLoaderA<C>;
  using LoaderB = SummedLoaderB<C>;
};

}  // namespace jc::hopper
