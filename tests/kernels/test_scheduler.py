"""The tile scheduler, compiled for the host."""

import ctypes
import itertools

import numpy as np
import pytest
from host import library

CODE = """
#include "kernels/common/scheduler.cuh"
extern "C" void walk(const jc::Extents* extents, jc::Tile* tiles) {
  for (int index = 0; index < extents->tiles; ++index) tiles[index] = jc::locate<true>(*extents, index);
}"""


def walk(rows, columns, batch, band, bands_of_rows):
    tiles = np.zeros((rows * columns * np.prod(batch), 5), np.int32)
    extents = np.array([0, 0, 0, 1, *batch, rows, columns, len(tiles), band, bands_of_rows], np.int32)
    ctypes.CDLL(library(CODE)).walk(extents.ctypes, tiles.ctypes)
    return tiles


@pytest.mark.parametrize("seed", range(40))
def test_every_tile_is_visited_once(seed):
    rng = np.random.default_rng(seed)
    (rows, columns, band), batch = rng.integers(1, 14, 3), rng.integers(1, 4, 3)
    visited = sorted(map(tuple, walk(rows, columns, batch, band, rng.integers(2))))
    assert visited == list(itertools.product(*map(range, (rows, columns, *batch))))


def test_bands_run_back_and_forth():
    order = [tuple(tile[:2]) for tile in walk(3, 2, (1, 1, 1), 2, True)]
    assert order == [(0, 0), (1, 0), (0, 1), (1, 1), (2, 1), (2, 0)]
