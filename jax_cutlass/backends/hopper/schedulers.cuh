// The tile schedulers of grouped products in a persistent kernel, which read the list of tile_list.cuh.
#pragma once

#include "backends/common/tile_schedulers.cuh"
#include "backends/hopper/pipeline.cuh"

namespace jc::hopper {

// Reads the list at a fixed stride, so it must have no gaps. The host's lists have none, and DynamicScheduler skips
// those of a ragged product.
template <class C>
struct TileListScheduler : DenseScheduler<C> {
  // Each ping-pong consumer goes through all of the block's items, since it must read the steps of those that it skips.
  JC_INLINE explicit TileListScheduler(const Block<C>& block, unsigned = 0, unsigned = 1) : DenseScheduler<C>(block) {}

  JC_INLINE WorkTile take() {
    const WorkTile work = at(this->iterator.item);
    this->iterator.item += this->iterator.stride;
    return work;
  }

  JC_INLINE int skip_turn(NoStorage&) { return this->iterator.done() ? 0 : take().steps; }

  JC_INLINE WorkTile at(unsigned place) const {
    return {place, this->block.list[place].first, this->block.list[place].steps, -1};
  }

  JC_INLINE Tile tile(const WorkTile& work) const {
    Tile tile = this->block.list[work.tile].tile;
    tile.row += this->block.rank_m() * C::kTileM, tile.column += this->block.rank_n() * (C::kTileN / C::kHalves);
    return tile;
  }
};

// A ring in shared memory through which each block receives its cluster's tiles. Every tile takes a stage, so the
// producer is never more than `Stages` tiles ahead of a consumer warp, or one more in ping-pong. A slot is therefore
// free when it comes round, and needs no empty barrier.
template <int Stages, int Blocks>
struct Queue {
  static constexpr int kSlots = Stages + 2, kNone = -1;
  FullBarrier ready[kSlots];
  int places[kSlots];  // each tile's place in the list

  JC_INLINE void init() {
    for (FullBarrier& barrier : ready) barrier.init(1);
  }

  JC_INLINE void publish(int slot, int place) {
    if constexpr (Blocks > 1) {
#pragma unroll
      for (int rank = 0; rank < Blocks; ++rank) {
        ready[slot].arrive_and_expect_tx(sizeof(place), rank);
        cute::store_shared_remote(place, cute::cast_smem_ptr_to_uint(places + slot),
                                  cute::cast_smem_ptr_to_uint(ready + slot), rank);
      }
    } else {
      places[slot] = place;
      ready[slot].arrive();
    }
  }
};

// The dynamic tile scheduler of a ragged product, which hands the listed tiles to the clusters as those become free.
//
// Tiles take unequal times. If they were dealt out in advance, neighbours in the list would drift apart, and each would
// read their common weights from memory again. A tile's result does not depend on which cluster has it.
//
// The producer of a cluster's first block claims each tile from a global counter, and publishes it to the cluster.
template <class C>
struct DynamicScheduler : TileListScheduler<C> {
  using Storage = Queue<C::kStages, Block<C>::kCluster>;
  using TileListScheduler<C>::TileListScheduler;
  unsigned place = this->block.first;  // each cluster's first tile needs no claim
  bool started = false;
  Cursor<Storage::kSlots> cursor;

  template <bool Producer>
  JC_INLINE bool done(Storage& queue) {
    const Block<C>& block = this->block;
    if (Producer && block.rank == 0) {
      int steps;
      do {
        if (started) place = block.stride + atomicAdd(ListedTile::claims(block.list, block.extents), 1);
        steps = place < block.extents.items ? block.list[place].steps : ListedTile::kEnd, started = true;
      } while (steps == ListedTile::kUnused);
      queue.publish(cursor.slot, steps == ListedTile::kEnd ? Storage::kNone : place);
    }
    queue.ready[cursor.slot].wait(cursor.phase);
    // Only the lane that releases stages to the first block reads, so only its read must come before the slot's next
    // use. The branch on its value completes that read before any stage is released, so it needs no fence.
    const int found = Producer || threadIdx.x % 32 == 0 ? *static_cast<volatile int*>(queue.places + cursor.slot) : 0;
    place = Producer ? found : shuffle(found, 0);
    return int(place) == Storage::kNone;
  }

  JC_INLINE WorkTile take() {
    const WorkTile work = this->at(place);
    cursor.advance();
    return work;
  }

  JC_INLINE int skip_turn(Storage& queue) { return done<false>(queue) ? 0 : take().steps; }
};

}  // namespace jc::hopper
