// Stands in for the instructions of the direct kernels on the host, and checks each address.
#pragma once

#include "attention/decoding/instructions.cuh"

namespace jc::direct {

using attention::add_product, attention::shared_memory;

template <class T>
T load(const T* address) {
  simt::check(address, sizeof(T));
  return simt::faults ? T{} : *address;
}

template <class T>
void store(T* address, T value) {
  if (simt::check(address, sizeof(T)); !simt::faults) *address = value;
}

inline uint32_t transposed(uint32_t word) {
  return simt::exchange(32, word, [](const uint32_t* words) {
    const int quad = threadIdx.x % 32 / 4, row = threadIdx.x % 4 * 2;
    const auto item = [&](int row) { return words[4 * row + quad / 2] >> quad % 2 * 16 & 0xffff; };
    return item(row) | item(row + 1) << 16;
  });
}

template <class Element>
void add_short_product(float (&sums)[4], const uint32_t (&a)[2], uint32_t b) {
  add_product<Element>(sums, {a[0], a[1], 0, 0}, {b, 0});
}

}  // namespace jc::direct
