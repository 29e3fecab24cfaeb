// Dequantization in the main loop: how quantized weights and their scale factors lie in a stage, and how a warp makes
// an MMA's left operands of them.
#pragma once

#include "backends/common/elements.cuh"

namespace jc {

constexpr uint32_t twice(uint32_t half) { return half * 0x10001; }

// Arithmetic on two 16-bit floats in a word. sm80 has only the fused form for bfloat16.
template <class Element>
struct Pairs {
  static constexpr int kMantissa = Element::kMantissa, kBias = (1 << (14 - kMantissa)) - 1;
  static constexpr uint32_t kSigns = twice(0x8000);

  static constexpr uint32_t power_of_two(int exponent) { return twice((kBias + exponent) << kMantissa); }

  static JC_INLINE uint32_t fma(uint32_t x, uint32_t y, uint32_t z) {
    uint32_t result;
    if constexpr (kMantissa == 7)
      asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(x), "r"(y), "r"(z));
    else
      asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(x), "r"(y), "r"(z));
    return result;
  }
  static JC_INLINE uint32_t add(uint32_t x, uint32_t y) { return fma(x, power_of_two(0), y); }
  static JC_INLINE uint32_t subtract(uint32_t x, uint32_t y) { return fma(y, kSigns | power_of_two(0), x); }
  static JC_INLINE uint32_t multiply(uint32_t x, uint32_t y) { return fma(x, y, kSigns); }
};

// (word & mask) ^ flips, which the compiler would make two instructions.
JC_INLINE uint32_t mask_and_flip(uint32_t word, uint32_t mask, uint32_t flips) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(result) : "r"(word), "r"(mask), "r"(flips));
  return result;
}

// A format's `decode` turns the quantized values that lie `shift` bits into each half of a word into 16-bit floats,
// exactly. Its results are `kExcess` too large, so that one subtraction removes both that and a zero point.
//
// An integer becomes the mantissa of a float whose last place is worth 1.
template <class Element, int Bits, bool Signed>
struct IntegerFormat {
  using P = Pairs<Element>;
  static constexpr int kBits = Bits;
  static constexpr bool kFits = Bits <= P::kMantissa;
  static constexpr uint32_t kBase = P::power_of_two(P::kMantissa), kTop = twice(1 << (Bits - 1));
  static constexpr uint32_t kExcess = kFits ? kBase + Signed * kTop : Signed ? 0 : P::kSigns | kBase;

  static JC_INLINE uint32_t decode(uint32_t word, int shift) {
    word >>= shift;
    if constexpr (kFits) return mask_and_flip(word, twice((1 << Bits) - 1), kExcess);
    // The top bit of a byte lands in bfloat16's exponent, where it makes 256 of 128.
    return P::subtract(mask_and_flip(word, twice(0x7f), kBase), mask_and_flip(word, kTop, kBase + !Signed * kTop));
  }
};

// A float's fields move to the low end of the exponent and the high end of the mantissa, and a product corrects the
// bias. That holds for subnormals too. The `Specials` largest magnitudes are infinite or NaN.
template <class Element, int Exponent, int Mantissa, int Specials>
struct FloatFormat {
  using P = Pairs<Element>;
  static constexpr int kBits = 1 + Exponent + Mantissa, kShift = P::kMantissa - Mantissa;
  static constexpr uint32_t kExcess = 0, kSign = 1 << (kBits - 1);
  static constexpr int kCorrection = P::kBias - ((1 << (Exponent - 1)) - 1);

  static JC_INLINE uint32_t decode(uint32_t word, int shift) {
    uint32_t bits;
    if constexpr (kShift + kBits <= 16 - kBits) {
      // One product makes two copies that do not meet: one for the sign, and one for the rest.
      const int rest = shift % 8;
      const uint32_t value = word >> (shift - rest) & twice((2 * kSign - 1) << rest);
      bits = value * ((1 << kShift | 1 << (16 - kBits)) >> rest) & twice(0x8000 | (kSign - 1) << kShift);
    } else {
      const uint32_t magnitude = word >> shift & twice(kSign - 1);
      bits = (word << (16 - kBits - shift) & P::kSigns) + (magnitude << kShift);
      constexpr uint32_t kHighExponent = 0x8000 - (kSign << kShift);
      if constexpr (Specials > 0) bits += (magnitude + twice(Specials) & twice(kSign)) * (kHighExponent / kSign);
    }
    return kCorrection ? P::multiply(bits, P::power_of_two(kCorrection)) : bits;
  }
};

// `Count` lines of `Bytes`, which is a power of two. Swizzled, they lie as TMA leaves boxes of up to 128 bytes a line.
template <int Count, int Bytes, bool Swizzled>
struct Lines {
  static constexpr int kCount = Count, kLineBytes = Bytes, kBytes = Count * Bytes;
  static constexpr int kWidth = Swizzled ? least(Bytes, 128) : Bytes;

  static constexpr unsigned offset(unsigned line, unsigned byte) {
    const unsigned plain = (byte / kWidth * Count + line) * kWidth + byte % kWidth;
    return Swizzled ? plain ^ (plain >> 7) % (kWidth / 16) << 4 : plain;
  }

  // Combines a lane's offset with a constant one, as StageLayout::at does.
  static JC_INLINE const char* at(const char* start, unsigned varying, unsigned constant) {
    return start + (varying ^ constant & 0x70) + (constant & ~0x70);
  }
};

// One part of B in a stage: its values, and then any scales and zero points. Dequant in plan/quantization.py has the
// same sizes. An array of factors has a line for each block of kScaleBlock terms, with an item for each column. With
// kByTerms, as in a gradient, it has a line for each block of columns, with an item for each term.
template <class C>
struct QuantizedLayout {
  using Item = Either<C::kWideFactors, float, uint16_t>;
  static constexpr int kBits = C::Format::kBits, kColumns = C::kTileN / C::kPartsB;
  static constexpr int kArrays = C::kHasScales + C::kHasZeroPoints;  // of factors
  using Values = Lines<C::kKMajorB ? kColumns : C::kTileK, (C::kKMajorB ? C::kTileK : kColumns) * kBits / 8, true>;
  using FactorLines = Lines<ceil_div(C::kByTerms ? kColumns : C::kTileK, C::kScaleBlock),
                            (C::kByTerms ? C::kTileK : kColumns) * sizeof(Item), false>;

  static constexpr int kArrayBytes = ceil_div(FactorLines::kBytes, 128) * 128;
  static constexpr int factors_at(int array) { return Values::kBytes + array * kArrayBytes; }
  static constexpr int kFetchedBytes = Values::kBytes + kArrays * FactorLines::kBytes;
  static constexpr int kBytes = ceil_div(Values::kBytes + kArrays * kArrayBytes, 1024) * 1024;
};

// Dequantizes a strip of 32 columns, 16 terms at a time. A lane has four of the columns, in runs of kRun neighbours:
// those that ldmatrix hands it as one 16-bit item. Transposed puts the sums back in order.
template <class C>
struct Dequantizer {
  using E = QuantizedLayout<C>;
  using Format = typename C::Format;
  using Element = typename C::Element;
  using P = Pairs<Element>;
  using Values = typename E::Values;
  using Factors = Either<C::kWideFactors, float2, uint32_t>;  // of two neighbouring terms
  static constexpr int kRun = C::kColumnRun;
  static constexpr int kZeroPoints = C::kHasScales;  // their place among the arrays of factors
  static_assert(kRun == (C::kKMajorB ? 1 : 16 / E::kBits));

  const char* part;
  int origin, lane;
  Factors held[most(E::kArrays, 1)][4];

  JC_INLINE int column(int own) const { return origin + (own / kRun * 8 + lane / 4) * kRun + own % kRun; }

  // Two left operands of 16 columns each. With `follows`, the last call was for the step before.
  JC_INLINE void dequantize(int step, bool follows, uint32_t (&first)[4], uint32_t (&second)[4]) {
    uint32_t pairs[4][2];
    load(step, pairs);
    if constexpr (!C::kByTerms)
      if (!follows || step * 16 % C::kScaleBlock == 0) hold(step * 16 / C::kScaleBlock);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int own = i / 2, later = i % 2;
      const auto factors = [&](int array) {
        return C::kByTerms ? of_terms(array, own, step * 16 + later * 8) : held[array][own];
      };
      (own < 2 ? first : second)[2 * later + own % 2] = finish(pairs[own][later], factors);
    }
  }

  // For each of the lane's columns, its two terms among the first eight and among the later ones.
  JC_INLINE void load(int step, uint32_t (&pairs)[4][2]) const {
    if constexpr (C::kKMajorB) {
#pragma unroll
      for (int own = 0; own < 4; ++own) {
        const char* line =
            Values::at(part, Values::offset(origin + lane / 4, 0), Values::offset(own * 8, step * 2 * E::kBits));
        const auto words = *reinterpret_cast<const Vector<uint32_t, E::kBits / 2>*>(line);
        if constexpr (E::kBits == 4) {
          const uint32_t bytes = __byte_perm(words[0], words[1], lane % 4 * 0x1111 + 0x4040);
          const uint32_t spread = bytes & 0xffff | bytes >> 4 & 0xffff0000;
          pairs[own][0] = Format::decode(spread, 0), pairs[own][1] = Format::decode(spread, 8);
        } else {
          const uint32_t choice = lane % 4 * 0x2222 + 0x1100;
          pairs[own][0] = Format::decode(__byte_perm(words[0], words[1], choice), 0);
          pairs[own][1] = Format::decode(__byte_perm(words[2], words[3], choice), 0);
        }
      }
    } else {
      const unsigned own_line = Values::offset(lane % 16, origin * E::kBits / 8 + (E::kBits == 8) * (lane & 16));
      const auto& line =
          *reinterpret_cast<const cute::uint128_t*>(Values::at(part, own_line, Values::offset(step * 16, 0)));
      uint32_t words[E::kBits / 2];
      if constexpr (E::kBits == 4)
        cute::SM75_U16x4_LDSM_T::copy(line, words[0], words[1]);
      else
        cute::SM75_U16x8_LDSM_T::copy(line, words[0], words[1], words[2], words[3]);
#pragma unroll
      for (int i = 0; i < 8; ++i)
        pairs[i / 2][i % 2] = Format::decode(words[i / 2 / kRun * 2 + i % 2], i / 2 % kRun * E::kBits);
    }
  }

  template <class As>
  JC_INLINE As read(int array, int line, int item) const {
    return *reinterpret_cast<const As*>(part + E::factors_at(array) + line * E::FactorLines::kLineBytes +
                                        item * int(sizeof(typename E::Item)));
  }

  // A zero point takes in the format's excess.
  static JC_INLINE Factors ready(int array, Factors factors) {
    if constexpr (!C::kWideFactors && Format::kExcess != 0)
      if (array == kZeroPoints) return P::add(factors, Format::kExcess);
    return factors;
  }

  JC_INLINE void hold(int line) {
#pragma unroll
    for (int i = 0; i < 4 * E::kArrays; i += kRun) {
      const auto items = read<Vector<typename E::Item, kRun>>(i / 4, line, column(i % 4));
#pragma unroll
      for (int j = 0; j < kRun; ++j) {
        Factors both;
        if constexpr (C::kWideFactors)
          both = {items[j], items[j]};
        else
          asm("mov.b32 %0, {%1, %1};" : "=r"(both) : "h"(items[j]));
        held[i / 4][i % 4 + j] = ready(i / 4, both);
      }
    }
  }

  JC_INLINE Factors of_terms(int array, int own, int first) const {
    const int line = unsigned(C::kScaleBlock >= 32 ? origin : column(own)) / C::kScaleBlock;
    return ready(array, read<Factors>(array, line, first + lane % 4 * 2));
  }

  // Either way the difference times the scale is rounded once to 16 bits, as in the dequantized array.
  static JC_INLINE uint32_t finish(uint32_t pair, auto factors) {
    if constexpr (C::kHasZeroPoints && !C::kWideFactors)
      pair = P::subtract(pair, factors(kZeroPoints));
    else if constexpr (Format::kExcess != 0)
      pair = P::add(pair, Format::kExcess ^ P::kSigns);
    if constexpr (C::kWideFactors) {
      float low = Element::decode(pair), high = Element::decode(pair >> 16);
      if constexpr (C::kHasZeroPoints) low -= factors(kZeroPoints).x, high -= factors(kZeroPoints).y;
      if constexpr (C::kHasScales) low *= factors(0).x, high *= factors(0).y;
      return Element::pack(low, high);
    } else if constexpr (C::kHasScales) {
      return P::multiply(pair, factors(0));
    } else {
      return pair;
    }
  }
};

}  // namespace jc
