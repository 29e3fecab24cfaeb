// The 8-bit floats. As in XLA, what is too large becomes infinite, or NaN where the format has no infinity. This file
// also compiles for the host.
#pragma once

#include "epilogue/complex.cuh"

namespace jc::math {

template <class To, class From>
JC_MATH To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <int Mantissa, bool HasInfinity>
struct Byte {
  static constexpr unsigned kBias = (1 << (6 - Mantissa)) - 1, kDropped = 23 - Mantissa, kRebias = (127 - kBias) << 23;
  static constexpr unsigned kNan = 0x7f, kOverflow = HasInfinity ? 0x80 - (1 << Mantissa) : kNan;

  static JC_MATH float decode(unsigned byte) {
    const unsigned magnitude = byte & 0x7f;
    float value = bit_cast<float>((magnitude << kDropped) + kRebias);
    if (magnitude < 1 << Mantissa) value = magnitude * bit_cast<float>(kRebias + (1 << 23) - (Mantissa << 23));
    if (magnitude >= kOverflow) value = bit_cast<float>(0x7f800000 | magnitude << kDropped);
    return bit_cast<float>(bit_cast<unsigned>(value) | (byte & 0x80) << 24);
  }

  // To nearest even. Adding a number whose last place is the least subnormal rounds those.
  static JC_MATH unsigned encode(float value) {
    constexpr unsigned kBase = kRebias + ((1 + kDropped) << 23);
    const unsigned bits = bit_cast<unsigned>(value), magnitude = bits & 0x7fffffff;
    unsigned byte = (magnitude - kRebias + (1 << (kDropped - 1)) - 1 + (magnitude >> kDropped & 1)) >> kDropped;
    if (magnitude < kRebias + (1 << 23))
      byte = bit_cast<unsigned>(bit_cast<float>(magnitude) + bit_cast<float>(kBase)) - kBase;
    return (magnitude > 0x7f800000 ? kNan : byte < kOverflow ? byte : kOverflow) | (bits >> 24 & 0x80);
  }

  // The first goes in the low byte.
  static JC_MATH unsigned pack(float low, float high) {
#if __CUDA_ARCH__ >= 890
    if constexpr (!HasInfinity) {
      // The instruction saturates. 464 is the last number that rounds to the largest.
      const auto checked = [](float x) { return fabsf(x) > 464 ? bit_cast<float>(0x7fffffff) : x; };
      unsigned short both;
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(both) : "f"(checked(high)), "f"(checked(low)));
      return both;
    }
#endif
    return encode(low) | encode(high) << 8;
  }
};

using E4M3 = Byte<3, false>;
using E5M2 = Byte<2, true>;

JC_MATH float round_float8_e4m3fn(float x) { return E4M3::decode(E4M3::pack(x, 0)); }
JC_MATH float round_float8_e5m2(float x) { return E5M2::decode(E5M2::pack(x, 0)); }

}  // namespace jc::math
