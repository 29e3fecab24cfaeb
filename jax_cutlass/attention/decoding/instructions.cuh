// The instructions of the decoding kernel that C++ lacks. Tests replace this file to run that kernel on the host.
#pragma once

#include "backends/common/elements.cuh"

namespace jc::attention {

// Returns the four words at an address, or zeros if it is not to be read. They are read once, so L1 need not keep them.
JC_INLINE Vector<uint32_t, 4> load_chunk(const uint16_t* address, bool exists) {
  Vector<uint32_t, 4> chunk{};
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.L1::no_allocate.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4]; }"
      : "+r"(chunk.items[0]), "+r"(chunk.items[1]), "+r"(chunk.items[2]), "+r"(chunk.items[3])
      : "l"(address), "r"(int(exists)));
  return chunk;
}

#define JC_MMA(type)                                                                  \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

// Adds the warp's product of a 16 × 16 and a 16 × 8 matrix to its sums.
template <class Element>
JC_INLINE void add_product(float (&sums)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  if constexpr (Element::kMantissa == BFloat16::kMantissa)
    JC_MMA("bf16");
  else
    JC_MMA("f16");
}

#undef JC_MMA

}  // namespace jc::attention
