// The two ways in which a warpgroup multiplies a stage. Either leaves its sums in slices for the epilogue.
#pragma once

#include "kernels/common/fragments.cuh"
#include "kernels/common/slice.cuh"
#include "kernels/hopper/atoms.cuh"

namespace jc::hopper {

using cute::SM90::GMMA::Major;
using cute::SM90::GMMA::ScaleOut;

constexpr int kQuarters = 4;  // of a stage, each of which is one wgmma deep

// Keeps the compiler from moving a use of the accumulators past a wait for wgmma.
template <class T, int Blocks, int Count>
JC_INLINE void fence(T (&acc)[Blocks][Count]) {
#pragma unroll
  for (auto& block : acc)
#pragma unroll
    for (T& value : block) cute::warpgroup_fence_operand(value);
}

// The first wgmma of a tile ignores the accumulators, but ptxas sees it read them. Unless they are set, it keeps
// all of them through the epilogue, which then has too few registers to overlap its instructions.
template <class T, int Blocks, int Count>
JC_INLINE void clear(T (&acc)[Blocks][Count]) {
#pragma unroll
  for (auto& block : acc)
#pragma unroll
    for (T& value : block) value = 0, cute::warpgroup_fence_operand(value);
}

// wgmma reads both operands from shared memory. A warp has 16 rows of each block of 64, and all columns.
template <class C, class A, class B>
struct Straight {
  using Accumulators = typename Slices<C>::Accumulators;
  int warp, lane;

  JC_INLINE int first_block() const { return C::kPingPong ? 0 : warp / 4 * C::kRowBlocks; }
  JC_INLINE int top() const { return first_block() * 64 + warp % 4 * 16; }
  JC_INLINE int left() const { return 0; }

  // Leaves this stage's products running, and calls `free` once those of the last stage are done.
  template <class Free>
  JC_INLINE void start(const char* stage, Accumulators& acc, bool add, Free free) const {
    const uint32_t address = cute::cast_smem_ptr_to_uint(stage);
    const uint64_t a = A::descriptor(address) + A::offset(0, first_block()), b = B::descriptor(address + A::kBytes);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kQuarters; ++step)
#pragma unroll
      for (int block = 0; block < C::kRowBlocks; ++block)
        wgmma(a + A::offset(step, block), b + B::offset(step), acc[block], add || step, indices<C::kTileN / 2>());
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<1>();
    free();
  }

  template <int... I>
  static JC_INLINE void wgmma(uint64_t a, uint64_t b, typename C::Sum (&acc)[sizeof...(I)], bool add, Indices<I...>) {
    C::template Atom<A::kMajor, B::kMajor>::fma(a, b, acc[I]..., add ? ScaleOut::One : ScaleOut::Zero);
  }

  JC_INLINE const Accumulators& in_slices(const Accumulators& acc) const { return acc; }
};

// Computes the transposed product, with B passing through registers. So a few rows of A waste no work, and B may
// lie either way although wgmma transposes only 16-bit items. A warp has all rows, and 32 columns of each side.
template <class C, class A, class B>
struct Swapped {
  static constexpr int kBlocks = C::kWarpN / 16;
  using Sum = typename C::Sum;
  using Accumulators = Sum[kBlocks][C::kTileM / 2];
  using Layout = StageLayout<C::kItemBytes, C::kTileN, C::kKMajorB, Swizzle::kTma>;
  int warp, lane;

  JC_INLINE int top() const { return 0; }
  JC_INLINE int left() const { return warp * 32; }

  // Half a stage is loaded while the half before it is multiplied.
  template <class Free>
  JC_INLINE void start(const char* stage, Accumulators& acc, bool add, Free free) const {
    const int origin = warp * (C::kInterleaved ? 64 : 32);
    const uint64_t a = A::descriptor(cute::cast_smem_ptr_to_uint(stage));
#pragma unroll
    for (int first = 0; first < kQuarters; first += 2) {
      uint32_t b[2 * kBlocks][4];
#pragma unroll
      for (int i = 0; i < 2 * kBlocks; ++i) {
        const int block = i % kBlocks;
        const int column = C::kInterleaved ? block * 16 : block / 2 * (C::kTileN / 2) + block % 2 * 16;
        load_fragment<Layout, true>(stage + A::kBytes, origin, column, first + i / kBlocks, lane, b[i]);
      }
      fence(b);
      cute::warpgroup_arrive();
#pragma unroll
      for (int i = 0; i < 2 * kBlocks; ++i) {
        const int step = first + i / kBlocks;
        wgmma(b[i], a + A::offset(step), acc[i % kBlocks], add || step, indices<C::kTileM / 2>());
      }
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<1>();
      if (first == 0) free();
    }
  }

  template <int... I>
  static JC_INLINE void wgmma(const uint32_t (&b)[4], uint64_t a, Sum (&acc)[sizeof...(I)], bool add, Indices<I...>) {
    C::template Atom<Major::K, Major::K>::fma(b[0], b[1], b[2], b[3], a, acc[I]...,
                                              add ? ScaleOut::One : ScaleOut::Zero);
  }

  // Gives 16 rows at a time, as Slices has them.
  struct Transposed {
    const Accumulators& acc;
    int lane;

    // Of each square of 8 by 8, a lane has two neighbours of one column, and wants them of one row.
    JC_INLINE Vector<Sum, C::kWarpN / 2> operator[](int block) const {
      Vector<Sum, C::kWarpN / 2> sums;
      const bool odd = lane & 4;
      const int source = (lane % 4 * 2 + odd) * 4 + lane / 8;
#pragma unroll
      for (int square = 0; square < C::kWarpN / 4; ++square) {
        const Sum* from = acc[square / 4] + block * 8 + square % 2 * 4 + square / 2 % 2 * 2;
        const Sum x = shuffle(odd ? from[1] : from[0], source), y = shuffle(odd ? from[0] : from[1], source ^ 4);
        sums.items[2 * square] = odd ? y : x, sums.items[2 * square + 1] = odd ? x : y;
      }
      return sums;
    }
  };

  JC_INLINE Transposed in_slices(const Accumulators& acc) const { return {acc, lane}; }
};

}  // namespace jc::hopper
