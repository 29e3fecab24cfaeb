// Stands in for the decoding kernel's instructions on the host, with the fragments that PTX gives mma.m16n8k16.
#pragma once

#define BFloat16 DeviceBFloat16
#define Float16 DeviceFloat16
#include "backends/common/elements.cuh"
#undef BFloat16
#undef Float16

namespace jc {

struct BFloat16 : DeviceBFloat16 {
  static uint32_t encode(float value) { return __float_as_uint(math::round_bfloat16(value)) >> 16; }
  static uint32_t pack(float low, float high) { return encode(low) | encode(high) << 16; }
};

struct Float16 : DeviceFloat16 {
  static float decode(uint32_t bits) { return __builtin_bit_cast(_Float16, uint16_t(bits)); }
  static uint32_t encode(float value) { return __builtin_bit_cast(uint16_t, _Float16(value)); }
  static uint32_t pack(float low, float high) { return encode(low) | encode(high) << 16; }
};

}  // namespace jc

namespace jc::attention {

inline void prefetch_line(const void* address) { simt::check(address, 1); }
inline char* shared_memory() { return simt::shared; }

struct Barrier {
  int8_t threads, pending, phase;
  int32_t bytes;

  void start(int count) { *this = {int8_t(count), int8_t(count)}; }
  void arrive() { arrive_expecting(0); }
  void arrive_expecting(int expected) { --pending, land(-expected); }
  void wait(int parity) {
    if (simt::rank == 0) deliver();
    simt::wait_until([&] { return phase != parity; });
  }
  void land(int count) {
    if (bytes -= count; !pending && !bytes) pending = threads, phase ^= 1;
  }

  // A cluster's blocks run one after another, and its first one last. What the others send waits until it looks.
  struct Message {
    long to, barrier;
    Vector<float, 4> quad;
  };
  static inline Message messages[8192];
  static inline int count;

  void send(Vector<float, 4>* to, Vector<float, 4> quad) {
    messages[count++] = {reinterpret_cast<char*>(to) - shared_memory(), reinterpret_cast<char*>(this) - shared_memory(),
                         quad};
    if (simt::rank == 0) deliver();
  }
  static void deliver() {
    for (; count; --count) {
      const Message& message = messages[count - 1];
      memcpy(shared_memory() + message.to, &message.quad, 16);
      reinterpret_cast<Barrier*>(shared_memory() + message.barrier)->land(16);
    }
  }
};

inline void publish_barriers() {}

inline void arrive_in_cluster() {}
inline void wait_in_cluster() {}

inline Vector<uint32_t, 4> load_chunk(const uint16_t* address, bool exists) {
  Vector<uint32_t, 4> chunk{};
  if (exists) simt::check(address, sizeof chunk), simt::loaded_bytes += sizeof chunk;
  if (exists && !simt::faults) memcpy(&chunk, address, sizeof chunk);
  return chunk;
}

template <class Element>
void add_product(float (&sums)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  Vector<float, 12> own;
  for (int i = 0; i < 12; ++i)
    own.items[i] = Element::decode(uint16_t((i < 8 ? a[i / 2] : b[i / 2 - 4]) >> i % 2 * 16));
  simt::exchange(32, own, [&](const auto* lanes) {
    for (int i = 0; i < 4; ++i) {
      const int row = threadIdx.x % 32 / 4 + i / 2 * 8, column = threadIdx.x % 4 * 2 + i % 2;
      for (int k = 0; k < 16; ++k)
        sums[i] += lanes[row % 8 * 4 + k % 8 / 2].items[k / 8 * 4 + row / 8 * 2 + k % 2] *
                   lanes[column * 4 + k % 8 / 2].items[8 + k / 8 * 2 + k % 2];
    }
    return 0;
  });
}

}  // namespace jc::attention
