// An operand in global memory, read in chunks of 16 bytes along its contiguous axis, however that is aligned.
#pragma once

#include "backends/common/view.cuh"

namespace jc::warp {

// The host passes a matrix's strides, in bytes.
struct Pitches {
  int64_t line, outer[kOuterRank];
  int64_t offset;  // of a gated product's second half
  int64_t size;    // of the buffer
};

struct Matrix {
  const char* buffer;  // a multiple of 16
  const Pitches& pitches;

  template <bool Batched>
  JC_INLINE const char* start(const int (&outer)[kOuterRank]) const {
    return buffer + add_outer<Batched>(pitches.offset, outer, pitches.outer);
  }

  JC_INLINE const char* end() const { return buffer + pitches.size; }

  JC_INLINE Matrix of(const Tile&) const { return *this; }
};

// The 16 bytes from `skip % 16` on, of two chunks that follow each other.
JC_INLINE uint4 straddling(uint4 low, uint4 high, unsigned skip) {
  uint32_t words[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
  for (int i = 0; i < 6; ++i) words[i] = skip & 8 ? words[i + 2] : words[i];
#pragma unroll
  for (int i = 0; i < 5; ++i) words[i] = skip & 4 ? words[i + 1] : words[i];
#pragma unroll
  for (int i = 0; i < 4; ++i) words[i] = __funnelshift_r(words[i], words[i + 1], skip * 8);
  return {words[0], words[1], words[2], words[3]};
}

// The chunk at `from`, with zeros after its first `bytes`, which may be any number. Lines start and end at multiples
// of `Alignment`. Making one starts its loads, and get() waits for them.
template <int Alignment>
struct Chunk {
  const char* from;
  int bytes;
  bool room;  // for the two aligned chunks that hold this one
  uint4 low, high;

  static JC_INLINE Chunk request(const Matrix& matrix, const char* from, int bytes) {
    const char* aligned = Alignment == 16 ? from : from - reinterpret_cast<uint64_t>(from) % 16;
    Chunk chunk{from, bytes, Alignment == 16 || aligned + 32 <= matrix.end()};
    if (bytes > 0 && chunk.room) {
      chunk.low = *reinterpret_cast<const uint4*>(aligned);
      if (Alignment < 16) chunk.high = *reinterpret_cast<const uint4*>(aligned + 16);
    }
    return chunk;
  }

  JC_INLINE uint4 get() const {
    if (Alignment == 16) return low;
    if (bytes > 0 && (bytes < 16 || !room)) return byte_by_byte();
    return straddling(low, high, reinterpret_cast<uint64_t>(from));
  }

  JC_INLINE uint4 byte_by_byte() const {
    uint4 chunk{};
#pragma unroll 1
    for (int i = least(bytes, 16) - 1; i >= 0; --i) {
      chunk.w = __funnelshift_l(chunk.z, chunk.w, 8), chunk.z = __funnelshift_l(chunk.y, chunk.z, 8);
      chunk.y = __funnelshift_l(chunk.x, chunk.y, 8), chunk.x = chunk.x << 8 | uint8_t(from[i]);
    }
    return chunk;
  }
};

}  // namespace jc::warp
