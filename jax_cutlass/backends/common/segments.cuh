// Lets an epilogue look along a segment of a row, such as a head: it gets totals of the segment, and the sum in a
// partner column. A warp holds whole segments, and four lanes share each row, so a total takes two shuffles and a
// partner none. The function stays one of a single element. It runs once more for each round of totals, and the
// compiler keeps of it only what those need.
#pragma once

#include "backends/common/reductions.cuh"

namespace jc {

template <class C>
constexpr bool kHasSegments = requires { C::kSegmentWidth; };

// Returns the value, which the compiler takes for another at each `use`. It would otherwise keep what it has computed
// from the value for the next use, and spill. ptxas sees through empty assembly, but not that an extent has no sign.
template <class T>
JC_INLINE T anew(const Warp& warp, int use, T value) {
  if constexpr (sizeof(T) == 4)
    return math::bit_cast<T>(math::bit_cast<uint32_t>(value) ^ (warp.extents.m >> 31 & use + 1));
  else
    return value;
}

// kSegmentWidth divides a warp's columns. With kSegmentMasked, the matrix has one segment, which is narrower.
template <class C, class Function, bool = kHasSegments<C>>
struct Segments {
  using S = Subtiles<C>;
  static constexpr int kWidth = C::kSegmentWidth, kDistance = C::kPartnerDistance, kTotals = Function::kTotals;
  static constexpr int kRows = 2 * C::kRowBlocks, kAcross = kTotals > 0 ? S::kColumns / kWidth : 1;
  static_assert(S::kColumns % kWidth == 0 && (kTotals == 0 || kWidth % 8 == 0));
  static_assert(C::kHalves == 1 && (kDistance == 1 || kDistance % 8 == 0));

  float totals[most(kTotals, 1)][kRows * kAcross];

  // The first of the eight columns that hold an element, from the warp's first on.
  static constexpr int eight(int subtile, int e) { return S::left(subtile) + e / 4 * 8; }
  static constexpr int slot(int subtile, int e) {
    return (2 * S::block(subtile) + e / 2 % 2) * kAcross + eight(subtile, e) / kWidth;
  }

  // Completes the values of a subtile, whose own sums they already have.
  JC_INLINE void give(const auto& all, int subtile, auto& values) const {
    if constexpr (kDistance > 0) {
      const auto& acc = all[S::block(subtile)];
#pragma unroll
      for (int e = 0; e < S::kPerThread; ++e) {
        const int own = eight(subtile, e);
        const bool side = kDistance == 1 ? e % 2 : own / kDistance % 2;
        // Only a column beyond the matrix can have its partner beyond the warp's.
        const int other = least(side ? own - kDistance : own + kDistance, S::kColumns - 8);
        values[e].side = side;
        values[e].partner = acc[kDistance == 1 ? own / 2 + (e % 4 ^ 1) : other / 2 + e % 4];
      }
    }
#pragma unroll
    for (int total = 0; total < kTotals; ++total)
#pragma unroll
      for (int e = 0; e < S::kPerThread; ++e) values[e].totals[total] = totals[total][slot(subtile, e)];
  }

  // Computes the totals. The bits of kEarlyPorts mark the loads that they need, which can all be read repeatedly.
  template <class... Ops>
  JC_INLINE void reduce(const Warp& warp, const Tile& tile, const Function& function, const auto& acc, Ops&... ops) {
#pragma unroll
    for (int total = 0; total < kTotals; ++total)
#pragma unroll
      for (float& each : totals[total]) each = Function::identity(total);
#pragma unroll
    for (int round = 0; round < Function::kRounds; ++round) {
#pragma unroll(C::kUnrolled ? S::kCount : 1)
      for (int subtile = 0; subtile < S::kCount; ++subtile) {
        typename Function::Values values[S::kPerThread] = {};
        S::as_constant(subtile, [&](int subtile) {
          int port = 0;
          ((C::kEarlyPorts >> port++ & 1 ? ops.read(warp, tile, subtile, nullptr, values) : void()), ...);
          S::take(acc, subtile, warp.lane, values);
          give(acc, subtile, values);
        });
#pragma unroll
        for (auto& element : values) element.acc0 = anew(warp, round, element.acc0), function(element);
        S::as_constant(subtile, [&](int subtile) { add(warp, tile, round, subtile, values); });
      }
      share(round);
    }
  }

  JC_INLINE void add(const Warp& warp, const Tile& tile, int round, int subtile, const auto& values) {
    const int columns = warp.extents.n - tile.column - S::column(0, warp.lane);
#pragma unroll
    for (int total = 0; total < kTotals; ++total) {
      if (Function::round_of(total) != round) continue;
#pragma unroll
      for (int e = 0; e < S::kPerThread; ++e) {
        const bool inside = !C::kSegmentMasked || S::left(subtile) + S::column(e, 0) < columns;
        float& held = totals[total][slot(subtile, e)];
        held = Function::combine(total, held, inside ? values[e].terms[total] : Function::identity(total));
      }
    }
  }

  // The four lanes of a row end with the same bits, since each step combines the same two numbers in both its lanes.
  JC_INLINE void share(int round) {
#pragma unroll
    for (int total = 0; total < kTotals; ++total) {
      if (Function::round_of(total) != round) continue;
#pragma unroll
      for (float& each : totals[total]) {
        each = Function::combine(total, each, shuffle_xor(each, 1));
        each = Function::combine(total, each, shuffle_xor(each, 2));
      }
    }
  }
};

template <class C, class Function>
struct Segments<C, Function, false> {};

// A result with one value for each segment.
template <class C, class F>
struct SegmentStore : EpilogueOp<F> {
  using S = Subtiles<C>;
  View<typename F::Bits> view;

  JC_INLINE void write(const Warp& warp, const Tile& tile, int subtile, const auto& values) {
#pragma unroll
    for (int e = 0; e < S::kPerThread; e += 2) {
      const int along = S::left(subtile) + S::column(e, 0);
      if (along % C::kSegmentWidth != 0) continue;
      const int row = tile.row + S::top(subtile) + S::row(e, warp.lane), column = tile.column + along;
      if (warp.lane % 4 == 0 && row < S::row_end(warp, tile) && column < warp.extents.n)
        *view.at(row, unsigned(column) / C::kSegmentWidth, tile.outer) = F::encode(values[e]);
    }
  }
};

// A matrix that repeats along its rows every `Period` columns, as RoPE's tables do. With `Paired` it has one item for
// each two neighbouring columns. A thread fetches its items of one period during the main loop, and keeps them for all
// the tile's segments: to fetch them for each would cost as much as the pass over memory that fusion saves.
template <class C, class F, int Period, bool Paired>
struct TableLoad : EpilogueOp<F> {
  using S = Subtiles<C>;
  using Bits = typename F::Bits;
  static constexpr int kItem = sizeof(Bits);
  static constexpr bool kRepeats = Period % 8 == 0 && S::kColumns % Period == 0;
  static constexpr int kHeld = kRepeats ? Period : S::kColumns;  // columns
  static_assert(Period % 2 == 0);
  // What a thread loads for two neighbouring columns.
  using Two = FirstOf<When<Paired, Bits>, When<kItem == 1, uint16_t>, When<kItem == 2, uint32_t>, Vector<Bits, 2>>;

  View<Bits> view;
  Word<Two> held[2 * C::kRowBlocks][kHeld / 8];

  JC_INLINE void begin(const Warp& warp, const Tile& tile) {
#pragma unroll
    for (int i = 0; i < 2 * C::kRowBlocks; ++i) {
      const int row = tile.row + i / 2 * C::kBlockPitch + S::row(2 * i, warp.lane);
      const Two* line = reinterpret_cast<const Two*>(view.at(least(row, warp.extents.m - 1), 0, tile.outer));
#pragma unroll
      for (int eight = 0; eight < kHeld / 8; ++eight) {
        const unsigned own = eight * 4 + warp.lane % 4;
        held[i][eight] = line[kRepeats ? own : (unsigned(tile.column) / 2 + own) % (Period / 2)];
      }
    }
  }

  JC_INLINE void read(const Warp& warp, const Tile&, int subtile, char*, auto& values) {
#pragma unroll
    for (int e = 0; e < S::kPerThread; ++e) {
      const auto& two = held[2 * S::block(subtile) + e / 2 % 2][(S::left(subtile) + e / 4 * 8) % kHeld / 8];
      if constexpr (Paired)
        F::set(values[e], two);
      else if constexpr (kItem < 4)
        F::set(values[e], anew(warp, subtile, two) >> e % 2 * 8 * kItem);
      else
        F::set(values[e], two[e % 2]);
    }
  }
};

}  // namespace jc
