// The instructions of the direct kernels that C++ lacks, and their accesses to memory.
// Tests replace this file to run those kernels on the host.
#pragma once

#include "backends/common/elements.cuh"

// This needs the declarations of atoms.cuh.
#include <cute/arch/mma_sm80.hpp>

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

// Each thread has two neighbours in the row of its quad, of an 8 × 8 matrix of 16-bit items.
JC_INLINE uint32_t transposed(uint32_t word) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
  return word;
}

// These add a product of 16 rows and 8 columns. The first has 16 terms, and the second 8.
template <class Element>
JC_INLINE void add_product(float (&d)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  using Atom =
      Either<Element::kMantissa == 7, cute::SM80_16x8x16_F32BF16BF16F32_TN, cute::SM80_16x8x16_F32F16F16F32_TN>;
  Atom::fma(d[0], d[1], d[2], d[3], a[0], a[1], a[2], a[3], b[0], b[1], d[0], d[1], d[2], d[3]);
}

template <class Element>
JC_INLINE void add_short_product(float (&d)[4], const uint32_t (&a)[2], uint32_t b) {
  using Atom = Either<Element::kMantissa == 7, cute::SM80_16x8x8_F32BF16BF16F32_TN, cute::SM80_16x8x8_F32F16F16F32_TN>;
  Atom::fma(d[0], d[1], d[2], d[3], a[0], a[1], b, d[0], d[1], d[2], d[3]);
}

}  // namespace jc::direct
