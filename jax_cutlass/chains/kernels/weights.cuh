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
      copy(C::kKMajorB ? Box{map, bytes(first), int(column), 0} : Box{map, bytes(first % run), int(term), int(first / run)},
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

    // Makes the operands of the step `first + step` of 16 terms, where `step` is known to the compiler.
    JC_INLINE void operands(unsigned, unsigned, int first, int step, uint32_t (&both)[2][4]) const {
      const int term = 16 * (first + step) + lane / 16 * 8;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int column = origin + 16 * half + lane / 8 % 2 * 8;
        const unsigned at = C::kKMajorB ? Own::offset(column + lane % 8, 2 * term) : Own::offset(term + lane % 8, 2 * column);
        load_matrices<!C::kKMajorB>(part + at, both[half]);
      }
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
    const unsigned item = (KMajor ? column : term) / kMajor % kLines * kItems + (KMajor ? term : column) / kMinor % kItems;
    const Stored stored = reinterpret_cast<const Stored*>(start)[Bits < 8 ? item / 2 : item];
    return Type::decode(Bits < 8 ? stored >> item % 2 * 4 & 15 : stored);
  }
};

// `Arrays` are the Factors of any scales, and then of any zero points.
template <class C, class... Arrays>
struct QuantizedWeight {
  using Own = Values<C, C::Format::kBits>;
  static constexpr int kMaps = 1 + sizeof...(Arrays), kFetchedBytes = (Own::kBytes + ... + Arrays::kBytes);

  // Calls `visit` with each of the arrays, its index and its offset in the slot.
  static JC_INLINE void for_each_array(auto visit) {
    int index = 0, offset = Own::kBytes;
    ((visit(Arrays{}, index++, offset), offset += ceil_div(Arrays::kBytes, 128) * 128), ...);
  }

  static JC_INLINE void for_each_box(const TensorMap* maps, unsigned column, unsigned term, unsigned run, auto copy) {
    Own::for_each_box(maps[0], column, term, run, copy);
    for_each_array([&](auto array, int index, int offset) { copy(array.box(maps[1 + index], column, term), offset); });
  }

  struct Strip : Dequantizer<C> {
    JC_INLINE Strip(const char* part, int origin, int lane) : Dequantizer<C>{part, origin, lane} {}

    // The slot starts at `column` and `term`. The steps after `first` must come in order.
    JC_INLINE void operands(unsigned column, unsigned term, int first, int step, uint32_t (&both)[2][4]) {
      uint32_t pairs[4][2];
      this->load(first + step, pairs);
      for_each_array([&](auto array, int index, int offset) {
        if (16 * step % array.kBlock) return;
#pragma unroll
        for (int own = 0; own < 4; ++own) {
          const float item = array.read(this->part + offset, column + this->column(own), term + 16 * (first + step));
          if constexpr (C::kWideFactors)
            this->held[index][own] = {item, item};
          else
            this->held[index][own] = this->ready(index, C::Element::pack(item, item));
        }
      });
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int own = i / 2, later = i % 2;
        const auto factors = [&](int array) { return this->held[array][own]; };
        both[own / 2][2 * later + own % 2] = this->finish(pairs[own][later], factors);
      }
    }
  };
};

}  // namespace jc::chain
