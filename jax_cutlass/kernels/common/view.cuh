// An array that threads address themselves, whatever its strides and alignment.
#pragma once

#include "kernels/common/atoms.cuh"
#include "kernels/common/scheduler.cuh"

namespace jc {

// In elements, and 0 along a coordinate that the array does not vary with.
struct Strides {
  int64_t row, column, outer[kOuterRank];
};

template <class Bits>
struct View {
  Bits* data;
  const Strides& strides;

  JC_INLINE Bits* at(int row, int column, const int (&outer)[kOuterRank]) const {
    int64_t offset = row * strides.row + column * strides.column;
    for (int axis = 0; axis < kOuterRank; ++axis) offset += outer[axis] * strides.outer[axis];
    return data + offset;
  }
};

}  // namespace jc
