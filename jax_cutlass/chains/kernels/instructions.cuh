// The instructions of a chain's kernels that C++ lacks. Tests replace this file to run those kernels on the host.
#pragma once

#include "attention/decoding/instructions.cuh"
#include "backends/common/dequantize.cuh"

namespace jc::chain {

using attention::add_product, attention::address_of, attention::prefetch_line, attention::shared_memory;
using attention::arrive_in_cluster, attention::Barrier, attention::publish_barriers, attention::wait_in_cluster;

struct alignas(64) TensorMap {
  char bytes[128];
};

// A box of an array, given by its first item. What lies outside the array arrives as zeros.
struct Box {
  const TensorMap& map;
  int x, y, z;

  // A weight is read once, so L2 drops it before the activations and the code.
  static constexpr uint64_t kEvictFirst = 0x12f0000000000000;

  JC_INLINE void load(char* to, Barrier& done) const {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(address_of(to)),
        "l"(&map), "r"(x), "r"(y), "r"(z), "r"(address_of(&done)), "l"(kEvictFirst)
        : "memory");
  }
};

// The host checks the addresses of these two.
template <class Items>
JC_INLINE Items load_items(const void* address) {
  return *static_cast<const Items*>(address);
}

template <class Items>
JC_INLINE void store_items(void* address, Items items) {
  *static_cast<Items*>(address) = items;
}

// Loads four matrices of 8 × 8 items. Lane 8i + j gives the address of row j of matrix i.
template <bool Transposed>
JC_INLINE void load_matrices(const char* row, uint32_t (&words)[4]) {
  const auto& line = *reinterpret_cast<const cute::uint128_t*>(row);
  Either<Transposed, cute::SM75_U16x8_LDSM_T, cute::SM75_U32x4_LDSM_N>::copy(line, words[0], words[1], words[2],
                                                                             words[3]);
}

// An arrival at a barrier does not wait for loads that are in flight, so this must precede one that lets TMA overwrite
// them.
JC_INLINE void finish_shared_loads() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Waits for the first so many threads of the block.
template <int Threads>
JC_INLINE void meet() {
  asm volatile("bar.sync 1, %0;" ::"n"(Threads) : "memory");
}

}  // namespace jc::chain
