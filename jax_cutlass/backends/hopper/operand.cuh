// The layout of one operand's tile in a stage: the boxes that TMA writes, and the descriptors by which wgmma reads
// them.
#pragma once

#include "backends/hopper/tma.cuh"
// After the declarations that it needs.
#include <cute/arch/mma_sm90_gmma.hpp>

namespace jc::hopper {

// A loader's copies of one step land at `to` and arrive on `full`, in each block of the multicast mask `sharers`.
struct Destination {
  char* to;
  FullBarrier& full;
  uint16_t sharers;
};

// The tile has `Extent` rows of A or columns of B, by 128 bytes of K, which is one row of the widest swizzle. Each of
// the `Sharers` blocks that need the same tile fetches a share and multicasts it. backends/hopper/launch.py gives the
// tensor maps the same boxes.
//
// With K contiguous the tile is one box of 128-byte rows. Otherwise it is several boxes side by side, each
// kTileK rows of kWidth items.
template <int ItemBytes, int Extent, bool KMajor, int Sharers>
struct Operand {
  static constexpr int kTileK = 128 / ItemBytes, kBytes = Extent * 128, kFetchedBytes = kBytes;
  static constexpr int kWidth = KMajor || Extent % kTileK == 0 ? kTileK : kTileK / 2;
  static constexpr int kRowBytes = kWidth * ItemBytes, kBoxBytes = kRowBytes * kTileK;
  static constexpr auto kMajor = KMajor ? cute::SM90::GMMA::Major::K : cute::SM90::GMMA::Major::MN;

  template <bool Batched>
  static JC_INLINE void fetch(const TensorMap& map, int origin, int k, const int (&outer)[kOuterRank], int share,
                              Destination into) {
    const auto copy = [&](int x, int y, char* box) {
      if constexpr (ItemBytes == 8) x *= 2;  // the map is of a complex number's parts, so that TMA rounds them
      if constexpr (Sharers > 1)
        Box<Batched>{map, x, y, outer}.multicast(box, into.full, into.sharers);
      else
        Box<Batched>{map, x, y, outer}.load(box, into.full);
    };
    if constexpr (KMajor) {
      copy(k, origin + share * (Extent / Sharers), into.to + share * (kBytes / Sharers));
    } else {
#pragma unroll
      for (int box = 0; box < Extent / kWidth; ++box)
        copy(origin + box * kWidth, k + share * (kTileK / Sharers),
             into.to + box * kBoxBytes + share * (kBoxBytes / Sharers));
    }
  }

  // In a cluster a shared address carries the block's rank in its high bits, which the mask removes.
  static JC_INLINE uint64_t descriptor(uint32_t address) {
    constexpr uint64_t kBetweenBoxes = KMajor ? 0 : kBoxBytes, kBetweenEightRows = 8 * kRowBytes;
    constexpr uint64_t kSwizzle = kRowBytes == 128 ? 1 : 2;
    return (address & 0x3ffff) >> 4 | kBetweenBoxes >> 4 << 16 | kBetweenEightRows >> 4 << 32 | kSwizzle << 62;
  }

  // Returns what to add to a descriptor to move on by `step` quarters of the stage, and by `block` times 64 rows or
  // columns.
  static constexpr int offset(int step, int block = 0) {
    return (step * (KMajor ? 32 : kTileK / 4 * kRowBytes) + block * 64 * 128) >> 4;
  }
};

}  // namespace jc::hopper
