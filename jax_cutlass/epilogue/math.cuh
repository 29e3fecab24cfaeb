// What generated epilogues call. This file also compiles for the host, where tests compare it with JAX.
#pragma once

#ifdef __CUDACC__
#define JC_MATH __device__ __forceinline__
#else
#define JC_MATH inline
#endif

namespace jc::math {

template <class To, class From>
JC_MATH To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// Narrow floats are held as floats, and rounded to their own precision after each operation.
#ifdef __CUDACC__
JC_MATH float round_bfloat16(float x) {
  unsigned bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, 0f00000000;" : "=r"(bits) : "f"(x));
  return __uint_as_float(bits);
}

JC_MATH float round_float16(float x) {
  asm("{ .reg .f16 half; cvt.rn.f16.f32 half, %0; cvt.f32.f16 %0, half; }" : "+f"(x));
  return x;
}
#else
JC_MATH float round_bfloat16(float x) {
  const unsigned bits = bit_cast<unsigned>(x);
  return x != x ? x : bit_cast<float>((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
}

JC_MATH float round_float16(float x) { return static_cast<_Float16>(x); }
#endif

}  // namespace jc::math
