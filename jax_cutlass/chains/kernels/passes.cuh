// The loops in which a block's working threads run generated code. kernels/passes.py writes their bodies.
#pragma once

#include "chains/kernels/instructions.cuh"
#include "epilogue/math.cuh"

namespace jc::chain {

template <class Element, int Count>
JC_INLINE auto load(const char* array, unsigned index) {
  using Items = Vector<typename Element::Bits, Count>;
  return load_items<Items>(reinterpret_cast<const typename Element::Bits*>(array) + index);
}

template <class Element, class... Values>
JC_INLINE void store(char* array, int64_t index, Values... values) {
  using Bits = typename Element::Bits;
  using Items = Vector<Bits, sizeof...(Values)>;
  store_items<Items>(reinterpret_cast<Bits*>(array) + index, {{Bits(Element::encode(values))...}});
}

// Has the grid fetch a small array into L2, which is safe even while an earlier kernel writes it.
template <int Threads>
JC_INLINE void prefetch(const char* array, unsigned bytes) {
  if (const unsigned line = blockIdx.x * Threads + threadIdx.x; line < ceil_div(bytes, 128))
    prefetch_line(array + 128 * line);
}

// Calls `body` with each index below the count, dealt out to the threads of so many blocks.
template <int Threads, int Blocks, unsigned Count>
JC_INLINE void share(auto body) {
#pragma unroll 1
  for (unsigned index = (Blocks > 1 ? blockIdx.x * Threads : 0) + threadIdx.x; index < Count; index += Blocks * Threads)
    body(index);
}

// Each kind of reduction has a type for its state, the state of no terms, and a way to merge two.
struct Sum {
  using State = float;
  static JC_INLINE float none() { return 0; }
  static JC_INLINE float merge(float x, float y) { return x + y; }
};

template <bool Greatest>
struct Extreme {
  using State = float;
  static JC_INLINE float none() { return Greatest ? Float32::least() : Float32::most(); }
  static JC_INLINE float merge(float x, float y) { return Greatest ? math::maximum(x, y) : math::minimum(x, y); }
};

struct Placed {
  float value;
  int32_t index;
};

JC_INLINE Placed shuffle_xor(Placed own, int bits) {
  return {jc::shuffle_xor(own.value, bits), jc::shuffle_xor(own.index, bits)};
}
using jc::shuffle_xor;

// As in JAX, a NaN beats any number, and the first of equals wins.
template <bool Greatest>
struct PlaceOfExtreme {
  using State = Placed;
  static JC_INLINE Placed none() { return {Extreme<Greatest>::none(), 0x7fffffff}; }
  static JC_INLINE bool beats(float x, float y) { return (Greatest ? x > y : x < y) | (x != x & y == y); }
  static JC_INLINE Placed merge(Placed x, Placed y) {
    return beats(x.value, y.value) | (!beats(y.value, x.value) & x.index < y.index) ? x : y;
  }
};

// Takes so many reductions, each of so many vectors and by so many warps, whose parts the readers merge. `of_vector`
// gives the state of one vector. The order of the terms is fixed.
template <int Threads, class Kind, int Results, int Vectors, int Parts>
JC_INLINE void reduce(typename Kind::State (&parts)[Results * Parts], auto of_vector) {
  const unsigned lane = threadIdx.x % 32;
#pragma unroll 1
  for (unsigned part = threadIdx.x / 32; part < Results * Parts; part += Threads / 32) {
    typename Kind::State state = Kind::none();
#pragma unroll 8
    for (unsigned first = 0; first < Vectors; first += 32 * Parts) {
      const unsigned vector = first + part % Parts * 32 + lane;
      const auto own = of_vector(part / Parts, Vectors % (32 * Parts) ? least(vector, Vectors - 1) : vector);
      if (Vectors % (32 * Parts) == 0 || vector < Vectors) state = Kind::merge(state, own);
    }
#pragma unroll
    for (int bits = 1; bits < 32; bits *= 2) state = Kind::merge(state, shuffle_xor(state, bits));
    if (lane == 0) parts[part] = state;
  }
  meet<Threads>();
}

template <class Kind, int Parts>
JC_INLINE auto merged(const typename Kind::State* parts, unsigned result) {
  typename Kind::State state = parts[result * Parts];
#pragma unroll
  for (int part = 1; part < Parts; ++part) state = Kind::merge(state, parts[result * Parts + part]);
  return state;
}

// The kernel of a stage with no product. `releases` is as in product.cuh.
template <class Work>
JC_INLINE void run_alone(const Work& work, int releases) {
  auto& totals = *reinterpret_cast<typename Work::Totals*>(shared_memory());
  if (releases) start_own_successor<true>();
  work.prefetch_arrays();
  await_predecessor<true>();
  work.reduce_inputs(totals);
  work.store_aside(totals);
}

}  // namespace jc::chain
