"""The arithmetic of listed tiles, compiled for the host."""

import ctypes
import itertools

import numpy as np
import pytest
from groups import bounds, random_sizes
from host import library

from jax_cutlass.backends.hopper.launch import window_width
from jax_cutlass.plan.config import Config
from jax_cutlass.plan.problem import Demands, Problem
from jax_cutlass.variants.ragged.problems import MGrouped

CODE = """
#include "backends/hopper/window.cuh"
extern "C" void window(int first, int last, int extent, jc::hopper::Window* found) {
  *found = jc::hopper::Window::over(first, last, extent, 64);
}"""


@pytest.mark.parametrize("extent", [1, 2, 3, 63, 64, 65, 127, 128, 129, 200])
def test_a_window_shows_a_groups_next_terms_and_no_others(extent):
    width, found, code = window_width(Problem(8, 8, extent)), np.zeros(2, np.int32), ctypes.CDLL(library(CODE))
    for first, last in itertools.combinations_with_replacement(range(extent + 1), 2):
        code.window(first, last, extent, found.ctypes)
        start, k = found.tolist()
        assert 0 <= start <= extent - width
        assert range(start + max(k, 0), start + min(k + 64, width)) == range(first, min(last, first + width))


@pytest.mark.parametrize("seed", range(20))
def test_the_list_has_room_for_any_sizes(seed):
    rng = np.random.default_rng(seed)
    rows, count = int(rng.integers(1, 3000)), int(rng.integers(1, 40))
    room = MGrouped(rows, 8, 8, demands=Demands(group_mode="m_grouped"), groups=count).tiles(Config(tile_m=128))
    for sizes in (random_sizes(rng, rows, count + 1), np.ones(count + 1, int), np.full(count + 1, 129)):
        assert sum(-(-np.diff([*bounds(sizes, rows), rows]) // 128)) <= room
