// What CUTLASS's lowest layer needs: its barriers, and CuTe's MMA and copy atoms.
//
// Their headers pull in CUTLASS's whole numeric library, which the atoms do not use and which takes NVRTC
// longer than a kernel does. headers.py lists what is left out, and the few names still needed follow.
#pragma once

#include <cutlass/cutlass.h>

#include <cuda/std/cstdint>

#include "backends/common/meta.cuh"
#include "epilogue/complex.cuh"

using cuda::std::int16_t, cuda::std::int32_t, cuda::std::int64_t, cuda::std::int8_t;
using cuda::std::uint16_t, cuda::std::uint32_t, cuda::std::uint64_t, cuda::std::uint8_t;

namespace cute {
struct alignas(16) uint128_t {
  uint64_t halves[2];
};

template <class T>
using complex = jc::math::Complex<T>;

__device__ inline uint32_t cast_smem_ptr_to_uint(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}
}  // namespace cute

#include <cute/arch/copy_sm75.hpp>
