// The main loop of a product with a prologue. A passes through registers, where a generated function turns each of its
// elements into the one that is multiplied, as a norm's scale and shift and an activation do.
#pragma once

#include "backends/hopper/policies.cuh"

namespace jc::hopper {

// What the function takes besides an element: its constants, and vectors that have an item for each channel.
template <class C>
struct PrologueArguments {
  typename C::Prologue::Function function;
  const float* vectors[C::kVectors];
};

// The kernel hands a loader's scale factors to the main loop, so the arguments travel in their place.
template <class C>
struct PrologueLoaderB : TiledLoaderB<C> {
  using Base = TiledLoaderB<C>;
  using Scales = PrologueArguments<C>;

  static JC_INLINE void prefetch(const typename Base::Source& maps, const Scales&) { Base::prefetch(maps, {}); }
  static JC_INLINE void fetch(const Block<C>& block, const typename Base::Source& maps, const Scales&, const Tile& tile,
                              int k, Destination into) {
    Base::fetch(block, maps, {}, tile, k, into);
  }
};

// The channels run along K in a forward product, and along M in a filter's gradient.
template <class C, class A, class B>
struct PrologueLoop : StraightLoop<C, A, B> {
  static_assert(C::kItemBytes == 2 && C::kPartsB == 1 && !C::kSwapAB && !C::kHasTileList);
  using Accumulators = typename Subtiles<C>::Accumulators;
  using Element = typename C::Prologue::Element;
  using Layout = StageLayout<2, C::kTileM, C::kKMajorA, Swizzle::kTma>;
  using Items = float[C::kVectors];  // of one channel

  const PrologueArguments<C>* arguments;
  const Extents* extents;
  Items of_rows[C::kRowBlocks][2];
  int k_step;

  JC_INLINE void start(auto& acc, const Extents& sizes, const WorkTile& work, auto origin,
                       const PrologueArguments<C>& given, int lane) {
    if constexpr (C::kClears) clear(acc);
    arguments = &given, extents = &sizes;
    k_step = LinearK<C>::kRepeats ? work.first % sizes.steps_per_repeat : work.first;
    if constexpr (!C::kSumsChannels) {
      const int first = origin().row + lane / 4;
#pragma unroll
      for (int i = 0; i < 2 * C::kRowBlocks; ++i)
#pragma unroll
        for (int vector = 0; vector < C::kVectors; ++vector)
          of_rows[i / 2][i % 2][vector] =
              __ldg(given.vectors[vector] + least(first + i / 2 * 64 + i % 2 * 8, sizes.m - 1));
    }
  }

  // Applies the function to the words that hold the terms `k` and `k + 1`, which are each fragment's `half`. TMA's
  // zeros beyond K must stay zero, since the function could make them infinite.
  JC_INLINE void apply(uint32_t (&fragments)[C::kRowBlocks][4], int half, int k) const {
    Items low, high;
    if constexpr (C::kSumsChannels) {
#pragma unroll
      for (int vector = 0; vector < C::kVectors; ++vector) {
        const float2 both =
            __ldg(reinterpret_cast<const float2*>(arguments->vectors[vector] + least(k, extents->k - 2)));
        low[vector] = both.x, high[vector] = both.y;
      }
    }
    const uint32_t inside = k + 1 < extents->k ? ~0u : !C::kSumsChannels && k < extents->k ? 0xffff : 0;
#pragma unroll
    for (int i = 0; i < 2 * C::kRowBlocks; ++i) {
      uint32_t& word = fragments[i / 2][2 * half + i % 2];
      const auto result = [&](uint32_t bits, const Items& of_term) {
        return C::Prologue::of(arguments->function, Element::decode(bits),
                               C::kSumsChannels ? of_term : of_rows[i / 2][i % 2]);
      };
      word = Element::pack(result(word & 0xffff, low), result(word >> 16, high)) & inside;
    }
  }

  // Half a stage is computed while the half before it is multiplied.
  JC_INLINE void multiply(const char* stage, Accumulators& acc, bool add, int warp, int lane, auto free) {
    const uint64_t b = B::descriptor(cute::cast_smem_ptr_to_uint(stage) + A::kBytes);
#pragma unroll
    for (int first = 0; first < kQuarters; first += 2) {
      uint32_t a[2][C::kRowBlocks][4];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
#pragma unroll
        for (int block = 0; block < C::kRowBlocks; ++block)
          load_fragment<Layout, true>(stage, this->top(warp), block * 64, first + i, lane, a[i][block]);
#pragma unroll
        for (int half = 0; half < 2; ++half)
          apply(a[i], half, k_step * C::kTileK + (first + i) * 16 + half * 8 + lane % 4 * 2);
      }
      fence(a[0]), fence(a[1]);
      cute::warpgroup_arrive();
#pragma unroll
      for (int i = 0; i < 2; ++i)
#pragma unroll
        for (int block = 0; block < C::kRowBlocks; ++block)
          wgmma(a[i][block], b + B::offset(first + i), acc[block], add || first + i, indices<C::kTileN / 2>());
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<1>();
      // The previous stage needs no proxy fence: every load from it fed a wgmma that the wait has seen complete.
      if (first == 0) free();
    }
    if (++k_step == extents->steps_per_repeat && LinearK<C>::kRepeats) k_step = 0;
  }

  template <int... I>
  static JC_INLINE void wgmma(const uint32_t (&a)[4], uint64_t b, float (&acc)[sizeof...(I)], bool add, Indices<I...>) {
    C::Prologue::template Atom<B::kMajor>::fma(a[0], a[1], a[2], a[3], b, acc[I]...,
                                               add ? ScaleOut::One : ScaleOut::Zero);
  }
};

template <class C>
struct OwnPolicies : Policies<C> {
  using LoaderB = PrologueLoaderB<C>;
  template <class A, class B>
  using MainLoop = PrologueLoop<C, A, B>;
};

}  // namespace jc::hopper
