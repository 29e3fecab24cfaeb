// A direct wgrad. A thread holds the sums of its features' taps, and the rows of the cotangent that are still open. It
// goes through several items, and each block writes its own sums.
#pragma once

#include "variants/conv/direct/totals.cuh"

namespace jc::direct {

template <class C>
struct Wgrad {
  using Rows = typename C::Rows;
  using Columns = typename C::Columns;
  static constexpr int kEntering = Rows::kLive - Rows::kPositions;  // A step loads the live rows from this one on.

  float sums[Rows::kTaps][Columns::kTaps][C::kChannels][C::kFeatures] = {};

  using Row = typename C::Result::Own[Columns::kPositions];
  struct Stage {
    Line<C> lines[Rows::kAdvance];
    Row cotangents[Rows::kPositions] = {};
  };

  static JC_INLINE void run(typename C::Image image, typename C::Result result, typename C::Filter parts) {
    const auto thread = Thread<C>::template among<C::kTurns>();
    Wgrad own;
    await_predecessor<C::kOverlaps>();
    if (thread.has_features()) {
#pragma unroll 1
      for (unsigned number = thread.part * C::kSlots + thread.slot; number < C::kItems; number += C::kParts * C::kSlots) {
        const Item<C> item(number, thread.lane);
        if (const Turn<C> turn(thread.turn, item); turn.exists)
          own.add_item(item, image.from(turn.image), result.from(item.result));
      }
    }
    parts.start += thread.part * C::kFilterItems;
    own.write(thread, parts.from(Turn<C>(thread.turn, Item<C>(0, 0)).filter));
  }

  JC_INLINE void add_item(const Item<C>& item, typename C::Image image, typename C::Result result) {
    float cotangents[Rows::kLive][Columns::kPositions][C::kFeatures];
    Row opening[Rows::kLive] = {};
    Stage ring[C::kStages];
    int step = item.first_step;
#pragma unroll
    for (int row = 0; row < kEntering; ++row) fetch(opening[row], item, result, step, row);
#pragma unroll
    for (int stage = 0; stage < C::kStages; ++stage) {
      fetch_entering(ring[stage], item, result, step + stage);
#pragma unroll
      for (int i = 0; i < Rows::kAdvance; ++i) ring[stage].lines[i].fetch(image, item, step + stage, i);
    }
#pragma unroll
    for (int row = 0; row < Rows::kLive; ++row) decode(opening[row], cotangents[row]);
#pragma unroll 1
    while (step < item.last_step) {
#pragma unroll
      for (int stage = 0; stage < C::kStages; ++stage) {
#pragma unroll
        for (int row = 0; row < Rows::kPositions; ++row) decode(ring[stage].cotangents[row], cotangents[kEntering + row]);
        fetch_entering(ring[stage], item, result, step + C::kStages);
#pragma unroll
        for (int i = 0; i < Rows::kAdvance; ++i) {
          float line[Columns::kIndices][Line<C>::kItems];
          ring[stage].lines[i].decode(line);
          ring[stage].lines[i].fetch(image, item, step + C::kStages, i);
          add(item, step, i, line, cotangents);
        }
        slide<C>(cotangents);
        if (++step == item.last_step) break;
      }
    }
  }

  static JC_INLINE void fetch(Row& own, const Item<C>& item, typename C::Result result, int step, int row) {
    if (!item.has_row(step, row)) return;
    result = result.moved(item.result_row(step, row));
#pragma unroll
    for (int column = 0; column < Columns::kPositions; ++column)
      if (item.has_column(column)) own[column] = result.moved(0, Columns::kSpacing * column).read();
  }

  static JC_INLINE void fetch_entering(Stage& stage, const Item<C>& item, typename C::Result result, int step) {
#pragma unroll
    for (int row = 0; row < Rows::kPositions; ++row)
      if (step < item.last_step) fetch(stage.cotangents[row], item, result, step, kEntering + row);
  }

  static JC_INLINE void decode(const Row& row, float (&values)[Columns::kPositions][C::kFeatures]) {
#pragma unroll
    for (int column = 0; column < Columns::kPositions; ++column)
#pragma unroll
      for (int feature = 0; feature < C::kFeatures; ++feature) values[column][feature] = pinned(row[column][feature]);
  }

  // A position that the item lacks is skipped, and not taken as zero, which would spread an infinity to other taps.
  JC_INLINE void add(const Item<C>& item, int step, int index, const float (&line)[Columns::kIndices][Line<C>::kItems],
                     const float (&cotangents)[Rows::kLive][Columns::kPositions][C::kFeatures]) {
#pragma unroll
    for (int row = 0; row < Rows::kLive; ++row) {
      const int row_tap = tap_of<Rows>(index, row);
      if (row_tap < 0 || !item.has_row(step, row)) continue;
#pragma unroll
      for (int column = 0; column < Columns::kPositions; ++column) {
        if (!item.has_column(column)) continue;
        for_terms<C>(column, line, [&](int tap, int channel, int feature, float x) {
          float& sum = sums[row_tap][tap][channel][feature];
          sum = fmaf(x, cotangents[row][column][feature], sum);
        });
      }
    }
  }

  JC_INLINE void write(const Thread<C>& thread, typename C::Filter filter) const {
    constexpr int kTaps = Columns::kTaps, kChannels = C::kChannels, kFeatures = C::kFeatures;
    const auto own = [&](int i) {
      const int line = i / kFeatures;
      return Sum{sums[line / kChannels / kTaps][line / kChannels % kTaps][line % kChannels][i % kFeatures]};
    };
    merge_slots<C, Sum, Rows::kTaps * kTaps * kChannels * kFeatures>(thread, own, [&](int line) {
      return reinterpret_cast<Sum*>(filter.moved(line / kChannels / kTaps, line / kChannels % kTaps, line % kChannels).start);
    });
  }
};

}  // namespace jc::direct
