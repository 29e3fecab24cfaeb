// The main loops of swap-AB, which computes the transposed product. B passes through registers as the left operand.
#pragma once

#include "backends/common/dequantize.cuh"
#include "backends/common/fragments.cuh"
#include "backends/hopper/mainloops/wgmma.cuh"
#include "backends/hopper/pipeline.cuh"
// After the declarations that it needs.
#include <cute/arch/mma_sm80.hpp>

namespace jc::hopper {

// With swap-AB an A of few rows wastes no work, B may have either major although wgmma transposes only 16-bit elements,
// and B may be dequantized on its way. A warp has all rows, and 32 columns of each gate half.
template <class C, class A, class B>
struct SwapABLoop : OverlappedLoop<C> {
  static constexpr int kBlocks = C::kWarpN / 16;
  using Accumulators = typename C::Sum[kBlocks][C::kTileM / 2];
  using Layout = StageLayout<C::kItemBytes, C::kTileN, C::kKMajorB, Swizzle::kTma>;

  static JC_INLINE int top(int warp) { return 0; }
  static JC_INLINE int left(int warp) { return warp * 32; }

  static JC_INLINE auto dequantizer(const char* stage, int strip, int warp, int lane) {
    return Dequantizer<C>{stage + A::kBytes + !C::kInterleaved * strip * B::kBytes,
                          C::kInterleaved ? warp * 64 + strip * 32 : warp * 32, lane};
  }

  // Half a stage is loaded while the half before it is multiplied.
  JC_INLINE void multiply(const char* stage, Accumulators& acc, bool add, int warp, int lane, auto free) const {
    const int origin = warp * (C::kInterleaved ? 64 : 32);
    const uint64_t a = A::descriptor(cute::cast_smem_ptr_to_uint(stage));
    Either<C::kDequantizes, Dequantizer<C>, char> dequantizers[C::kHalves];
#pragma unroll
    for (int first = 0; first < kQuarters; first += 2) {
      uint32_t b[2 * kBlocks][4];
#pragma unroll
      for (int i = 0; i < 2 * kBlocks; ++i) {
        const int block = i % kBlocks, step = first + i / kBlocks, strip = block / 2;
        if constexpr (C::kDequantizes) {
          if (step == 0 && block % 2) dequantizers[strip] = dequantizer(stage, strip, warp, lane);
          if (block % 2) dequantizers[strip].dequantize(step, step > 0, b[i - 1], b[i]);
        } else {
          const int column = C::kInterleaved ? block * 16 : strip * (C::kTileN / 2) + block % 2 * 16;
          load_fragment<Layout, true>(stage + A::kBytes, origin, column, step, lane, b[i]);
        }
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
      // The previous stage needs no proxy fence: every load from it fed a wgmma that the wait has seen complete.
      if (first == 0) free();
    }
  }

  template <class T, int... I>
  static JC_INLINE void wgmma(const uint32_t (&b)[4], uint64_t a, T (&acc)[sizeof...(I)], bool add, Indices<I...>) {
    C::template Atom<Major::K, Major::K>::fma(b[0], b[1], b[2], b[3], a, acc[I]...,
                                              add ? ScaleOut::One : ScaleOut::Zero);
  }

  static JC_INLINE Transposed<C, C::kColumnRun> in_subtiles(const Accumulators& acc, int lane) { return {acc, lane}; }
};

// Makes real products of complex numbers. To wgmma, a line of A is twice as many real numbers. Each element of B is
// loaded once, and meets an element of A twice: as (re, -im) for the real part of the sum, and as (im, re) for the
// imaginary part.
template <class C, class A, class B>
struct ComplexLoop : SwapABLoop<C, A, B> {
  using Accumulators = float[4][C::kTileM / 2];  // both parts of 16 columns, and then of 16 more
  using Layout = typename SwapABLoop<C, A, B>::Layout;

  // Returns one of the two columns that a lane has among 16. Where lines run along N, a load takes every other chunk of
  // two lines, and TMA's swizzle puts those in different banks.
  static constexpr int column(int quad, int second) {
    return C::kKMajorB ? quad + second * 8 : quad / 2 * 4 + second * 2 + quad % 2;
  }

  static JC_INLINE void load(const char* stage, int block, int step, int warp, int lane, uint32_t (&re)[4],
                             uint32_t (&im)[4]) {
    const unsigned own = Layout::offset(warp * 32 + column(lane / 4, 0), lane / 2 % 2);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const unsigned place = Layout::offset(block * 16 + column(0, i % 2), step * 4 + i / 2 * 2);
      const float2 item = *reinterpret_cast<const float2*>(Layout::at(stage + A::kBytes, own, place));
      const float x = item.x, y = C::kConjugateB ? -item.y : item.y;
      // Odd lanes meet the imaginary parts of A.
      re[i] = __float_as_uint(lane % 2 ? C::kConjugateA ? y : -y : x);
      im[i] = __float_as_uint(lane % 2 ? C::kConjugateA ? -x : x : y);
    }
  }

  JC_INLINE void multiply(const char* stage, Accumulators& acc, bool add, int warp, int lane, auto free) const {
    const uint64_t a = A::descriptor(cute::cast_smem_ptr_to_uint(stage));
#pragma unroll
    for (int step = 0; step < kQuarters; ++step) {
      uint32_t b[4][4];
#pragma unroll
      for (int block = 0; block < 2; ++block) load(stage, block, step, warp, lane, b[2 * block], b[2 * block + 1]);
      fence(b);
      cute::warpgroup_arrive();
#pragma unroll
      for (int i = 0; i < 4; ++i) this->wgmma(b[i], a + A::offset(step), acc[i], add || step, indices<C::kTileM / 2>());
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<1>();
      // The previous stage needs no proxy fence: every load from it fed a wgmma that the wait has seen complete.
      if (step == 0) free();
    }
  }

  // The accumulators as complex numbers, which the epilogue reads transposed.
  struct Joined {
    using Sums = Transposed<C, C::kKMajorB ? 1 : 2>;
    typename Sums::Accumulators acc;
    int lane;

    JC_INLINE auto operator[](int block) const { return Sums{acc, lane}[block]; }
  };

  static JC_INLINE Joined in_subtiles(const Accumulators& acc, int lane) {
    Joined joined{{}, lane};
#pragma unroll
    for (int block = 0; block < 2; ++block) {
      auto& sums = joined.acc[block];
#pragma unroll
      for (int i = 0; i < C::kTileM / 2; ++i) sums[i] = {acc[2 * block][i], acc[2 * block + 1][i]};
      if constexpr (!C::kKMajorB) {  // so that a lane's two columns are neighbours
#pragma unroll
        for (int i = 0; i < C::kTileM / 2; ++i)
          if (i % 4 < 2) trade(sums[i], sums[i + 2], lane, 4);
      }
    }
    return joined;
  }
};

// Swap-AB by mma.sync, for a quantized B and a tile of 16 rows. With MMAs of its own a warp waits for no other, and can
// leave out the second eight rows where the matrix has none.
template <class C, class A, class B>
struct WarpwiseLoop : SwapABLoop<C, A, B> {
  static constexpr int kProducerWarps = 1;
  static constexpr bool kRunsItself = true, kBusy = true;

  // Sums this K slice's share of the next `steps` stages, which the K slices take in turn. The
  // matrix has `rows` rows from the tile's first on, and eight or fewer need a loop with only half the MMAs.
  JC_INLINE void run(int rows, auto&&... arguments) const { rows > 8 ? sum<2>(arguments...) : sum<1>(arguments...); }

  template <int Eights>
  JC_INLINE void sum(auto& acc, auto& shared, Cursor<C::kStages>& cursor, int steps, int warp, int lane,
                     auto release) const {
#pragma unroll 1
    for (int step = 0; step < steps; step += C::kSlicedK, cursor.template advance<C::kSlicedK>()) {
      shared.pipeline.wait(cursor);
      multiply<Eights>(shared.stages[cursor.slot], acc, warp, lane);
      // The compiler moves the last MMAs below the release, so nothing else waits for the loads of their operands.
      // The fence completes those loads before TMA may overwrite the stage.
      cutlass::arch::fence_view_async_shared();
      __syncwarp();
      release(cursor.slot);
    }
  }

  template <int Eights>
  JC_INLINE void multiply(const char* stage, auto& acc, int warp, int lane) const {
#pragma unroll
    for (int strip = 0; strip < C::kHalves; ++strip) {
      Dequantizer<C> dequantizer = this->dequantizer(stage, strip, warp, lane);
#pragma unroll
      for (int step = 0; step < kQuarters; ++step) {
        uint32_t a[4], b[2][4];
        load_fragment<StageLayout<2, 16, true, Swizzle::kTma>, false>(stage, 0, 0, step, lane, a);
        dequantizer.dequantize(step, step > 0, b[0], b[1]);
#pragma unroll
        for (int i = 0; i < 2 * Eights; ++i) {
          const uint32_t *w = b[i / Eights], *x = a + i % Eights * 2;
          float* d = acc[2 * strip + i / Eights] + i % Eights * 4;
          C::WarpAtom::fma(d[0], d[1], d[2], d[3], w[0], w[1], w[2], w[3], x[0], x[1], d[0], d[1], d[2], d[3]);
        }
      }
    }
  }
};

}  // namespace jc::hopper
