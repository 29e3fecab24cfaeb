// Copies between global and shared memory by the Tensor Memory Accelerator.
#pragma once

#include "backends/common/view.cuh"
// barrier.h counts on a skipped header for this one.
#include <cutlass/arch/synclog.hpp>
// The barriers and the atoms.
#include <cutlass/arch/barrier.h>

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

namespace jc::hopper {

using FullBarrier = cutlass::arch::ClusterTransactionBarrier;
using EmptyBarrier = cutlass::arch::ClusterBarrier;

struct alignas(64) TensorMap {
  char bytes[128];
};

constexpr uint64_t kEvictNormal = 0x1000000000000000;

// A box of an array, given by its first element. `x` runs along the contiguous dimension. Maps of a kernel that is not
// batched have no outer dimensions.
template <bool Batched>
struct Box {
  const TensorMap& map;
  int x, y;
  const int (&outer)[kOuterRank];

  // What lies outside the array arrives as zeros.
  JC_INLINE void load(void* to, FullBarrier& done) const {
    copy<cute::SM90_TMA_LOAD>(reinterpret_cast<uint64_t*>(&done), kEvictNormal, to);
  }

  // The box arrives at the same address, and on the same barrier, in each block of the mask.
  JC_INLINE void multicast(void* to, FullBarrier& done, uint16_t blocks) const {
    copy<cute::SM90_TMA_LOAD_MULTICAST>(reinterpret_cast<uint64_t*>(&done), blocks, kEvictNormal, to);
  }

  // What lies outside the array is not written.
  JC_INLINE void store(const void* from) const { copy<cute::SM90_TMA_STORE>(from); }

  template <class Atom>
  JC_INLINE void copy(auto... arguments) const {
    if constexpr (Batched)
      Atom::copy(&map, arguments..., x, y, outer[0], outer[1], outer[2]);
    else
      Atom::copy(&map, arguments..., x, y);
  }
};

JC_INLINE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

}  // namespace jc::hopper
