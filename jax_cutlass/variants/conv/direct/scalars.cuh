// Multiplies by plain multiply-adds, in which each thread has an item of its own. fragments.cuh has the same interface.
// The compiler keeps the order of the terms. In each order here, neighbours share a register and no sum.
#pragma once

#include "variants/conv/direct/totals.cuh"

namespace jc::direct {

template <class C>
struct Scalars {
  using Rows = typename C::Rows;
  using Columns = typename C::Columns;
  static constexpr int kItems = C::kGroups * C::kChannels;

  struct Pixels {
    float values[Columns::kIndices][kItems];
  };
  struct Cotangent {
    float values[C::kFeatures];
  };
  using Weights = float[Rows::kTaps][Columns::kTaps][C::kChannels][C::kFeatures];
  using FilterSums = Weights;

  static JC_INLINE int lane_in_block() { return threadIdx.x % C::kLanes; }
  static JC_INLINE int slot() { return threadIdx.x / C::kLanes; }
  static JC_INLINE typename C::Image own_channels(typename C::Image image) { return image; }

  static JC_INLINE Pixels for_fprop(const Line<C>& line) {
    Pixels pixels;
    unrolled<Columns::kIndices, kItems>([&](int i, int j) { pixels.values[i][j] = pinned(line.columns[0][i][j]); });
    return pixels;
  }
  static JC_INLINE Pixels for_wgrad(const Line<C>& line) { return for_fprop(line); }

  static JC_INLINE Cotangent cotangent_of(const auto& items) {
    Cotangent cotangent;
    unrolled<C::kFeatures>([&](int feature) { cotangent.values[feature] = pinned(items[0][feature]); });
    return cotangent;
  }

  static JC_INLINE void load(typename C::Filter filter, Weights& weights) {
    unrolled<Rows::kTaps, Columns::kTaps, C::kChannels>([&](int row, int tap, int channel) {
      const auto items = filter.moved(row, tap, channel).read();
      unrolled<C::kFeatures>([&](int feature) { weights[row][tap][channel][feature] = pinned(items[feature]); });
    });
  }

  // Adds one of a step's rows of the image to all the sums that are open.
  static JC_INLINE void add(int index, const Pixels& pixels, const Weights& weights, Window<C, Sums<C>>& sums) {
    unrolled<Rows::kLive, Columns::kTaps, C::kChannels, C::kFeatures, Columns::kPositions>(
        [&](int row, int tap, int channel, int feature, int column) {
          const int row_tap = tap_of<Rows>(index, row), i = index_of<Columns>(tap, column);
          float& sum = sums[row][column].values[0][feature];
          if (row_tap >= 0 && i >= 0)
            sum = fmaf(pixels.values[i][item_of(channel, feature)], weights[row_tap][tap][channel][feature], sum);
        });
  }

  // Adds the terms of one position to one row of the filter's gradient.
  static JC_INLINE void add(int row_tap, int column, const Pixels& pixels, const Cotangent& cotangent,
                            FilterSums& sums) {
    unrolled<C::kFeatures, C::kChannels, Columns::kTaps>([&](int feature, int channel, int tap) {
      float& sum = sums[row_tap][tap][channel][feature];
      if (const int i = index_of<Columns>(tap, column); i >= 0)
        sum = fmaf(pixels.values[i][item_of(channel, feature)], cotangent.values[feature], sum);
    });
  }

  // The filter starts at the thread's features.
  static JC_INLINE void write(const Thread<C>& thread, const FilterSums& sums, typename C::Filter filter) {
    merge_filters<C, C::kLanes, C::kChannels>(
        thread, sums, [&](int row, int tap, int channel) { return filter.moved(row, tap, channel); });
  }

 private:
  // The item of a pixel that is this channel of the feature's group.
  static JC_INLINE constexpr int item_of(int channel, int feature) {
    return feature / (C::kFeatures / C::kGroups) * C::kChannels + channel;
  }
};

}  // namespace jc::direct
