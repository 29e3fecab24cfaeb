// How the direct kernels touch memory. Tests replace this file to run those kernels on the host.
#pragma once

#include "backends/common/elements.cuh"

namespace jc::direct {

JC_INLINE char* shared_memory() {
  extern __shared__ __align__(16) char memory[];
  return memory;
}

template <class T>
JC_INLINE T load(const T* address) {
  return *address;
}

template <class T>
JC_INLINE void store(T* address, T value) {
  *address = value;
}

}  // namespace jc::direct
