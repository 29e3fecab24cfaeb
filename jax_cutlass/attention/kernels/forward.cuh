// Attention's forward pass: a softmax that is rescaled from block to block, between two products. A block's scores are
// multiplied while the previous block's weights meet its values, and their softmax runs under that second product.
#pragma once

#include "attention/kernels/kernel.cuh"

namespace jc::attention {

// `Score` is generated: see source.py.
template <class C, class Score>
struct Forward {
  // A row whose maximum exceeds the mask's fill by this much gives the skipped scores no weight that float32 can show.
  static constexpr float kClearance = 50;
  using Element = typename C::Element;
  using Scores = Sums<C::kColumns>;

  // The state of a thread's two rows. Each thread sums its own columns until the end.
  struct Rows {
    float maximum[2], sum[2], factor[2];
  };

  const Score& score;
  Array<const float> sinks;
  Array<uint16_t> out, remainder;  // the second is null unless there is to be a backward pass
  float *maxima, *log_sums;
  Counters* counters;
  uint32_t* dense;

  // Turns a block's products into weights about the rows' new maxima, and notes the factors for the earlier blocks.
  JC_INLINE void exponentiate(Scores& scores, Rows& rows, const Consumer<C>& own, const WorkTile& tile,
                              const Block& block) const {
    scores.fence();
    own.specialise(block, [&]<bool Masked, bool AtEdge> {
#pragma unroll
      for (int i = 0; i < Scores::kCount; ++i) {
        const Position at = own.template position<AtEdge>(tile, block, i);
        const auto values = score(at, scores[i], 0);
        scores[i] = !at.has_key ? Float32::least() : Masked && !values.out1_0 ? score.fill : values.out0_0;
      }
    });
    float shifts[2] = {rows.maximum[0], rows.maximum[1]};
#pragma unroll
    for (int i = 0; i < Scores::kCount; ++i) shifts[Scores::half(i)] = fmaxf(shifts[Scores::half(i)], scores[i]);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float maximum = fmaxf(shifts[half], shuffle_xor(shifts[half], 1));
      maximum = fmaxf(maximum, shuffle_xor(maximum, 2));
      shifts[half] = maximum == Float32::least() ? 0 : maximum;
      rows.factor[half] = math::quick_exp2((rows.maximum[half] - shifts[half]) * math::kLog2E);
      rows.maximum[half] = maximum, rows.sum[half] *= rows.factor[half];
    }
    // The difference comes first and is exact at the maximum, so scores of any size are safe.
#pragma unroll
    for (int i = 0; i < Scores::kCount; ++i)
      scores[i] = math::quick_exp2(__fsub_rn(scores[i], shifts[Scores::half(i)]) * math::kLog2E);
    scores.fence();
  }

  JC_INLINE void operator()(Consumer<C>& own, const WorkTile& tile) const {
    Shared<C>& shared = own.shared;
    const float sink = C::kHasSinks ? *sinks.at(tile.plane, 0, 0) : Float32::least();
    const float sink_weight = C::kHasSinks && own.lane % 4 == 0;
    Rows rows{{sink, sink}, {sink_weight, sink_weight}};
    Sums<C::kPaddedValueWidth> sums;
    Scores scores;
    Fragments<C::kColumns> weights;
    sums.clear(), scores.clear();

    const auto multiply_keys = [&] {
      multiply_tiles<typename C::ScoreAtom>(scores, shared.rows[own.rows_at.slot], own.warpgroup(),
                                            shared.columns[own.at.slot]);
    };
    const auto multiply_values = [&](int slot) {
      accumulate<typename C::ValueAtom>(sums, weights, shared.second_columns[slot]);
    };
    // The sums are of the rounded weights, so that whatever the values have in common passes through unchanged.
    const auto round_weights = [&] {
#pragma unroll
      for (int i = 0; i < Scores::kCount; i += 2) {
        const uint32_t both = weights[i / 2] = Element::pack(scores[i], scores[i + 1]);
        rows.sum[Scores::half(i)] += Element::decode(both & 0xffff) + Element::decode(both >> 16);
      }
    };

    // The first block has no earlier one to overlap with.
    Block block = own.next_block();
    own.await_turn(), multiply_keys(), own.pass_turn();
    cute::warpgroup_wait<0>();
    own.release_columns(own.at.slot);
    exponentiate(scores, rows, own, tile, block);
    round_weights();
    shared.of_second_columns.wait(own.at);
#pragma unroll 1
    while (!block.is_last) {
      const int previous = own.at.slot;
      own.at.advance();
      block = own.next_block();
      own.await_turn(), multiply_keys(), multiply_values(previous), own.pass_turn();
      cute::warpgroup_wait<1>();
      own.release_columns(own.at.slot);
      exponentiate(scores, rows, own, tile, block);
      shared.of_second_columns.wait(
          own.at);  // this branch also keeps ptxas from moving the next wait above the softmax
      // The weights and the sums must keep their registers until the second product has read them.
      cute::warpgroup_wait<0>();
      sums.fence(), weights.fence();
      own.release_second_columns(previous);
      round_weights();
#pragma unroll
      for (int i = 0; i < sums.kCount; ++i) sums[i] *= rows.factor[Scores::half(i)];
      sums.fence();
    }
    own.release_rows();
    multiply_values(own.at.slot);
    cute::warpgroup_wait<0>();
    sums.fence(), weights.fence();
    own.release_second_columns(own.at.slot), own.at.advance();
    finish(sums, rows, own, tile);
  }

  // Writes the result and the statistics, and notes the rows that need the skipped blocks after all.
  JC_INLINE void finish(auto& sums, const Rows& rows, const Consumer<C>& own, const WorkTile& tile) const {
    const Extents& extents = own.extents;
    bool is_dense = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = own.row(tile, half);
      const bool exists = row < extents.queries;
      const float sum = row_sum(rows.sum[half]);
      const float inverse = 1 / sum;
      const int width = exists ? extents.value_width : 0;
      const auto result = [&](int i) { return __fmul_rn(sums[i], inverse); };
      const auto rest = [&](int i) { return result(i) - Element::decode(Element::encode(result(i))); };
      store<Element, C::kPaddedValueWidth>(result, half, out.at(tile.plane, row, 0), width, own.lane);
      if (remainder.data)
        store<Element, C::kPaddedValueWidth>(rest, half, remainder.at(tile.plane, row, 0), width, own.lane);
      if (const int64_t index = tile.plane.index(extents) * extents.queries + row; exists && own.lane % 4 == 0)
        maxima[index] = rows.maximum[half], log_sums[index] = logf(sum);
      is_dense |= exists && rows.maximum[half] <= score.fill + kClearance;
    }
    if (C::kMasked && !extents.repeats) {
      is_dense = __any_sync(~0u, is_dense);
      uint8_t* flags = reinterpret_cast<uint8_t*>(dense + Mask::granule(extents, tile.plane, tile.row));
      if (own.lane == 0) flags[own.warp] = is_dense;
      if (own.lane == 0 && is_dense) counters->any_dense = true;
    }
  }
};

}  // namespace jc::attention
