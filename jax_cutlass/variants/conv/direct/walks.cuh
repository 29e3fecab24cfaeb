// Which pixels a thread of a direct kernel reads and writes. walks.py describes the constants of an axis.
#pragma once

#include "variants/conv/direct/arrays.cuh"

namespace jc::direct {

// The tap that joins one of a step's indices to one of its live positions, or -1 if none does.
template <class Axis>
JC_INLINE constexpr int tap_of(int index, int position) {
  const int distance = (index + Axis::kFirstIndex) * Axis::kSpread + Axis::kPadding -
                       (position + Axis::kFirstPosition) * Axis::kStride;
  const int tap = distance / Axis::kDilation;
  return distance % Axis::kDilation == 0 && 0 <= tap && tap < Axis::kTaps ? tap : -1;
}

JC_INLINE bool within(int index, int count) { return unsigned(index) < unsigned(count); }

// Removes the lowest digit of a number in a mixed radix, and returns it.
template <int Radix>
JC_INLINE int take(unsigned& number) {
  const int digit = number % Radix;
  number /= Radix;
  return digit;
}

// The work of one thread: a strip of columns, and a run of rows along which it slides in steps.
template <class C>
struct Item {
  using Rows = typename C::Rows;
  using Columns = typename C::Columns;

  Place result;           // This is at the strip's first column.
  int first_index;        // The image's column that the strip reads first.
  int row_class;          // The rows that the run has are this one and those a multiple of the spacing after it.
  int start, stop;        // The run's positions, counted in that class.
  int first_step, last_step;  // No step from the second on reads the image.

  JC_INLINE Item(unsigned number, int lane) {
    const int column_class = take<Columns::kSpacing>(number), strip = take<Columns::kSteps>(number);
    result.column = column_class + Columns::kSpacing * Columns::kPositions * strip;
    first_index = column_class + Columns::kOrigin + Columns::kSpacing * (Columns::kAdvance * strip + Columns::kFirstIndex);
    row_class = take<Rows::kSpacing>(number);
    const int run = take<C::kRuns>(number);
    const int positions = ceil_div(Rows::kResultExtent - row_class, Rows::kSpacing);
    if constexpr (C::kIsWgrad) {  // Its runs divide the image's rows, and the others' the result's.
      start = 0, stop = positions, first_step = C::kFirstStep + run * C::kRunSteps;
      last_step = least(first_step + C::kRunSteps, C::kLastStep);
    } else {
      start = run * (C::kRunSteps * Rows::kPositions), stop = least(start + C::kRunSteps * Rows::kPositions, positions);
      first_step = most(run * C::kRunSteps + C::kLeadingStep, C::kFirstStep);
      last_step = least((run + 1) * C::kRunSteps + C::kClosingStep + (Rows::kFirstPosition % Rows::kPositions != 0), C::kLastStep);
    }
    result.outer[2] = take<C::Outer2::kResultExtent>(number), result.outer[1] = take<C::Outer1::kResultExtent>(number);
    result.outer[0] = take<C::Outer0::kResultExtent>(number), result.image = number;
    result.channel = lane * C::kFeatures;
  }

  JC_INLINE bool has_column(int position) const {
    constexpr int kLastStart = Columns::kSpacing * (Columns::kPositions * (Columns::kSteps - 1) + 1) - 1;
    const int offset = Columns::kSpacing * position;
    return kLastStart + offset < Columns::kResultExtent || result.column + offset < Columns::kResultExtent;
  }
  JC_INLINE bool reads_column(int index) const {
    constexpr int kLeast = Columns::kOrigin + Columns::kSpacing * Columns::kFirstIndex;
    constexpr int kMost = kLeast + Columns::kSpacing * (Columns::kAdvance * (Columns::kSteps - 1) + 1) - 1;
    const int offset = Columns::kSpacing * index;
    return (kLeast + offset >= 0 && kMost + offset < Columns::kImageExtent) ||
           within(first_index + offset, Columns::kImageExtent);
  }

  JC_INLINE int result_row(int step, int position) const {
    return row_class + Rows::kSpacing * (Rows::kPositions * step + Rows::kFirstPosition + position);
  }
  JC_INLINE bool has_row(int step, int position) const {
    return within(Rows::kPositions * step + Rows::kFirstPosition + position - start, most(stop - start, 0));
  }
  JC_INLINE int image_row(int step, int index) const {
    return row_class + Rows::kOrigin + Rows::kSpacing * (Rows::kAdvance * step + Rows::kFirstIndex + index);
  }
  JC_INLINE bool reads_row(int step, int index) const {
    return step < last_step && within(image_row(step, index), Rows::kImageExtent);
  }
  JC_INLINE bool is_open(int step) const { return Rows::kPositions * step + Rows::kFirstPosition < stop; }
};

// What is not unrolled of a sum: one tap along each outer axis, and some of a group's channels.
template <class C>
struct Turn {
  Place filter, image;
  bool exists = true;  // Whether those taps meet the image.

  JC_INLINE Turn(unsigned number, const Item<C>& item) {
    filter.image = take<C::kGroupChannels / C::kChannels>(number) * C::kChannels;
    filter.column = 0, filter.channel = item.result.channel;
    image.image = item.result.image, image.column = item.first_index;
    image.channel = item.result.channel / C::kGroupFeatures * C::kGroupChannels + filter.image;
    meet<typename C::Outer2>(2, number, item), meet<typename C::Outer1>(1, number, item);
    meet<typename C::Outer0>(0, number, item);
  }

 private:
  template <class Axis>
  JC_INLINE void meet(int axis, unsigned& number, const Item<C>& item) {
    filter.outer[axis] = take<Axis::kTaps>(number);
    const int place = item.result.outer[axis] * Axis::kStride + filter.outer[axis] * Axis::kDilation - Axis::kPadding;
    image.outer[axis] = place / Axis::kSpread;
    exists &= place % Axis::kSpread == 0 && within(image.outer[axis], Axis::kImageExtent);
  }
};

// One row of a strip of the image, as it is stored. Columns outside the image keep the zeros that they start as.
template <class C>
struct Line {
  using Columns = typename C::Columns;
  static constexpr int kItems = C::kGroups * C::kChannels;

  typename C::Image::Own columns[Columns::kIndices] = {};

  JC_INLINE void fetch(typename C::Image image, const Item<C>& item, int step, int index) {
    if (!item.reads_row(step, index)) {
      if (C::kClearsLines) *this = {};
      return;
    }
    image = image.moved(item.image_row(step, index));
#pragma unroll
    for (int i = 0; i < Columns::kIndices; ++i)
      if (item.reads_column(i)) columns[i] = image.moved(0, Columns::kSpacing * i).read();
  }

  JC_INLINE void decode(float (&values)[Columns::kIndices][kItems]) const {
#pragma unroll
    for (int i = 0; i < Columns::kIndices; ++i)
#pragma unroll
      for (int j = 0; j < kItems; ++j) values[i][j] = pinned(columns[i][j]);
  }
};

// Calls `term` with the column's tap, the channel, the feature and the image's value of each term that one row of the
// image adds to one position.
template <class C>
JC_INLINE void for_terms(int position, const float (&line)[C::Columns::kIndices][Line<C>::kItems], auto term) {
#pragma unroll
  for (int i = 0; i < C::Columns::kIndices; ++i) {
    const int tap = tap_of<typename C::Columns>(i, position);
    if (tap < 0) continue;
#pragma unroll
    for (int channel = 0; channel < C::kChannels; ++channel)
#pragma unroll
      for (int feature = 0; feature < C::kFeatures; ++feature)
        term(tap, channel, feature, line[i][feature / (C::kFeatures / C::kGroups) * C::kChannels + channel]);
  }
}

// Moves the live rows of a strip on by one step. The rows that enter are zeros.
template <class C>
JC_INLINE void slide(float (&rows)[C::Rows::kLive][C::Columns::kPositions][C::kFeatures]) {
#pragma unroll
  for (int row = 0; row < C::Rows::kLive; ++row)
#pragma unroll
    for (int column = 0; column < C::Columns::kPositions; ++column)
#pragma unroll
      for (int feature = 0; feature < C::kFeatures; ++feature) {
        const int source = row + C::Rows::kPositions;
        rows[row][column][feature] = source < C::Rows::kLive ? rows[source][column][feature] : 0;
      }
}

// A block's threads are slots of lanes. A lane has some features, and a slot some items.
template <class C>
struct Thread {
  int lane, slot, turn, part;

  // The blocks of a filter's gradient each have one of so many turns.
  template <int Turns>
  static JC_INLINE Thread among() {
    unsigned block = blockIdx.x;
    const int lane = take<C::kLaneBlocks>(block) * C::kLanes + threadIdx.x % C::kLanes, turn = take<Turns>(block);
    return {lane, int(threadIdx.x / C::kLanes), turn, int(block)};
  }
  JC_INLINE bool has_features() const { return C::kLaneBlocks * C::kLanes == C::kAllLanes || lane < C::kAllLanes; }
};

}  // namespace jc::direct
