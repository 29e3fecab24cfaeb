// How threads and kernels meet.
#pragma once

#include "kernels/common/atoms.cuh"
#include "kernels/common/meta.cuh"

namespace jc {

// The value that another lane holds.
template <class T>
JC_INLINE T shuffle(T value, int lane, int width = 32) {
  return __shfl_sync(~0u, value, lane, width);
}

template <class T>
JC_INLINE math::Complex<T> shuffle(math::Complex<T> value, int lane, int width = 32) {
  return {shuffle(value.re, lane, width), shuffle(value.im, lane, width)};
}

template <class T>
JC_INLINE T shuffle_xor(T value, int bits) {
  return __shfl_xor_sync(~0u, value, bits);
}

template <class T>
JC_INLINE math::Complex<T> shuffle_xor(math::Complex<T> value, int bits) {
  return {shuffle_xor(value.re, bits), shuffle_xor(value.im, bits)};
}

// From sm90 on, a kernel may start while the one before it runs. It must touch no global memory before this call.
template <bool Overlaps>
JC_INLINE void await_predecessor() {
  if constexpr (Overlaps) {
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;");
  }
}

}  // namespace jc
