// The arrays of a direct kernel, of which a thread moves a few neighbouring channels at a time.
#pragma once

#include "variants/conv/direct/instructions.cuh"

namespace jc::direct {

// So many neighbours as they are stored. They start at a multiple of their count, and move in the widest pieces that
// this allows.
template <class Element, int Count>
struct Items {
  using Bits = typename Element::Bits;
  static constexpr int kBytes = Count * sizeof(Bits), kPieceBytes = least(kBytes & -kBytes, 16);
  using Unit = Either<(sizeof(Bits) < 4 && kPieceBytes >= 4), uint32_t, Bits>;
  static constexpr int kInUnit = sizeof(Unit) / sizeof(Bits), kUnits = kPieceBytes / sizeof(Unit);
  using Piece = Vector<Unit, kUnits>;

  Word<Unit> units[Count / kInUnit];  // A narrower type would be widened at once, which waits for its load.

  static JC_INLINE Items at(const Bits* address) {
    Items items;
#pragma unroll
    for (int i = 0; i < kBytes / kPieceBytes; ++i) {
      const Piece piece = load(reinterpret_cast<const Piece*>(address) + i);
#pragma unroll
      for (int j = 0; j < kUnits; ++j) items.units[i * kUnits + j] = piece[j];
    }
    return items;
  }

  JC_INLINE typename Element::Value operator[](int index) const {
    const auto unit = units[index / kInUnit];
    if constexpr (kInUnit == 1)
      return Element::decode(unit);
    else
      return Element::decode(Bits(unit >> 8 * sizeof(Bits) * (index % kInUnit)));
  }

  static JC_INLINE void write(Bits* address, const typename Element::Value (&values)[Count]) {
#pragma unroll
    for (int i = 0; i < kBytes / kPieceBytes; ++i) {
      Piece piece;
#pragma unroll
      for (int j = 0; j < kUnits; ++j) piece.items[j] = encoded(values + (i * kUnits + j) * kInUnit);
      store(reinterpret_cast<Piece*>(address) + i, piece);
    }
  }

 private:
  static JC_INLINE Unit encoded(const typename Element::Value* values) {
    if constexpr (kInUnit == 1)
      return Element::encode(values[0]);
    else if constexpr (kInUnit == 2)
      return Element::pack(values[0], values[1]);
    else
      return Element::pack(values[0], values[1]) & 0xffff | Element::pack(values[2], values[3]) << 16;
  }
};

// Keeps the compiler from decoding a value again at each use.
JC_INLINE float pinned(float value) {
  asm volatile("" : "+f"(value));
  return value;
}

// Where a thread is in an array. A filter's taps take the places of the pixels, and its channel that of the image.
struct Place {
  int image, outer[3], column, channel;
};

struct Distance {
  int rows, columns, images;
};

// An array whose strides are those of `S`, in items. `Count` is 1 for one that lacks the channels.
template <class Element, int Count, class S>
struct Array {
  using Bits = typename Element::Bits;
  using Own = Items<Element, Count>;

  Bits* start;

  JC_INLINE Array from(const Place& at) const {
    const int64_t outer = at.outer[0] * S::kOuter0 + at.outer[1] * S::kOuter1 + at.outer[2] * S::kOuter2;
    return {start + (at.image * S::kImage + outer + at.column * S::kColumn + at.channel * S::kChannel)};
  }
  JC_INLINE Array moved(int rows, int columns = 0, int images = 0) const {
    return {start + (rows * S::kRow + columns * S::kColumn + images * S::kImage)};
  }
  JC_INLINE Array moved(Distance by) const { return moved(by.rows, by.columns, by.images); }
  JC_INLINE Own read() const { return Own::at(start); }
  JC_INLINE void write(const typename Element::Value (&values)[Count]) const { Own::write(start, values); }
};

}  // namespace jc::direct
