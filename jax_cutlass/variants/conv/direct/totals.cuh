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

// All the threads of a block call this. `own(i)` is the state of feature i % kFeatures in line i / kFeatures, and
// `line(i)` the start of that line of features in memory.
template <class C, class State, int Count>
JC_INLINE void merge_slots(const Thread<C>& thread, auto own, auto line) {
  constexpr int kThreads = C::kLanes * C::kSlots, kBatch = C::kSharedBytes / sizeof(State) / kThreads;
  State* const states = reinterpret_cast<State*>(shared_memory());
#pragma unroll
  for (int first = 0; first < Count; first += kBatch) {
    const int count = least(kBatch, Count - first);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      if (i < count) states[i * kThreads + threadIdx.x] = own(first + i);
    __syncthreads();
#pragma unroll 1
    for (int i = thread.slot; i < count; i += C::kSlots) {
      const State* const parts = states + i * kThreads + threadIdx.x % C::kLanes;
      State total = parts[0];
#pragma unroll 8
      for (int slot = 1; slot < C::kSlots; ++slot) total = total.merged(parts[slot * C::kLanes]);
      State* const start = line((first + i) / C::kFeatures);
      if (thread.has_features()) store(start + thread.lane * C::kFeatures + (first + i) % C::kFeatures, total);
    }
  }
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
    State* const line = static_cast<State*>(array) + int64_t(thread.part) * (C::kAllLanes * C::kFeatures);
    merge_slots<C, State, C::kFeatures>(thread, [&](int i) { return states[i]; }, [&](int) { return line; });
  }
};

}  // namespace jc::direct
