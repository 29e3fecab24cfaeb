// How attention's kernels address the arrays that threads read and write themselves.
#pragma once

#include "backends/common/elements.cuh"
#include "epilogue/math.cuh"

namespace jc::attention {

// These are the labels of attention/spec.py.
enum Label { kBatch, kHead, kGroup, kQuery, kKey, kLabels };

constexpr int kTileRows = 128;  // each of the two consumer warpgroups has 64 of them
constexpr int kGranule = 64;    // the table of masked blocks has one entry for so many queries and keys

// The structs that kernels take by value are mirrored in launches.py.
struct Extents {
  int heads, groups, queries, keys, width, value_width;
  int tile_groups;  // how many of a key head's query heads one work tile visits
  int planes;       // how many matrices of scores there are, of which those that share work tiles count as one
  int section;      // how many planes are worked on together
  int repeats;      // whether this launch only repeats the tiles whose rows the skipped blocks could change
};

// A stride for each label, in items. It is 0 where the array is broadcast.
struct Strides {
  int64_t of[kLabels];
};

// One matrix of scores.
struct Plane {
  int batch, head, group;

  JC_INLINE int64_t index(const Extents& extents) const {
    return (int64_t(batch) * extents.heads + head) * extents.groups + group;
  }
};

template <class T>
struct Array {
  T* data;
  const Strides& strides;

  JC_INLINE T* at(Plane plane, int query, int key) const {
    return data + plane.batch * strides.of[kBatch] + plane.head * strides.of[kHead] + plane.group * strides.of[kGroup] +
           query * strides.of[kQuery] + key * strides.of[kKey];
  }
};

// The place of one score. Where a tile reaches past the last query or key, it has that one's index.
struct Position {
  Plane plane;
  int query, key;
  bool has_query, has_key;
};

// Reads one element of a score function's operand. `Labels` has a bit for each of its axes, of which `Minor` is the
// contiguous one. With those known, the compiler loads a vector's element once, and needs no register for its address.
template <class Element, int Labels, int Minor>
JC_INLINE typename Element::Value load(Array<const typename Element::Bits> array, const Position& at) {
  const int indices[kLabels] = {at.plane.batch, at.plane.head, at.plane.group, at.query, at.key};
  const typename Element::Bits* address = array.data;
#pragma unroll
  for (int label = 0; label < kLabels; ++label)
    if (Labels >> label & 1) address += label == Minor ? indices[label] : indices[label] * array.strides.of[label];
  return Element::decode(*address);
}

}  // namespace jc::attention
