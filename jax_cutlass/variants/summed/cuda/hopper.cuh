// The loaders of a sum of two products, whose K is the first product's, rounded up to whole steps, and then the
// second's.
//
// Both pairs of tensor maps have the same boxes, and TMA fills what lies beyond either product's K with zeros. So every
// stage has the same layout and receives the same count of bytes, and the main loop cannot tell the products apart. The
// choice of a map depends on the K coordinate alone, so a work tile of split-K or stream-K may start in either product.
#pragma once

#include "backends/hopper/policies.cuh"

namespace jc::hopper {

// The kernel's entry makes this from its parameters, as a temporary that lives until the kernel ends.
struct SecondProduct {
  const TensorMap *a, *b;
  int start;  // the K coordinate of its first term, which is a multiple of kTileK

  JC_INLINE const void* address() const { return this; }

  template <class C>
  static JC_INLINE const SecondProduct& of(const Block<C>& block) {
    return *static_cast<const SecondProduct*>(block.parameter);
  }
};

template <class C>
struct SummedLoaderA : TiledLoaderA<C> {
  // The kernel prefetches only the first product's maps. A tile's earlier steps hide the fetch of the second's.
  JC_INLINE void start(const Block<C>& block, const TensorMap&, const Tile&) {
    prefetch_map(*SecondProduct::of(block).a);
    prefetch_map(*SecondProduct::of(block).b);
  }

  JC_INLINE void fetch(const Block<C>& block, const TensorMap& first, const Tile& tile, int k, Destination into) const {
    const SecondProduct& second = SecondProduct::of(block);
    const bool is_first = k < second.start;
    TiledLoaderA<C>::fetch(block, *(is_first ? &first : second.a), tile, is_first ? k : k - second.start, into);
  }
};

template <class C>
struct SummedLoaderB : TiledLoaderB<C> {
  using Base = TiledLoaderB<C>;
  static_assert(C::kPartsB == 1 && C::kItemBytes == 2 && !C::kHasTileList);

  static JC_INLINE void fetch(const Block<C>& block, const typename Base::Source& first,
                              const typename Base::Scales& scales, const Tile& tile, int k, Destination into) {
    const SecondProduct& second = SecondProduct::of(block);
    const bool is_first = k < second.start;
    Base::fetch(block, {is_first ? first[0] : second.b}, scales, tile, is_first ? k : k - second.start, into);
  }
};

template <class C>
struct OwnPolicies : Policies<C> {
  using LoaderA = SummedLoaderA<C>;
  using LoaderB = SummedLoaderB<C>;
};

}  // namespace jc::hopper
