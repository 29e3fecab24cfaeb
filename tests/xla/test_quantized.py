"""XLA makes no copy of a weight that a kernel decodes, however the code has written it."""

import re

import deviceless
import jax
import jax.numpy as jnp
import pytest
from support import BF16, spec

import jax_cutlass as jc

K, N = 4096, 2048


def quantized(block, *shape):
    return jax.eval_shape(lambda w: jc.quantize(w, jnp.int4, block=block), spec(*shape))


def by_blocks(x, w, scales):
    return x @ (w.astype(BF16).reshape(-1, 128, N) * scales[:, None]).reshape(K, N)


def by_columns(x, w, scales):
    return x @ (w.astype(BF16) * scales)


CASES = {
    "by blocks": (by_blocks, spec(K, N, dtype=jnp.int4), spec(K // 128, N)),
    "a scale after": (lambda x, w, scales: x @ w * scales, spec(K, N, dtype=jnp.int8), spec(N)),
    "transposed": (lambda x, w: x @ w.T, quantized((1, 128), N, K)),
    "merged heads": (lambda x, w: x @ w.reshape(K, N), quantized((128, 1, 1), K, 16, N // 16)),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", CASES)
def test_the_values_are_read_in_place(name):
    function, *weights = CASES[name]
    program = deviceless.compiled(jc.fuse(function), spec(16, K), *weights)
    assert deviceless.kernels(program) and deviceless.temporary_bytes(program) < K * N // 4


@pytest.mark.thorough
@pytest.mark.parametrize("case", [CASES["by blocks"], (by_columns, spec(K, N, dtype=jnp.int8), spec(N))])
def test_many_rows_make_only_the_copy_that_the_code_makes(case, sm90):
    function, *weights = case
    plain, fused = (deviceless.compiled(f, spec(4096, K), *weights) for f in (function, jc.fuse(function)))
    assert deviceless.temporary_bytes(fused) <= deviceless.temporary_bytes(plain)


@pytest.mark.thorough
@pytest.mark.parametrize("how", ["gradient", "loop"])
def test_many_rows_hold_one_dequantized_weight_at_a_time(how):
    def layers(x, weights):
        for w in weights:
            x = jc.gemm(x, w)
        return x

    functions = {
        "gradient": lambda x, weights: jax.vjp(lambda x: layers(x, weights), x)[1](layers(x, weights)),
        "loop": lambda x, weights: jax.lax.fori_loop(0, 3, lambda _, x: layers(x, weights), x),
    }
    program = deviceless.compiled(functions[how], spec(K, K), [quantized((128, 1), K, K)] * 6)
    assert deviceless.kernels(program) and "int4" not in str(deviceless.kernels(program))
    assert deviceless.temporary_bytes(program) < 4.1 * 2 * K * K
    # The words that XLA writes are read as they are.
    assert not re.search(rf"bf16\[{K},{K}(|,2)\]\S* fusion\(.*u32|bf16\[{K},{K // 2},2\]\S* fusion", program.as_text())
