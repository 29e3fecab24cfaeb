// The backward pass of a depthwise convolution along one axis. For each position, a thread computes the sums again, has
// the epilogue turn those into their cotangent, and adds that to both gradients. The cotangent need never be written.
#pragma once

#include "variants/conv/direct/totals.cuh"

namespace jc::direct {

// A step is named after the first row of the image in its window, which is the row of the gradient that it closes.
template <class C, class Epilogue>
struct Joint {
  static constexpr int kTaps = C::kTaps, kFeatures = C::kFeatures;
  using Inputs = typename Epilogue::Inputs;

  float filter_sums[kTaps][1][1][kFeatures] = {};
  typename Epilogue::Totals totals;

  struct Stage {
    typename C::Image::Own row = {};
    Inputs inputs = {};
  };

  static JC_INLINE void run(typename C::Image image, typename C::Filter filter, const Epilogue& epilogue,
                            typename C::Adjoint adjoint, typename C::Gradient gradient, typename C::Parts parts) {
    const Thread<C> thread(threadIdx.x % C::kLanes, threadIdx.x / C::kLanes, 1);
    const unsigned number = thread.part * C::kSlots + thread.slot;
    Joint own;
    await_predecessor<C::kOverlaps>();
    if (thread.has_features() && number < C::kItems) {
      const Place at{int(number / C::kRuns), {}, 0, thread.lane * kFeatures}, lane{0, {}, 0, at.channel};
      const int start = C::kFirstStep + number % C::kRuns * C::kRunSteps;
      own.add_run(start, least(start + C::kRunSteps, C::kLastStep), image.from(at), filter.from(lane),
                  epilogue.from(at), adjoint.from(lane), gradient.from(at));
    }
    epilogue.write(thread, own.totals);
    parts.start += thread.part * C::kFilterItems + thread.lane * kFeatures;
    merge_filters<C, C::kLanes, 1>(thread, own.filter_sums, [&](int tap, int, int) { return parts.moved(tap); });
  }

  // The steps before `start` only open the rows of the gradient that the run closes.
  JC_INLINE void add_run(int start, int stop, typename C::Image image, typename C::Filter filter,
                         const Epilogue epilogue, typename C::Adjoint adjoint, typename C::Gradient gradient) {
    const auto row_at = [&](int row) {
      return row < stop + kTaps && within(row, C::kImageExtent) ? image.moved(row).read() : typename C::Image::Own{};
    };
    const auto has_position = [&](int step) { return step < stop && within(step + C::kPadding, C::kResultExtent); };
    const auto fetch = [&](Stage& stage, int step) {
      stage.row = row_at(step + kTaps - 1);
      if (has_position(step)) epilogue.fetch(stage.inputs, {step + C::kPadding, 0, 0});
    };
    const int first = start - (kTaps - 1);
    float weights[kTaps][kFeatures], adjoints[kTaps][kFeatures], window[kTaps][kFeatures], open[kTaps][kFeatures] = {};
    Stage ring[C::kStages];
    Inputs held = {};
#pragma unroll
    for (int stage = 0; stage < C::kStages; ++stage) fetch(ring[stage], first + stage);
    epilogue.hold(held, 0);
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      decode(filter.moved(tap).read(), weights[tap]), decode(row_at(first + tap), window[tap]);
      decode(adjoint.moved(C::kReversed ? kTaps - 1 - tap : tap).read(), adjoints[tap]);
    }
#pragma unroll 1
    for (int round = first; round < stop; round += C::kStages) {
#pragma unroll
      for (int stage = 0; stage < C::kStages; ++stage) {
        const int step = round + stage;
        const bool owns = within(step - start, stop - start);
        decode(ring[stage].row, window[kTaps - 1]);
        if (has_position(step)) {
          float sums[kFeatures] = {}, cotangents[kFeatures];
          for_taps([&](int tap, int i) { sums[i] = fmaf(window[tap][i], weights[tap][i], sums[i]); });
          epilogue.keep(sums, held, ring[stage].inputs, cotangents);
          for_taps([&](int tap, int i) { open[tap][i] = fmaf(cotangents[i], adjoints[tap][i], open[tap][i]); });
          if (owns) {
            for_taps([&](int tap, int i) {
              float& sum = filter_sums[tap][0][0][i];
              sum = fmaf(cotangents[i], window[tap][i], sum);
            });
            epilogue.finish(sums, held, ring[stage].inputs, {step + C::kPadding, 0, 0}, totals);
          }
        }
        fetch(ring[stage], step + C::kStages);
        if (owns && within(step, C::kImageExtent)) gradient.moved(step).write(open[0]);
        for_taps([&](int tap, int i) {
          open[tap][i] = tap + 1 < kTaps ? open[(tap + 1) % kTaps][i] : 0;
          window[tap][i] = window[least(tap + 1, kTaps - 1)][i];
        });
      }
    }
  }

  static JC_INLINE void for_taps(auto visit) { unrolled<kTaps, kFeatures>(visit); }

  static JC_INLINE void decode(const auto& items, float (&values)[kFeatures]) {
    unrolled<kFeatures>([&](int i) { values[i] = pinned(items[i]); });
  }
};

}  // namespace jc::direct
