// The store of a sum, a maximum, a minimum or a state. Each warp writes its part to a place of its own, and XLA
// combines the parts. So there are no atomics, and every run gives the same bits.
#pragma once

#include "backends/common/epilogue_op.cuh"
#include "epilogue/states.cuh"

namespace jc {

enum class Combine { kSum, kMax, kMin, kMerge };

// The field of a reduction that keeps one of the states of states.cuh. The function leaves its term in a real part.
template <class State, auto Member>
struct StateField {
  struct Element {
    using Bits = math::Complex<float>;
    using Value = State;
    static JC_INLINE Bits encode(State state) { return state.stored(); }
  };

  static JC_INLINE State get(const auto& values) { return State::of((values.*Member).re); }
};

template <class State>
  requires requires { State::empty(); }
JC_INLINE State shuffle_xor(State state, int bits) {
  return state.zipped(state, [&](float word, float) { return __shfl_xor_sync(~0u, word, bits); });
}

// Along an axis that is reduced, the view's coordinate counts parts: see Parts in ports.py. With
// kSubtileParts each subtile is a part. Otherwise a part is all that a warp has of a tile.
template <class C, class F, Combine How, bool OverRows, bool OverColumns>
struct ReductionStore : EpilogueOp<F> {
  using S = Subtiles<C>;
  using T = typename F::Element;
  using Value = typename T::Value;
  static constexpr int kBlocks = C::kSubtileParts ? 1 : C::kRowBlocks, kColumns = C::kSubtileParts ? 32 : S::kColumns;
  static constexpr int kParts = !OverRows ? 2 * kBlocks : OverColumns ? 1 : S::kPerThread / 2;

  View<typename T::Bits> view;
  using Parts = Value[kParts];  // one for each of the thread's rows or columns that stays apart
  Parts held[OverColumns ? 1 : S::kPerBox];

  static JC_INLINE Value combine(Value x, Value y) {
    if constexpr (How == Combine::kSum)
      return math::add(x, y);
    else if constexpr (How == Combine::kMax)
      return math::maximum(x, y);
    else if constexpr (How == Combine::kMin)
      return math::minimum(x, y);
    else
      return x.merged(y);
  }

  static JC_INLINE Value identity() {
    if constexpr (How == Combine::kMerge)
      return Value::empty();
    else
      return How == Combine::kSum ? Value() : How == Combine::kMax ? T::least() : T::most();
  }

  JC_INLINE void write(const Warp& warp, const Tile& tile, int subtile, const auto& values) {
    Parts& parts = held[OverColumns ? 0 : S::place(subtile)];
    const int block = S::block(subtile) % kBlocks;
    if (C::kSubtileParts || (OverColumns ? subtile == 0 : block == 0)) {
#pragma unroll
      for (Value& part : parts) part = identity();
    }
    const int rows = warp.extents.m - tile.row - S::row(0, warp.lane);
    const int columns = warp.extents.n - tile.column - S::column(0, warp.lane);
#pragma unroll
    for (int e = 0; e < S::kPerThread; ++e) {
      Value& part = parts[!OverRows ? 2 * block + e / 2 % 2 : OverColumns ? 0 : e / 4 * 2 + e % 2];
      const bool row_inside = !OverRows || S::top(subtile) + S::row(e, 0) < rows;
      const bool column_inside = !OverColumns || S::left(subtile) + S::column(e, 0) < columns;
      part = combine(part, row_inside && column_inside ? F::get(values[e]) : identity());
    }
    Tile part = tile;
    if (C::kSubtileParts) part.row += S::top(subtile), part.column += S::left(subtile);
    if constexpr (OverColumns) {
      if (C::kSubtileParts || subtile == S::kCount - 1) finish_rows(warp, part, parts);
    } else {
      if (block == kBlocks - 1) finish_columns(warp, part, tile.column + S::left(subtile), parts);
    }
  }

  // Without kSubtileParts, the four warps of a group share kPartRows rows.
  static JC_INLINE int part_of_rows(const Tile& tile) {
    return C::kSubtileParts ? unsigned(tile.row) / C::kPartRows
                            : unsigned(tile.row) / C::kPartRows * 4 + tile.row / 16 % 4;
  }
  static JC_INLINE bool group_has_rows(const Warp& warp, const Tile& tile) {
    return (C::kSubtileParts ? tile.row : tile.row & ~63) < warp.extents.m;
  }

  // Four lanes share a row.
  JC_INLINE void finish_rows(const Warp& warp, const Tile& tile, Parts& parts) {
    constexpr int kLanes = OverRows ? 32 : 4;
#pragma unroll
    for (int i = 0; i < kParts; ++i) {
#pragma unroll
      for (int bit = 1; bit < kLanes; bit *= 2) parts[i] = combine(parts[i], shuffle_xor(parts[i], bit));
      const int row = OverRows ? part_of_rows(tile) : tile.row + i / 2 * 64 + S::row(2 * i, warp.lane);
      const bool inside = OverRows ? group_has_rows(warp, tile) : row < S::row_end(warp, tile);
      if (warp.lane % kLanes == 0 && inside && tile.column < warp.extents.n)
        *view.at(row, unsigned(tile.column) / kColumns, tile.outer) = T::encode(parts[i]);
    }
  }

  // Eight lanes share a column. In each round a lane hands half of its columns to another.
  JC_INLINE void finish_columns(const Warp& warp, const Tile& tile, int left, Parts& parts) {
#pragma unroll
    for (int round = 1; round <= 3; ++round) {
      const int bit = 32 >> round, half = kParts >> round;
      const bool upper = warp.lane & bit;
#pragma unroll
      for (int i = 0; i < half; ++i) {
        if constexpr (How == Combine::kMerge) {  // a choice between two structs would put them in local memory
          const auto choose = [&](float low, float high) { return upper ? high : low; };
          const Value kept = parts[i].zipped(parts[half + i], choose), given = parts[half + i].zipped(parts[i], choose);
          parts[i] = combine(kept, shuffle_xor(given, bit));
        } else {
          const Value kept = upper ? parts[half + i] : parts[i], given = upper ? parts[i] : parts[half + i];
          parts[i] = combine(kept, shuffle_xor(given, bit));
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kParts / 8; ++i) {
      const int mine = warp.lane / 4 * (kParts / 8) + i, column = left + S::column(mine / 2 * 4 + mine % 2, warp.lane);
      if (column < warp.extents.n && group_has_rows(warp, tile))
        *view.at(part_of_rows(tile), column, tile.outer) = T::encode(parts[i]);
    }
  }
};

}  // namespace jc
