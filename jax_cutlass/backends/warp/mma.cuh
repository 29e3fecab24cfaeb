// The MMA policies, which say how the instructions of a multiplier of multipliers.cuh meet the accumulators.
#pragma once

#include "backends/common/dequantize.cuh"
#include "backends/common/promotion.cuh"
#include "backends/common/subtile.cuh"
#include "backends/warp/multipliers.cuh"

namespace jc::warp {

// The usual MMA policy, whose instructions add straight to the accumulators. Its members are the interface of every MMA
// policy.
template <class C>
struct DirectMma {
  using M = typename C::Multiplier;
  using Accumulators = typename M::Sum[C::kRowBlocks][C::kWarpN / 2];
  static constexpr bool kSwapAB = false;  // whether B is the instruction's left operand

  // The main loop calls start() for each work tile, with the warp's first row and column, and advance() before each
  // step.
  JC_INLINE void start(const ScaleFactors*, const Extents&, const WorkTile&, const Tile& origin, int lane) {}
  JC_INLINE void advance() {}

  // Loads the warp's fragment number `j` of B, whose 16 columns start `column` after the warp's `origin` in this part.
  template <class Loader>
  static JC_INLINE void load_b(const char* part, int origin, int column, int first, int step, int lane, auto& b,
                               int j) {
    M::template load<typename Loader::Layout, false, C::kConjugateB>(part, origin, column, first, step, lane, b[j]);
  }

  // Multiplies the warp's block `i` of 16 rows by its block `j` of 8 columns, which is half of the fragment `b`.
  JC_INLINE void multiply(Accumulators& acc, const auto& a, const auto& b, int i, int j, int round) const {
    M::multiply(acc[i] + 4 * j, a, b, j % 2, round);
  }

  // Converts the sums to the type and the order of the epilogue's subtiles.
  static JC_INLINE void to_subtiles(const Accumulators& sums, int, typename Subtiles<C>::Accumulators& acc) {
#pragma unroll
    for (int i = 0; i < C::kRowBlocks * C::kWarpN / 2; ++i)
      acc[i % C::kRowBlocks][i / C::kRowBlocks] = typename C::Sum(sums[i % C::kRowBlocks][i / C::kRowBlocks]);
  }
};

// The MMA policy of 8-bit floats, which promotes each instruction's sums to float32 and applies any block scale
// factors.
template <class C>
struct PromotedMma : DirectMma<C>, Promotion<C> {
  using Promotion<C>::start, Promotion<C>::advance;

  JC_INLINE void multiply(auto& acc, const auto& a, const auto& b, int i, int j, int) const {
    float terms[4] = {};
    C::Multiplier::multiply(terms, a, b, j % 2);
    this->add(acc[i], i, 4 * j, terms);
  }
};

// The MMA policy of a quantized B. It is swap-AB: B is dequantized into the instruction's left operand, so the
// accumulators hold the transposed product.
template <class C>
struct DequantizingMma : DirectMma<C> {
  using Sums = Transposed<C, C::kColumnRun>;
  using Accumulators = typename Sums::Accumulators;
  static constexpr bool kSwapAB = true;

  // The dequantizer makes two fragments at a time.
  template <class Loader>
  static JC_INLINE void load_b(const char* part, int origin, int column, int, int step, int lane, auto& b, int j) {
    if (j % 2 == 0) Dequantizer<C>{part, origin + column, lane}.dequantize(step, false, b[j], b[j + 1]);
  }

  JC_INLINE void multiply(Accumulators& acc, const auto& a, const auto& b, int i, int j, int) const {
    C::Multiplier::multiply(acc[j / 2] + 8 * i + j % 2 * 4, b, a, j % 2);
  }

  static JC_INLINE void to_subtiles(const Accumulators& sums, int lane, typename Subtiles<C>::Accumulators& acc) {
#pragma unroll
    for (int block = 0; block < C::kRowBlocks; ++block) {
      const auto rows = Sums{sums, lane}[block];
#pragma unroll
      for (int i = 0; i < C::kWarpN / 2; ++i) acc[block][i] = rows[i];
    }
  }
};

}  // namespace jc::warp
