// Attention from a few queries to many keys. The rows of a block are the queries of all the heads that share a key
// head, so that head is read once. Its steps are dealt in turn to the warps of all splits, which balances any length.
// Where there are several splits, each makes its part of the softmax, and those are merged in a fixed order: by the
// first block if the splits form a cluster, and otherwise by a second launch.
#pragma once

#include "attention/decoding/warp.cuh"

namespace jc::attention {

constexpr int kWarps = 8;

// This is mirrored in call.py.
struct DecodingExtents {
  int heads, groups, queries, keys;
  int row_tiles;   // how many blocks share the rows of a key head
  int splits;      // how many share its keys
  int merges;      // whether this is the second launch
  int prefetches;  // whether the launch is likely to start long before its queries are written
  int releases;    // whether the next launch is of the same call, and so may start early
};

// `Score` is generated: see kernels/source.py.
template <class C, class Score>
struct Decoding {
  static constexpr float kClearance = 50;  // this is as in kernels/forward.cuh
  static constexpr int kQuads = C::kValueWidth / 4;
  using Element = typename C::Element;
  using Row = Part<C::kValueWidth>;

  // The parts of all splits follow this in the first block of a cluster.
  struct Shared {
    Row of_warps[kWarps * C::kRows];
    alignas(16) Barrier arrived;
  };
  static_assert(sizeof(Shared) == C::kSharedBytes);

  // Four columns of a row's part.
  struct Merged {
    Vector<float, 4> sums;
    float maximum, total;
  };

  const DecodingExtents& extents;
  const Score& score;
  Array<const uint16_t> queries, keys, values;
  Array<const int> lengths;
  Array<const float> sinks;
  Array<uint16_t> out;
  Array<float> maxima, log_sums;
  void* workspace;  // it has a Row for each tile, split and row

  // Rows past the last repeat that one.
  JC_INLINE Position position(int tile, int row) const {
    const int plane = tile / extents.row_tiles, count = extents.groups * extents.queries;
    const int index = tile % extents.row_tiles * C::kRows + row, own = least(index, count - 1);
    return {
        {plane / extents.heads, plane % extents.heads, own / extents.queries}, own % extents.queries, 0, index < count};
  }

  JC_INLINE void attend(Row* parts, int tile, int split, int splits, bool skips) const {
    const int index = threadIdx.x / 32, lane = threadIdx.x % 32;
    const Cache cache{keys, values, extents.keys, C::kHasLengths ? *lengths.at(position(tile, 0).plane, 0, 0) : 0};
    Warp<C, Score> warp{score, cache, lane / 4, lane % 4, skips};
    warp.start(queries, [&](int row) { return position(tile, row); });
    warp.attend(index * splits + split, kWarps * splits);
    warp.store(parts + index * C::kRows);
    __syncthreads();
  }

  // Fetches each warp's first keys and values as far as L2, which is safe even while an earlier kernel writes them.
  JC_INLINE void prefetch(int tile, int split, int splits) const {
    const int lane = threadIdx.x % 32, key = (threadIdx.x / 32 * splits + split) * kStepKeys + lane % kStepKeys;
    const uint16_t* const row = (lane < kStepKeys ? keys : values).at(position(tile, 0).plane, 0, key);
    for (int column = 0; key < extents.keys && column < (lane < kStepKeys ? C::kWidth : C::kValueWidth); column += 64)
      prefetch_line(row + column);
  }

  // Merges a row's parts, starting from a sink if that is finite.
  JC_INLINE static Merged merge(const Row* parts, int stride, int count, int quad, float sink) {
    Merged merged{{}, sink, float(sink != Float32::least())};
#pragma unroll 8
    for (int index = 0; index < count; ++index) {
      const Row& part = parts[index * stride];
      const Vector<float, 4> sums = part.sums[quad];
      const float maximum = fmaxf(merged.maximum, part.maximum), shift = shift_for(maximum);
      const float earlier = weight_of(merged.maximum, shift), own = weight_of(part.maximum, shift);
      merged.maximum = maximum, merged.total = merged.total * earlier + part.total * own;
#pragma unroll
      for (int i = 0; i < 4; ++i) merged.sums.items[i] = merged.sums[i] * earlier + sums[i] * own;
    }
    return merged;
  }

  // Calls `body` with this thread's share of the columns of the rows that exist.
  JC_INLINE void for_each_quad(int tile, auto body) const {
#pragma unroll 1
    for (int item = threadIdx.x; item < C::kRows * kQuads; item += 32 * kWarps)
      if (const Position at = position(tile, item / kQuads); at.has_query) body(at, item / kQuads, item % kQuads);
  }

  JC_INLINE void hand_over(Row* target, Shared& shared, int tile) const {
    const auto put = [&](Vector<float, 4>* to, Vector<float, 4> quad) {
      if constexpr (C::kClustered)
        shared.arrived.send(to, quad);
      else
        *to = quad;
    };
    if constexpr (C::kClustered) wait_in_cluster();
    for_each_quad(tile, [&](const Position&, int row, int quad) {
      const Merged merged = merge(shared.of_warps + row, C::kRows, kWarps, quad, Float32::least());
      put(target[row].sums + quad, merged.sums);
      if (quad == 0) put(reinterpret_cast<Vector<float, 4>*>(&target[row].maximum), {{merged.maximum, merged.total}});
    });
  }

  // Writes the results of the rows that have a bit in `wanted`. Returns a bit for each that masked scores could change.
  JC_INLINE unsigned finish(const Row* parts, int stride, int count, int tile, unsigned wanted) const {
    unsigned dense = 0;
    for_each_quad(tile, [&](const Position& at, int row, int quad) {
      if (!(wanted >> row & 1)) return;
      const float sink = C::kHasSinks ? *sinks.at(at.plane, 0, 0) : Float32::least();
      const auto [sums, maximum, total] = merge(parts + row, stride, count, quad, sink);
      const float inverse = 1 / total;
      reinterpret_cast<Vector<uint32_t, 2>*>(out.at(at.plane, at.query, 0))[quad] = {
          {Element::pack(sums[0] * inverse, sums[1] * inverse), Element::pack(sums[2] * inverse, sums[3] * inverse)}};
      if (quad == 0) *maxima.at(at.plane, at.query, 0) = maximum, *log_sums.at(at.plane, at.query, 0) = logf(total);
      dense |= (maximum <= score.fill + kClearance) << row;
    });
    return dense;
  }

  // A row that is wholly masked is done again by the block that finishes its tile, which then skips nothing.
  JC_INLINE void operator()() const {
    int splits = extents.merges ? 1 : extents.splits;
    const int tile = blockIdx.x / splits, split = blockIdx.x % splits;
    const int all_rows = extents.groups * extents.queries, rows = least(all_rows, C::kRows);
    Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
    Row* const of_splits = C::kClustered ? reinterpret_cast<Row*>(&shared + 1)
                                         : static_cast<Row*>(workspace) + int64_t(tile) * extents.splits * rows;
    if constexpr (C::kClustered) {
      if (threadIdx.x == 0) {
        const int own_rows = least(all_rows - tile % extents.row_tiles * C::kRows, rows);
        shared.arrived.start(1), shared.arrived.arrive_expecting(splits * own_rows * sizeof(Row));
        publish_barriers();
      }
      arrive_in_cluster();
    }
    if (extents.prefetches) prefetch(tile, split, splits);
    if (extents.releases) start_own_successor<C::kOverlaps>();
    await_predecessor<C::kOverlaps>();
    unsigned unfinished = ~0u;
#pragma unroll 1
    for (bool skips = true;; skips = false, splits = 1) {
      const bool merges = skips && (C::kClustered || extents.merges);
      if (!skips || !extents.merges) attend(shared.of_warps, tile, split, splits, skips);
      if (splits > 1) {
        hand_over(of_splits + split * rows, shared, tile);
        if (!C::kClustered || split > 0) return;
        if constexpr (C::kClustered) shared.arrived.wait(0);
      }
      unfinished = finish(merges ? of_splits : shared.of_warps, merges ? rows : C::kRows,
                          merges ? extents.splits : kWarps, tile, unfinished);
      if (!C::kMasked || !skips || !__syncthreads_or(unfinished)) return;
    }
  }
};

template <class C, class Score>
JC_INLINE void decode(const Decoding<C, Score>& decoding) {
  decoding();
}

}  // namespace jc::attention
