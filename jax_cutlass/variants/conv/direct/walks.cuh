// Which pixels a thread of a direct kernel reads and writes. walks.py describes the constants of an axis.
#pragma once

#include "variants/conv/direct/arrays.cuh"

namespace jc::direct {

// The tap that joins one of a step's indices to one of its live positions, or -1 if none does.
template <class Axis>
JC_INLINE constexpr int tap_of(int index, int position) {
  const int distance =
      (index + Axis::kFirstIndex) * Axis::kSpread + Axis::kPadding - (position + Axis::kFirstPosition) * Axis::kStride;
  const int tap = distance / Axis::kDilation;
  return distance % Axis::kDilation == 0 && 0 <= tap && tap < Axis::kTaps ? tap : -1;
}

// The index that a tap joins to a position, or -1 if the tap falls between two.
template <class Axis>
JC_INLINE constexpr int index_of(int tap, int position) {
  const int place = (position + Axis::kFirstPosition) * Axis::kStride + tap * Axis::kDilation - Axis::kPadding;
  return place % Axis::kSpread ? -1 : place / Axis::kSpread - Axis::kFirstIndex;
}

// Calls `visit` in nested loops of these counts, the first outermost. Its indices are constants once they are unrolled.
template <int Count, int... Others>
JC_INLINE void unrolled(auto visit) {
#pragma unroll
  for (int index = 0; index < Count; ++index) {
    if constexpr (sizeof...(Others) == 0)
      visit(index);
    else
      unrolled<Others...>([&](auto... inner) { visit(index, inner...); });
  }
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

  Place result;               // This is at the strip's first column.
  int first_index;            // The image's column that the strip reads first.
  int row_class;              // The rows that the run has are this one and those a multiple of the spacing after it.
  int start, stop;            // The run's positions, counted in that class.
  int first_step, last_step;  // No step from the second on reads the image.

  JC_INLINE Item(unsigned number, int lane) {
    const int image = take<C::kImageSlots>(number), column_class = take<Columns::kSpacing>(number);
    const int strip = take<Columns::kSteps>(number);
    result.column = column_class + Columns::kSpacing * Columns::kPositions * strip;
    first_index =
        column_class + Columns::kOrigin + Columns::kSpacing * (Columns::kAdvance * strip + Columns::kFirstIndex);
    row_class = take<Rows::kSpacing>(number);
    const int run = take<C::kRuns>(number);
    const int positions = ceil_div(Rows::kResultExtent - row_class, Rows::kSpacing);
    if constexpr (C::kIsWgrad) {  // Its runs divide the image's rows, and the others' the result's.
      start = 0, stop = positions, first_step = C::kFirstStep + run * C::kRunSteps;
      last_step = least(first_step + C::kRunSteps, C::kLastStep);
    } else {
      start = run * (C::kRunSteps * Rows::kPositions), stop = least(start + C::kRunSteps * Rows::kPositions, positions);
      first_step = most(run * C::kRunSteps + C::kLeadingStep, C::kFirstStep);
      last_step = least((run + 1) * C::kRunSteps + C::kClosingStep + (Rows::kFirstPosition % Rows::kPositions != 0),
                        C::kLastStep);
    }
    result.outer[2] = take<C::Outer2::kResultExtent>(number), result.outer[1] = take<C::Outer1::kResultExtent>(number);
    result.outer[0] = take<C::Outer0::kResultExtent>(number);
    result.image = number * (C::kImageSlots * C::kImages) + image;
    result.channel = lane * C::kFeatures;
  }

  // Calls `visit` with the index of each of the thread's images, and with its distance from the first.
  JC_INLINE void for_images(auto visit) const {
    unrolled<C::kImages>([&](int half) {
      const int distance = half * C::kImageSlots;
      if (C::kBatch % (C::kImageSlots * C::kImages) == 0 || result.image + distance < C::kBatch) visit(half, distance);
    });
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

  typename C::Image::Own columns[C::kImages][Columns::kIndices] = {};

  JC_INLINE void fetch(typename C::Image image, const Item<C>& item, int step, int index) {
    if (!item.reads_row(step, index)) {
      if (C::kClearsLines) *this = {};
      return;
    }
    item.for_images([&](int half, int images) {
      const auto line = image.moved(item.image_row(step, index), 0, images);
      unrolled<Columns::kIndices>([&](int i) {
        if (item.reads_column(i)) columns[half][i] = line.moved(0, Columns::kSpacing * i).read();
      });
    });
  }
};

// A thread's sums of one position.
template <class C>
struct Sums {
  float values[C::kImages][C::kFeatures];
};

// A value for each position of a strip's live rows.
template <class C, class T>
using Window = T[C::Rows::kLive][C::Columns::kPositions];

// Moves the rows on by one step. Those that enter are zeros.
template <class C, class T>
JC_INLINE void slide(T (&rows)[C::Rows::kLive][C::Columns::kPositions]) {
  unrolled<C::Rows::kLive, C::Columns::kPositions>([&](int row, int column) {
    const int source = row + C::Rows::kPositions;
    rows[row][column] = source < C::Rows::kLive ? rows[source % C::Rows::kLive][column] : T{};
  });
}

// A block's threads are slots of lanes. A lane has some features, and a slot some items.
template <class C>
struct Thread {
  int lane_in_block, slot, lane, turn, part;

  // The blocks of a filter's gradient each have one of so many turns.
  JC_INLINE Thread(int lane_in_block, int slot, unsigned turns) : lane_in_block(lane_in_block), slot(slot) {
    unsigned block = blockIdx.x;
    lane = take<C::kLaneBlocks>(block) * C::kLanes + lane_in_block, turn = block % turns, part = block / turns;
  }
  JC_INLINE bool has_features() const { return C::kLaneBlocks * C::kLanes == C::kAllLanes || lane < C::kAllLanes; }
};

}  // namespace jc::direct
