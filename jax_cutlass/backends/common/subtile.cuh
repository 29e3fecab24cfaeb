// The unit of an epilogue's work is a subtile: 16 rows by 32 columns, which one warp holds as tensor cores leave them.
// The unit that moves is a box, of one subtile or of two side by side. TMA takes as long for a short row as for a long
// one.
#pragma once

#include "backends/common/elements.cuh"
#include "backends/common/view.cuh"

namespace jc {

// What a multiplying warp has for its epilogue. Its memory is its own, so no barrier spans warps.
struct Warp {
  const Extents& extents;
  char* staging;
  int lane;
};

// A warp has kRowBlocks blocks of 16 rows, which are kBlockPitch rows apart, by kWarpN accumulators.
template <class C>
struct Subtiles {
  static constexpr int kColumns = C::kWarpN / C::kHalves;  // of a warp's results
  static constexpr int kCount = C::kRowBlocks * kColumns / 32, kPerThread = 16;
  static constexpr int kPerBox = C::kBoxN / 32, kBoxes = kCount / kPerBox;

  // Boxes run down the warp's row blocks, then on to the next columns.
  static constexpr int box(int subtile) { return subtile / kPerBox; }
  static constexpr int place(int subtile) { return subtile % kPerBox; }  // in its box
  static constexpr int block(int subtile) { return box(subtile) % C::kRowBlocks; }
  static constexpr int top(int subtile) { return block(subtile) * C::kBlockPitch; }
  static constexpr int left(int subtile) { return box(subtile) / C::kRowBlocks * C::kBoxN + place(subtile) * 32; }

  // Where a thread's element lies in a subtile: it has two neighbours in two rows of every eight columns.
  static constexpr int row(int element, int lane) { return lane / 4 + element / 2 % 2 * 8; }
  static constexpr int column(int element, int lane) { return element / 4 * 8 + lane % 4 * 2 + element % 2; }

  // These return where the results that a tile may write end, which may be with those of its group.
  static constexpr bool kGroupsRows = C::kMGrouped || C::kGrouped;
  static JC_INLINE int row_end(const Warp& warp, const Tile& tile) { return kGroupsRows ? tile.m : warp.extents.m; }
  static JC_INLINE int column_end(const Warp& warp, const Tile& tile) { return C::kGrouped ? tile.n : warp.extents.n; }

  using Accumulators = typename C::Sum[C::kRowBlocks][C::kWarpN / 2];

  // A gate's halves lie in the two halves of the tile, or in alternate columns.
  static JC_INLINE void take(const auto& all, int subtile, int lane, auto& values) {
    const auto& acc = all[block(subtile)];
    if constexpr (C::kInterleaved) {
#pragma unroll
      for (int e = 0; e < kPerThread; e += 2) {
        const auto* first = &acc[left(subtile) + e / 4 * 8 + e % 4];
        regroup(first[0], first[4], lane, values[e].acc0, values[e + 1].acc0);
        regroup(first[1], first[5], lane, values[e].acc1, values[e + 1].acc1);
      }
    } else {
#pragma unroll
      for (int e = 0; e < kPerThread; ++e) {
        values[e].acc0 = acc[left(subtile) / 2 + e];
        if constexpr (C::kHalves == 2) values[e].acc1 = acc[(kColumns + left(subtile)) / 2 + e];
      }
    }
  }

  // Of eight columns, lane q of four has q and q + 4, and is to have 2q and 2q + 1.
  static JC_INLINE void regroup(auto low, auto high, int lane, auto& even, auto& odd) {
    const bool odd_lane = lane & 1, upper_lane = lane & 2;
    const int source = odd_lane * 2 + upper_lane;
    const auto x = shuffle(odd_lane ? high : low, source, 4), y = shuffle(odd_lane ? low : high, source ^ 1, 4);
    even = upper_lane ? y : x, odd = upper_lane ? x : y;
  }

  // A long function has one copy in a loop over subtiles, but registers take only constant indices.
  static JC_INLINE void as_constant(int subtile, auto body) {
    if constexpr (C::kUnrolled) {
      body(subtile);
    } else {
#pragma unroll
      for (int each = 0; each < kCount; ++each)
        if (each == subtile) body(each);
    }
  }
};

// A box in shared memory, swizzled as TMA does it, which also spares the warp any bank conflict.
template <class C, class F>
struct StagedBox {
  using S = Subtiles<C>;
  using Bits = typename F::Bits;
  static constexpr int kItem = sizeof(Bits), kRowBytes = C::kBoxN * kItem, kBytes = 16 * kRowBytes;
  // A thread's elements of a subtile, as stored: one word each where they have 32 bits, else one word to a pair.
  static constexpr int kWords = kItem == 4 ? S::kPerThread : S::kPerThread / 2;

  char* base;

  template <class As = Bits>
  JC_INLINE As& at(int row, int column) const {
    const int offset = row * kRowBytes + column * kItem;
    return *reinterpret_cast<As*>(base + (offset ^ (row * kRowBytes / 128 % (kRowBytes / 16)) * 16));
  }

  static constexpr int kWordsAtOnce = kItem == 1 ? 1 : 8 / kItem;
  static constexpr bool kStoresMatrices = requires { typename C::StoreMatrices; };  // whether the GPU has stmatrix

  JC_INLINE void put(const uint32_t (&words)[kWords], int subtile, int lane) const {
    const int left = S::place(subtile) * 32;
#pragma unroll
    for (int w = 0; w < kWords; w += kItem == 2 && !kStoresMatrices ? 1 : kWordsAtOnce) {
      if constexpr (kItem == 4)
        at<uint2>(S::row(w, lane), left + S::column(w, lane)) = {words[w], words[w + 1]};
      else if constexpr (kItem == 2 && kStoresMatrices)
        C::StoreMatrices::copy(words[w], words[w + 1], words[w + 2], words[w + 3],
                               at<cute::uint128_t>(lane % 16, left + w * 4 + lane / 16 * 8));
      else
        at<Either<kItem == 1, uint16_t, uint32_t>>(S::row(2 * w, lane), left + S::column(2 * w, lane)) = words[w];
    }
  }

  JC_INLINE void get(auto& values, int subtile, int lane) const {
    const int left = S::place(subtile) * 32;
    uint32_t words[kWords];
#pragma unroll
    for (int w = 0; w < kWords; w += kWordsAtOnce) {
      if constexpr (kItem == 1) {
        words[w] = at<uint16_t>(S::row(2 * w, lane), left + S::column(2 * w, lane));
      } else if constexpr (kItem == 2) {
        cute::SM75_U32x4_LDSM_N::copy(at<cute::uint128_t>(lane % 16, left + w * 4 + lane / 16 * 8), words[w],
                                      words[w + 1], words[w + 2], words[w + 3]);
      } else {
        const uint2 pair = at<uint2>(S::row(w, lane), left + S::column(w, lane));
        words[w] = pair.x, words[w + 1] = pair.y;
      }
    }
#pragma unroll
    for (int e = 0; e < S::kPerThread; ++e)
      F::set(values[e], kItem == 4 ? words[e] : words[e / 2] >> e % 2 * 8 * kItem);
  }
};

// Puts the sums of a transposed product in the order that Subtiles has.
// A lane has two neighbouring rows of each eight, and four columns of each 32 in runs of `Run` neighbours.
template <class C, int Run>
struct Transposed {
  using Sum = typename C::Sum;
  using Accumulators = Sum[C::kWarpN / 16][C::kRowBlocks * 8];
  const Accumulators& acc;
  int lane;

  // 16 rows. The lowest bit of the row moves from the register to the lane, and a bit of the column the other way.
  JC_INLINE Vector<Sum, C::kWarpN / 2> operator[](int block) const {
    Vector<Sum, C::kWarpN / 2> sums;
    constexpr int kMoved = Run == 1 ? 4 : Run == 2 ? 16 : 8;  // the bit of the lane that holds that of the column
    const bool odd = lane & 4, moved = lane & kMoved;
    const int pair = lane % 4, others = Run == 1 ? pair * 8 : Run == 2 ? pair * 4 : pair / 2 * 4 + pair % 2 * 16;
    const int source = others + odd * kMoved + lane / 8;
#pragma unroll
    for (int eight = 0; eight < C::kWarpN / 16; ++eight) {
      const int strip = eight / 2, lower = eight % 2;
      Sum own[4][2];
#pragma unroll
      for (int i = 0; i < 8; ++i) own[i / 2][i % 2] = acc[2 * strip + i / 4][block * 8 + lower * 4 + i % 4];
      if constexpr (Run == 4) {  // half of each run goes to the lane that has the columns 16 away
#pragma unroll
        for (int i = 0; i < 4; ++i) trade(own[i / 2][i % 2], own[2 + i / 2][i % 2], lane, 16);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Sum x = shuffle(moved ? own[i][1] : own[i][0], source);
        const Sum y = shuffle(moved ? own[i][0] : own[i][1], source ^ kMoved);
        Sum* to = sums.items + strip * 16 + lower * 2 + (Run == 1 ? i * 4 : i / 2 * 8 + i % 2);
        to[0] = odd ? y : x, to[Run == 1 ? 1 : 4] = odd ? x : y;
      }
    }
    return sums;
  }
};

}  // namespace jc
