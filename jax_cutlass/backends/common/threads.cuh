// How threads pass data on: to other lanes, to shared memory by copies that they await later, and to the next kernel.
#pragma once

#include "backends/common/atoms.cuh"

namespace jc {

// The value that another lane holds.
JC_INLINE auto shuffle(auto value, int lane, int width = 32) { return __shfl_sync(~0u, value, lane, width); }

template <class T>
JC_INLINE math::Complex<T> shuffle(math::Complex<T> value, int lane, int width = 32) {
  return {shuffle(value.re, lane, width), shuffle(value.im, lane, width)};
}

JC_INLINE auto shuffle_xor(auto value, int bits) { return __shfl_xor_sync(~0u, value, bits); }

template <class T>
JC_INLINE math::Complex<T> shuffle_xor(math::Complex<T> value, int bits) {
  return {shuffle_xor(value.re, bits), shuffle_xor(value.im, bits)};
}

// Of two lanes that differ in `bit`, the lower ends with both their `low`s, and the upper with both their `high`s.
JC_INLINE void trade(auto& low, auto& high, int lane, int bit) {
  const bool upper = lane & bit;
  const auto received = shuffle_xor(upper ? low : high, bit);
  low = upper ? received : low, high = upper ? high : received;
}

// From sm90 on, a kernel may start while the one before it runs. It must touch no global memory before this call.
// The wait does not order non-coherent loads, which the compiler may hoist above it. So no kernel may use __ldg, or
// the __restrict__ pointers from which the compiler infers such loads. Plain loads are cached in L1 too.
template <bool Overlaps>
JC_INLINE void await_predecessor() {
  if constexpr (Overlaps) asm volatile("griddepcontrol.wait;" ::: "memory");
}

// Lets the next kernel of the stream start before this one has written its results. Call it only where that kernel is
// the next launch of the same recipe: XLA's kernels read a custom call's results by non-coherent loads.
template <bool Overlaps>
JC_INLINE void start_own_successor() {
  if constexpr (Overlaps) asm volatile("griddepcontrol.launch_dependents;");
}

JC_INLINE void commit_copies() { asm volatile("cp.async.commit_group;"); }

template <int Pending>
JC_INLINE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// Starts a copy of `Size` bytes, of which it reads the first `bytes` and writes zeros for the rest. Only whole chunks
// of 16 bytes can bypass L1, and they do unless they are `Cached`, as those are that other filter taps read again.
template <int Size, bool Cached = (Size < 16)>
JC_INLINE void copy_async(char* to, const char* from, int bytes) {
  const uint32_t address = cute::cast_smem_ptr_to_uint(to);
  if constexpr (Cached)
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(address), "l"(from), "n"(Size), "r"(bytes));
  else
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(address), "l"(from), "r"(bytes));
}

}  // namespace jc
