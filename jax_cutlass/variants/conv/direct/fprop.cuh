// A direct fprop or dgrad. A thread holds its features' weights, and the sums of the rows that are still open. Each row
// of the image is read once, and added to all of those. ports.py generates the `Epilogue`.
#pragma once

#include "variants/conv/direct/totals.cuh"

namespace jc::direct {

template <class C, class Multiplier, class Epilogue>
struct Fprop {
  using Rows = typename C::Rows;
  using Columns = typename C::Columns;
  using Inputs = typename Epilogue::Inputs;

  const Item<C>& item;
  const Epilogue epilogue;  // Its arrays start at the item.
  typename Epilogue::Totals& totals;
  typename Multiplier::Weights weights;
  Window<C, Sums<C>> sums = {};
  Inputs held[C::kImages] = {};

  // What one step loads, some steps before it needs that.
  struct Stage {
    Line<C> lines[Rows::kAdvance];
    Inputs inputs[C::kImages][Rows::kPositions][Columns::kPositions] = {};
  };

  static JC_INLINE void run(typename C::Image image, typename C::Filter filter, const Epilogue& epilogue) {
    const Thread<C> thread(Multiplier::lane_in_block(), Multiplier::slot(), 1);
    const unsigned number = thread.part * C::kSlots + thread.slot;
    typename Epilogue::Totals totals;
    await_predecessor<C::kOverlaps>();
    if (thread.has_features() && number < C::kItems) {
      const Item<C> item(number, thread.lane);
      Fprop own{item, epilogue.from(item.result), totals};
      item.for_images([&](int half, int images) { own.epilogue.hold(own.held[half], images); });
      if constexpr (C::kTurns == 1)
        own.with_resident_weights(Multiplier::own_channels(image), filter);
      else
        own.in_turns(Multiplier::own_channels(image), filter);
    }
    epilogue.write(thread, totals);
  }

  JC_INLINE void with_resident_weights(typename C::Image image, typename C::Filter filter) {
    const Turn<C> turn(0, item);
    const int last_step = turn.exists ? item.last_step : item.first_step;
    int step = item.first_step;
    Stage ring[C::kStages];
    image = image.from(turn.image);
    unrolled<C::kStages>([&](int stage) {
      if (turn.exists)
        unrolled<Rows::kAdvance>([&](int i) { ring[stage].lines[i].fetch(image, item, step + stage, i); });
      fetch_inputs(ring[stage], step + stage);
    });
    Multiplier::load(filter.from(turn.filter), weights);
#pragma unroll 1
    while (step < last_step) {
#pragma unroll
      for (Stage& stage : ring) {
        unrolled<Rows::kAdvance>([&](int i) {
          const auto pixels = Multiplier::for_fprop(stage.lines[i]);
          stage.lines[i].fetch(image, item, step + C::kStages, i);
          Multiplier::add(i, pixels, weights, sums);
        });
        finish(stage, step);
        fetch_inputs(stage, step + C::kStages);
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
        unrolled<Rows::kAdvance>([&](int i) { stage.lines[i].fetch(image.from(turn.image), item, step, i); });
        Multiplier::load(filter.from(turn.filter), weights);
        unrolled<Rows::kAdvance>(
            [&](int i) { Multiplier::add(i, Multiplier::for_fprop(stage.lines[i]), weights, sums); });
      }
      finish(stage, step);
    }
  }

  // Calls `visit` with each position that a step closes, and with its distance from the item's start.
  JC_INLINE void for_closed(int step, auto visit) const {
    unrolled<Rows::kPositions>([&](int row) {
      if (!item.has_row(step, row)) return;
      item.for_images([&](int half, int images) {
        unrolled<Columns::kPositions>([&](int column) {
          const Distance distance{item.result_row(step, row), Columns::kSpacing * column, images};
          if (item.has_column(column)) visit(half, row, column, distance);
        });
      });
    });
  }

  JC_INLINE void fetch_inputs(Stage& stage, int step) const {
    for_closed(step, [&](int half, int row, int column, Distance distance) {
      epilogue.fetch(stage.inputs[half][row][column], distance);
    });
  }

  JC_INLINE void finish(const Stage& stage, int step) {
    for_closed(step, [&](int half, int row, int column, Distance distance) {
      epilogue.finish(sums[row][column].values[half], held[half], stage.inputs[half][row][column], distance, totals);
    });
    slide<C>(sums);
  }
};

}  // namespace jc::direct
