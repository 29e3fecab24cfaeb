"""Long sums, shared launches and a norm's sums can be tuned, and the entries from before them are not lost silently."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import F32, assert_same, on_cpu, spec

import jax_cutlass as jc
from jax_cutlass.fusion import launches, sums
from jax_cutlass.fusion.functions import Function
from jax_cutlass.fusion.idioms import norms
from jax_cutlass.lowering import target
from jax_cutlass.plan import tuning_file
from soak.any_gain import any_merge

ARGS = spec(48, 72), spec(48, 72), spec(72, 72), spec(72, 72)


def normalized(x, y, v, w):
    wide = (x @ v + y).astype(F32)
    squares = jnp.mean(wide**2, -1, keepdims=True)
    return (wide * lax.rsqrt(squares + 1)).astype(x.dtype) @ w, squares


# Each has a function, the setting that keeps its products as they were, a word of its new key, and the warning.
FORMS = {
    "sum": (lambda x, y, v, w: x @ v + y @ w + x @ w, (sums, "_gains", lambda *_: False), "72+72+72", "in one kernel"),
    "launch": (lambda x, y, v, w: (x @ v, x @ w), (launches, "_gains", lambda *_: False), "grouped", "in one launch"),
    "norm": (normalized, (norms, "_MIN_TERMS", 73), "reduce_sum", "another epilogue"),
}


def tuned(function):
    return jc.autotune(jc.fuse(function), *ARGS, progress=False).operations


def plan(function):
    jax.clear_caches()
    return Function(jc.fuse(function), ARGS).decisions(target.Target(target.find_gpu()))


@pytest.mark.parametrize("name", FORMS)
def test_an_earlier_entry_warns_until_the_new_kernel_is_tuned(name, bench, emulated, monkeypatch):
    function, setting, word, cause = FORMS[name]
    with any_merge():
        with monkeypatch.context() as earlier:
            earlier.setattr(*setting)
            earlier.setattr(tuning_file, "FUSION", 2)  # This is the last revision that had none of these.
            assert not any(word in each.problem for each in tuned(function))
        with pytest.warns(UserWarning, match=f"{cause}. Tune it again"):
            plan(function)
        with warnings.catch_warnings(action="ignore"):
            assert [each.status for each in tuned(function) if word in each.problem] == ["tuned"]
        with warnings.catch_warnings(action="error"):
            assert all(each.call.params["call"].kernel.tuned for each in plan(function))


@pytest.mark.parametrize("name", ["sum", "launch"])
@pytest.mark.thorough
def test_xla_computes_every_product_where_it_was_faster(name, bench, emulated):
    bench[None], function, rng = 1.0, FORMS[name][0], np.random.default_rng(0)
    arrays = [rng.integers(-1, 2, each.shape).astype(each.dtype) for each in ARGS]
    with any_merge():
        assert [each.path for each in tuned(function)] == ["xla"]
        emulated.clear()
        jax.tree.map(assert_same, jax.jit(jc.fuse(function))(*arrays), on_cpu(function, *arrays))
    assert not emulated
