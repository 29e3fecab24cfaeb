// What generated epilogues call, with XLA's results at the edges. This file also compiles for the host, where
// tests compare it with JAX.
#pragma once

#include "epilogue/complex.cuh"
#include "epilogue/float8.cuh"

namespace jc::math {

// Single instructions. Narrow floats are held as floats, and rounded to their own precision after each operation.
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

JC_MATH float maximum(float x, float y) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

JC_MATH float minimum(float x, float y) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

JC_MATH float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

JC_MATH float quick_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
#else
JC_MATH float round_bfloat16(float x) {
  const unsigned bits = bit_cast<unsigned>(x);
  return x != x ? x : bit_cast<float>((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
}

JC_MATH float round_float16(float x) { return static_cast<_Float16>(x); }
JC_MATH float maximum(float x, float y) { return x != x || x > y || (x == y && signbit(y)) ? x : y; }
JC_MATH float minimum(float x, float y) { return x != x || x < y || (x == y && signbit(x)) ? x : y; }
JC_MATH float quick_exp2(float x) { return exp2f(x); }
JC_MATH float quick_reciprocal(float x) { return 1 / x; }
JC_MATH float rsqrtf(float x) { return 1 / sqrtf(x); }
JC_MATH double rsqrt(double x) { return 1 / sqrt(x); }

// The C library has none. Newton's method on erfc, from a start that is beyond the root.
JC_MATH double erfinv(double x) {
  const double tail = 1 - fabs(x);
  double y = sqrt(-log(tail));
  for (int step = 0; step < 8 && tail > 0; ++step)
    y += (tail > 0.5 ? fabs(x) - erf(y) : log(erfc(y) / tail) * erfc(y)) * exp(y * y) * sqrt(M_PI) / 2;
  return copysign(y, x);
}

JC_MATH float erfinvf(float x) { return erfinv(x); }
#endif

// The quick functions err by a few millionths of their value, and may flush results under 2^-126 to zero.

constexpr float kLog2E = 1.44269504f;

JC_MATH float quick_falling(float x) { return quick_reciprocal(1 + quick_exp2(x)); }
JC_MATH float quick_logistic(float x) { return quick_falling(x * -kLog2E); }

// For z >= 0 and t = 1 / (1 + z / 2), log2(erfc(z) exp(z^2) / t) is smooth in t. This is its fit up to z = 10.2.
JC_MATH float quick_erfc(float x) {
  const float t = quick_reciprocal(1 + 0.5f * fabsf(x));
  float fit = -0.272478303f * t + 1.09054953f;
  fit = ((fit * t - 1.45441472f) * t + 0.513416141f) * t - 0.0613017891f;
  fit = ((fit * t + 0.569394071f) * t + 1.44052517f) * t - 1.82569116f;
  const float tail = t * quick_exp2(fit - x * x * kLog2E);
  return x < 0 ? 2 - tail : tail;
}

JC_MATH float logistic(float x) { return 1 / (1 + expf(-x)); }
JC_MATH bool is_finite(float x) { return fabsf(x) <= 3.40282347e38f; }

// Where floats and integers differ. Integers wrap around, which in C++ only unsigned ones do.

JC_MATH float add(float x, float y) { return x + y; }
JC_MATH float subtract(float x, float y) { return x - y; }
JC_MATH float multiply(float x, float y) { return x * y; }
JC_MATH float divide(float x, float y) { return x / y; }
JC_MATH float modulo(float x, float y) { return fmodf(x, y); }
JC_MATH float negate(float x) { return -x; }
JC_MATH float absolute(float x) { return fabsf(x); }
JC_MATH float sign(float x) { return x > 0 ? 1 : x < 0 ? -1 : x; }
JC_MATH bool invert(bool x) { return !x; }

JC_MATH double add(double x, double y) { return x + y; }
JC_MATH double subtract(double x, double y) { return x - y; }
JC_MATH double multiply(double x, double y) { return x * y; }
JC_MATH double divide(double x, double y) { return x / y; }
JC_MATH double modulo(double x, double y) { return fmod(x, y); }
JC_MATH double negate(double x) { return -x; }
JC_MATH double absolute(double x) { return fabs(x); }
JC_MATH double sign(double x) { return x > 0 ? 1 : x < 0 ? -1 : x; }
JC_MATH double maximum(double x, double y) { return x != x || x > y || (x == y && signbit(y)) ? x : y; }
JC_MATH double minimum(double x, double y) { return x != x || x < y || (x == y && signbit(x)) ? x : y; }
JC_MATH double logistic(double x) { return 1 / (1 + exp(-x)); }
JC_MATH bool is_finite(double x) { return fabs(x) <= 1.7976931348623157e308; }

JC_MATH double join_words(unsigned low, unsigned high) {
  return bit_cast<double>(static_cast<unsigned long long>(high) << 32 | low);
}

template <class T>
constexpr bool kSigned = T(-1) < T(0);
template <class T>
constexpr unsigned kBits = 8 * sizeof(T);

// clang-format off
template <class T> JC_MATH T add(T x, T y) { return unsigned(x) + unsigned(y); }
template <class T> JC_MATH T subtract(T x, T y) { return unsigned(x) - unsigned(y); }
template <class T> JC_MATH T multiply(T x, T y) { return unsigned(x) * unsigned(y); }
template <class T> JC_MATH T negate(T x) { return 0 - unsigned(x); }
template <class T> JC_MATH T divide(T x, T y) { return y == 0 ? T(-1) : kSigned<T> && y == T(-1) ? negate(x) : x / y; }
template <class T> JC_MATH T modulo(T x, T y) { return y == 0 ? x : kSigned<T> && y == T(-1) ? 0 : x % y; }
template <class T> JC_MATH T absolute(T x) { return x < 0 ? negate(x) : x; }
template <class T> JC_MATH T sign(T x) { return (x > 0) - (x < 0); }
template <class T> JC_MATH T invert(T x) { return ~x; }
template <class T> JC_MATH T maximum(T x, T y) { return x > y ? x : y; }
template <class T> JC_MATH T minimum(T x, T y) { return x < y ? x : y; }
template <class T> JC_MATH T shift_left(T x, T y) { return unsigned(y) < kBits<T> ? unsigned(x) << y : 0; }
// clang-format on

template <class T>
JC_MATH T shift_right_logical(T x, T y) {
  return unsigned(y) < kBits<T> ? (unsigned(x) & ~0u >> (32 - kBits<T>)) >> y : 0;
}

template <class T>
JC_MATH T shift_right_arithmetic(T x, T y) {
  const int extended = int(unsigned(x) << (32 - kBits<T>)) >> (32 - kBits<T>);
  return extended >> minimum(unsigned(y), kBits<T> - 1);
}

template <class T>
JC_MATH T leading_zeros(T x) {
  const unsigned bits = unsigned(x) & ~0u >> (32 - kBits<T>);
#ifdef __CUDACC__
  return __clz(bits) - (32 - kBits<T>);
#else
  return bits ? __builtin_clz(bits) - (32 - kBits<T>) : kBits<T>;
#endif
}

template <int Power, class T>
JC_MATH T integer_pow(T x) {
  if constexpr (Power < 0) return divide(T(1), integer_pow<-Power>(x));
  if constexpr (Power == 0) return 1;
  if constexpr (Power == 1) return x;
  if constexpr (Power > 1) {
    const T rest = integer_pow<Power / 2>(multiply(x, x));
    return Power % 2 ? multiply(x, rest) : rest;
  }
}

// The constant term comes first.
template <class T, class... Higher>
JC_MATH T polynomial(T x, T constant, Higher... higher) {
  if constexpr (sizeof...(higher) == 0)
    return constant;
  else
    return add(multiply(polynomial(x, higher...), x), constant);
}

// A float as an integer: it saturates, and NaN gives 0.
template <class T, class Float>
JC_MATH T truncate(Float x) {
  constexpr T kMost = ~0u >> (32 - kBits<T> + kSigned<T>), kLeast = ~kMost;
  return x != x ? 0 : x >= Float(kMost) ? kMost : x <= Float(kLeast) ? kLeast : T(x);
}

}  // namespace jc::math
