"""A released tuning entry whose product now has another key asks for tuning again."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from support import plan_of, spec

import jax_cutlass as jc
from jax_cutlass.plan import tuning_file
from jax_cutlass.variants.quantized import many_rows
from jax_cutlass.variants.ragged import kinds

SIZES = spec(2, dtype=jnp.int32)
CASES = {
    "now gathers its rows": (
        lambda x, indices, w, sizes: jax.nn.relu(lax.ragged_dot(x[indices], w, sizes)),
        (spec(64, 64), spec(256, dtype=jnp.int32), spec(2, 64, 64), SIZES),
    ),
    "another ragged product": (
        lambda x, y, v, w, sizes: lax.ragged_dot(x, v, sizes) + lax.ragged_dot(y, w, sizes),
        (*[spec(256, 64)] * 2, *[spec(2, 64, 64)] * 2, SIZES),
    ),
    "now dequantized before": (
        jc.gemm,
        (spec(64, 128), jax.eval_shape(lambda w: jc.quantize(w, jnp.int4, block=(128, 1)), spec(128, 64))),
    ),
}


@pytest.mark.thorough
@pytest.mark.parametrize("reason", CASES)
def test_an_entry_of_the_earlier_plan(reason, emulated, bench, monkeypatch):
    function, shapes = CASES[reason]
    with monkeypatch.context() as earlier:
        earlier.setattr(kinds, "MIN_GROUP_ROWS", 10**6)
        earlier.setattr(tuning_file, "FUSION", tuning_file.FUSION - 1)
        jc.autotune(jc.fuse(function), *shapes, progress=False)
    monkeypatch.setattr(many_rows, "_DECODING", {4: 1e9})
    with pytest.warns(UserWarning, match=reason):
        plan_of(jc.fuse(function), *shapes)
