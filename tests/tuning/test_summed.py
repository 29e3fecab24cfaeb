"""A sum of two products is tuned as one problem."""

import warnings

import jax
import numpy as np
import pytest
from support import assert_same, integers, plan_of, spec, wide

import jax_cutlass as jc
from jax_cutlass.fusion import sums

SHAPES = spec(64, 136), spec(136, 64), spec(64, 16), spec(16, 64)


def layer():
    return jc.fuse(lambda x, w, t, b: x @ w + t @ b, implementation="cutlass")


@pytest.fixture(autouse=True)
def always_merged(monkeypatch):
    monkeypatch.setattr(sums, "_gains", lambda merged, apart: True)


@pytest.mark.thorough
def test_its_kernels_pass_the_checks_and_its_entry_is_used(anywhere, file):
    assert len(jc.autotune(layer(), *SHAPES, progress=False).operations) == 1
    assert "summed bfloat16 m=64 n=64 k=136+16 layout=nn" in file.read_text() and "failed" not in file.read_text()
    assert "tuned, as" in str(jc.explain(layer(), *SHAPES).operations[0])


@pytest.mark.thorough
def test_an_entry_for_the_first_product_asks_for_tuning_again(emulated, bench, monkeypatch):
    with monkeypatch.context() as apart:
        apart.setattr(sums, "_gains", lambda merged, apart: False)
        assert len(jc.autotune(layer(), *SHAPES, progress=False).operations) == 2
    with pytest.warns(UserWarning, match="in one kernel. Tune it again"):
        jc.autotune(layer(), *SHAPES, progress=False)
    with warnings.catch_warnings(action="error"):
        assert len(plan_of(layer(), *SHAPES)) == 1


@pytest.mark.thorough
def test_xla_computes_both_products_where_it_was_faster(emulated, bench):
    bench[None], rng = 1.0, np.random.default_rng(0)
    x, w, t, b = (integers(rng, *each.shape) for each in SHAPES)
    function = lambda x, w, t, b: x[None] @ w + 2 * (t[None] @ b)
    jc.autotune(jc.fuse(function), x, w, t, b, progress=False)
    (operation,) = jc.explain(jc.fuse(function), x, w, t, b).operations
    assert "XLA was faster" in operation.reason
    assert_same(jax.jit(jc.fuse(function))(x, w, t, b), function(*map(wide, (x, w, t, b))))
