// The loader of a B whose lines run along N and start at any address. It fetches as far ahead as an aligned loader.
#pragma once

#include "backends/warp/loaders/tiled.cuh"

namespace jc::warp {

// The threads copy the aligned chunks that cover each line, of which the last goes behind the part of the stage. When
// those have landed, the warp that copied a line moves it into place. Steps are a multiple of 16 bytes apart, so a
// line's skew stays the same. That needs a sum with only one repeat of K.
template <class C, int Extent>
struct SkewedLoader : TiledLoader<C, Extent, false, 16> {
  using Aligned = TiledLoader<C, Extent, false, 16>;
  using Layout = typename Aligned::Layout;
  static constexpr int kBytes = Aligned::kBytes + Aligned::kLines * 16, kPasses = Aligned::kPasses;
  static_assert(Aligned::kChunks <= 32 && Aligned::kLines * Aligned::kChunks % C::kThreads == 0);

  JC_INLINE void repeat(int, int) {}  // the stages on their way still need the skew

  static JC_INLINE bool ends_line() { return threadIdx.x % Aligned::kChunks == Aligned::kChunks - 1; }

  static JC_INLINE char* overflow(char* stage, int number) {
    return stage + Aligned::kBytes + (Aligned::line(threadIdx.x) + Aligned::line(number * C::kThreads)) * 16;
  }

  template <int Shares>
  JC_INLINE void fetch(char* stage, const LinearK<C>&, int remaining, int share) const {
    const int first = ceil_div(share * kPasses, Shares), last = ceil_div((share + 1) * kPasses, Shares);
    // cp.async may read all of a chunk of which it keeps a part, and the buffer can end inside one.
    if (remaining > 0 && this->next + this->distance(16, Aligned::kTileK) > this->matrix.end()) {
#pragma unroll 1
      for (int number = first; number < last; ++number)
        copy(stage, remaining, number, [&](char* to, const char* from, int bytes) {
          if (from + 16 <= this->matrix.end()) return copy_async<16>(to, from, bytes);
          *reinterpret_cast<uint4*>(to) = Chunk<1>{from, bytes}.byte_by_byte();
        });
    } else {
#pragma unroll
      for (int number = first; number < last; ++number)
        copy(stage, remaining, number, [](auto... arguments) { copy_async<16>(arguments...); });
    }
  }

  JC_INLINE void copy(char* stage, int remaining, int number, auto chunk) const {
    const auto own = this->pass(stage, remaining, number);
    const int skew = reinterpret_cast<uint64_t>(own.from) % 16;
    const int bytes = own.has_line ? least(most(own.items, -16), Aligned::kItems) * C::kItemBytes + skew : 0;
    chunk(own.to, own.from - skew, least(most(bytes, 0), 16));
    if (ends_line()) chunk(overflow(stage, number), own.from - skew + 16, most(bytes - 16, 0));
  }

  // Shifts each line into place. The warp reads all of a line before it overwrites any of it.
  JC_INLINE void landed(char* stage) const {
    constexpr int kBatch = least(kPasses, C::kRowBlocks * C::kWarpN > 128 ? 2 : 4);
    const unsigned following = Layout::offset(Aligned::item(threadIdx.x + 1), Aligned::line(threadIdx.x));
    __syncwarp();
#pragma unroll
    for (int first = 0; first < kPasses; first += kBatch) {
      uint4 chunks[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const auto own = this->pass(stage, 0, first + i);
        const unsigned line = Layout::offset(0, Aligned::line((first + i) * C::kThreads));
        const char* next = ends_line() ? overflow(stage, first + i) : Layout::at(stage, following, line);
        chunks[i] = straddling(*reinterpret_cast<const uint4*>(own.to), *reinterpret_cast<const uint4*>(next),
                               reinterpret_cast<uint64_t>(own.from));
      }
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kBatch; ++i) *reinterpret_cast<uint4*>(this->pass(stage, 0, first + i).to) = chunks[i];
    }
  }
};

}  // namespace jc::warp
