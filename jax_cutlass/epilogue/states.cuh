// The states of reductions that keep more than one number. Each starts empty or from one value, and two merge into that
// of all their values. states.py merges what kernels write of them. This file also compiles for the host.
#pragma once

#include "epilogue/math.cuh"

namespace jc::math {

// The largest value, and the sum of the exponentials of the values less that one.
struct Exponentials {
  float largest, sum;

  static JC_MATH Exponentials empty() { return {bit_cast<float>(0xff800000u), 0}; }
  static JC_MATH Exponentials of(float x) { return {x, 1}; }
  JC_MATH Complex<float> stored() const { return {largest, sum}; }

  JC_MATH Exponentials merged(Exponentials other) const {
    // The difference of two equal infinities would be NaN.
    const float scale = largest == other.largest ? 1 : quick_exp2(fabsf(largest - other.largest) * -kLog2E);
    const bool leads = largest >= other.largest;
    return {maximum(largest, other.largest), (leads ? other.sum : sum) * scale + (leads ? sum : other.sum)};
  }

  template <class F>
  JC_MATH Exponentials zipped(Exponentials other, F f) const {
    return {f(largest, other.largest), f(sum, other.sum)};
  }
};

// The mean, and the sum of the squared deviations from it, by Chan's update. The mean is kept as its distance from the
// first value, so that a large one loses no digits at each step.
struct Moments {
  float first, distance, squares, count;

  static JC_MATH Moments empty() { return {0, 0, 0, 0}; }
  static JC_MATH Moments of(float x) { return {x, 0, 0, 1}; }
  JC_MATH Complex<float> stored() const { return {first + distance, squares}; }

  JC_MATH Moments merged(Moments other) const {
    const float origin = count > 0 ? first : other.first, both = count + other.count;
    const float gap = other.first - origin + other.distance - distance;
    const float step = gap * (other.count * quick_reciprocal(maximum(both, 1.f)));
    return {origin, distance + step, squares + other.squares + step * count * gap, both};
  }

  template <class F>
  JC_MATH Moments zipped(Moments other, F f) const {
    return {f(first, other.first), f(distance, other.distance), f(squares, other.squares), f(count, other.count)};
  }
};

}  // namespace jc::math
