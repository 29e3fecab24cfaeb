// Multiplies on the tensor cores, with the interface of scalars.cuh. A warp has one item in 16 images, which are the
// rows of its MMAs, so all its threads have the same bounds. The four threads of a quad share two of those images.
//
// A thread loads neighbouring channels. Each word of them is its part of an 8 × 8 matrix, whose columns are thus the
// channels in another order, and likewise for the features. No MMA has two groups, so none spreads a NaN.
#pragma once

#include "variants/conv/direct/totals.cuh"

namespace jc::direct {

template <class C>
struct Fragments {
  using Rows = typename C::Rows;
  using Columns = typename C::Columns;
  using Element = typename C::Element;
  static constexpr int kWords = C::kChannels / 8, kTiles = C::kFeatures / 2, kWarpsAcross = C::kLanes / 4;

  struct Pixels {
    uint32_t words[2][Columns::kIndices][kWords];
  };
  struct Cotangent {
    uint32_t words[kTiles][2];
  };
  using Weights = uint32_t[Rows::kTaps][Columns::kTaps][kTiles][kWords];
  using FilterSums = float[Rows::kTaps][Columns::kTaps][kWords][C::kFeatures];

  static JC_INLINE int lane_in_block() { return threadIdx.x / 32 % kWarpsAcross * 4 + threadIdx.x % 4; }
  static JC_INLINE int slot() { return threadIdx.x / 32 / kWarpsAcross * 8 + quad(); }
  static JC_INLINE typename C::Image own_channels(typename C::Image image) {
    return {image.start + threadIdx.x % 4 * 2 * kWords};
  }

  static JC_INLINE Pixels for_fprop(const Line<C>& line) {
    return of(line, [](uint32_t word) { return word; });
  }
  static JC_INLINE Pixels for_wgrad(const Line<C>& line) {
    return of(line, [](uint32_t word) { return transposed(word); });
  }

  static JC_INLINE Cotangent cotangent_of(const auto& items) {
    Cotangent cotangent;
    unrolled<kTiles, 2>([&](int tile, int half) { cotangent.words[tile][half] = transposed(items[half].units[tile]); });
    return cotangent;
  }

  static JC_INLINE void load(typename C::Filter filter, Weights& weights) {
    unrolled<Rows::kTaps, Columns::kTaps, kWords>([&](int row, int tap, int word) {
      const auto items = filter.moved(row, tap, channel_of_quad(word)).read();
      unrolled<kTiles>([&](int tile) { weights[row][tap][tile][word] = items.units[tile]; });
    });
    unrolled<Rows::kTaps, Columns::kTaps, kTiles, kWords>([&](int row, int tap, int tile, int word) {
      weights[row][tap][tile][word] = transposed(weights[row][tap][tile][word]);
    });
  }

  static JC_INLINE void add(int index, const Pixels& pixels, const Weights& weights, Window<C, Sums<C>>& sums) {
    unrolled<Columns::kTaps, ceil_div(kWords, 2), Rows::kLive, Columns::kPositions, kTiles>(
        [&](int tap, int pair, int row, int column, int tile) {
          const int row_tap = tap_of<Rows>(index, row), i = index_of<Columns>(tap, column), j = 2 * pair;
          if (row_tap < 0 || i < 0) return;
          auto& [low, high] = sums[row][column].values;
          float own[] = {low[2 * tile], low[2 * tile + 1], high[2 * tile], high[2 * tile + 1]};
          const uint32_t *x = pixels.words[0][i] + j, *y = pixels.words[1][i] + j, *w = weights[row_tap][tap][tile] + j;
          if (j + 1 < kWords)
            add_product<Element>(own, {x[0], y[0], x[1], y[1]}, {w[0], w[1]});
          else
            add_short_product<Element>(own, {x[0], y[0]}, w[0]);
          low[2 * tile] = own[0], low[2 * tile + 1] = own[1], high[2 * tile] = own[2], high[2 * tile + 1] = own[3];
        });
  }

  // Here the images are the terms, and two words of channels the rows.
  static JC_INLINE void add(int row_tap, int column, const Pixels& pixels, const Cotangent& cotangent,
                            FilterSums& sums) {
    unrolled<Columns::kTaps, ceil_div(kWords, 2), kTiles>([&](int tap, int pair, int tile) {
      const int i = index_of<Columns>(tap, column), first = 2 * pair, second = least(first + 1, kWords - 1);
      if (i < 0) return;
      float *low = sums[row_tap][tap][first] + 2 * tile, *high = sums[row_tap][tap][second] + 2 * tile;
      float own[] = {low[0], low[1], first < second ? high[0] : 0, first < second ? high[1] : 0};
      const uint32_t *x = pixels.words[0][i], *y = pixels.words[1][i];
      add_product<Element>(own, {x[first], x[second], y[first], y[second]}, cotangent.words[tile]);
      high[0] = own[2], high[1] = own[3], low[0] = own[0], low[1] = own[1];
    });
  }

  // Each quad has the sums of other channels, so only warps are merged.
  static JC_INLINE void write(const Thread<C>& thread, const FilterSums& sums, typename C::Filter filter) {
    merge_filters<C, 32 * kWarpsAcross, kWords>(
        thread, sums, [&](int row, int tap, int word) { return filter.moved(row, tap, channel_of_quad(word)); });
  }

 private:
  static JC_INLINE int quad() { return threadIdx.x % 32 / 4; }

  // The channel in a word's matrix whose place there is the number of this thread's quad.
  static JC_INLINE int channel_of_quad(int word) { return quad() / 2 * 2 * kWords + 2 * word + quad() % 2; }

  static JC_INLINE Pixels of(const Line<C>& line, auto convert) {
    Pixels pixels;
    unrolled<2, Columns::kIndices, kWords>(
        [&](int half, int i, int word) { pixels.words[half][i][word] = convert(line.columns[half][i].units[word]); });
    return pixels;
  }
};

}  // namespace jc::direct
