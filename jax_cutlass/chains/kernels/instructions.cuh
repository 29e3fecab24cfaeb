// The instructions of a chain's kernels that C++ lacks. Tests replace this file to run those kernels on the host.
#pragma once

#include "attention/decoding/instructions.cuh"
#include "backends/common/dequantize.cuh"

namespace jc::chain {

struct alignas(64) TensorMap {
  char bytes[128];
};

JC_INLINE char* shared_memory() {
  extern __shared__ __align__(1024) char of_chain[];
  return of_chain;
}

JC_INLINE uint32_t address_of(const void* shared) { return cute::cast_smem_ptr_to_uint(shared); }

// A phase ends when all its threads have arrived, and all the bytes that they expect have landed.
struct Barrier {
  uint64_t state;

  JC_INLINE void start(int threads) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address_of(this)), "r"(threads) : "memory");
  }
  JC_INLINE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address_of(this)) : "memory");
  }
  JC_INLINE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address_of(this)), "r"(bytes)
                 : "memory");
  }
  JC_INLINE void wait(int parity) {
    asm volatile(
        "{ .reg .pred ended; again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1; @!ended bra again; }" ::
            "r"(address_of(this)),
        "r"(parity)
        : "memory");
  }
};

// Shows barriers that have just been started to TMA.
JC_INLINE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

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

  JC_INLINE void prefetch() const {
    asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map), "r"(x), "r"(y), "r"(z));
  }
};

// The host checks the addresses of these two.
template <class Items>
JC_INLINE Items load_items(const void* address) {
  return *static_cast<const Items*>(address);
}

template <class Item>
JC_INLINE void store_item(Item* address, Item item) {
  *address = item;
}

JC_INLINE void prefetch_line(const char* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Loads four matrices of 8 × 8 items. Lane 8i + j gives the address of row j of matrix i.
template <bool Transposed>
JC_INLINE void load_matrices(const char* row, uint32_t (&words)[4]) {
  const auto& line = *reinterpret_cast<const cute::uint128_t*>(row);
  Either<Transposed, cute::SM75_U16x8_LDSM_T, cute::SM75_U32x4_LDSM_N>::copy(line, words[0], words[1], words[2],
                                                                             words[3]);
}

// Waits for the first so many threads of the block.
template <int Threads>
JC_INLINE void meet() {
  asm volatile("bar.sync 1, %0;" ::"n"(Threads) : "memory");
}

// These two halves of a barrier count all threads of the cluster that have not exited.
JC_INLINE void arrive_in_cluster() { asm volatile("barrier.cluster.arrive.aligned;" ::: "memory"); }
JC_INLINE void wait_in_cluster() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

// Returns what the block of this rank has at the same address of its shared memory.
JC_INLINE Vector<float, 4> load_from_block(const Vector<float, 4>* own, int rank) {
  Vector<float, 4> quad;
  asm volatile(
      "{ .reg .u32 far; mapa.shared::cluster.u32 far, %4, %5; ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [far]; }"
      : "=f"(quad.items[0]), "=f"(quad.items[1]), "=f"(quad.items[2]), "=f"(quad.items[3])
      : "r"(address_of(own)), "r"(rank));
  return quad;
}

}  // namespace jc::chain
