// Tensor cores keep about 14 bits of a sum of 8-bit floats. So short sums are added to float32 ones, each times the
// scales of its blocks if the operands have any.
#pragma once

#include "backends/common/view.cuh"

namespace jc {

// A's array of scale factors has a line for each row, with an item for each kLeftSteps steps. The array of each part of
// B follows it, and has a line for each kRightSteps steps, with an item for each kRightColumns columns. Steps of 0 mean
// no array.
template <class C>
struct Promotion {
  static constexpr int kParts = C::kPartsB, kPartN = C::kWarpN / kParts;
  static constexpr bool kLeft = C::kLeftSteps > 0, kRight = C::kRightSteps > 0;
  // So many of a warp's columns share a scale. Those of single columns are too many to hold, and are read when needed.
  static constexpr int kRun = C::kScaleRun, kRuns = kRun > 1 ? C::kWarpN / kRun : 1;

  static constexpr int kRows = 2 * C::kRowBlocks;  // of a lane
  static constexpr bool kHolds = kLeft || (kRight && kRun > 1);

  const ScaleFactors* scales;
  const char *left, *right[kParts];
  int rows, column, columns;  // how many there are from the lane's first on; that column; and the same for columns
  int step, steps, turn;      // the next one, and which lane of four has its scales
  // Each lane of four loads the scales of another step, and holds their products for four steps.
  float of_rows[kRows], of_runs[kRuns], held[kRows][kRuns], now[kRows][kRuns];

  // `origin` is the warp's first row and column.
  JC_INLINE void start(const ScaleFactors* all, const Extents& extents, const WorkTile& work, const Tile& origin,
                       int lane) {
    scales = all, step = work.first / (C::kHasTileList ? C::kTileK : 1), steps = ceil_div(extents.k, 128), turn = 4;
    rows = extents.m - origin.row - lane / 4;
    column = origin.column * (C::kHalves / kParts) + (kRun == 1) * (lane % 4 * 2);
    columns = extents.n * (C::kHalves / kParts) - column;
    if constexpr (kLeft)
      left = scales[0].start<C::kBatched>(origin.outer) + (origin.row + lane / 4) * scales[0].pitches->line;
    if constexpr (kRight)
      for (int part = 0; part < kParts; ++part) right[part] = scales[kLeft + part].start<C::kBatched>(origin.outer);
    request(step + lane % 4);
  }

  // Before each step.
  JC_INLINE void advance() {
    // As a loop this is jumped over. Under a predicate it would wait for the loads in every step.
#pragma unroll 1
    for (; kHolds && turn >= 4; turn -= 4)
#pragma unroll
      for (int i = 0; i < kRows * kRuns; ++i)
        asm volatile("mul.f32 %0, %1, %2;"
                     : "=f"(held[i / kRuns][i % kRuns])
                     : "f"(of_rows[i / kRuns]), "f"(of_runs[i % kRuns]));
#pragma unroll
    for (int i = 0; i < kRows * kRuns; ++i)
      now[i / kRuns][i % kRuns] = kHolds ? shuffle(held[i / kRuns][i % kRuns], turn, 4) : 1;
    if (kHolds && turn == 0) request(step + 4 + threadIdx.x % 4);
    ++step, ++turn;
  }

  // A step beyond the end of K adds zeros, which no scale may turn into NaN.
  JC_INLINE void request(int of_step) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int row = i / 2 * C::kBlockPitch + i % 2 * 8;
      of_rows[i] = 1;
      if constexpr (kLeft) {
        const auto* line = reinterpret_cast<const float*>(left + row * scales[0].pitches->line);
        of_rows[i] = of_step < steps && row < rows ? line[unsigned(of_step) / C::kLeftSteps] : 0;
      }
    }
#pragma unroll
    for (int run = 0; run < kRuns; ++run) of_runs[run] = kRight && kRun > 1 ? of_column(of_step, run * kRun) : 1;
  }

  // `along` counts the warp's columns, of all parts.
  JC_INLINE float of_column(int of_step, int along) const {
    const int part = along / kPartN, own = along % kPartN;
    const char* line = right[part] + unsigned(of_step) / most(C::kRightSteps, 1) * scales[kLeft + part].pitches->line;
    const auto* scale = reinterpret_cast<const float*>(line) + unsigned(column + own) / C::kRightColumns;
    return of_step < steps && own < columns ? *scale : 0;
  }

  // Adds to the sums of a block of rows, from the `first` on.
  template <int Count>
  JC_INLINE void add(float* sums, int block, int first, const float (&terms)[Count]) const {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const int along = (first + i) / 4 * 8 + i % 2;
      float scale = now[2 * block + i / 2 % 2][along / kRun % kRuns];
      if constexpr (kRight && kRun == 1) scale *= of_column(step - 1, along);
      sums[first + i] = kLeft || kRight ? fmaf(terms[i], scale, sums[first + i]) : sums[first + i] + terms[i];
    }
  }
};

}  // namespace jc
