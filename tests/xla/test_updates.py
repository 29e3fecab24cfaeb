"""Programs that write into part of a kernel's result, which XLA's fusion of slices cannot compile by itself."""

import functools

import deviceless
import jax
import jax.numpy as jnp
import pytest
from jax import lax
from support import spec

import jax_cutlass as jc
from jax_cutlass.runtime import ffi

SHAPES = spec(256, 256), spec(256, 256)
gemm = functools.partial(jc.gemm, implementation="cutlass")


def update(y, x, row=8):
    return lax.dynamic_update_slice(y, x[:8] * 2, (row, 0))


def two_results_into_one_array(x, w, way="set"):
    first, second = gemm(x[:8], w, epilogue=lambda acc: (acc, acc * 2))
    return getattr(getattr(jnp.zeros_like(x).at[:8], way)(first).at[8:16], way)(second)


def in_a_ref(x, w):
    ref = jax.new_ref(gemm(x, w))
    ref[:8] = x[:8]
    return ref[...]


PROGRAMS = {
    "set": lambda x, w: gemm(x, w).at[:8].set(x[:8] * 2),
    "add": lambda x, w: gemm(x, w).at[:8].add(x[:8]),
    "reshaped": lambda x, w: gemm(x, w).reshape(2, 128, 256).at[1].set(0),
    "copied by a whole update": lambda x, w: update(x.at[:].set(gemm(x, w)), x),
    "stacked and taken out": lambda x, w: update(jnp.unstack(jnp.stack([gemm(x, w), x]))[0], x),
    "padded and cut": lambda x, w: update(jnp.pad(gemm(x, w), ((0, 8), (0, 0)))[:256], x),
    "by another kernel": lambda x, w: lax.dynamic_update_slice(gemm(x, w), gemm(x[:8], w), (8, 0)),
    "one of two results": lambda x, w: update(gemm(x, w, epilogue=lambda acc: (acc, acc * 2))[0], x),
    "added to an update of zeros": lambda x, w: gemm(x, w) + jnp.zeros_like(x).at[1].add(x[0]),
    "two results into one array": two_results_into_one_array,
    "two results added to zeros": functools.partial(two_results_into_one_array, way="add"),
    "in the epilogue": lambda x, w: gemm(x, w, epilogue=lambda acc: update(acc, x.astype(acc.dtype))),
    "across calls": lambda x, w: jax.jit(update)(jax.jit(gemm)(x, w), x),
    "loop": lambda x, w: lax.fori_loop(0, 4, lambda i, y: update(gemm(y, w), x, i * 8), x),
    "unrolled": lambda x, w: lax.fori_loop(0, 4, lambda i, y: gemm(update(y, x), w), x, unroll=2),
    "ref": in_a_ref,
    "fuse": jc.fuse(lambda x, w: update(jax.nn.relu(x @ w), x)),
    "gradient": jax.grad(lambda x, w: jnp.sin(gemm(update(x, w), w)).sum()),
    "grouped": lambda x, w: update(jc.grouped_gemm([(x, w)], implementation="cutlass")[0], x),
    "ragged": lambda x, w: update(jc.ragged_dot(x, w[None], jnp.int32([256]), implementation="cutlass"), x),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_an_updated_result_compiles(name):
    assert deviceless.kernels(deviceless.compiled(PROGRAMS[name], *SHAPES))


def test_the_result_of_a_shard_can_be_updated():
    sharding = jax.NamedSharding(deviceless.mesh(columns=2), jax.P(None, "columns"))
    x, w = (jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding) for x in SHAPES)
    assert deviceless.kernels(deviceless.compiled(PROGRAMS["set"], x, w))


def test_the_result_of_an_exported_call_can_be_updated(sm90):
    check = jax.export.DisabledSafetyCheck.custom_call(ffi.TARGET)
    exported = jax.export.export(jax.jit(gemm), platforms=["cuda"], disabled_checks=[check])(*SHAPES)
    assert deviceless.kernels(deviceless.compiled(lambda x, w: update(exported.call(x, w), x), *SHAPES))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: x.at[:8].set(gemm(w[:8], w)),
        lambda x, w: lax.scan(lambda y, _: (gemm(y, w), gemm(y, x.T)), x, length=4),
    ],
    ids=["update", "scan"],
)
def test_a_result_that_is_written_into_another_array_has_no_barrier(function):
    text = deviceless.lowered(function, *SHAPES).as_text()
    assert ffi.TARGET in text and "optimization_barrier" not in text


def test_xla_can_overwrite_a_result_that_is_behind_a_barrier():
    def loss(x, w, labels):
        logits = (30 * jnp.tanh(x @ w / 30)).astype(jnp.float32)
        return (jax.nn.logsumexp(logits, -1) - jnp.take_along_axis(logits, labels, -1)[..., 0]).mean()

    step, shapes = jax.grad(loss, (0, 1)), (spec(2, 2048, 512), spec(512, 32768), spec(2, 2048, 1, dtype="int32"))
    on_kernels = jc.fuse(step, implementation="cutlass")
    plain, fused = (deviceless.compiled(each, *shapes) for each in (step, on_kernels))
    assert "optimization_barrier" in deviceless.lowered(on_kernels, *shapes).as_text()
    assert deviceless.temporary_bytes(fused) <= 1.02 * deviceless.temporary_bytes(plain)
