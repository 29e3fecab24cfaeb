// Compile-time helpers. This file also compiles for the host.
#pragma once

#ifdef __CUDACC__
#define JC_INLINE __device__ __forceinline__
#else
#define JC_INLINE inline
#endif

namespace jc {

template <int... I>
struct Indices {};

template <int Count, int... I>
constexpr auto indices() {
  if constexpr (Count == 0)
    return Indices<I...>{};
  else
    return indices<Count - 1, Count - 1, I...>();
}

// FirstOf is the type of the first When whose condition holds, or else its last argument.
template <bool Condition, class T>
struct When {};
template <class Otherwise, class...>
struct Cases {
  using Type = Otherwise;
};
template <class T, class... Rest>
struct Cases<When<true, T>, Rest...> : Cases<T> {};
template <class T, class... Rest>
struct Cases<When<false, T>, Rest...> : Cases<Rest...> {};
template <class... All>
using FirstOf = typename Cases<All...>::Type;
template <bool First, class A, class B>
using Either = FirstOf<When<First, A>, B>;

// Neighbouring elements that are loaded and stored as one.
template <class T, int Count>
struct alignas(sizeof(T) * Count < 16 ? sizeof(T) * Count : 16) Vector {
  T items[Count];

  JC_INLINE const T& operator[](int index) const { return items[index]; }
};

// A kernel's parameter with a value for each member of a grouped product.
template <class T, int Count>
struct Several {
  T items[Count];
};

constexpr int least(int x, int y) { return x < y ? x : y; }
constexpr int most(int x, int y) { return x < y ? y : x; }
constexpr int ceil_div(int x, int y) { return (x + y - 1) / y; }

}  // namespace jc
