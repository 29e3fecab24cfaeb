// The epilogue of a symmetric product. It runs the usual one on a square of sums below the diagonal, transposes them,
// and runs it again at their mirror image. Each square of the result thus gets one epilogue, which may be any.
#pragma once

#include "backends/hopper/epilogue.cuh"

namespace jc::hopper {

// The warps that hold kTileN by kTileN sums between them. In blocks of 16 by 16, a warp has every kWarps-th row.
template <class C>
struct Square {
  static constexpr int kWarps = C::kTileN / 16 / C::kRowBlocks;
  static_assert(C::kTileM % C::kTileN == 0 && (C::kRowBlocks == 1 || kWarps == 4) && C::kStagingBytes >= 1024);
  using Sum = typename C::Sum;

  // Named barriers 1 and 2 belong to ping-pong. The first four warps are the producer's.
  static JC_INLINE int consumer() { return shuffle(threadIdx.x / 32, 0) - 4; }
  static JC_INLINE void meet(int square) {
    asm volatile("bar.sync %0, %1;" ::"r"(3 + square), "n"(32 * kWarps) : "memory");
  }

  // Returns where a block's element lies in staging memory. Neither its rows nor its columns meet a bank twice.
  static JC_INLINE int place(int row, int column) {
    return (row / 8 * 2 + column / 8) * 64 + (row % 8 * 8 + column % 8 ^ (row & 4) * 2);
  }

  // Transposes the square in place. In each round a warp trades one block with the warp that has its mirror image,
  // through their staging memory, which no TMA request may be using.
  static JC_INLINE void transpose(typename Subtiles<C>::Accumulators& sums, const Warp& warp) {
    using S = Subtiles<C>;
    const int own = consumer() % kWarps, square = consumer() / kWarps;
    Sum* const given = reinterpret_cast<Sum*>(warp.staging);
#pragma unroll 1
    for (int round = 0; round < kWarps; ++round) {
      const int other = (round + kWarps - own) % kWarps;
      const Sum* const taken = reinterpret_cast<Sum*>(warp.staging + (other - own) * C::kStagingBytes);
#pragma unroll
      for (int part = 0; part < C::kRowBlocks * C::kRowBlocks; ++part) {
        // Registers take only constant indices.
        const auto with_block = [&](auto body) {
#pragma unroll
          for (int each = 0; each < kWarps; ++each)
            if (each == other)
#pragma unroll
              for (int e = 0; e < 8; ++e)
                body(sums[part / C::kRowBlocks][(part % C::kRowBlocks * kWarps + each) * 8 + e], S::row(e, warp.lane),
                     S::column(e, warp.lane));
        };
        with_block([&](Sum& sum, int row, int column) { given[place(column, row)] = sum; });
        meet(square);
        with_block([&](Sum& sum, int row, int column) { sum = taken[place(row, column)]; });
        meet(square);
      }
    }
    // That has transposed each part of 64 by 64 where it lies.
    if constexpr (C::kRowBlocks == 2) {
#pragma unroll
      for (int e = 0; e < 32; ++e) {
        const Sum upper = sums[0][32 + e];
        sums[0][32 + e] = sums[1][e], sums[1][e] = upper;
      }
    }
  }
};

template <class C>
struct Unmirrored : C {
  static constexpr bool kMirrors = false;
};

// gemm.cuh names this template, and gets this form of it wherever the constant is set.
template <class C, class Function, class... Ops>
  requires(C::kMirrors)
struct Epilogue<C, Function, Ops...> : Epilogue<Unmirrored<C>, Function, Ops...> {
  using Base = Epilogue<Unmirrored<C>, Function, Ops...>;
  int images = 0;  // how many squares of the result the warp's sums are for

  // A cluster's tile may have squares above the diagonal, which their mirror images write, or beyond the matrix.
  JC_INLINE void begin(const Tile& origin) {
    const int top = unsigned(origin.row) / C::kTileN * C::kTileN;
    images = top < origin.column || top >= this->warp.extents.m ? 0 : top == origin.column ? 1 : 2;
    if (images > 0) Base::begin(origin);
  }

  JC_INLINE void run(const auto& acc) {
    if (images == 0) return;
    Base::run(acc);
    if (images == 1) return;
    Base::close();  // this waits until TMA has read the staging memory
    auto& sums = const_cast<typename Subtiles<C>::Accumulators&>(acc);  // a copy would take their registers again
    Square<C>::transpose(sums, this->warp);
    cutlass::arch::fence_view_async_shared();  // TMA may write there next
    __syncwarp();
    Tile mirror = this->tile;
    const int within = unsigned(mirror.row) % C::kTileN;
    mirror.row = this->tile.column + within, mirror.column = this->tile.row - within;
    Base::begin(mirror);
    Base::run(sums);
  }
};

}  // namespace jc::hopper
