// Tensor cores keep about 14 bits of a sum of 8-bit floats. So short sums are added to float32 ones, each times the
// scales of its blocks if the operands have any.
#pragma once

#include "kernels/common/table.cuh"

namespace jc {

// An operand's table has a line for each kLeftSteps or kRightSteps steps, and it has none where that is 0. A line has
// an item for each row, or for each kRightColumns columns. The left table comes first, and then one for each part of B.
template <class C>
struct Promotion {
  static constexpr int kParts = C::kInterleaved ? 1 : C::kSides, kPartN = C::kWarpN / kParts;
  static constexpr bool kLeft = C::kLeftSteps > 0, kRight = C::kRightSteps > 0;
  // So many of a warp's columns share a scale. Those of single columns are too many to hold, and are read when needed.
  static constexpr int kRun = C::kScaleRun, kRuns = kRun > 1 ? C::kWarpN / kRun : 1;

  struct Scales {
    float rows[C::kRowBlocks][2], runs[kRuns];
  };

  const Table* tables;
  const char *left, *right[kParts];
  int rows, column, columns;  // how many there are from the lane's first on; that column; and the same for columns
  int step, steps;            // the one that `next` is for
  Scales now, next;

  // `origin` is the warp's first row and column.
  JC_INLINE void start(const Table* all, const Extents& extents, const Tile& origin, int first_step, int lane) {
    tables = all, step = first_step, steps = ceil_div(extents.k, 128);
    rows = extents.m - origin.row - lane / 4;
    column = origin.column * (C::kSides / kParts) + (kRun == 1) * (lane % 4 * 2);
    columns = extents.n * (C::kSides / kParts) - column;
    if constexpr (kLeft) left = tables[0].start<C::kBatched>(origin.outer) + (origin.row + lane / 4) * int64_t(4);
    if constexpr (kRight)
      for (int part = 0; part < kParts; ++part) right[part] = tables[kLeft + part].start<C::kBatched>(origin.outer);
    request();
  }

  // Before each step. The scales of the one after it arrive meanwhile.
  JC_INLINE void advance() { now = next, ++step, request(); }

  // A step beyond the end of K adds zeros, which no scale may turn into NaN.
  JC_INLINE void request() {
    if constexpr (kLeft) {
      const auto* line =
          reinterpret_cast<const float*>(left + unsigned(step) / C::kLeftSteps * tables[0].pitches->line);
#pragma unroll
      for (int i = 0; i < 2 * C::kRowBlocks; ++i) {
        const int row = i / 2 * C::kBlockPitch + i % 2 * 8;
        next.rows[i / 2][i % 2] = step < steps && row < rows ? __ldg(line + row) : 0;
      }
    }
    if constexpr (kRight && kRun > 1) {
#pragma unroll
      for (int run = 0; run < kRuns; ++run) next.runs[run] = of_column(step, run * kRun);
    }
  }

  // `along` counts the warp's columns, of all parts.
  JC_INLINE float of_column(int of_step, int along) const {
    const int part = along / kPartN, own = along % kPartN;
    const char* line = right[part] + unsigned(of_step) / most(C::kRightSteps, 1) * tables[kLeft + part].pitches->line;
    const auto* scale = reinterpret_cast<const float*>(line) + unsigned(column + own) / C::kRightColumns;
    return of_step < steps && own < columns ? __ldg(scale) : 0;
  }

  // Adds to the sums of a block of rows, from the `first` on.
  template <int Count>
  JC_INLINE void add(float* sums, int block, int first, const float (&terms)[Count]) const {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const int along = (first + i) / 4 * 8 + i % 2;
      float scale = kLeft ? now.rows[block][i / 2 % 2] : 1;
      if constexpr (kRight) scale *= kRun > 1 ? now.runs[along / kRun % kRuns] : of_column(step - 1, along);
      sums[first + i] = kLeft || kRight ? fmaf(terms[i], scale, sums[first + i]) : sums[first + i] + terms[i];
    }
  }
};

}  // namespace jc
