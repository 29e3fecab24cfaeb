// Stands in for the instructions of a chain's kernels on the host. A box lands at once, so a slot that is filled too
// early spoils the result.
#pragma once

#include "attention/decoding/instructions.cuh"

namespace simt {

// These are for the inline PTX of dequantize.cuh, which simt_emulator.py replaces.
template <class Element>
uint32_t fma_pairs(uint32_t x, uint32_t y, uint32_t z) {
  const auto half = [&](int shift) {
    const auto item = [&](uint32_t word) { return Element::decode(word >> shift & 0xffff); };
    return fmaf(item(x), item(y), item(z));
  };
  return Element::pack(half(0), half(16));
}

template <bool Transposed>
void load_matrices(const void* row, int count, uint32_t* const* words) {
  faults += reinterpret_cast<uintptr_t>(row) % 16 != 0;
  exchange(32, static_cast<const uint16_t*>(row), [&](const uint16_t* const* rows) {
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    for (int matrix = 0; matrix < count; ++matrix, rows += 8)
      *words[matrix] =
          Transposed ? rows[2 * t][g] | rows[2 * t + 1][g] << 16 : rows[g][2 * t] | rows[g][2 * t + 1] << 16;
    return 0;
  });
}

}  // namespace simt

namespace cute {

struct uint128_t {};

struct SM75_U16x8_LDSM_T {
  static void copy(const uint128_t& row, auto&... words) {
    uint32_t* const each[] = {&words...};
    simt::load_matrices<true>(&row, sizeof...(words), each);
  }
};
using SM75_U16x4_LDSM_T = SM75_U16x8_LDSM_T;

}  // namespace cute

struct float2 {
  float x, y;
};

#include "host_dequantize.cuh"

namespace jc::chain {

using attention::add_product, attention::prefetch_line, attention::shared_memory;
using attention::arrive_in_cluster, attention::Barrier, attention::publish_barriers, attention::wait_in_cluster;

// This is mirrored in simt_emulator.py.
struct TensorMap {
  const char* address;
  int64_t extents[3], strides[3], box[3], swizzle;
};

struct Box {
  const TensorMap& map;
  int x, y, z;

  void load(char* to, Barrier& done) const {
    const int64_t size = map.strides[0], width = map.box[0] * size, start = to - shared_memory();
    simt::faults += start % (map.swizzle ? 8 * map.swizzle : 128) || x * size % 16;
    for (int64_t index = 0; index < width * map.box[1]; ++index) {
      const int64_t byte = x * size + index % width, line = y + index / width, plain = start + index;
      const bool exists = byte < map.extents[0] * size && line < map.extents[1] && z < map.extents[2];
      shared_memory()[map.swizzle ? plain ^ (plain >> 7) % (map.swizzle / 16) << 4 : plain] =
          exists ? map.address[z * map.strides[2] + line * map.strides[1] + byte] : 0;
    }
    done.land(width * map.box[1]);
  }
};

template <bool Transposed>
void load_matrices(const char* row, uint32_t (&words)[4]) {
  uint32_t* const each[] = {words, words + 1, words + 2, words + 3};
  simt::load_matrices<Transposed>(row, 4, each);
}

inline void finish_shared_loads() {}

template <int Threads>
void meet() {
  simt::meet(Threads);
}

template <class Items>
Items load_items(const void* address) {
  const char* start = static_cast<const char*>(address);
  if (start < shared_memory() || start >= shared_memory() + simt::kSharedBytes) simt::check(address, sizeof(Items));
  return simt::faults ? Items{} : *static_cast<const Items*>(address);
}

template <class Items>
void store_items(void* address, Items items) {
  if (simt::check(address, sizeof items); !simt::faults) *static_cast<Items*>(address) = items;
}

}  // namespace jc::chain
