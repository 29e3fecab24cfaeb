// Stands in for the memory accesses of the direct kernels on the host, and checks each address.
#pragma once

#include "attention/decoding/instructions.cuh"

namespace jc::direct {

using attention::shared_memory;

template <class T>
T load(const T* address) {
  simt::check(address, sizeof(T));
  return simt::faults ? T{} : *address;
}

template <class T>
void store(T* address, T value) {
  if (simt::check(address, sizeof(T)); !simt::faults) *address = value;
}

}  // namespace jc::direct
