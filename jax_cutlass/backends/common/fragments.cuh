// How an operand lies in a stage of shared memory, and how a warp loads it for the tensor cores.
#pragma once

#include "backends/common/atoms.cuh"

namespace jc {

// How the 16-byte chunks of each 128 bytes are permuted: as TMA does it, or so that neither ldmatrix nor a tensor
// core's load of single items meets a bank twice.
enum class Swizzle { kNone, kTma, kSpread };

// `Extent` rows of A or columns of B, which is a power of two, by 128 bytes of K. With K contiguous that is one box
// of 128-byte rows, and otherwise several side by side.
template <int ItemBytes, int Extent, bool KMajor, Swizzle How>
struct StageLayout {
  static constexpr int kItemBytes = ItemBytes, kTileK = 128 / ItemBytes, kWidth = least(Extent, kTileK);
  static constexpr bool kKMajor = KMajor, kAsTma = How == Swizzle::kTma;

  static constexpr unsigned offset(unsigned index, unsigned k) {
    const unsigned bytes =
        (KMajor ? index * kTileK + k : (index / kWidth * kTileK + k) * kWidth + index % kWidth) * ItemBytes;
    const unsigned line = How == Swizzle::kNone ? 0 : bytes >> 7;
    return bytes ^ (kAsTma ? line & 7 : (line & 3) << 1 | line >> 2 & 1) << 4;
  }

  // offset(a | b) is offset(a) ^ offset(b). Most of a constant's offset can even be added, which needs no register.
  template <class Byte>
  static JC_INLINE Byte* at(Byte* stage, unsigned varying, unsigned constant) {
    constexpr unsigned kMixed = How == Swizzle::kNone ? 0 : 0x70;
    return stage + (varying ^ constant & kMixed) + (constant & ~kMixed);
  }
};

// 16 rows or columns from `origin | index` on, by the `step`th 32 bytes of K. Only `origin` need not be a constant.
// The words are in the order of an MMA's left operand, or else are two of its right one.
template <class Layout, bool Left>
JC_INLINE void load_fragment(const char* stage, int origin, int index, int step, int lane, uint32_t (&words)[4]) {
  constexpr int kHalf = Layout::kTileK / 8;
  if constexpr (Layout::kKMajor || Layout::kItemBytes == 2) {
    const int lower = lane >> (Left ? 3 : 4) & 1, later = lane >> (Left ? 4 : 3) & 1;
    const unsigned own = Layout::kKMajor ? Layout::offset(origin + lower * 8 + lane % 8, later * kHalf)
                                         : Layout::offset(origin + lower * 8, later * kHalf + lane % 8);
    const char* row = Layout::at(stage, own, Layout::offset(index, 2 * step * kHalf));
    using Copy = Either<Layout::kKMajor, cute::SM75_U32x4_LDSM_N, cute::SM75_U16x8_LDSM_T>;
    Copy::copy(*reinterpret_cast<const cute::uint128_t*>(row), words[0], words[1], words[2], words[3]);
  } else {
    static_assert(Layout::kItemBytes == 4);
    // Under TMA's swizzle, neighbouring lanes keep to different banks by taking the halves of K in opposite order.
    const bool flips = Layout::kAsTma && lane & 1;
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const auto load = [&](bool later) {
        const unsigned own = Layout::offset(origin + lane / 4, lane % 4 + (later ^ flips) * 4);
        return *reinterpret_cast<const uint32_t*>(Layout::at(stage, own, Layout::offset(index + lower * 8, step * 8)));
      };
      const uint32_t x = load(false), y = load(true);
      words[Left ? lower : 2 * lower] = flips ? y : x, words[Left ? lower + 2 : 2 * lower + 1] = flips ? x : y;
    }
  }
}

}  // namespace jc
