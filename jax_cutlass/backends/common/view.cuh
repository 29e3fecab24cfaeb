// Arrays in global memory that threads address themselves, whatever their strides and alignment.
#pragma once

#include "backends/common/scheduler.cuh"
#include "backends/common/threads.cuh"

namespace jc {

// Returns `offset` plus each outer coordinate times its stride. A kernel that is not batched has no such coordinates.
template <bool Batched, class T>
JC_INLINE T add_outer(T offset, const int (&outer)[kOuterRank], const T (&strides)[kOuterRank]) {
  if constexpr (Batched)
    for (int axis = 0; axis < kOuterRank; ++axis) offset += outer[axis] * strides[axis];
  return offset;
}

// Strides count elements, and are 0 along a coordinate that the array does not vary with.
struct Strides {
  int64_t row, column, outer[kOuterRank];
};

template <class Bits>
struct View {
  Bits* data;
  const Strides& strides;

  JC_INLINE Bits* at(int row, int column, const int (&outer)[kOuterRank]) const {
    return data + add_outer<true>(row * strides.row + column * strides.column, outer, strides.outer);
  }

  JC_INLINE View of(const Tile&) const { return *this; }
};

// Holds an `Array`'s address and strides for each member of a grouped product.
template <class Array, class Element, class Steps>
struct PerMember {
  Element* const* data;
  const Steps* strides;

  JC_INLINE Array of(const Tile& tile) const { return {data[tile.outer[0]], strides[tile.outer[0]]}; }
};

template <class C, class Bits>
using ResultView = Either<C::kGrouped, PerMember<View<Bits>, Bits, Strides>, View<Bits>>;

// The host passes the strides of each array of scale factors or zero points, in bytes.
struct FactorPitches {
  int64_t line, outer[kOuterRank];
};

struct ScaleFactors {
  const char* data;
  const FactorPitches* pitches;

  template <bool Batched>
  JC_INLINE const char* start(const int (&outer)[kOuterRank]) const {
    return data + add_outer<Batched>(int64_t(0), outer, pitches->outer);
  }
};

}  // namespace jc
