// One warp's share of attention from 8 or 16 rows of queries. A step loads 16 keys and their values straight into
// registers, in chunks of 16 bytes. The order of a sum's terms is free, so chunks need no rearranging between lanes:
//
//   scores[row, key] = Q K'    lane 4g + t has chunks t, t + 4, ... of query g, and of keys g and g + 8
//   sums[width, row] = V' P'   it has chunks g, g + 8, ... of values 2t, 2t + 1, 2t + 8 and 2t + 9
//
// The scores that a lane gets from the first product are the weights that it gives to the second.
#pragma once

#include "attention/decoding/instructions.cuh"
#include "attention/kernels/arrays.cuh"

namespace jc::attention {

constexpr int kStepKeys = 16;

// A row's softmax over some of the keys. Its weights are exp(score - maximum), and are not yet divided by their sum.
template <int Width>
struct Part {
  Vector<float, 4> sums[Width / 4];
  alignas(16) float maximum;
  float total;
};

// Returns what to subtract from scores that have this maximum.
JC_INLINE float shift_for(float maximum) { return maximum == Float32::least() ? 0 : maximum; }

// The difference comes first and is exact at the maximum, so scores of any size are safe.
JC_INLINE float weight_of(float score, float shift) { return math::quick_exp2(__fsub_rn(score, shift) * math::kLog2E); }

// The keys and values of one key head.
struct Cache {
  Array<const uint16_t> keys, values;
  int count;
  int length;  // from here on, a value that is not finite counts as zero
};

template <class C, class Score>
struct Warp {
  using Element = typename C::Element;
  using Chunk = Vector<uint32_t, 4>;
  static constexpr int kHalves = C::kRows / 8;
  static constexpr int kKeyChunks = ceil_div(C::kWidth, 32), kValueChunks = ceil_div(C::kValueWidth, 64);
  static constexpr bool kLoadsAhead = C::kWidth + C::kValueWidth <= 384;  // wider ones cannot both be in registers
  static constexpr int kLookahead = 4;                                    // the masks of so many steps are read at once

  const Score& score;
  const Cache& cache;
  const int g, t;
  const bool skips;  // whether masked scores have no weight at all, so that steps with no others can be left out
  Position rows[kHalves];
  Chunk queries[kHalves][kKeyChunks];
  float sums[kHalves][kValueChunks][4][4], maxima[kHalves], totals[kHalves];

  // `row_of` gives the position of each of the block's rows.
  JC_INLINE void start(Array<const uint16_t> array, auto row_of) {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      rows[half] = row_of(8 * half + g), maxima[half] = Float32::least();
      load_along_sums(queries[half], array.at(rows[half].plane, rows[half].query, 0), true);
    }
  }

  // Visits every step from `first` on at that distance.
  JC_INLINE void attend(int first, int distance) {
    const int steps = ceil_div(cache.count, kStepKeys);
#pragma unroll 1
    for (; first < steps; first += kLookahead * distance) {
      unsigned wanted = 0;
#pragma unroll
      for (int ahead = 0; ahead < kLookahead; ++ahead) {
        const int step = first + ahead * distance;
        wanted |= ((step < steps) & (!skips | keeps_any(step * kStepKeys))) << ahead;
      }
#pragma unroll 1
      for (wanted = __reduce_or_sync(~0u, wanted); wanted; wanted &= wanted - 1)
        visit((first + (__ffs(wanted) - 1) * distance) * kStepKeys);
    }
  }

  // Writes a part for each row.
  JC_INLINE void store(Part<C::kValueWidth>* parts) const {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      float total = totals[half] + shuffle_xor(totals[half], 1);
      total += shuffle_xor(total, 2);
      if (t == 0) parts[8 * half + g].maximum = maxima[half], parts[8 * half + g].total = total;
#pragma unroll
      for (int i = 0; i < 4 * kValueChunks; ++i) {
        const int chunk = i / 4, side = i / 2 % 2, row = i % 2, column = 64 * chunk + 8 * g + 4 * side;
        const float (&low)[4] = sums[half][chunk][2 * side], (&high)[4] = sums[half][chunk][2 * side + 1];
        if (column < C::kValueWidth)
          parts[8 * half + 2 * t + row].sums[column / 4] = {{low[row], low[2 + row], high[row], high[2 + row]}};
      }
    }
  }

  // Returns the key of one of this lane's four scores in a row, which is also that of one of its four values.
  JC_INLINE int key_of(int first_key, int index) const { return first_key + index / 2 * 8 + 2 * t + index % 2; }

  JC_INLINE Position position(int half, int key) const {
    return {rows[half].plane, rows[half].query, least(key, cache.count - 1), rows[half].has_query, key < cache.count};
  }

  JC_INLINE bool keeps_any(int first_key) const {
    bool keeps = false;
#pragma unroll
    for (int i = 0; i < 4 * kHalves; ++i) keeps |= score(position(i / 4, key_of(first_key, i % 4)), 0, 0).out1_0;
    return keeps;
  }

  JC_INLINE void load_along_sums(Chunk (&chunks)[kKeyChunks], const uint16_t* row, bool exists) const {
#pragma unroll
    for (int i = 0; i < kKeyChunks; ++i)
      chunks[i] = load_chunk(row + 32 * i + 8 * t, exists && 32 * i + 8 * t < C::kWidth);
  }

  JC_INLINE void load_values(Chunk (&values)[4][kValueChunks], int first_key) const {
#pragma unroll
    for (int i = 0; i < 4 * kValueChunks; ++i) {
      const int key = key_of(first_key, i / kValueChunks), column = i % kValueChunks * 64 + 8 * g;
      values[i / kValueChunks][i % kValueChunks] =
          load_chunk(cache.values.at(rows[0].plane, 0, key) + column, key < cache.count && column < C::kValueWidth);
    }
  }

  JC_INLINE void clear_unused(Chunk (&values)[4][kValueChunks], int first_key) const {
    constexpr uint32_t kExponent = 0x7fff >> Element::kMantissa << Element::kMantissa;
    const auto finite = [&](uint32_t bits) { return (bits & kExponent) == kExponent ? 0 : bits; };
#pragma unroll
    for (int i = 0; i < 16 * kValueChunks; ++i) {
      uint32_t& word = values[i % 4][i / 16].items[i / 4 % 4];
      if (key_of(first_key, i % 4) >= cache.length) word = finite(word & 0xffff) | finite(word >> 16) << 16;
    }
  }

  JC_INLINE void visit(int first_key) {
    Chunk keys[2][kKeyChunks], values[4][kValueChunks];
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const int key = first_key + 8 * side + g;
      load_along_sums(keys[side], cache.keys.at(rows[0].plane, 0, key), key < cache.count);
    }
    if constexpr (kLoadsAhead) load_values(values, first_key);
    __syncwarp();  // without this, ptxas saves registers by starting most loads after the first product
    float products[2][4] = {};
#pragma unroll
    for (int i = 0; i < 4 * kKeyChunks; ++i) {
      const int chunk = i / 4, word = i / 2 % 2 * 2, side = i % 2;
      const Chunk upper = queries[0][chunk], lower = kHalves == 2 ? queries[kHalves - 1][chunk] : Chunk{};
      add_product<Element>(products[side], {upper[word], lower[word], upper[word + 1], lower[word + 1]},
                           {keys[side][chunk][word], keys[side][chunk][word + 1]});
    }
    if constexpr (!kLoadsAhead) load_values(values, first_key);
    uint32_t weights[kHalves][2];
#pragma unroll
    for (int half = 0; half < kHalves; ++half) weigh(weights[half], products, half, first_key);
    if (C::kHasLengths && first_key + kStepKeys > cache.length) clear_unused(values, first_key);
#pragma unroll
    for (int i = 0; i < 4 * kValueChunks; ++i) {
      const int chunk = i / 4, word = i % 4;
      const auto paired = [&](int key, int side) {
        return __byte_perm(values[key][chunk][word], values[key + 1][chunk][word], side ? 0x7632 : 0x5410);
      };
      const uint32_t transposed[4] = {paired(0, 0), paired(0, 1), paired(2, 0), paired(2, 1)};
#pragma unroll
      for (int half = 0; half < kHalves; ++half)
        add_product<Element>(sums[half][chunk][word], transposed, weights[half]);
    }
  }

  // Turns the products of eight rows into weights about their new maxima, and rescales the sums of the earlier steps.
  JC_INLINE void weigh(uint32_t (&weights)[2], const float (&products)[2][4], int half, int first_key) {
    float scores[4], maximum = maxima[half];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Position at = position(half, key_of(first_key, i));
      const auto values = score(at, products[i / 2][2 * half + i % 2], 0);
      scores[i] = !at.has_key     ? Float32::least()
                  : values.out1_0 ? values.out0_0
                  : skips         ? Float32::least()
                                  : score.fill;
      maximum = fmaxf(maximum, scores[i]);
    }
    maximum = fmaxf(maximum, shuffle_xor(maximum, 1));
    maximum = fmaxf(maximum, shuffle_xor(maximum, 2));
    const float shift = shift_for(maximum), factor = weight_of(maxima[half], shift);
    maxima[half] = maximum, totals[half] *= factor;
    // The totals are of the rounded weights, so that whatever the values have in common passes through unchanged.
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      weights[i] = Element::pack(weight_of(scores[2 * i], shift), weight_of(scores[2 * i + 1], shift));
      totals[half] += Element::decode(weights[i] & 0xffff) + Element::decode(weights[i] >> 16);
    }
    const float factors[2] = {shuffle(factor, 8 * t),
                              shuffle(factor, 8 * t + 4)};  // the sums are of rows 2t and 2t + 1
#pragma unroll
    for (int i = 0; i < 16 * kValueChunks; ++i) sums[half][i / 16][i / 4 % 4][i % 4] *= factors[i % 2];
  }
};

}  // namespace jc::attention
