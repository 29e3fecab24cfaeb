// The tiles of queries, keys and values in shared memory, the two kinds of product on them, and the store of a result.
#pragma once

#include "attention/kernels/arrays.cuh"
#include "backends/hopper/mainloops/wgmma.cuh"

namespace jc::attention {

using hopper::FullBarrier, hopper::Major, hopper::ScaleOut, hopper::TensorMap;

// A warpgroup's 64 rows of float32 sums. A thread has two rows, and two neighbours of every eight columns.
template <int Columns>
struct Sums {
  static constexpr int kCount = Columns / 2;
  float items[1][kCount];

  JC_INLINE float& operator[](int index) { return items[0][index]; }
  JC_INLINE void clear() { hopper::clear(items); }
  JC_INLINE void fence() { hopper::fence(items); }

  // These return which of the thread's two rows an item is in, and how far right of its first column.
  static constexpr int half(int index) { return index / 2 % 2; }
  static constexpr int column(int index) { return index / 4 * 8 + index % 2; }
};

// Those sums rounded to 16 bits, in the order in which wgmma takes its left operand from registers.
template <int Columns>
struct Fragments {
  uint32_t items[Columns / 16][4];

  JC_INLINE uint32_t& operator[](int pair) { return items[pair / 4][pair % 4]; }
  JC_INLINE void fence() { hopper::fence(items); }
};

// `Rows` rows of an array, as boxes of 64 columns side by side. TMA fills what lies outside the array with zeros.
template <int Rows, int Width>
struct alignas(1024) Tile {
  static constexpr int kBoxes = ceil_div(Width, 64), kBoxBytes = Rows * 128, kBytes = kBoxes * kBoxBytes;
  static constexpr int kSteps = ceil_div(Width, 16);
  char bytes[kBytes];

  JC_INLINE void fetch(const TensorMap& map, Plane plane, int row, FullBarrier& full) {
    const int outer[] = {plane.group, plane.head, plane.batch};
#pragma unroll
    for (int box = 0; box < kBoxes; ++box)
      hopper::Box<true>{map, box * 64, row, outer}.load(bytes + box * kBoxBytes, full);
  }

  // Returns the descriptor by which wgmma sums along the width, from this row on, and what to add for a later step.
  JC_INLINE uint64_t along_width(int row) const { return descriptor(row * 128, 0); }
  static constexpr int width_step(int step) { return (step / 4 * kBoxBytes + step % 4 * 32) >> 4; }

  // These are the same for sums along the rows.
  JC_INLINE uint64_t along_rows() const { return descriptor(0, kBoxBytes); }
  static constexpr int row_step(int step) { return step * 16 * 128 >> 4; }

 private:
  JC_INLINE uint64_t descriptor(int offset, uint64_t between_boxes) const {
    constexpr uint64_t kBetweenEightRows = 1024, kSwizzle = 1;
    const uint32_t address = cute::cast_smem_ptr_to_uint(bytes) + offset;
    return (address & 0x3ffff) >> 4 | between_boxes >> 4 << 16 | kBetweenEightRows >> 4 << 32 | kSwizzle << 62;
  }
};

// Starts `sums = left @ right.T` for one warpgroup's rows of `left`.
template <class Atom, int Columns, int Width>
JC_INLINE void multiply_tiles(Sums<Columns>& sums, const Tile<kTileRows, Width>& left, int warpgroup,
                              const Tile<Columns, Width>& right) {
  const uint64_t a = left.along_width(warpgroup * 64), b = right.along_width(0);
  sums.fence();
  cute::warpgroup_arrive();
  [&]<int... I>(Indices<I...>) {
#pragma unroll
    for (int step = 0; step < left.kSteps; ++step)
      Atom::fma(a + left.width_step(step), b + right.width_step(step), sums[I]...,
                step ? ScaleOut::One : ScaleOut::Zero);
  }(indices<Sums<Columns>::kCount>());
  cute::warpgroup_commit_batch();
}

// Starts `sums += left @ right`.
template <class Atom, int Padded, int Columns, int Width>
JC_INLINE void accumulate(Sums<Padded>& sums, Fragments<Columns>& left, const Tile<Columns, Width>& right) {
  const uint64_t b = right.along_rows();
  sums.fence(), left.fence();
  cute::warpgroup_arrive();
  [&]<int... I>(Indices<I...>) {
#pragma unroll
    for (int step = 0; step < Columns / 16; ++step) {
      const auto& a = left.items[step];
      Atom::fma(a[0], a[1], a[2], a[3], b + right.row_step(step), sums[I]..., ScaleOut::One);
    }
  }(indices<Sums<Padded>::kCount>());
  cute::warpgroup_commit_batch();
}

// Writes one of a thread's two rows, given `item` for each index of its sums. The four threads of a row first trade
// their columns, so that each stores 16 bytes, and no shared memory is needed. All of them must call this, also for a
// row that does not exist.
template <class Element, int Padded>
JC_INLINE void store(auto item, int half, uint16_t* row, int width, int lane) {
#pragma unroll
  for (int left = 0; left < Padded; left += 32) {
    Vector<uint32_t, 4> eight;
    auto& pairs = eight.items;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int first = left / 2 + i * 4 + half * 2;
      pairs[i] = Element::pack(item(first), item(first + 1));
    }
    trade(pairs[0], pairs[1], lane, 1), trade(pairs[2], pairs[3], lane, 1);
    trade(pairs[0], pairs[2], lane, 2), trade(pairs[1], pairs[3], lane, 2);
    if (const int column = left + lane % 4 * 8; column < width)
      *reinterpret_cast<Vector<uint32_t, 4>*>(row + column) = eight;
  }
}

// Returns the sum over the four threads that share a row.
JC_INLINE float row_sum(float value) {
  value += shuffle_xor(value, 1);
  return value + shuffle_xor(value, 2);
}

}  // namespace jc::attention
