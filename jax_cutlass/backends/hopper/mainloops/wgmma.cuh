// The main loops in which wgmma reads both operands from shared memory, and what all main loops share.
#pragma once

#include "backends/common/promotion.cuh"
#include "backends/common/subtile.cuh"
#include "backends/hopper/operand.cuh"

namespace jc::hopper {

using cute::SM90::GMMA::Major;
using cute::SM90::GMMA::ScaleOut;

constexpr int kQuarters = 4;  // a stage is four wgmma instructions deep

// Keeps the compiler from moving a use of the accumulators past a wait for wgmma.
JC_INLINE void fence(auto& acc) {
#pragma unroll
  for (auto& block : acc)
#pragma unroll
    for (auto& value : block) cute::warpgroup_fence_operand(value);
}

// The first wgmma of a tile ignores the accumulators, but ptxas sees it read them. Unless they are set, it keeps
// all of them through the epilogue, which then has too few registers to overlap its instructions.
JC_INLINE void clear(auto& acc) {
#pragma unroll
  for (auto& block : acc)
#pragma unroll
    for (auto& value : block) value = 0, cute::warpgroup_fence_operand(value);
}

// The base of every main loop, with the defaults of those that keep one stage's wgmma in flight while they issue the
// next stage's. StraightLoop shows the rest of the interface: which part of the tile a warp has, how it multiplies a
// stage, and how it hands its accumulators to the epilogue.
template <class C>
struct OverlappedLoop {
  static constexpr int kProducerWarps = 4;       // a warpgroup must start at a multiple of four warps
  static constexpr bool kRunsItself = false;     // if set, the policy has a run() for all steps in place of multiply()
  static constexpr bool kLeavesInFlight = true;  // whether wgmma is still reading the stage when multiply() returns
  static constexpr bool kBusy = C::kDequantizes && C::kTileM <= 64;  // whether the steps have no time for other work

  // Prepares for a work tile. `origin` returns this warp's first row and column.
  JC_INLINE void start(auto& acc, const Extents&, const WorkTile&, auto origin, const auto& scales, int lane) {
    if constexpr (C::kClears || C::kWarpwise) clear(acc);
  }
};

// The usual main loop. A warp has 16 rows of each block of 64, and all columns.
template <class C, class A, class B>
struct StraightLoop : OverlappedLoop<C> {
  using Accumulators = typename Subtiles<C>::Accumulators;

  // These return the warpgroup's first block of 64 rows, and the warp's first row and column in the tile.
  static JC_INLINE int first_block(int warp) { return C::kPingPong ? 0 : warp / 4 * C::kRowBlocks; }
  static JC_INLINE int top(int warp) { return first_block(warp) * 64 + warp % 4 * 16; }
  static JC_INLINE int left(int warp) { return 0; }

  // Issues one stage's MMAs, which overwrite the accumulators unless `add` is set. It calls `free` once wgmma has read
  // the previous stage, or this stage in a policy that leaves nothing in flight.
  JC_INLINE void multiply(const char* stage, Accumulators& acc, bool add, int warp, int lane, auto free) const {
    const uint32_t address = cute::cast_smem_ptr_to_uint(stage);
    const uint64_t a = A::descriptor(address) + A::offset(0, first_block(warp)), b = B::descriptor(address + A::kBytes);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kQuarters; ++step)
#pragma unroll
      for (int block = 0; block < C::kRowBlocks; ++block)
        wgmma(a + A::offset(step, block), b + B::offset(step), acc[block], add || step, indices<C::kTileN / 2>());
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<1>();
    free();
  }

  template <int... I>
  static JC_INLINE void wgmma(uint64_t a, uint64_t b, typename C::Sum (&acc)[sizeof...(I)], bool add, Indices<I...>) {
    C::template Atom<A::kMajor, B::kMajor>::fma(a, b, acc[I]..., add ? ScaleOut::One : ScaleOut::Zero);
  }

  static JC_INLINE const Accumulators& in_subtiles(const Accumulators& acc, int lane) { return acc; }
};

// The main loop of 8-bit floats, which promotes each stage's sums to float32 and applies any block scale factors.
// A stage is multiplied in pieces of 64 rows by kPieceN columns. While one warpgroup adds a piece to its accumulators,
// another has the tensor cores.
template <class C, class A, class B>
struct PromotedLoop : StraightLoop<C, A, B> {
  static constexpr bool kLeavesInFlight = false, kBusy = true;

  Promotion<C> promotion;
  float piece[1][C::kPieceN / 2];

  JC_INLINE void start(auto& acc, const Extents& extents, const WorkTile& work, auto origin, const ScaleFactors* scales,
                       int lane) {
    clear(acc), clear(piece);
    promotion.start(scales, extents, work, origin(), lane);
  }

  // Only wgmma reads the stage, so it may be released as soon as the last piece has been waited for.
  JC_INLINE void multiply(const char* stage, auto& acc, bool, int warp, int, auto free) {
    const uint32_t address = cute::cast_smem_ptr_to_uint(stage);
    const uint64_t a = A::descriptor(address) + A::offset(0, this->first_block(warp));
    const uint64_t b = B::descriptor(address + A::kBytes);
    constexpr int kAcross = C::kTileN / C::kPieceN;
#pragma unroll
    for (int i = 0; i < C::kRowBlocks * kAcross; ++i) {
      const int block = i / kAcross, left = i % kAcross * C::kPieceN;
      fence(piece);
      cute::warpgroup_arrive();
#pragma unroll
      for (int step = 0; step < kQuarters; ++step)
        this->wgmma(a + A::offset(step, block), b + B::offset(step) + left * 128 / 16, piece[0], step > 0,
                    indices<C::kPieceN / 2>());
      cute::warpgroup_commit_batch();
      if (i == 0) promotion.advance();
      cute::warpgroup_wait<0>();
      fence(piece);
      if (i == C::kRowBlocks * kAcross - 1) free();
      promotion.add(acc[block], block, left / 2, piece[0]);
    }
  }
};

}  // namespace jc::hopper
