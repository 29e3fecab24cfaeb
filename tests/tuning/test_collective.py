"""The collective family is tuned only when asked for, and verified like any other."""

import functools
from dataclasses import replace

import jax
import numpy as np
import pytest
from quantized_support import E2M1, E4M3, exact_array, meaning
from support import F32, assert_same, command, integers, spec, wide

import jax_cutlass as jc
from jax_cutlass.backends import shortlist
from jax_cutlass.backends.collective import catalog
from jax_cutlass.backends.collective import launch as collective_launch
from jax_cutlass.backends.collective.backend import Collective
from jax_cutlass.lowering import target
from jax_cutlass.plan.arch import Gpu
from jax_cutlass.runtime import nvcc, toolchain

A, B = spec(96, 64), spec(64, 72)
rng = np.random.default_rng(0)


@pytest.fixture
def only(monkeypatch):
    """Makes a config the family's one candidate."""
    monkeypatch.setattr(shortlist, "neighbours", lambda *_: [])
    return lambda config: monkeypatch.setattr(catalog, "shortlist", lambda *_: [config])


@pytest.fixture
def scripted(bench, emulated, monkeypatch):
    monkeypatch.setattr(nvcc, "find", lambda: None)
    return bench


def tune(function, *args, **options):
    (found,) = jc.autotune(function, *args, progress=False, **options).operations
    return found


def test_it_is_searched_when_asked_and_then_runs_by_the_file(scripted, emulated, only):
    only(config := jc.Config(collective="sm90"))
    scripted[config] = 50.0
    assert tune(jc.gemm, A, B).config != config
    assert (tune(jc.gemm, A, B, collective=True).status, tune(jc.gemm, A, B, collective=True).status) == (
        "tuned",
        "kept",
    )
    a, b = integers(rng, *A.shape), integers(rng, *B.shape)
    assert_same(jc.gemm(a, b), wide(a) @ wide(b))
    assert emulated[-1].config == config


@pytest.mark.thorough
def test_a_winner_survives_retuning_and_is_skipped_without_nvcc(scripted, only, monkeypatch):
    only(config := jc.Config(collective="sm90"))
    scripted[config] = 50.0
    tune(jc.gemm, A, B, collective=True)
    assert tune(jc.gemm, A, B, retune=True).config == config

    def missing():
        raise toolchain.ToolchainError("Install nvcc.")

    monkeypatch.setattr(nvcc, "find", missing)
    with pytest.warns(UserWarning, match="is skipped. Install nvcc"):
        assert jc.explain(jc.gemm, A, B).operations[0].config.family != "collective"


@pytest.mark.thorough
def test_a_search_in_which_all_failed_is_made_again(scripted, only, monkeypatch):
    only(config := jc.Config(collective="sm90"))
    scripted[config] = 50.0
    with monkeypatch.context() as broken, pytest.warns(UserWarning, match="failed to compile"):
        broken.setattr(Collective, "launch", lambda *_: 1 / 0)
        assert tune(jc.gemm, A, B, collective=True).config != config
    assert tune(jc.gemm, A, B, collective=True).config == config


@pytest.mark.thorough
def test_the_shortlist_has_the_newest_interface_that_takes_the_problem(scripted, monkeypatch):
    monkeypatch.setattr(catalog, "_COUNT", 2)
    for capability, interface in ((100, "sm100"), (120, "sm80")):
        monkeypatch.setattr(target, "attached_gpu", lambda capability=capability: Gpu(capability, 100, str(capability)))
        scripted.update(dict.fromkeys(jc.configs(f"sm{capability}", family="collective"), 50.0))
        function = functools.partial(jc.gemm, implementation="cutlass")
        monkeypatch.setenv("JAX_CUTLASS_ARCH", f"sm{capability}")
        assert tune(function, A, B, collective=True).config.collective == interface


@pytest.mark.parametrize("wrong", [False, True])
@pytest.mark.thorough
def test_a_block_scaled_kernel_is_verified_before_it_is_chosen(wrong, scripted, only, monkeypatch):
    monkeypatch.setenv("JAX_CUTLASS_ARCH", "sm100")
    monkeypatch.setattr(target, "attached_gpu", lambda: Gpu(100, 148, "Test GPU"))
    only(config := jc.configs("sm100", E2M1, family="collective", block_scaled=True)[0])
    scripted[config], swizzled = 50.0, collective_launch.swizzled
    a, b = exact_array(rng, (40, 2048), E2M1, (1, 16), E4M3), exact_array(rng, (2048, 48), E2M1, (16, 1), E4M3)
    function = functools.partial(jc.gemm, preferred_element_type=F32)
    if wrong:
        monkeypatch.setattr(collective_launch, "swizzled", lambda *args: swizzled(*args)[..., ::-1])
        with pytest.warns(UserWarning, match="gave wrong values"):
            assert tune(function, a, b, collective=True).config.family == "warp"
    else:
        assert tune(function, a, b, collective=True).config == jc.explain(function, a, b).operations[0].config == config
    assert_same(function(a, b), meaning(a) @ meaning(b))


@pytest.mark.gpu
def test_on_the_gpu(only, monkeypatch):
    monkeypatch.setattr(shortlist, "_COUNT", 2)
    only(config := jc.Config(collective="sm90", tile_n=256, cluster_m=2))
    monkeypatch.setattr(shortlist, "neighbours", lambda _, x: [replace(x, raster="n", band=2)] * (x == config))
    found = tune(jax.jit(jc.gemm), spec(2048, 1024), spec(1024, 2048), collective=True)
    assert found.status == "tuned" and not found.rejected
    assert "passed" in command(f"profile -m 2048 -n 2048 -k 1024 --config {config} --rounds 1").output
