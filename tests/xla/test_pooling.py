"""A residual stream that is pooled into a head keeps its layout, so XLA does not transpose it around each kernel."""

import deviceless
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from support import spec

import jax_cutlass as jc
from jax_cutlass.runtime import ffi

STREAM = 64, 196, 256
PARAMS = spec(256, 256), spec(256, 256), spec(256, 1024)
POOLS = {"mean": lambda x: x.mean(1), "max": lambda x: x.max(1)}


def normalised(x):
    return jax.nn.standardize(x.astype(jnp.float32)).astype(x.dtype)


def classifier(pool):
    def loss(params, x):
        *layers, head = params
        for w in layers:
            x = x + jax.nn.gelu(normalised(x) @ w)
        return jnp.square(pool(normalised(x)) @ head).astype(jnp.float32).mean()

    return loss


def fused(side, loss):
    if side == "inside":
        return jax.grad(jc.fuse(loss, implementation="cutlass"))
    return jc.fuse(jax.grad(loss) if side == "outside" else loss, implementation="cutlass")


def transposes(program):
    return [x for x in deviceless.instructions(program, "transpose") if x.elements >= np.prod(STREAM) // 8]


@pytest.mark.parametrize("side", ["forward", "inside", "outside"])
@pytest.mark.parametrize("pool", POOLS)
def test_the_stream_is_not_transposed(pool, side):
    program = deviceless.compiled(fused(side, classifier(POOLS[pool])), PARAMS, spec(*STREAM))
    assert deviceless.kernels(program) and not transposes(program)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_stream_is_neither_transposed_nor_gathered(kind):
    mesh = deviceless.mesh(kind, data=4)

    def placed(x, *axes):
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=jax.NamedSharding(mesh, jax.P(*axes)))

    step = fused("forward", classifier(POOLS["mean"]))
    program = deviceless.compiled(step, tuple(map(placed, PARAMS)), placed(spec(*STREAM), "data"))
    assert deviceless.kernels(program) and not transposes(program)
    assert set(deviceless.collectives(program)) == {"all-reduce"}


def test_a_reduction_of_the_last_axis_is_left_alone():
    function = jc.fuse(lambda x, w: x.sum(-1) @ w, implementation="cutlass")
    assert "LayoutConstraint" not in deviceless.lowered(function, spec(256, 256, 8), PARAMS[0]).as_text()


def test_a_pooled_model_can_be_exported(sm90):
    check = jax.export.DisabledSafetyCheck.custom_call(ffi.TARGET)
    function = jax.jit(fused("forward", classifier(POOLS["mean"])))
    exported = jax.export.export(function, platforms=["cuda"], disabled_checks=[check])(PARAMS, spec(*STREAM))
    assert ffi.TARGET in exported.mlir_module()


TRANSPOSED = {
    "alone": lambda x: x.reshape(64, 256, 196).swapaxes(1, 2),
    "merged": lambda x: x.transpose(0, 2, 3, 1).reshape(STREAM),
    "sliced": lambda x: x.reshape(64, 256, 196).swapaxes(1, 2)[:, 1:],
    "normalised": lambda x: jax.nn.relu(normalised(x.transpose(0, 2, 3, 1))).reshape(STREAM),
}


@pytest.mark.parametrize("name", TRANSPOSED)
def test_an_array_that_is_transposed_and_pooled_is_not_copied(name):
    function, shapes = lambda x, w: TRANSPOSED[name](x).mean(1) @ w, (spec(64, 256, 14, 14), PARAMS[0])
    plain, program = (deviceless.compiled(each, *shapes) for each in (function, fused("forward", function)))
    assert deviceless.temporary_bytes(program) <= deviceless.temporary_bytes(plain) + 2**20
