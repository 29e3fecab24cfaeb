// A direct fprop or dgrad. A thread holds its features' weights, and the sums of the rows that are still open. Each row
// of the image is read once, and added to all of those. source.py generates the `Epilogue`.
#pragma once

#include "variants/conv/direct/totals.cuh"

namespace jc::direct {

template <class C, class Epilogue>
struct Fprop {
  using Rows = typename C::Rows;
  using Columns = typename C::Columns;
  using Inputs = typename Epilogue::Inputs;

  const Item<C>& item;
  const Epilogue epilogue;  // Its arrays start at the item.
  typename Epilogue::Totals& totals;
  float weights[Rows::kTaps][Columns::kTaps][C::kChannels][C::kFeatures];
  float sums[Rows::kLive][Columns::kPositions][C::kFeatures] = {};
  Inputs held = {};

  // What one step loads, some steps before it needs that.
  struct Stage {
    Line<C> lines[Rows::kAdvance];
    Inputs inputs[Rows::kPositions][Columns::kPositions] = {};
  };

  static JC_INLINE void run(typename C::Image image, typename C::Filter filter, const Epilogue& epilogue) {
    const auto thread = Thread<C>::template among<1>();
    const unsigned number = thread.part * C::kSlots + thread.slot;
    typename Epilogue::Totals totals;
    await_predecessor<C::kOverlaps>();
    if (thread.has_features() && number < C::kItems) {
      const Item<C> item(number, thread.lane);
      Fprop own{item, epilogue.from(item.result), totals};
      own.epilogue.hold(own.held);
      if constexpr (C::kTurns == 1)
        own.with_resident_weights(image, filter);
      else
        own.in_turns(image, filter);
    }
    epilogue.write(thread, totals);
  }

  JC_INLINE void with_resident_weights(typename C::Image image, typename C::Filter filter) {
    const Turn<C> turn(0, item);
    const int last_step = turn.exists ? item.last_step : item.first_step;
    Stage ring[C::kStages];
    image = image.from(turn.image);
#pragma unroll
    for (int stage = 0; stage < C::kStages; ++stage) {
#pragma unroll
      for (int i = 0; i < Rows::kAdvance; ++i)
        if (turn.exists) ring[stage].lines[i].fetch(image, item, item.first_step + stage, i);
      fetch_inputs(ring[stage], item.first_step + stage);
    }
    load_weights(filter.from(turn.filter));
    int step = item.first_step;
#pragma unroll 1
    while (step < last_step) {
#pragma unroll
      for (int stage = 0; stage < C::kStages; ++stage) {
#pragma unroll
        for (int i = 0; i < Rows::kAdvance; ++i) {
          float line[Columns::kIndices][Line<C>::kItems];
          ring[stage].lines[i].decode(line);
          ring[stage].lines[i].fetch(image, item, step + C::kStages, i);
          add(i, line);
        }
        finish(ring[stage], step);
        fetch_inputs(ring[stage], step + C::kStages);
        if (++step == last_step) break;
      }
    }
#pragma unroll 1
    for (; item.is_open(step); ++step) fetch_inputs(ring[0], step), finish(ring[0], step);
  }

  JC_INLINE void in_turns(typename C::Image image, typename C::Filter filter) {
    Stage stage;
#pragma unroll 1
    for (int step = item.first_step; item.is_open(step); ++step) {
      fetch_inputs(stage, step);
#pragma unroll 1
      for (int number = 0; number < (step < item.last_step ? C::kTurns : 0); ++number) {
        const Turn<C> turn(number, item);
        if (!turn.exists) continue;
#pragma unroll
        for (int i = 0; i < Rows::kAdvance; ++i) stage.lines[i].fetch(image.from(turn.image), item, step, i);
        load_weights(filter.from(turn.filter));
#pragma unroll
        for (int i = 0; i < Rows::kAdvance; ++i) {
          float line[Columns::kIndices][Line<C>::kItems];
          stage.lines[i].decode(line);
          add(i, line);
        }
      }
      finish(stage, step);
    }
  }

  JC_INLINE void load_weights(typename C::Filter filter) {
#pragma unroll
    for (int row = 0; row < Rows::kTaps; ++row)
#pragma unroll
      for (int column = 0; column < Columns::kTaps; ++column)
#pragma unroll
        for (int channel = 0; channel < C::kChannels; ++channel) {
          const auto items = filter.moved(row, column, channel).read();
#pragma unroll
          for (int feature = 0; feature < C::kFeatures; ++feature)
            weights[row][column][channel][feature] = pinned(items[feature]);
        }
  }

  JC_INLINE void add(int index, const float (&line)[Columns::kIndices][Line<C>::kItems]) {
#pragma unroll
    for (int row = 0; row < Rows::kLive; ++row) {
      const int row_tap = tap_of<Rows>(index, row);
      if (row_tap < 0) continue;
#pragma unroll
      for (int column = 0; column < Columns::kPositions; ++column)
        for_terms<C>(column, line, [&](int tap, int channel, int feature, float x) {
          float& sum = sums[row][column][feature];
          sum = fmaf(x, weights[row_tap][tap][channel][feature], sum);
        });
    }
  }

  // Calls `visit` with each position that a step closes, and with its distance from the item's start.
  JC_INLINE void for_closed(int step, auto visit) const {
#pragma unroll
    for (int row = 0; row < Rows::kPositions; ++row) {
      if (!item.has_row(step, row)) continue;
#pragma unroll
      for (int column = 0; column < Columns::kPositions; ++column)
        if (item.has_column(column)) visit(row, column, item.result_row(step, row), Columns::kSpacing * column);
    }
  }

  JC_INLINE void fetch_inputs(Stage& stage, int step) const {
    for_closed(step, [&](int row, int column, int rows, int columns) {
      epilogue.fetch(stage.inputs[row][column], rows, columns);
    });
  }

  JC_INLINE void finish(const Stage& stage, int step) {
    for_closed(step, [&](int row, int column, int rows, int columns) {
      epilogue.finish(sums[row][column], held, stage.inputs[row][column], rows, columns, totals);
    });
    slide<C>(sums);
  }
};

}  // namespace jc::direct
