// Merges what the slots of a block have for each lane, in a fixed order. XLA merges the blocks.
#pragma once

#include "backends/common/threads.cuh"
#include "epilogue/states.cuh"
#include "variants/conv/direct/walks.cuh"

namespace jc::direct {

// These have the interface of states.cuh.
struct Sum {
  float value;

  static JC_INLINE Sum empty() { return {0}; }
  static JC_INLINE Sum of(float x) { return {x}; }
  JC_INLINE Sum merged(Sum other) const { return {value + other.value}; }
};

template <bool Greatest>
struct Extreme {
  float value;

  static JC_INLINE Extreme empty() { return {Greatest ? Float32::least() : Float32::most()}; }
  static JC_INLINE Extreme of(float x) { return {x}; }
  JC_INLINE Extreme merged(Extreme other) const {
    return {Greatest ? math::maximum(value, other.value) : math::minimum(value, other.value)};
  }
};

using math::Exponentials, math::Moments;

// All the threads of a block call this, as so many slots of so many lanes. It calls `write(i, total)` in one slot, with
// the total of `own(i)` over all slots of the lane.
template <class C, int Lanes, int Count>
JC_INLINE void merge_slots(int lane, int slot, auto own, auto write) {
  using State = decltype(own(0));
  constexpr int kThreads = C::kLanes * C::kSlots, kSlots = kThreads / Lanes;
  constexpr int kBatch = C::kSharedBytes / sizeof(State) / kThreads;
  State* const states = reinterpret_cast<State*>(shared_memory()) + lane;
  unrolled<ceil_div(Count, kBatch)>([&](int batch) {
    const int first = batch * kBatch, count = least(kBatch, Count - first);
    __syncthreads();
    unrolled<kBatch>([&](int i) {
      if (i < count) states[i * kThreads + slot * Lanes] = own(first + i);
    });
    __syncthreads();
#pragma unroll 1
    for (int i = slot; i < count; i += kSlots) {
      State total = states[i * kThreads];
#pragma unroll 8
      for (int other = 1; other < kSlots; ++other) total = total.merged(states[i * kThreads + other * Lanes]);
      write(first + i, total);
    }
  });
}

// Writes a block's sums of a filter's gradient. `line` gives the array that starts where a thread's features go.
template <class C, int Lanes, int Lines, int RowTaps, int Taps>
JC_INLINE void merge_filters(const Thread<C>& thread, const float (&sums)[RowTaps][Taps][Lines][C::kFeatures],
                             auto line) {
  const auto at = [](int i, auto get) {
    const int j = i / C::kFeatures;
    return get(j / Lines / Taps, j / Lines % Taps, j % Lines, i % C::kFeatures);
  };
  const auto own = [&](int row, int tap, int j, int feature) { return Sum{sums[row][tap][j][feature]}; };
  const auto address = [&](int row, int tap, int j, int feature) { return line(row, tap, j).start + feature; };
  merge_slots<C, Lanes, RowTaps * Taps * Lines * C::kFeatures>(
      threadIdx.x % Lanes, threadIdx.x / Lanes, [&](int i) { return at(i, own); },
      [&](int i, Sum total) {
        if (thread.has_features()) store(at(i, address), Float32::encode(total.value));
      });
}

// A reduction of an epilogue over all pixels. Its array has a line of features for each part.
template <class C, class State>
struct Total {
  State states[C::kFeatures];

  JC_INLINE Total() {
#pragma unroll
    for (State& state : states) state = State::empty();
  }
  JC_INLINE void add(int feature, float value) { states[feature] = states[feature].merged(State::of(value)); }
  JC_INLINE void write(const Thread<C>& thread, void* array) const {
    State* const own = static_cast<State*>(array) + (int64_t(thread.part) * C::kAllLanes + thread.lane) * C::kFeatures;
    merge_slots<C, C::kLanes, C::kFeatures>(
        thread.lane_in_block, thread.slot, [&](int i) { return states[i]; },
        [&](int i, State total) {
          if (thread.has_features()) store(own + i, total);
        });
  }
};

}  // namespace jc::direct
