// The loader of one part of a quantized B, which copies its values, scale factors and zero points into the same stage.
#pragma once

#include "backends/common/dequantize.cuh"
#include "backends/warp/loaders/tiled.cuh"

namespace jc::warp {

// Every line starts and ends at a multiple of 16 bytes.
template <class C>
struct QuantizedLoader {
  using E = QuantizedLayout<C>;
  static constexpr int kBytes = E::kBytes;

  Matrix matrix;
  const ScaleFactors* scales;
  const char *values, *starts[most(E::kArrays, 1)];
  unsigned origin, k;
  int columns;

  JC_INLINE void start(int first, int extent, int first_k, const int (&outer)[kOuterRank]) {
    origin = first, k = first_k, columns = least(extent - first, E::kColumns);
    values = matrix.start<C::kBatched>(outer);
#pragma unroll
    for (int array = 0; array < E::kArrays; ++array) starts[array] = scales[array].start<C::kBatched>(outer);
  }

  JC_INLINE void advance() { k += C::kTileK; }
  JC_INLINE void repeat(int, int) {}  // a quantized sum has only one repeat of K
  JC_INLINE void landed(char*) const {}

  template <int Shares>
  JC_INLINE void fetch(char* stage, const LinearK<C>&, int remaining, int share) const {
    const int terms = least(most(remaining, 0), C::kTileK);
    if (share == 0) {
      const char* from = values + (C::kKMajorB ? origin : k) * matrix.pitches.line;
      copy<typename E::Values>(stage, from + (C::kKMajorB ? k : origin) / (8 / E::kBits), matrix.pitches.line,
                               C::kKMajorB ? columns : terms, ceil_div(C::kKMajorB ? terms : columns, 8 / E::kBits));
    }
    if (share != Shares - 1) return;
    constexpr int64_t kItemBytes = sizeof(typename E::Item);
#pragma unroll
    for (int array = 0; array < E::kArrays; ++array) {
      const int64_t pitch = scales[array].pitches->line;
      const char* from = starts[array] + (C::kByTerms ? origin : k) / C::kScaleBlock * pitch;
      copy<typename E::FactorLines>(stage + E::factors_at(array), from + (C::kByTerms ? k : origin) * kItemBytes, pitch,
                                    ceil_div(C::kByTerms ? columns : terms, C::kScaleBlock),
                                    (C::kByTerms ? terms : columns) * kItemBytes);
    }
  }

  // Copies `lines` lines of `bytes` each, in whole chunks, and fills the rest of `Shape` with zeros.
  template <class Shape>
  static JC_INLINE void copy(char* to, const char* from, int64_t pitch, int lines, int bytes) {
#pragma unroll
    for (int first = 0; first < Shape::kBytes; first += C::kThreads * 16) {
      const unsigned own = first + threadIdx.x * 16;
      const int line = own / Shape::kLineBytes, byte = own % Shape::kLineBytes;
      if (first + C::kThreads * 16 <= Shape::kBytes || own < Shape::kBytes)
        copy_async<16>(to + Shape::offset(line, byte), from + line * pitch + byte,
                       line < lines && byte < bytes ? 16 : 0);
    }
  }
};

}  // namespace jc::warp
