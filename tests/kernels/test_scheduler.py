"""The tile scheduler, compiled for the host."""

import ctypes
import itertools

import numpy as np
import pytest
from host import library

from jax_cutlass.backends.structs import EXTENTS
from jax_cutlass.plan.config import Config
from jax_cutlass.plan.problem import Problem
from jax_cutlass.plan.split_k import plan_split

CODE = """
#include "backends/common/scheduler.cuh"
extern "C" void walk(const jc::Extents* extents, jc::Tile* tiles) {
  for (int index = 0; index < extents->tiles; ++index) tiles[index] = jc::locate<true>(*extents, index);
}
extern "C" int segments(const jc::Extents* extents, unsigned clusters, jc::WorkTile* found, int (*slots)[2]) {
  int count = 0;
  for (unsigned cluster = 0; cluster < clusters; ++cluster)
    for (jc::WorkIterator<true> walk{*extents, jc::first_item(cluster, clusters), clusters}; !walk.done();)
      found[count++] = walk.take();
  for (int tile = extents->whole_tiles; tile < extents->tiles; ++tile)
    jc::Spans{*extents}.slots(tile, slots[tile][0], slots[tile][1]);
  return count;
}"""


def extents_of(**members):
    """Returns an Extents with zeros in the other members. The C++ reads it, which checks the dtype's offsets."""
    extents = np.zeros(1, EXTENTS)
    for name, value in members.items():
        extents[name] = value
    return extents


def walk(rows, columns, batch, band, bands_of_rows):
    tiles = np.zeros((rows * columns * np.prod(batch), 7), np.int32)
    order = {"tile_rows": rows, "tile_columns": columns, "band": band, "bands_of_rows": bands_of_rows}
    extents = extents_of(k_repeats=1, batch=batch, tiles=len(tiles), **order)
    ctypes.CDLL(library(CODE)).walk(extents.ctypes, tiles.ctypes)
    return tiles[:, :5]


def segments(tiles, steps, split, clusters):
    """Each one's tile, first step, steps and slot; and each tile's first slot and count of them."""
    part_steps, longer_parts = divmod(split.span_tiles * steps, split.span_parts)
    spans = vars(split) | {"items": split.items, "part_steps": part_steps, "longer_parts": longer_parts}
    extents = extents_of(tiles=tiles, steps_per_repeat=steps, steps=steps, **spans)
    found, slots = np.zeros((2 * split.items, 4), np.int32), np.zeros((tiles, 2), np.int32)
    count = ctypes.CDLL(library(CODE)).segments(extents.ctypes, int(clusters), found.ctypes, slots.ctypes)
    return sorted(found[:count].tolist()), slots.tolist()


@pytest.mark.parametrize("seed", range(100))
def test_each_step_is_summed_once_and_found_again_however_many_clusters_run(seed):
    rng = np.random.default_rng(seed)
    tiles, steps, wave = (int(rng.integers(1, limit)) for limit in (300, 70, 140))
    config = Config(stream_k=True) if seed % 4 else Config(split_k=rng.integers(2, 20))
    split = plan_split(Problem(128 * tiles, 128, 64 * steps), config, wave)
    found, slots = segments(tiles, steps, split, wave)
    assert found == segments(tiles, steps, split, rng.integers(1, 200))[0]
    covered = [(tile, step) for tile, first, count, _ in found for step in range(first, first + count)]
    assert covered == list(itertools.product(range(tiles), range(steps))) and all(each[2] > 0 for each in found)
    used = [(tile, slot) for tile, _, _, slot in found if slot >= 0]
    assert used == [(tile, first + i) for tile, (first, count) in enumerate(slots) for i in range(count)]
    assert len({slot for _, slot in used if slot < split.slots}) == len(used)


@pytest.mark.parametrize("seed", range(40))
def test_every_tile_is_visited_once(seed):
    rng = np.random.default_rng(seed)
    (rows, columns, band), batch = rng.integers(1, 14, 3), rng.integers(1, 4, 3)
    visited = sorted(map(tuple, walk(rows, columns, batch, band, rng.integers(2))))
    assert visited == list(itertools.product(*map(range, (rows, columns, *batch))))


def test_bands_run_back_and_forth():
    order = [tuple(tile[:2]) for tile in walk(3, 2, (1, 1, 1), 2, True)]
    assert order == [(0, 0), (1, 0), (0, 1), (1, 1), (2, 1), (2, 0)]
