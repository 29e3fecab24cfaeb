"""What XLA's GPU compiler makes of a program around attention's kernels."""

import functools

import deviceless
import jax
import jax.numpy as jnp
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding

import jax_cutlass as jc


def _step(query, key, value, cotangent):
    out, pull_back = jax.vjp(functools.partial(jc.dot_product_attention, is_causal=True), query, key, value)
    return out, pull_back(cotangent)


def test_memory_is_linear_in_the_length():
    array = jax.ShapeDtypeStruct((1, 16384, 4, 64), jnp.bfloat16)
    program = deviceless.compiled(_step, *[array] * 4)
    assert len(deviceless.kernels(program)) == 2
    assert deviceless.temporary_bytes(program) < 2 * array.size * array.dtype.itemsize


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit, AxisType.Manual], ids=lambda kind: kind.name)
def test_a_divided_batch_and_divided_heads_need_no_collective(kind):
    mesh, spec = (
        deviceless.mesh(AxisType.Auto if kind == AxisType.Manual else kind, data=2, heads=2),
        P("data", None, "heads"),
    )
    query, key = (
        jax.ShapeDtypeStruct((4, 2048, heads, 64), jnp.bfloat16, sharding=NamedSharding(mesh, spec)) for heads in (8, 4)
    )
    step = jax.shard_map(_step, mesh=mesh, in_specs=spec, out_specs=spec) if kind == AxisType.Manual else _step
    program = deviceless.compiled(step, query, key, key, query)
    assert len(deviceless.kernels(program)) == 2 and not deviceless.collectives(program)
    assert all("[2,2048,2,2,64]" in kernel.shape for kernel in deviceless.kernels(program))
