"""An epilogue reads nothing that XLA would have to write, and keep, for it alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn
from normed_blocks import LOSSES, batch_norm, chain
from support import F32, assert_close, assert_same, integers, normal, on_cpu, spec

import jax_cutlass as jc
from jax_cutlass.plan import Gpu
from jax_cutlass.tuning import discovery

rng = np.random.default_rng(0)


def forced(function):
    return jc.fuse(function, implementation="cutlass")


def inputs_of(function, *args):
    """Returns the dtypes of each epilogue's inputs, for the kernels that have any."""
    kernels = discovery.kernels_of(function, args, Gpu.typical(90))
    return [[each.dtype for each in kernel.graph.inputs] for kernel in kernels if kernel.graph.inputs]


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("side", ["inside", "outside"])
def test_only_arrays_that_are_kept_anyway_are_read(name, side):
    step = jax.grad(forced(LOSSES[name])) if side == "inside" else forced(jax.grad(LOSSES[name]))
    inputs = inputs_of(step, [spec(128, 128)] * 3, spec(512, 128))
    # After a residual, an input gradient reads the gradient that went around it, and the ReLU's result for its mask.
    assert {*map(tuple, inputs)} == ({("bfloat16", "bfloat16")} if "residual" in name else set())


def test_the_factors_of_a_derivative_are_not_read_in_place_of_one_array():
    loss = chain(nn.gelu, lambda x: jnp.roll(x, 8, 1))
    assert not inputs_of(jax.grad(forced(loss)), [spec(128, 128)] * 3, spec(512, 128))


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.thorough
def test_the_gradients_are_right(name, on_kernels):
    args = [normal(rng, 64, 64, dtype=F32, scale=1 / 8) for _ in range(3)], normal(rng, 256, 64, dtype=F32)
    with jax.default_matmul_precision("highest"):
        assert_close(jax.jit(jax.grad(forced(LOSSES[name])))(*args), on_cpu(jax.grad(LOSSES[name]), *args), 1e-3)


@pytest.mark.parametrize("side", ["inside", "outside"])
@pytest.mark.parametrize(("trained", "kept"), [((0, 1), "bfloat16"), (0, "bool")], ids=["trained", "frozen"])
def test_a_relu_has_a_mask_of_its_own_only_if_nothing_keeps_its_result(side, trained, kept):
    loss = lambda up, down, x: jnp.flip(nn.relu(x @ up) @ down).astype(F32).max()
    step = jax.grad(forced(loss), trained) if side == "inside" else forced(jax.grad(loss, trained))
    assert inputs_of(step, spec(128, 128), spec(128, 128), spec(512, 128)) == [[kept]]


def test_a_mask_of_the_result_is_that_of_the_product_at_zero_and_nan(on_kernels):
    def pulled_back(x, up, down, bias, cotangent):
        y, pull_back = jax.vjp(lambda x, down: nn.relu(x @ up + bias) @ down, x, down)
        return y, *pull_back(cotangent)

    x, up, down, cotangent = (np.sign(integers(rng, 64, 64)) for _ in range(4))
    bias = np.zeros_like(x)
    bias[0, :3] = np.nan, np.inf, -np.inf
    args = x, up, down, bias, cotangent
    assert inputs_of(forced(pulled_back), *args) == [["bfloat16"]] * 2 and (x @ up == 0).any()
    assert_same(jax.jit(forced(pulled_back))(*args)[1], on_cpu(pulled_back, *args)[1])


def test_a_mask_of_the_result_is_that_of_the_sum_at_zero_and_nan(on_kernels):
    def pulled_back(a, b, w, cotangent):
        y, pull_back = jax.vjp(lambda a: nn.relu(a + b) @ w, a)
        return y[1:], pull_back(cotangent)[0]

    a, b, w, cotangent = (integers(rng, 128, 128) for _ in range(4))
    a[0, :2] = np.nan, np.inf
    assert inputs_of(forced(pulled_back), a, b, w, cotangent) == [["bfloat16"]]
    assert_same(jax.jit(forced(pulled_back))(a, b, w, cotangent)[1], on_cpu(pulled_back, a, b, w, cotangent)[1])


def test_a_residual_that_replaces_its_terms_is_still_read():
    def loss(w, tokens, positions):
        x = tokens + positions
        return jnp.square(batch_norm(x + batch_norm(x) @ w)).sum()

    assert inputs_of(jax.grad(forced(loss), (0, 1, 2)), spec(128, 128), *[spec(512, 128)] * 2) == [["bfloat16"]]


def test_a_reshape_of_an_array_that_is_kept_is_still_read():
    def heads(x, w, y):
        return batch_norm((x @ w + y).reshape(512, 4, 32)).reshape(y.shape) * y

    assert inputs_of(forced(heads), spec(512, 128), spec(128, 128), spec(512, 128)) == [["bfloat16"]]


def test_the_steps_that_compute_a_value_do_not_count_as_keeping_its_operands():
    def pulled_back(x, w, cotangent):
        return jax.vjp(forced(lambda x: 3 * x + x @ w), x)[1](cotangent)

    assert inputs_of(pulled_back, spec(512, 128), spec(128, 128), spec(512, 128)) == [["bfloat16"]]


def test_a_loop_saves_no_more_for_a_gate_whose_argument_is_read_later():
    def saved(ending):
        def layers(weights, x):
            return lax.scan(lambda h, w: (ending(nn.gelu(jnp.tanh(h) * (h @ w)) @ w, h), None), x, weights)[0]

        pull_back = jax.eval_shape(lambda *args: jax.vjp(forced(layers), *args)[1], spec(3, 128, 128), spec(512, 128))
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(pull_back))

    assert saved(lambda y, h: jnp.flip(y) + h) == saved(lambda y, h: jnp.flip(y))
