import numpy as np
import pytest
from support import spec

import jax_cutlass as jc
from jax_cutlass.backends.heuristic import choose, ranked
from jax_cutlass.plan.arch import ARCHITECTURES, Gpu
from jax_cutlass.plan.geometry import geometry
from jax_cutlass.plan.maths import MATHS
from jax_cutlass.plan.problem import Demands, Problem
from jax_cutlass.plan.resources import allocate
from jax_cutlass.tuning import discovery
from jax_cutlass.variants.ragged.problems import MGrouped

H100 = Gpu(90, 132)


@pytest.mark.thorough
def test_every_problem_gets_a_config_that_fits():
    rng = np.random.default_rng(0)
    for _ in range(300):
        m, n, k = (int(2 ** rng.uniform(0, 17)) for _ in range(3))
        math, halves = MATHS[rng.choice(list(MATHS))], int(rng.integers(1, 3))
        demands = Demands(loads=(4,) * rng.integers(3), stores=(4,) * rng.integers(1, 3), halves=halves)
        gpu = Gpu(int(rng.choice(list(ARCHITECTURES))), int(rng.choice([1, 16, 78, 114, 132])))
        if math.unit not in gpu.architecture.units:
            continue
        options = {"invariant": rng.random() < 0.2, "alignment_b": math.item_size if n % 2 else 16}
        config = choose(Problem(m, n * halves, k, math=math, demands=demands, **options), gpu)
        assert allocate(config, math, demands, gpu.architecture).shared_bytes <= gpu.architecture.shared_bytes


@pytest.mark.parametrize("multiprocessors", [78, 114, 132])
def test_waves_are_well_filled_on_any_number_of_multiprocessors(multiprocessors):
    for problem in (Problem(8192, 768, 3072), Problem(3072, 1024, 8192), Problem(2048, 2048, 2048)):
        config = choose(problem, Gpu(90, multiprocessors))
        waves = problem.tiles(config) * geometry(config).cluster / multiprocessors
        assert config.stream_k or waves / np.ceil(waves) > 0.75


def test_the_number_of_multiprocessors_changes_the_choice():
    problem = Problem(2048, 2048, 2048)
    tiles = {(config.tile_m, config.tile_n) for config in (choose(problem, Gpu(90, n)) for n in (114, 132))}
    assert len(tiles) == 2


def test_few_tiles_with_a_long_sum_split_it():
    assert choose(Problem(64, 64, 65536), H100).split_k > 16
    assert choose(Problem(128, 128, 65536), Gpu.typical(80)).split_k > 4
    large = choose(Problem(8192, 8192, 8192), H100)
    assert large.split_k == large.cluster_k == 1


@pytest.mark.parametrize("m, k, n", [(1, 2048, 5003), (16, 768, 50257), (16, 4096, 32001), (64, 1600, 50257)])
def test_a_skewed_weight_gets_many_warps_and_is_not_streamed(m, k, n):
    (kernel,) = discovery.kernels_of(jc.gemm, (spec(m, k), spec(k, n)), H100)
    resources = kernel.resources
    assert resources.skewed and resources.resident * resources.shape.warps >= 12 and not kernel.config.stream_k


@pytest.mark.parametrize("capability, rows", [(90, 64), (80, 32)])
def test_the_experts_of_few_rows_are_not_copied_for_an_odd_n(capability, rows):
    arguments = spec(256, 4096), spec(64, 4096, 4097), spec(64, dtype="int32")
    (kernel,) = discovery.kernels_of(jc.ragged_dot, arguments, Gpu.typical(capability))
    assert kernel.resources.skewed and kernel.config.tile_m == rows


def test_a_last_wave_that_is_nearly_empty_is_streamed():
    assert choose(Problem(128 * 109, 256, 16384), Gpu.typical(80)).stream_k


@pytest.mark.parametrize("k, n", [(768, 3072), (4096, 4096), (14336, 4096), (1024, 1024)])
def test_three_hundred_row_counts_need_a_dozen_kernels_at_most(k, n):
    def products(rows, b):
        return [jc.gemm(a, b, implementation="cutlass") for a in rows]

    sources = set(discovery.sources_of(products, [[spec(m, k) for m in range(1, 301)], spec(k, n)], H100))
    assert 1 <= len(sources) <= 12


@pytest.mark.parametrize("rows, groups, least", [(512, 128, 64), (64, 8, 64), (24, 8, 24)])
def test_a_ragged_tile_has_room_for_a_crowded_group(rows, groups, least):
    problem = MGrouped(rows, 1536, 2048, demands=Demands(group_mode="m_grouped"), groups=groups)
    assert geometry(choose(problem, H100)).rows >= least


@pytest.mark.thorough
def test_the_choice_for_a_large_problem_is_the_first_of_the_whole_ranking():
    rng = np.random.default_rng(0)
    for _ in range(40):
        m, n, k = (8 * int(2 ** rng.uniform(6.6, 12)) for _ in range(3))
        problem = Problem(m, n, k, demands=Demands(loads=(2,) * rng.integers(3), stores=(2,) * rng.integers(1, 3)))
        assert choose(problem, H100) == ranked(problem, H100)[0][1]
