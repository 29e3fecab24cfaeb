import numpy as np
import pytest
from support import lower_for_cuda, spec

import jax_cutlass as jc
from jax_cutlass.plan.arch import Gpu
from jax_cutlass.plan.heuristic import choose
from jax_cutlass.plan.problem import Demands, Problem
from jax_cutlass.plan.resources import allocate
from jax_cutlass.runtime import ffi
from jax_cutlass.runtime.compiler import Binary

H100 = Gpu(90, 132)


def test_every_problem_gets_a_config_that_fits():
    rng = np.random.default_rng(0)
    for _ in range(200):
        m, n, k = (int(2 ** rng.uniform(0, 17)) for _ in range(3))
        demands = Demands(loads=(4,) * rng.integers(3), stores=(4,) * rng.integers(1, 3))
        gpu = Gpu(90, int(rng.choice([1, 16, 78, 114, 132])))
        assert allocate(choose(Problem(m, n, k, demands=demands), gpu), demands)


@pytest.mark.parametrize("multiprocessors", [78, 114, 132])
def test_waves_are_well_filled_on_any_number_of_multiprocessors(multiprocessors):
    for problem in (Problem(8192, 768, 3072), Problem(3072, 1024, 8192), Problem(2048, 2048, 2048)):
        config = choose(problem, Gpu(90, multiprocessors))
        waves = problem.tiles(config) * config.cluster / multiprocessors
        assert waves / np.ceil(waves) > 0.75


def test_the_number_of_multiprocessors_changes_the_choice():
    problem = Problem(2048, 2048, 2048)
    tiles = {(config.tile_m, config.tile_n) for config in (choose(problem, Gpu(90, n)) for n in (114, 132))}
    assert len(tiles) == 2


def test_few_tiles_with_a_long_sum_split_it():
    assert choose(Problem(256, 256, 32768), H100).split_k > 1
    assert choose(Problem(8192, 8192, 8192), H100).split_k == 1


@pytest.mark.parametrize("k, n", [(768, 3072), (4096, 4096), (14336, 4096), (1024, 1024)])
def test_three_hundred_row_counts_need_a_dozen_kernels_at_most(k, n, sm90, monkeypatch):
    sources = set()
    monkeypatch.setattr(ffi, "build", lambda source: sources.add(source) or Binary(b"", ""))
    for m in range(1, 301):
        lower_for_cuda(lambda a, b: jc.gemm(a, b, implementation="cutlass"), spec(m, k), spec(k, n))
    assert 1 <= len(sources) <= 12
