// The persistent, warp-specialised GEMM for Hopper. A producer fills a ring of stages in shared memory, and consumer
// warpgroups multiply them and run the epilogue: up to three on parts of one tile (cooperative), or two on alternate
// tiles (ping-pong), so that one's epilogue hides behind the other's main loop. policies.cuh chooses the tile
// scheduler, the loaders and the main loop.
#pragma once

#include "backends/common/partials.cuh"
#include "backends/hopper/epilogue.cuh"
#include "backends/hopper/policies.cuh"
#include "backends/hopper/shared_sums.cuh"
// After the declarations that it needs.
#include <cutlass/arch/reg_reconfig.h>

namespace jc::hopper {

// `C` holds a Config's constants and the resources planned for it: see backends/hopper/source.py.
template <class C, class P = Policies<C>>
struct Gemm {
  using Scheduler = typename P::Scheduler;
  using LoaderA = typename P::LoaderA;
  using LoaderB = typename P::LoaderB;
  using A = typename LoaderA::Layout;
  using B = typename LoaderB::Layout;
  using MainLoop = typename P::template MainLoop<A, B>;
  using Reduction = SharedReduction<C>;
  using Scales = typename LoaderB::Scales;
  static constexpr int kWarps = C::kWarps;  // the consumer warps. Sliced-K has kSlicedK such sets: the K slices.
  static constexpr int kSharers = Block<C>::kSharers;
  static constexpr bool kCopiedByThreads = LoaderA::kCopyingThreads > 0;
  static constexpr int kLead = 6;  // the epilogue's inputs are requested this many steps before they are needed

  // A table's many loads would hold up the MMAs. A ping-pong consumer has time for them while it waits for its turn.
  static constexpr bool kBeginsEarly = MainLoop::kBusy || (C::kPingPong && kHasSegments<C>);

  struct Shared {
    char stages[C::kStages][A::kBytes + C::kPartsB * B::kBytes];
    char staging[kWarps][C::kStagingBytes];                     // each warp's buffers for the epilogue
    char sums[most(C::kSplitSumBytes + C::kSlicedKBytes, 16)];  // the reduction's partial sums
    Pipeline<C::kStages, C::kPingPong ? 4 : kWarps, kSharers> pipeline;
    FullBarrier loaded[kWarps][most(C::kLoadBuffers, 1)];  // the epilogue's inputs arrive on these
    FullBarrier summed[kWarps];                            // and the other blocks' partial sums on these
    typename Scheduler::Storage scheduler;
  };
  static_assert(sizeof(Shared) <= C::kSharedBytes);

  // The producer is one thread, or a warpgroup if threads copy A. Only the thread that `leads` uses TMA.
  static JC_INLINE void produce(Shared& shared, const Block<C>& block, const typename LoaderA::Source& a,
                                const typename LoaderB::Source& b, const Scales& scales, bool leads) {
    const uint16_t same_rows = block.same_rows(), same_columns = block.same_columns();
    const int bytes_a = LoaderA::bytes(block.extents), bytes_b = C::kPartsB * B::kFetchedBytes;
    const int steps_per_repeat = block.extents.steps_per_repeat;
    Cursor<C::kStages> cursor;
    for (Scheduler scheduler{block}; !scheduler.template done<true>(shared.scheduler);) {
      // Point the loaders at the next work tile.
      const WorkTile work = block.share(scheduler.take());
      Tile tile = scheduler.tile(work);
      typename P::KIterator iterator{steps_per_repeat};
      LoaderA loader_a;
      loader_a.start(block, a, tile);
      iterator.start(block, work, tile, loader_a);
#pragma unroll 1  // unrolled, this loop spills under the producer's register limit
      for (int step = 0; step < work.steps; ++step, cursor.advance()) {
        // Wait until the consumers of every block that this one multicasts to have released the stage.
        FullBarrier& full = shared.pipeline.acquire(cursor, bytes_a + bytes_b, leads);
        char* stage = shared.stages[cursor.slot];
        // Start the copies. The barrier opens by itself when they have all landed.
        const int k = iterator.k(block, work, step, tile);
        loader_a.fetch(block, a, tile, k, {stage, full, same_rows});
        if (leads) LoaderB::fetch(block, b, scales, tile, k, {stage + A::kBytes, full, same_columns});
        iterator.advance(tile, loader_a);
      }
    }
    // The block must not exit while other blocks still arrive on its barriers, or while its own copies are in flight.
    shared.pipeline.drain(cursor);
    LoaderA::finish();
  }

  // Each consumer warp runs this. `warp` counts within its K slice.
  static JC_INLINE void consume(Shared& shared, const Block<C>& block, int k_slice, int warp, int lane,
                                const Scales& scales, const Partials<C>& partials, auto epilogue) {
    constexpr int kTurns = C::kPingPong ? 2 : 1;
    const int warpgroup = warp / 4;
    const bool owns = k_slice == 0 && Reduction::owns(warp, block.split());  // whether it ends with complete sums
    const auto release = [&](int slot) { shared.pipeline.release(slot, lane, block.split() * kSharers); };
    Cursor<C::kStages> cursor{k_slice};
    Scheduler scheduler(block, warpgroup % kTurns, kTurns);

    // The two consumers of a ping-pong kernel take turns at the tensor cores, by named barriers. That also keeps each
    // from waiting on a stage a whole lap early, which the barrier's parity could not tell from the current lap. A
    // consumer that passes the turn moves its cursor past the stages that the other will read.
    const auto await_turn = [&] { asm volatile("bar.sync %0, 256;" ::"r"(1 + warpgroup) : "memory"); };
    const auto pass_turn = [&] {
      asm volatile("bar.arrive %0, 256;" ::"r"(2 - warpgroup) : "memory");
      cursor.advance(scheduler.skip_turn(shared.scheduler));
    };
    if (C::kPingPong && warpgroup == 1) pass_turn();

    while (!scheduler.template done<false>(shared.scheduler)) {
      // Take the same work tile as the producer did.
      const WorkTile work = block.share(scheduler.take());
      const auto origin = [&] {  // returns this warp's first row and column
        Tile tile = scheduler.tile(work);
        tile.row += MainLoop::top(warp), tile.column += MainLoop::left(warp);
        return tile;
      };
      const auto rows = [&] {  // returns how many the matrix or the group has from the tile's first on
        const Tile tile = scheduler.tile(work);
        return Subtiles<C>::row_end(epilogue.warp, tile) - tile.row;
      };

      // A warpgroup that has no rows of a group's last tile leaves the tensor cores to the others. It must still
      // release each stage, or the producer would wait for ever.
      if constexpr (Subtiles<C>::kGroupsRows && !C::kPingPong && !C::kSwapAB) {
        if (shuffle(rows(), 0) <= MainLoop::first_block(warp) * 64) {
#pragma unroll 1
          for (int step = 0; step < work.steps; ++step, cursor.advance()) {
            shared.pipeline.wait(cursor);
            __syncwarp();  // the stage must not be refilled while a lane still waits for it
            release(cursor.slot);
          }
          continue;
        }
      }

      // Prepare the accumulators. A main loop with no time to spare has the epilogue's inputs requested before it.
      const bool whole = C::kWholeTiles && work.slot < 0;
      const auto begin_epilogue = [&] {
        if (owns && whole) epilogue.begin(origin());
      };
      typename MainLoop::Accumulators acc;
      MainLoop loop;
      loop.start(acc, block.extents, work, origin, scales, lane);
      if constexpr (kBeginsEarly) begin_epilogue();

      // Run the main loop.
      if constexpr (MainLoop::kRunsItself) {
        loop.run(shuffle(rows(), 0), acc, shared, cursor, work.steps - k_slice, warp, lane, release);
      } else {
        int previous = 0;
        if constexpr (C::kPingPong) await_turn();
#pragma unroll 1
        for (int step = 0; step < work.steps; ++step, previous = cursor.slot, cursor.advance()) {
          // Wait until the stage is full. What threads have copied needs a proxy fence before wgmma may read it.
          shared.pipeline.wait(cursor);
          if constexpr (kCopiedByThreads) cutlass::arch::fence_view_async_shared();
          // Issue its MMAs. A stage may be released only when they have read it, which is during the next step if the
          // main loop leaves them in flight.
          loop.multiply(shared.stages[cursor.slot], acc, step > 0, warp, lane, [&] {
            if constexpr (!MainLoop::kLeavesInFlight)
              release(cursor.slot);
            else if (step > 0)
              release(previous);
          });
          // The tensor cores are busy now, so it costs nothing to store some of the previous tile's deferred results,
          // and to request the inputs of this tile's epilogue.
          epilogue.store_some();
          if (!kBeginsEarly && step == most(work.steps - kLead, 0)) begin_epilogue();
        }
        // Pass the turn before waiting, so that the other consumer's MMAs queue up behind the last of these.
        if constexpr (C::kPingPong) pass_turn();
        if constexpr (MainLoop::kLeavesInFlight) cute::warpgroup_wait<0>(), release(previous);
      }
      fence(acc);  // the compiler must not move a read of the accumulators above the wait for wgmma

      // Add the sums of the K slices, and then those of the cluster's blocks, where either share the tile's K.
      if constexpr (C::kSlicedK > 1) Reduction::add_k_slices(acc, shared, k_slice, warp, lane);
      Reduction::leave_stages();
      if (k_slice > 0) return;
      if constexpr (C::kClusterK > 1) Reduction::add_blocks(acc, shared, block.rank, warp, lane);

      // Complete sums go through the epilogue. Those of split-K and stream-K go to the workspace, for a second kernel.
      if (owns && whole)
        epilogue.run(loop.in_subtiles(acc, lane));
      else if constexpr (C::kSplitK)
        partials.store(block.extents, work.slot, origin(), lane, loop.in_subtiles(acc, lane));
      if constexpr (Reduction::kActive) break;  // nothing guards a second use of the reduction's memory
    }
    epilogue.close();  // shared memory must outlive the TMA stores that read it
  }

  template <class Function, class... Ops>
  static JC_INLINE void run(const Extents& extents, const ListedTile* list, const void* parameter,
                            const typename LoaderA::Source& a, const typename LoaderB::Source& b, const Scales& scales,
                            Partials<C> partials, const Function& function, Ops... ops) {
    // Here and in consume(), a shuffle from lane 0 keeps a value in its register, and shows ptxas that it is uniform.
    extern __shared__ __align__(1024) char memory[];
    void* start = LoaderB::kPinsSharedAddress
                      ? __cvta_shared_to_generic(shuffle(cute::cast_smem_ptr_to_uint(memory), 0))
                      : memory;
    Shared& shared = *static_cast<Shared*>(start);
    const int warp = shuffle(threadIdx.x / 32, 0), lane = threadIdx.x % 32;

    // One thread prefetches the tensor maps and initialises the barriers.
    if (threadIdx.x == 0) {
      LoaderA::prefetch(a);
      LoaderB::prefetch(b, scales);
      shared.pipeline.init(LoaderA::kCopyingThreads);
      shared.scheduler.init();
      for (auto& barriers : shared.loaded)
        for (int buffer = 0; buffer < C::kLoadBuffers; ++buffer) barriers[buffer].init(1);
      Reduction::init(shared);
      cutlass::arch::fence_barrier_init();
    }
    // No thread may use a barrier before it is initialised, and in a cluster that includes the other blocks' barriers.
    if constexpr (Block<C>::kCluster > 1)
      meet_cluster();
    else
      __syncthreads();
    // All of the above may overlap the previous kernel, so none of it touches the arrays in global memory.
    await_predecessor<true>();
    partials.start_reduction(extents);

    // The first warps produce and the others consume. A block that fills the register file moves the producer's spare
    // registers to the consumers.
    constexpr int kProducerWarps = MainLoop::kProducerWarps;
    constexpr bool kMovesRegisters = kWarps > 4 && C::kResident == 1 && kProducerWarps == 4;
    const Block<C> block{extents, list, parameter};
    if (warp < kProducerWarps) {
      if constexpr (kMovesRegisters) cutlass::arch::warpgroup_reg_dealloc<C::kProducerRegisters>();
      if constexpr (kCopiedByThreads)
        produce(shared, block, a, b, scales, threadIdx.x == 0);
      else if (warp == 0 && cute::elect_one_sync())
        produce(shared, block, a, b, scales, true);
      __syncwarp();  // the whole warp must reach the cluster's barrier together
      Reduction::leave_stages();
    } else {
      if constexpr (kMovesRegisters) cutlass::arch::warpgroup_reg_alloc<C::kRegisters>();
      const int k_slice = C::kSlicedK > 1 ? (warp - kProducerWarps) / kWarps : 0;
      const int own = warp - kProducerWarps - k_slice * kWarps;
      const Warp context{extents, shared.staging[own], lane};
      consume(shared, block, k_slice, own, lane, scales, partials,
              Epilogue<C, Function, Ops...>{ops..., function, context, shared.loaded[own]});
    }
  }
};

}  // namespace jc::hopper
