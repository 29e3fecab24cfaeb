"""Convolutions in unchanged code."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax import lax
from support import BF16, F32, assert_close, normal, on_cpu, plan_of, spec

import jax_cutlass as jc


class Block(linen.Module):
    @linen.compact
    def __call__(self, x):
        y = linen.relu(linen.Conv(16, (1, 1), dtype=BF16)(x))
        y = linen.silu(linen.Conv(24, (3, 3), 2, dtype=BF16)(y))
        return x + linen.ConvTranspose(40, (4, 4), (2, 2), dtype=BF16)(y)


def test_a_flax_block_forward_and_backward(on_kernels):
    x = normal(np.random.default_rng(0), 2, 10, 10, 40)
    params = jax.tree.map(lambda each: each + 0.05, on_cpu(Block().init, jax.random.PRNGKey(0), x))
    plan = plan_of(jc.fuse(Block().apply), params, x)
    assert [(each.path, "fused: add" in str(each), each.unfused) for each in plan] == [("cutlass", True, ())] * 3
    step = jax.value_and_grad(lambda params, x: jnp.square(Block().apply(params, x).astype(F32)).mean(), (0, 1))
    fused = jc.fuse(step, implementation="cutlass")
    assert [each.path for each in plan_of(fused, params, x)] == ["cutlass"] * 9
    assert_close(jax.jit(fused)(params, x), on_cpu(step, params, x), 0.03)


@pytest.mark.parametrize(
    "arch, dtype, paths",
    [
        ("sm90", BF16, ["cutlass", "cutlass", "cutlass"]),
        ("sm90", F32, ["cutlass", "cutlass", "cutlass"]),
        ("sm80", BF16, ["xla", "xla", "xla"]),
        ("sm89", BF16, ["cutlass", "xla", "xla"]),
        ("sm100", BF16, ["xla", "xla", "xla"]),
    ],
)
def test_each_goes_where_a_gain_is_expected(arch, dtype, paths):
    def step(x, w):
        numbers = "NHWC", "HWIO", "NHWC"
        layer = lambda x, w: jax.nn.relu(lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=numbers))
        y, pull_back = jax.vjp(layer, x, w)
        return pull_back(y)

    args = spec(32, 28, 28, 128, dtype=dtype), spec(3, 3, 128, 128, dtype=dtype)
    plan = sorted(jc.explain(jc.fuse(step), *args, arch=arch).operations, key=lambda each: "wgrad" in each.description)
    assert [each.path for each in plan] == paths and all(each.reason for each in plan if each.path == "xla")
