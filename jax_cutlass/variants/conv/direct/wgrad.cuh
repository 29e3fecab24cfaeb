// A direct wgrad. A thread holds the sums of its features' taps, and the rows of the cotangent that are still open. It
// goes through several items, and each block writes its own sums.
#pragma once

#include "variants/conv/direct/totals.cuh"

namespace jc::direct {

template <class C, class Multiplier>
struct Wgrad {
  using Rows = typename C::Rows;
  using Columns = typename C::Columns;
  using Cotangent = typename Multiplier::Cotangent;
  using Row = typename C::Result::Own[Columns::kPositions][C::kImages];
  static constexpr int kEntering = Rows::kLive - Rows::kPositions;  // A step loads the live rows from this one on.

  typename Multiplier::FilterSums sums = {};

  struct Stage {
    Line<C> lines[Rows::kAdvance];
    Row cotangents[Rows::kPositions] = {};
  };

  static JC_INLINE void run(typename C::Image image, typename C::Result result, typename C::Filter parts) {
    const Thread<C> thread(Multiplier::lane_in_block(), Multiplier::slot(), C::kTurns);
    const unsigned first = thread.part * C::kSlots + thread.slot;
    Wgrad own;
    await_predecessor<C::kOverlaps>();
#pragma unroll 1
    for (unsigned number = first; number < C::kItems && thread.has_features(); number += C::kParts * C::kSlots) {
      const Item<C> item(number, thread.lane);
      if (const Turn<C> turn(thread.turn, item); turn.exists)
        own.add_item(item, Multiplier::own_channels(image.from(turn.image)), result.from(item.result));
    }
    parts.start += thread.part * C::kFilterItems;
    Multiplier::write(thread, own.sums, parts.from(Turn<C>(thread.turn, Item<C>(0, thread.lane)).filter));
  }

  JC_INLINE void add_item(const Item<C>& item, typename C::Image image, typename C::Result result) {
    Window<C, Cotangent> cotangents;
    Row opening[Rows::kLive] = {};
    Stage ring[C::kStages];
    int step = item.first_step;
    unrolled<kEntering>([&](int row) { fetch(opening[row], item, result, step, row); });
    unrolled<C::kStages>([&](int stage) {
      fetch_entering(ring[stage], item, result, step + stage);
      unrolled<Rows::kAdvance>([&](int i) { ring[stage].lines[i].fetch(image, item, step + stage, i); });
    });
    unrolled<kEntering>([&](int row) { decode(opening[row], cotangents[row]); });
    // Most rounds lie inside the result, and a loop of their own spares those the tests of their rows.
    const auto round = [&]<bool IsInside>() {
#pragma unroll
      for (Stage& stage : ring) {
        unrolled<Rows::kPositions>([&](int row) { decode(stage.cotangents[row], cotangents[kEntering + row]); });
        fetch_entering(stage, item, result, step + C::kStages);
        unrolled<Rows::kAdvance>([&](int i) {
          const auto pixels = Multiplier::for_wgrad(stage.lines[i]);
          stage.lines[i].fetch(image, item, step + C::kStages, i);
          add<IsInside>(item, step, i, pixels, cotangents);
        });
        slide<C>(cotangents);
        if (++step == item.last_step && !IsInside) break;
      }
    };
    const auto is_inside = [&] {
      const int last = step + C::kStages - 1;
      return C::kHasInside && last < item.last_step && item.has_row(step, 0) && item.has_row(last, Rows::kLive - 1);
    };
#pragma unroll 1
    while (step < item.last_step) {
#pragma unroll 1
      while (is_inside()) round.template operator()<true>();
      if (step < item.last_step) round.template operator()<false>();
    }
  }

  static JC_INLINE void fetch(Row& own, const Item<C>& item, typename C::Result result, int step, int row) {
    if (!item.has_row(step, row)) return;
    item.for_images([&](int half, int images) {
      const auto line = result.moved(item.result_row(step, row), 0, images);
      unrolled<Columns::kPositions>([&](int column) {
        if (item.has_column(column)) own[column][half] = line.moved(0, Columns::kSpacing * column).read();
      });
    });
  }

  static JC_INLINE void fetch_entering(Stage& stage, const Item<C>& item, typename C::Result result, int step) {
    if (step < item.last_step)
      unrolled<Rows::kPositions>([&](int row) { fetch(stage.cotangents[row], item, result, step, kEntering + row); });
  }

  static JC_INLINE void decode(const Row& row, Cotangent (&values)[Columns::kPositions]) {
    unrolled<Columns::kPositions>([&](int column) { values[column] = Multiplier::cotangent_of(row[column]); });
  }

  // A position that the item lacks is skipped, and not taken as zero, which would spread an infinity to other taps.
  template <bool IsInside>
  JC_INLINE void add(const Item<C>& item, int step, int index, const auto& pixels, const Window<C, Cotangent>& open) {
    unrolled<Rows::kLive>([&](int row) {
      const int row_tap = tap_of<Rows>(index, row);
      if (row_tap < 0 || !(IsInside || item.has_row(step, row))) return;
      unrolled<Columns::kPositions>([&](int column) {
        if (item.has_column(column)) Multiplier::add(row_tap, column, pixels, open[row][column], sums);
      });
    });
  }
};

}  // namespace jc::direct
