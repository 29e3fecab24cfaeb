// How a weight lies in a slot of the ring, and how a warp makes an MMA's left operands of a strip of 32 of its columns.
#pragma once

#include "chains/kernels/instructions.cuh"

namespace jc::chain {

// The stored values of kTileN columns and kTileK terms.
template <class C, int Bits>
struct Values : Lines<C::kKMajorB ? C::kTileN : C::kTileK, (C::kKMajorB ? C::kTileK : C::kTileN) * Bits / 8, true> {
  // Calls `copy` with each box and its offset in the slot. `run` counts the columns that lie side by side.
  static JC_INLINE void for_each_box(const TensorMap& map, unsigned column, unsigned term, unsigned run, auto copy) {
    constexpr int kItems = Values::kWidth * 8 / Bits;
    const auto bytes = [](unsigned items) { return int(Bits < 8 ? items / 2 : items * (Bits / 8)); };
#pragma unroll
    for (int box = 0; box < Values::kLineBytes / Values::kWidth; ++box) {
      const unsigned first = (C::kKMajorB ? term : column) + box * kItems;
      copy(C::kKMajorB ? Box{map, bytes(first), int(column), 0}
                       : Box{map, bytes(first % run), int(term), int(first / run)},
           box * Values::kCount * Values::kWidth);
    }
  }
};

template <class C>
struct PlainWeight {
  using Own = Values<C, 16>;
  static constexpr int kMaps = 1, kFetchedBytes = Own::kBytes;

  static JC_INLINE void for_each_box(const TensorMap* maps, unsigned column, unsigned term, unsigned run, auto copy) {
    Own::for_each_box(maps[0], column, term, run, copy);
  }

  struct Strip {
    const char* part;
    int origin, lane;

    // The lane's sums are of these four columns of the tile.
    JC_INLINE int column(int own) const { return origin + 8 * own + lane / 4; }

    // Adds the products of the step `first + step` of 16 terms to the sums, which is what `add` does with operands. The
    // slot starts at `column` and `term`. The steps come in order, and are known to the compiler.
    template <int Steps>
    JC_INLINE void multiply(auto& sums, unsigned, unsigned, int first, int step, auto add) const {
      uint32_t both[2][4];
      const int term = 16 * (first + step) + lane / 16 * 8;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int column = origin + 16 * half + lane / 8 % 2 * 8;
        const unsigned at =
            C::kKMajorB ? Own::offset(column + lane % 8, 2 * term) : Own::offset(term + lane % 8, 2 * column);
        load_matrices<!C::kKMajorB>(part + at, both[half]);
      }
      add(sums, both);
    }
  };
};

// These are the dtypes of scale factors and zero points that elements.cuh lacks.
struct PowerOfTwo {
  static JC_INLINE float decode(uint32_t byte) { return __uint_as_float(byte ? byte << 23 | byte / 255 : 1 << 22); }
};

template <bool Signed>
struct Nibble {
  static JC_INLINE float decode(uint32_t bits) { return int(bits ^ 8 * Signed) - 8 * Signed; }
};

// A slot's scale factors or zero points, as they are stored. A block of terms and columns shares an item, and the
// items lie along the terms if KMajor. A line has at least the 16 bytes that TMA needs.
template <class C, class Type, int Bits, unsigned BlockK, unsigned BlockN, bool KMajor>
struct Factors {
  static constexpr unsigned kBlock = BlockK, kMinor = KMajor ? BlockK : BlockN, kMajor = KMajor ? BlockN : BlockK;
  static constexpr unsigned kItems = most((KMajor ? C::kTileK : C::kTileN) / kMinor, 128 / Bits);
  static constexpr unsigned kLines = most((KMajor ? C::kTileN : C::kTileK) / kMajor, 1);
  static constexpr int kBytes = kLines * kItems * Bits / 8;

  static JC_INLINE Box box(const TensorMap& map, unsigned column, unsigned term) {
    const unsigned first = (KMajor ? term : column) / kMinor / kItems * kItems;
    return {map, int(Bits < 8 ? first / 2 : first), int((KMajor ? column : term) / kMajor), 0};
  }

  static JC_INLINE float read(const char* start, unsigned column, unsigned term) {
    using Stored = FirstOf<When<Bits == 32, uint32_t>, When<Bits == 16, uint16_t>, uint8_t>;
    const unsigned item =
        (KMajor ? column : term) / kMajor % kLines * kItems + (KMajor ? term : column) / kMinor % kItems;
    const Stored stored = reinterpret_cast<const Stored*>(start)[Bits < 8 ? item / 2 : item];
    return Type::decode(Bits < 8 ? stored >> item % 2 * 4 & 15 : stored);
  }
};

// This stands for scale factors or zero points that a weight does not have.
struct Absent {
  static constexpr int kBytes = 0;
};

// The values less their zero points are multiplied, and each block's sums are then scaled in float32. That takes a
// fifth fewer instructions than scaling the weights does.
template <class C, class Scales, class ZeroPoints>
struct QuantizedWeight {
  using Own = Values<C, C::Format::kBits>;
  static constexpr bool kScaled = Scales::kBytes > 0;
  static constexpr int kMaps = 1 + kScaled + C::kHasZeroPoints;
  static constexpr int kFetchedBytes = Own::kBytes + Scales::kBytes + ZeroPoints::kBytes;
  static constexpr int kScalesAt = Own::kBytes, kZeroPointsAt = kScalesAt + ceil_div(Scales::kBytes, 128) * 128;

  static JC_INLINE void for_each_box(const TensorMap* maps, unsigned column, unsigned term, unsigned run, auto copy) {
    Own::for_each_box(maps[0], column, term, run, copy);
    if constexpr (kScaled) copy(Scales::box(maps[1], column, term), kScalesAt);
    if constexpr (C::kHasZeroPoints) copy(ZeroPoints::box(maps[kMaps - 1], column, term), kZeroPointsAt);
  }

  struct Strip : Dequantizer<C> {
    float of_block[ceil_div(C::kRows, 8)][2][4];

    JC_INLINE Strip(const char* part, int origin, int lane) : Dequantizer<C>{part, origin, lane}, of_block{} {}

    template <int Steps>
    JC_INLINE void multiply(auto& sums, unsigned column, unsigned term, int first, int step, auto add) {
      term += 16 * (first + step);
      if constexpr (C::kHasZeroPoints)
        if (16 * step % ZeroPoints::kBlock == 0) hold_zero_points(column, term);
      uint32_t pairs[4][2], both[2][4];
      this->load(first + step, pairs);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int own = i / 2, later = i % 2;
        both[own / 2][2 * later + own % 2] = this->finish(pairs[own][later], [&](int) { return this->held[0][own]; });
      }
      add(kScaled ? of_block : sums, both);
      if constexpr (kScaled)
        if (16 * (step + 1) % Scales::kBlock == 0 || step + 1 == Steps) scale(sums, column, term);
    }

    JC_INLINE void hold_zero_points(unsigned column, unsigned term) {
#pragma unroll
      for (int own = 0; own < 4; ++own) {
        const float item = ZeroPoints::read(this->part + kZeroPointsAt, column + this->column(own), term);
        if constexpr (C::kWideFactors)
          this->held[0][own] = {item, item};
        else
          this->held[0][own] = this->ready(0, C::Element::pack(item, item));
      }
    }

    JC_INLINE void scale(auto& sums, unsigned column, unsigned term) {
#pragma unroll
      for (int own = 0; own < 4; ++own) {
        const float factor = Scales::read(this->part + kScalesAt, column + this->column(own), term);
#pragma unroll
        for (int i = 0; i < 2 * ceil_div(C::kRows, 8); ++i) {
          float &sum = sums[i / 2][own / 2][own % 2 * 2 + i % 2], &part = of_block[i / 2][own / 2][own % 2 * 2 + i % 2];
          sum = fmaf(part, factor, sum), part = 0;
        }
      }
    }
  };
};

}  // namespace jc::chain
