"""The values of programs whose scans stack less, start unfilled and read their results back."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scans
from jax import lax
from support import BF16, F32, assert_close, normal

import jax_cutlass as jc
from jax_cutlass.fusion.stacks import recomputed, splicing, unfilled
from jax_cutlass.fusion.stacks import scans as stack_scans
from jax_cutlass.fusion.stacks.cuts import cheapest_cut

rng = np.random.default_rng(0)
fuse = functools.partial(jc.fuse, implementation="cutlass")
pytestmark = pytest.mark.skipif(jax.__version_info__ < splicing.FIRST_JAX, reason="scans are left as they are")


@pytest.fixture(autouse=True)
def allocated(monkeypatch, sm90, emulated):
    """Scans of any size are rewritten, and their stacks start as NaNs. The list holds the types of those."""
    avals = []

    def poisoned(aval):
        avals.append(aval)
        with jax.sharding.use_abstract_mesh(aval.sharding.mesh):
            return jnp.full(aval.shape, jnp.nan if jnp.issubdtype(aval.dtype, jnp.floating) else 1, aval.dtype)

    monkeypatch.setattr(stack_scans, "MIN_BYTES", 1)
    monkeypatch.setattr(unfilled, "_allocated", poisoned)
    with jax.enable_checks():
        yield avals


def arguments(layers=4, dtype=BF16):
    weights, x = scans.shapes(layers, 128, 64)
    scales = {name: 1.0 if name == "scale" else 0.08 for name in weights}
    return {x: normal(rng, *weights[x], dtype=F32, scale=scales[x]) for x in weights}, normal(rng, *x, dtype=dtype)


def check(program, *args, tolerance=0.03, fuse=fuse):
    """Compares a program, which is a function of `fuse`, with its plain form."""
    result, plain = (jax.jit(program(each))(*args) for each in (fuse, lambda f: f))
    assert jax.tree.map(jax.typeof, result) == jax.tree.map(jax.typeof, plain)
    assert_close(result, plain, tolerance)


def nested(weights, x):
    pairs = jax.tree.map(lambda each: each.reshape(2, -1, *each.shape[1:]), weights)
    return scans.scanned(pairs, x, lambda x, pair: scans.scanned(pair, x))


def with_shared_scale(weights, x):
    scale = weights["scale"][0]
    return scans.scanned(weights, x, lambda x, layer: scans.block(x, layer | {"scale": scale}))


def with_results(weights, x):
    def layer(x, weights):
        y = scans.block(x, weights)
        return y, (y, y.astype(F32), y.reshape(-1), 1.0, y > 0)

    x, (same, wide, flat, one, mask) = lax.scan(layer, x, weights)
    return x + (same * mask + wide + flat.reshape(same.shape) * one[:, None, None]).mean(0)


def with_dropout(weights, x):
    def layer(x, each):
        return jnp.where(jax.random.bernoulli(each[1], 0.9, x.shape), scans.block(x, each[0]), 0)

    return scans.scanned((weights, jax.random.split(jax.random.key(0), 4)), x, layer)


def checkpointed(policy):
    return functools.partial(scans.scanned, block=jax.checkpoint(scans.block, policy=policy))


MODELS = {
    "plain": scans.scanned,
    "reversed": functools.partial(scans.scanned, reverse=True),
    "unrolled": functools.partial(scans.scanned, unroll=3),
    "nested": nested,
    "twice": lambda weights, x: scans.scanned(weights, scans.scanned(weights, x), reverse=True),
    "shared scale": with_shared_scale,
    "results": with_results,
    "dropout": with_dropout,
    "remat": checkpointed(None),
    "remat of all but dots": checkpointed(jax.checkpoint_policies.dots_saveable),
    "remat around": jax.checkpoint(scans.scanned),
}


@pytest.mark.parametrize("side", ["inside", "outside"])
@pytest.mark.parametrize("name", MODELS)
def test_training_gives_plain_jaxs_gradients(name, side, allocated):
    check(lambda fuse: scans.step(side, fuse, MODELS[name]), *arguments())
    assert allocated or name == "unrolled"


@pytest.mark.parametrize("side", ["inside", "outside"])
def test_float32_gradients_agree_closely(side):
    with jax.default_matmul_precision("highest"):
        check(lambda fuse: scans.step(side, fuse), *arguments(dtype=F32), tolerance=1e-5, fuse=jc.fuse)


@pytest.mark.parametrize("layers", [0, 1, 2])
def test_short_scans(layers):
    check(lambda fuse: scans.step("inside", fuse), *arguments(layers))


def _along_itself(function):
    return lambda weights, x: jax.jvp(lambda each: function(each, x), (weights,), (weights,))


def _of_squared_gradient(loss):
    return jax.grad(lambda *args: sum(jnp.square(x).sum() for x in jax.tree.leaves(jax.grad(loss)(*args))))


TRANSFORMS = {
    "jvp": _along_itself,
    "jvp of grad": lambda loss: _along_itself(jax.grad(loss)),
    "grad of grad": _of_squared_gradient,
    "vmap of grad": lambda loss: lambda weights, x: jax.vmap(jax.grad(loss), (None, 0))(weights, x.reshape(2, 64, 64)),
    "two pullbacks": lambda loss: lambda *args: list(map(jax.vjp(loss, *args)[1], (jnp.float32(1), jnp.float32(-2)))),
    "jit inside": lambda loss: jax.grad(jax.jit(loss)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformations(name):
    check(lambda fuse: TRANSFORMS[name](fuse(scans.loss_of(scans.scanned))), *arguments(2), tolerance=0.05)


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_mesh_of_one_device(kind, allocated):
    with jax.set_mesh(jax.make_mesh((1,), ("data",), axis_types=(kind,), devices=jax.devices("cpu")[:1])):
        check(lambda fuse: scans.step("inside", fuse), *arguments())
    assert allocated


def test_a_while_loop_keeps_the_values_that_its_test_and_its_results_follow_from():
    def program(fuse):
        def train(weights, x):
            def step(carry):
                count, following, _, gradients, _ = carry
                return following, count + 2, gradients, scans.step("inside", fuse)(weights, x), gradients

            return lax.while_loop(lambda carry: carry[0] < 2, step, (0, 1, weights, weights, weights))[2]

        return train

    check(program, *arguments(2))


def test_64_bit_indices(x64, allocated):
    check(lambda fuse: scans.step("inside", fuse, MODELS["reversed"]), *arguments())
    assert allocated


def test_debug_nans_sees_nothing_of_an_unfilled_stack(allocated):
    with jax.debug_nans():
        check(lambda fuse: scans.step("inside", fuse), *arguments())
    assert allocated


def test_a_residual_that_is_compared_stays_stacked(monkeypatch):
    @jax.custom_vjp
    def peak(x):
        return x.max(-1, keepdims=True)

    def forward(x):
        return (top := peak(x)), (x, top)

    peak.defvjp(forward, lambda saved, cotangent: (jnp.where(saved[0] == saved[1], cotangent, 0),))

    def block(x, weights):
        y = x @ weights["up"].astype(BF16)
        return y - peak(y.astype(F32) * 0.3).astype(BF16)

    repeated, plain = [], recomputed._repeated
    monkeypatch.setattr(recomputed, "_repeated", lambda *args: repeated.append(args[1]) or plain(*args))
    jax.jit(scans.step("inside", fuse, functools.partial(scans.scanned, block=block))).lower(*arguments())
    assert not repeated
    jax.jit(scans.step("inside", fuse)).lower(*arguments())
    assert repeated


def test_a_norm_whose_input_has_a_large_mean_is_as_accurate_where_xla_skips_its_rounding(monkeypatch):
    monkeypatch.setenv("JAX_CUTLASS_ARCH", "sm80")  # As on the CPU, XLA adds bfloat16 numbers in float32 there.

    def block(x, weights):
        wide = (x + 100).astype(F32)
        centred = wide - wide.mean(-1, keepdims=True)
        normed = centred * lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True)) * weights["scale"]
        return normed.astype(BF16) @ weights["up"].astype(BF16)

    check(
        lambda fuse: scans.step("inside", fuse, functools.partial(scans.scanned, block=block)),
        *arguments(2),
        tolerance=0.01,
    )


@pytest.mark.parametrize(("cost", "kept"), [(3, ["x"]), (4, ["a", "b"]), (5, ["a", "b"])])
def test_a_shared_source_is_kept_only_if_it_is_cheaper_than_all_that_follows_from_it(cost, kept):
    assert cheapest_cut("ab", {"a": "x", "b": "ax"}, {"a": 2, "b": 2, "x": cost}) == kept
