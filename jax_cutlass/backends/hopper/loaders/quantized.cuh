// The loader of a quantized B, which fetches its values, scale factors and zero points into the same stage by TMA.
// backends/hopper/launch.py gives the tensor maps the same boxes. The maps of the values count bytes.
#pragma once

#include "backends/common/dequantize.cuh"
#include "backends/hopper/loaders/tiled.cuh"

namespace jc::hopper {

template <class C>
struct QuantizedLoaderB {
  using Layout = QuantizedLayout<C>;
  using Values = typename Layout::Values;
  using Source = const TensorMap * [C::kPartsB];
  using Scales = const TensorMap * [most(C::kFactorArrays, 1)];
  // Unless the address of shared memory is forced into a register, ptxas may work it out again in each step, from a
  // special register that is slow. Kernels with 8-bit values or more scale factors lose more by giving up the register.
  static constexpr bool kPinsSharedAddress = C::Format::kBits == 4 && C::kScaleBlock > 16;

  static JC_INLINE void prefetch(const Source& maps, const Scales& scales) {
    for (const TensorMap* map : maps) prefetch_map(*map);
    for (int array = 0; array < C::kFactorArrays; ++array) prefetch_map(*scales[array]);
  }

  static JC_INLINE void fetch(const Block<C>&, const Source& maps, const Scales& scales, const Tile& tile, int k,
                              Destination into) {
    const unsigned column = tile.column * (C::kHalves / C::kPartsB);
    const int byte = (C::kKMajorB ? k : column) / (8 / Layout::kBits), line = C::kKMajorB ? column : k;
    const int item = C::kByTerms ? k : column, block = (C::kByTerms ? column : k) / C::kScaleBlock;
#pragma unroll
    for (int part = 0; part < C::kPartsB; ++part) {
      char* to = into.to + part * Layout::kBytes;
#pragma unroll
      for (int box = 0; box < Values::kLineBytes; box += Values::kWidth)
        Box<C::kBatched>{*maps[part], byte + box, line, tile.outer}.load(to + box * Values::kCount, into.full);
#pragma unroll
      for (int array = 0; array < Layout::kArrays; ++array) {
        const TensorMap& map = *scales[part * Layout::kArrays + array];
        Box<C::kBatched>{map, item, block, tile.outer}.load(to + Layout::factors_at(array), into.full);
      }
    }
  }
};

}  // namespace jc::hopper
