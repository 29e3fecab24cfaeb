// Attention's backward pass. One kernel sums dQ over the keys, and another dK and dV over the queries, each computing
// the weights again. That takes seven products in place of five, but no atomics, so every run gives the same bits.
#pragma once

#include "attention/kernels/kernel.cuh"

namespace jc::attention {

// A slope is the derivative with respect to one product of a query and a key. With kHasSlopes the kernel sums slopes
// times the blocks of the first array, and with kHasWeights it sums weights times those of the second. Wide heads leave
// no registers for both sums, and take a launch for each.
//
// With kPrecise, dQ stands for a program whose slopes are float32. What the keys have in common cancels in it only if a
// row's slopes have their exact sum. So the kernel visits its blocks twice, first to correct each row's offset, and it
// multiplies by what rounding takes from the slopes too.
template <class C, class Score>
struct Backward {
  using Element = typename C::Element;
  using Scores = Sums<C::kColumns>;
  using Statistics = Vector<float, 2>[kStatistics];  // those of two rows, or of two columns

  const Score& score;
  Array<const float> statistics;  // the key's stride leads from one statistic to the next
  Array<uint16_t> of_slopes, of_weights;

  // The rounded operands of the second products.
  struct Operands {
    Fragments<C::kColumns> weights, slopes, remainders;
  };

  // Multiplies the current block's scores, and the cotangents of its weights.
  JC_INLINE void multiply(Scores& products, Scores& cotangents, Consumer<C>& own) const {
    Shared<C>& shared = own.shared;
    const int slot = own.at.slot, row_slot = own.rows_at.slot;
    multiply_tiles<typename C::ScoreAtom>(products, shared.rows[row_slot], own.warpgroup(), shared.columns[slot]);
    shared.of_second_columns.wait(own.at);
    if constexpr (C::kHasSlopes)
      multiply_tiles<typename C::ScoreAtom>(cotangents, shared.second_rows[row_slot], own.warpgroup(),
                                            shared.second_columns[slot]);
    cute::warpgroup_wait<0>();
    products.fence();
    if constexpr (C::kHasSlopes) cotangents.fence();
    if constexpr (!C::kHasWeights) own.release_second_columns(slot);
  }

  static JC_INLINE float weight_of(float score, const Statistics& known, int query) {
    return math::quick_exp2(__fsub_rn(score, known[0][query]) * math::kLog2E - known[1][query]);
  }

  // Adds to each row's offset what the sum of its scores' cotangents has in excess of the right one.
  JC_INLINE void correct(Statistics& of_rows, Consumer<C>& own, const WorkTile& tile) const {
    float sums[2] = {};
#pragma unroll 1
    for (bool is_last = false; !is_last; own.at.advance()) {
      const Block block = own.next_block();
      Scores products, cotangents;
      multiply(products, cotangents, own);
      own.release_columns(own.at.slot), is_last = block.is_last;
      own.specialise(block, [&]<bool Masked, bool AtEdge> {
#pragma unroll
        for (int i = 0; i < Scores::kCount; ++i) {
          const Position at = own.template position<AtEdge>(tile, block, i);
          const auto values = score(at, products[i], 0);
          const int half = Scores::half(i);
          const float weight = weight_of(Masked && !values.out1_0 ? score.fill : values.out0_0, of_rows, half);
          sums[half] += at.has_key ? weight * (cotangents[i] - of_rows[2][half]) : 0;
        }
      });
    }
#pragma unroll
    for (int half = 0; half < 2; ++half)
      of_rows[2].items[half] += row_sum(sums[half]) - *statistics.at(tile.plane, own.row(tile, half), kStatistics);
  }

  // Computes the weights from the products, and the slopes from those and the weights' cotangents.
  template <bool Masked, bool AtEdge>
  JC_INLINE void differentiate(Operands& operands, Scores& products, Scores& cotangents, const Statistics& of_rows,
                               typename Score::RowSums (&row_sums)[2], const Consumer<C>& own, const WorkTile& tile,
                               const Block& block) const {
#pragma unroll
    for (int first = 0; first < Scores::kCount; first += 2) {
      Statistics known;
#pragma unroll
      for (int which = 0; which < kStatistics; ++which) {
        const float* of_columns = own.shared.statistics[C::kTransposed ? own.at.slot : 0][which];
        const int column = own.lane % 4 * 2 + Scores::column(first);
        known[which] =
            C::kTransposed ? *reinterpret_cast<const Vector<float, 2>*>(of_columns + column) : of_rows[which];
      }
      float weights[2], slopes[2];
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const int i = first + side, query = C::kTransposed ? side : Scores::half(i);
        const Position at = own.template position<AtEdge>(tile, block, i);
        const bool exists = C::kTransposed ? at.has_query : at.has_key;
        const auto values = score(at, products[i], 0);
        const bool is_kept = !Masked || values.out1_0;
        const float weight = weight_of(is_kept ? values.out0_0 : score.fill, known, query);
        weights[side] = exists ? weight : 0;
        if constexpr (C::kHasSlopes) {
          const auto derivatives = score(at, products[i], weight * (cotangents[i] - known[2][query]));
          slopes[side] = exists && is_kept ? derivatives.out2_0 : 0;
          if (!C::kTransposed && exists && is_kept && at.has_query) score.record(derivatives, at, row_sums[query]);
        }
      }
      if constexpr (C::kHasWeights) operands.weights[first / 2] = Element::pack(weights[0], weights[1]);
      if constexpr (C::kHasSlopes) operands.slopes[first / 2] = Element::pack(slopes[0], slopes[1]);
      if constexpr (C::kPrecise) {
        const uint32_t both = operands.slopes[first / 2];
        operands.remainders[first / 2] =
            Element::pack(slopes[0] - Element::decode(both & 0xffff), slopes[1] - Element::decode(both >> 16));
      }
    }
  }

  JC_INLINE void operator()(Consumer<C>& own, const WorkTile& tile) const {
    Shared<C>& shared = own.shared;
    Statistics of_rows{};
    if constexpr (!C::kTransposed) {  // the array is padded to whole tiles
#pragma unroll
      for (int i = 0; i < 2 * kStatistics; ++i)
        of_rows[i / 2].items[i % 2] = *statistics.at(tile.plane, own.row(tile, i % 2), i / 2);
    }
    if constexpr (C::kPrecise) correct(of_rows, own, tile);
    typename Score::RowSums row_sums[2]{};
    Sums<C::kPaddedWidth> slope_sums;
    Sums<C::kPaddedValueWidth> weight_sums;
    if constexpr (C::kHasSlopes) slope_sums.clear();
    if constexpr (C::kHasWeights) weight_sums.clear();

#pragma unroll 1
    for (bool is_last = false; !is_last; own.at.advance()) {
      const Block block = own.next_block();
      const int slot = own.at.slot;
      Scores products, cotangents;
      multiply(products, cotangents, own);
      if ((is_last = block.is_last)) own.release_rows();

      Operands operands;
      own.specialise(block, [&]<bool Masked, bool AtEdge> {
        differentiate<Masked, AtEdge>(operands, products, cotangents, of_rows, row_sums, own, tile, block);
      });

      // These products depend on every statistic that was read from the stage, so it is free once they have ended.
      if constexpr (C::kHasSlopes) operands.slopes.fence();
      if constexpr (C::kPrecise)
        operands.remainders.fence(),
            accumulate<typename C::Atom>(slope_sums, operands.remainders, shared.columns[slot]);
      if constexpr (C::kHasWeights)
        accumulate<typename C::ValueAtom>(weight_sums, operands.weights, shared.second_columns[slot]);
      if constexpr (C::kHasSlopes) accumulate<typename C::Atom>(slope_sums, operands.slopes, shared.columns[slot]);
      cute::warpgroup_wait<0>();
      if constexpr (C::kHasWeights) weight_sums.fence(), operands.weights.fence(), own.release_second_columns(slot);
      if constexpr (C::kHasSlopes) slope_sums.fence(), operands.slopes.fence();
      if constexpr (C::kPrecise) operands.remainders.fence();
      own.release_columns(slot);
    }

    const Extents& extents = own.extents;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = own.row(tile, half), query = C::kTransposed ? 0 : row, key = C::kTransposed ? row : 0;
      const bool exists = row < (C::kTransposed ? extents.keys : extents.queries);
      if constexpr (C::kHasSlopes)
        store<Element, C::kPaddedWidth>([&](int i) { return slope_sums[i]; }, half,
                                        of_slopes.at(tile.plane, query, key), exists ? extents.width : 0, own.lane);
      if constexpr (C::kHasWeights)
        store<Element, C::kPaddedValueWidth>([&](int i) { return weight_sums[i]; }, half,
                                             of_weights.at(tile.plane, query, key), exists ? extents.value_width : 0,
                                             own.lane);
      if constexpr (!C::kTransposed) score.finish(row_sums[half], tile.plane, row, exists && own.lane % 4 == 0);
    }
  }
};

}  // namespace jc::attention
