// An epilogue op is a load or a store. It moves one array between global memory and a field of the function's Values.
#pragma once

#include "backends/common/subtile.cuh"

namespace jc {

// A field ties one stored item to members of the epilogue function's Values.
template <class T, auto Member>
struct Field {
  using Element = T;
  using Bits = typename T::Bits;

  // Bits above the item's own are ignored.
  static JC_INLINE void set(auto& values, Word<Bits> bits) { values.*Member = T::decode(bits); }
  static JC_INLINE typename T::Value get(const auto& values) { return values.*Member; }
  static JC_INLINE Word<Bits> encode(const auto& values) { return T::encode(values.*Member); }
  static JC_INLINE uint32_t pack(const auto& low, const auto& high) { return T::pack(low.*Member, high.*Member); }
};

// The two gate halves of an interleaved array of 16-bit numbers, which move as one 32-bit item.
template <class T, auto First, auto Second>
struct Fields {
  using Bits = uint32_t;

  static JC_INLINE void set(auto& values, uint32_t bits) {
    values.*First = T::decode(bits), values.*Second = T::decode(bits >> 16);
  }
  static JC_INLINE uint32_t encode(const auto& values) { return T::pack(values.*First, values.*Second); }
};

// The hooks that Epilogue calls on every op, in this order. An op hides those that it needs.
// The field `F` also makes each op a distinct base class.
template <class F>
struct EpilogueOp {
  static constexpr int kLoadBytes = 0;    // what request() fetches
  static constexpr bool kStaged = false;  // whether stage() and send() do anything

  // During the main loop, for the whole tile.
  JC_INLINE void begin(const Warp&, const Tile&) {}
  // By one thread, some boxes ahead.
  JC_INLINE void request(const Tile&, int box, char* buffer, auto& barrier) {}
  // Before and after the function runs on a subtile.
  JC_INLINE void read(const Warp&, const Tile&, int subtile, char* buffer, auto& values) {}
  JC_INLINE void write(const Warp&, const Tile&, int subtile, const auto& values) {}
  // From registers to shared memory, and on from there.
  JC_INLINE void stage(const Warp&, int subtile, char* buffer) {}
  JC_INLINE void send(const Warp&, const Tile&, int box, char* buffer) {}
};

}  // namespace jc
