// The unit of an epilogue's work is a slice: 16 rows by 32 columns, which one warp holds in wgmma's layout.
// The unit that moves is a box, of one slice or of two side by side. TMA takes as long for a short row as for a long
// one.
#pragma once

#include "kernels/common/elements.cuh"
#include "kernels/hopper/tma.cuh"

namespace jc::hopper {

// What a multiplying warp has for its epilogue. Its memory is its own, so no barrier spans warps.
struct Warp {
  const Extents& extents;
  char* staging;
  FullBarrier* loaded;
  int lane;
};

template <class C>
struct Slices {
  static constexpr int kColumns = C::kTileN / C::kSides;  // of a tile's results
  static constexpr int kCount = C::kRowBlocks * kColumns / 32, kPerThread = 16;
  static constexpr int kPerBox = C::kBoxN / 32, kBoxes = kCount / kPerBox;

  // Boxes run down the warp's row blocks, then on to the next columns.
  static constexpr int box(int slice) { return slice / kPerBox; }
  static constexpr int place(int slice) { return slice % kPerBox; }  // in its box
  static constexpr int block(int slice) { return box(slice) % C::kRowBlocks; }
  static constexpr int top(int slice) { return block(slice) * 64; }
  static constexpr int left(int slice) { return box(slice) / C::kRowBlocks * C::kBoxN + place(slice) * 32; }

  static JC_INLINE Corner<C::kBatched> corner(const Tile& tile, int box) {
    return {tile.column + left(box * kPerBox), tile.row + top(box * kPerBox), tile.outer};
  }

  // Where a thread's element lies in a slice: it has two neighbours in two rows of every eight columns.
  static constexpr int row(int element, int lane) { return lane / 4 + element / 2 % 2 * 8; }
  static constexpr int column(int element, int lane) { return element / 4 * 8 + lane % 4 * 2 + element % 2; }
};

// A box in shared memory, swizzled as TMA does it, which also spares the warp any bank conflict.
template <class C, class F>
struct StagedBox {
  using S = Slices<C>;
  using Bits = typename F::Bits;
  static constexpr int kItem = sizeof(Bits), kRowBytes = C::kBoxN * kItem, kBytes = 16 * kRowBytes;
  // A thread's elements of a slice, as stored: one word each where they have 32 bits, else one word to a pair.
  static constexpr int kWords = kItem == 4 ? S::kPerThread : S::kPerThread / 2;

  char* base;

  template <class As = Bits>
  JC_INLINE As& at(int row, int column) const {
    const int offset = row * kRowBytes + column * kItem;
    return *reinterpret_cast<As*>(base + (offset ^ (row * kRowBytes / 128 % (kRowBytes / 16)) * 16));
  }

  static constexpr int kWordsAtOnce = kItem == 1 ? 1 : 8 / kItem;

  JC_INLINE void put(const uint32_t (&words)[kWords], int slice, int lane) const {
    const int left = S::place(slice) * 32;
#pragma unroll
    for (int w = 0; w < kWords; w += kWordsAtOnce) {
      if constexpr (kItem == 1)
        at<uint16_t>(S::row(2 * w, lane), left + S::column(2 * w, lane)) = words[w];
      else if constexpr (kItem == 2)
        cute::SM90_U32x4_STSM_N::copy(words[w], words[w + 1], words[w + 2], words[w + 3],
                                      at<cute::uint128_t>(lane % 16, left + w * 4 + lane / 16 * 8));
      else
        at<uint2>(S::row(w, lane), left + S::column(w, lane)) = {words[w], words[w + 1]};
    }
  }

  JC_INLINE void get(uint32_t (&words)[kWords], int slice, int lane) const {
    const int left = S::place(slice) * 32;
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
  }

  static JC_INLINE uint32_t item(const uint32_t (&words)[kWords], int element) {
    return kItem == 4 ? words[element] : words[element / 2] >> element % 2 * 8 * kItem;
  }

  template <class Values>
  static JC_INLINE void pack(uint32_t (&words)[kWords], const Values& values) {
#pragma unroll
    for (int w = 0; w < kWords; ++w) {
      if constexpr (kItem == 4)
        words[w] = F::encode(values[w]);
      else
        words[w] = F::pack(values[2 * w], values[2 * w + 1]);
    }
  }
};

}  // namespace jc::hopper
