// How each dtype is stored (Bits), and what an epilogue computes with in its place (Value).
#pragma once

#include "backends/common/threads.cuh"
#include "epilogue/float8.cuh"

namespace jc {

// These are the 16-bit formats, with the interface of the 8-bit ones of float8.cuh. `pack` rounds two neighbours to
// nearest even, and puts the first in the low bits.
struct E8M7 {
  static constexpr int kMantissa = 7;
  static JC_INLINE float decode(uint32_t bits) { return __uint_as_float(bits << 16); }
  static JC_INLINE uint32_t pack(float low, float high) {
    uint32_t both;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
    return both;
  }
};

struct E5M10 {
  static constexpr int kMantissa = 10;
  static JC_INLINE float decode(uint32_t bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(uint16_t(bits)));
    return value;
  }
  static JC_INLINE uint32_t pack(float low, float high) {
    uint32_t both;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
    return both;
  }
};

template <class Format, class Stored>
struct Narrow : Format {
  using Bits = Stored;
  using Value = float;
  static JC_INLINE uint32_t encode(float value) { return Format::pack(value, 0); }
};

using BFloat16 = Narrow<E8M7, uint16_t>;
using Float16 = Narrow<E5M10, uint16_t>;
using Float8_e4m3fn = Narrow<math::E4M3, uint8_t>;
using Float8_e5m2 = Narrow<math::E5M2, uint8_t>;

struct Float32 {
  using Bits = uint32_t;
  using Value = float;
  static JC_INLINE float decode(uint32_t bits) { return __uint_as_float(bits); }
  static JC_INLINE uint32_t encode(float value) { return __float_as_uint(value); }
  static JC_INLINE float least() { return __uint_as_float(0xff800000); }
  static JC_INLINE float most() { return __uint_as_float(0x7f800000); }
};

// Those of more than 32 bits are stored as they are computed with.
template <class T>
struct Wide {
  using Bits = T;
  using Value = T;
  static JC_INLINE T decode(T bits) { return bits; }
  static JC_INLINE T encode(T value) { return value; }
  static JC_INLINE T least() { return Float32::least(); }
  static JC_INLINE T most() { return Float32::most(); }
};

using Float64 = Wide<double>;
using Complex64 = Wide<math::Complex<float>>;
using Complex128 = Wide<math::Complex<double>>;

// What holds an item in registers.
template <class Bits>
using Word = Either<sizeof(Bits) <= 4, uint32_t, Bits>;

template <class Computed, class Stored>
struct Integer {
  using Bits = Stored;
  using Value = Computed;
  static JC_INLINE Value decode(uint32_t bits) { return Bits(bits); }
  static JC_INLINE uint32_t encode(Value value) { return Bits(value); }
  static JC_INLINE uint32_t pack(Value low, Value high) { return encode(low) | encode(high) << 8 * sizeof(Bits); }
  static JC_INLINE Value least() { return ~most(); }
  static JC_INLINE Value most() { return Bits(~0u) >> (Value(-1) < 0); }
};

using Bool = Integer<bool, uint8_t>;
using Int8 = Integer<int8_t, uint8_t>;
using Int16 = Integer<int16_t, uint16_t>;
using Int32 = Integer<int32_t, uint32_t>;
using Uint8 = Integer<uint8_t, uint8_t>;
using Uint16 = Integer<uint16_t, uint16_t>;
using Uint32 = Integer<uint32_t, uint32_t>;

}  // namespace jc
