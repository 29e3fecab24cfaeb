// The ways in which a warp multiplies. Each loads a fragment, 16 rows or columns by one of a stage's kDepth parts, and
// adds the product of A's and one half of B's to four sums, which lie as a tensor core has them. The part
// is `first + step`, where `first` is a multiple of kUnroll and `step` is a constant. A product takes kRounds calls.
#pragma once

#include "backends/common/fragments.cuh"
// After the declarations that it needs.
#include <cute/arch/mma_sm80.hpp>
#include <cute/arch/mma_sm89.hpp>

namespace jc::warp {

using math::Complex;

template <class T, class Layout>
JC_INLINE const T& load_items(const char* stage, int own_index, int own_k, int index, int k) {
  return *reinterpret_cast<const T*>(Layout::at(stage, Layout::offset(own_index, own_k), Layout::offset(index, k)));
}

// An MMA that takes four words of A and two of B.
template <class Atom, class Total = float>
struct Packed {
  using Sum = Total;
  static constexpr int kDepth = 4, kUnroll = kDepth, kRounds = 1;
  static constexpr Swizzle kSwizzleAcross = Swizzle::kSpread;
  template <bool Left>
  using Fragment = uint32_t[4];

  template <class Layout, bool Left, bool Conjugate>
  static JC_INLINE void load(const char* stage, int origin, int index, int, int step, int lane, uint32_t (&words)[4]) {
    load_fragment<Layout, Left>(stage, origin, index, step, lane, words);
  }

  static JC_INLINE void multiply(Sum* d, const uint32_t (&a)[4], const uint32_t (&b)[4], int half, int = 0) {
    Atom::fma(d[0], d[1], d[2], d[3], a[0], a[1], a[2], a[3], b[2 * half], b[2 * half + 1], d[0], d[1], d[2], d[3]);
  }
};

// Rounds what it loads. The tensor core would cut the low bits off, which biases every sum toward zero.
struct Tf32 : Packed<cute::SM80_16x8x8_F32TF32TF32F32_TN> {
  template <class Layout, bool Left, bool Conjugate>
  static JC_INLINE void load(const char* stage, int origin, int index, int, int step, int lane, uint32_t (&words)[4]) {
    load_fragment<Layout, Left>(stage, origin, index, step, lane, words);
#pragma unroll
    for (uint32_t& word : words) asm("cvt.rna.tf32.f32 %0, %0;" : "+r"(word));
  }
};

// MMAs on one number for each lane, each eight rows or columns, and each kQuads times four of K.
struct Tf32Numbers {
  using Number = float;
  static constexpr int kQuads = 2;
  // Adds half a unit of the last place that the tensor core keeps. ptxas would run cvt.rna in place, and then copy the
  // parts of complex numbers apart for every MMA.
  static JC_INLINE float prepare(float x) {
    return fmaf(__uint_as_float(__float_as_uint(x) & 0xff800000), 0x1p-11f, x);
  }
  static JC_INLINE void mma(float& d0, float& d1, float& d2, float& d3, Vector<float, 4> a, Vector<float, 2> b) {
    const auto bits = [](float x) { return __float_as_uint(x); };
    cute::SM80_16x8x8_F32TF32TF32F32_TN::fma(d0, d1, d2, d3, bits(a[0]), bits(a[1]), bits(a[2]), bits(a[3]), bits(b[0]),
                                             bits(b[1]), d0, d1, d2, d3);
  }
};

// Hopper reaches its full rate only with 16 rows at once, which older GPUs lack.
template <bool Tall>
struct Doubles {
  using Number = double;
  static constexpr int kQuads = 1;
  static JC_INLINE double prepare(double x) { return x; }
  static JC_INLINE void mma(double& d0, double& d1, double& d2, double& d3, Vector<double, 2> a, Vector<double, 1> b) {
    if constexpr (Tall) {
      asm volatile(
          "mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
          : "+d"(d0), "+d"(d1), "+d"(d2), "+d"(d3)
          : "d"(a[0]), "d"(a[1]), "d"(b[0]));
    } else {
      cute::SM80_8x8x4_F64F64F64F64_TN::fma(d0, d1, a[0], b[0], d0, d1);
      cute::SM80_8x8x4_F64F64F64F64_TN::fma(d2, d3, a[1], b[0], d2, d3);
    }
  }
};

// Loads item by item, and converts each for `Mma`. A complex product is four real ones, in two rounds, so that no MMA
// waits for a sum that one just before it is writing.
template <class Mma, class Item, bool IsComplex>
struct Itemwise {
  using Number = typename Mma::Number;
  using Sum = Either<IsComplex, Complex<Number>, Number>;
  static constexpr int kQuads = Mma::kQuads, kDepth = 32 / sizeof(Item) / kQuads, kUnroll = kDepth;
  static constexpr int kRounds = IsComplex ? 2 : 1;
  static constexpr Swizzle kSwizzleAcross = Swizzle::kSpread;

  struct Parts {
    Vector<Number, 2 * kQuads> re, im;
  };
  template <bool Left>
  using Fragment = Parts;

  template <class Layout, bool Left, bool Conjugate>
  static JC_INLINE void load(const char* stage, int origin, int index, int, int step, int lane, Parts& parts) {
#pragma unroll
    for (int i = 0; i < 2 * kQuads; ++i) {
      const Item& stored =
          load_items<Item, Layout>(stage, origin + lane / 4, lane % 4, index + i % 2 * 8, (step * kQuads + i / 2) * 4);
      Item item = stored;
      // A's parts go to different MMAs. If one load brought both, ptxas would copy them apart for each.
      if constexpr (Left && sizeof(Item) == 16)
        item = {const_cast<const volatile double&>(stored.re), const_cast<const volatile double&>(stored.im)};
      if constexpr (IsComplex)
        parts.re.items[i] = Mma::prepare(item.re), parts.im.items[i] = Mma::prepare(Conjugate ? -item.im : item.im);
      else
        parts.re.items[i] = Mma::prepare(item);
    }
  }

  static JC_INLINE void multiply(Sum* d, const Parts& a, const Parts& b, int half, int round) {
    Vector<Number, kQuads> re, im, negated;
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      re.items[i] = b.re[2 * i + half];
      if constexpr (IsComplex) im.items[i] = b.im[2 * i + half], negated.items[i] = -im[i];
    }
    if constexpr (IsComplex) {
      Mma::mma(d[0].re, d[1].re, d[2].re, d[3].re, round ? a.im : a.re, round ? negated : re);
      Mma::mma(d[0].im, d[1].im, d[2].im, d[3].im, round ? a.im : a.re, round ? re : im);
    } else {
      Mma::mma(d[0], d[1], d[2], d[3], a.re, re);
    }
  }
};

// Fused multiply-adds at full precision, two deep. A thread loads its own two rows, or its own two pairs of columns.
template <class Item>
struct Simt {
  using Sum = Item;
  static constexpr int kDepth = 64 / sizeof(Item), kUnroll = 4, kRounds = 1;
  static constexpr Swizzle kSwizzleAcross = Swizzle::kNone;  // all lanes read the same line
  using Pair = Vector<Item, 2>;
  template <bool Left>
  using Fragment = Item[Left ? 2 : 4][2];

  template <class Layout, bool Left, bool Conjugate, int Count>
  static JC_INLINE void load(const char* stage, int origin, int index, int first, int step, int lane,
                             Item (&items)[Count][2]) {
    const int own = origin + (Left ? lane / 4 : lane % 4 * 2);
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const int at = index + (Left ? i * 8 : i / 2 * 8 + i % 2);
      if constexpr (Layout::kKMajor) {
        const Pair pair = load_items<Pair, Layout>(stage, own + at % 2, first * 2, at & ~1, step * 2);
        items[i][0] = pair.items[0], items[i][1] = pair.items[1];
      } else if constexpr (Left) {
#pragma unroll
        for (int k = 0; k < 2; ++k) items[i][k] = load_items<Item, Layout>(stage, own, first * 2, at, step * 2 + k);
      } else {
        const Pair pair = load_items<Pair, Layout>(stage, own, first * 2, at & ~1, step * 2 + i % 2);
        items[i & ~1][i % 2] = pair.items[0], items[i | 1][i % 2] = pair.items[1];
      }
    }
    if constexpr (Conjugate) {
#pragma unroll
      for (auto& pair : items) pair[0].im = -pair[0].im, pair[1].im = -pair[1].im;
    }
  }

  static JC_INLINE void add_product(float& d, float a, float b) { d = fmaf(a, b, d); }
  static JC_INLINE void add_product(Complex<float>& d, Complex<float> a, Complex<float> b) {
    d = {fmaf(-a.im, b.im, fmaf(a.re, b.re, d.re)), fmaf(a.im, b.re, fmaf(a.re, b.im, d.im))};
  }

  static JC_INLINE void multiply(Item* d, const Item (&a)[2][2], const Item (&b)[4][2], int half, int) {
#pragma unroll
    for (int i = 0; i < 8; ++i) add_product(d[i % 4], a[i / 2 % 2][i / 4], b[2 * half + i % 2][i / 4]);
  }
};

}  // namespace jc::warp
