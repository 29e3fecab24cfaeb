"""Convolutions on eight CPU devices. In place of a kernel, each shard runs its formula in JAX."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import shards
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from shards import mesh_of
from support import F32, assert_close, normal, on_cpu, wide
from windows import Case

import jax_cutlass as jc

rng = np.random.default_rng(0)
CASE = Case((8, 8, 6, 64), (3, 3, 64, 32), (2, 1))
ARGS = normal(rng, *CASE.x), normal(rng, *CASE.w, scale=0.04), normal(rng, 32)
FEATURES = P(None, None, None, "model")
# Of x, w, the bias and the result; and the pixels, features and channels of a device's forward kernel.
STRATEGIES = {
    "batch": ((P(("data", "model")), P(), P(), P(("data", "model"))), (24, 32, 64)),
    "features": ((P("data"), FEATURES, P("model"), P("data", None, None, "model")), (48, 16, 64)),
    "channels": ((P("data", None, None, "model"), P(None, None, "model"), P(), P("data")), (48, 32, 32)),
    "rows of the image": ((P("data", "model"), P(), P(), P("data")), (48, 32, 64)),
}


def step(layer):
    def loss(*args):
        y = layer(*args)
        return jnp.sin(y.astype(F32)).sum(), y

    return jax.grad(loss, (0, 1, 2), has_aux=True)


def ours(x, w, bias, case=CASE):
    return case.ours("conv", bias=bias, activation="silu", implementation="cutlass")(x, w)


def plain(x, w, bias, case=CASE):
    return jax.nn.silu(case.in_lax(x, w) + bias)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_each_device_convolves_its_shard(strategy, kind, launched):
    (*specs, out), extents = STRATEGIES[strategy]
    layer = ours if kind == AxisType.Explicit else lambda *args: lax.with_sharding_constraint(ours(*args), out)
    with jax.set_mesh(mesh_of(kind)):
        args = list(map(jax.device_put, ARGS, specs))
        compiled = jax.jit(step(layer)).lower(*args).compile()
        assert_close(compiled(*args), on_cpu(step(plain), *map(wide, ARGS)), 0.02)
    assert extents in {(each.m, each.n, each.k) for each in launched}
    if strategy != "rows of the image":
        assert {*shards.collectives(compiled)} == {"all-reduce"}
    if strategy == "batch":
        assert shards.collectives(compiled)["all-reduce"] == ARGS[1].size + ARGS[2].size


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize(
    "case",
    [Case((8, 6, 6, 16), (3, 3, 8, 32), groups=2), Case((8, 6, 6, 16), (1, 1, 16, 32))],
    ids=["grouped", "1×1"],
)
def test_other_kinds(case, kind, launched):
    args = normal(rng, *case.x), normal(rng, *case.w, scale=0.1), ARGS[2]
    with jax.set_mesh(mesh_of(kind)):
        found = jax.jit(step(lambda *x: ours(*x, case)))(*map(jax.device_put, args, STRATEGIES["features"][0]))
    assert_close(found, on_cpu(step(lambda *x: plain(*x, case)), *map(wide, args)), 0.02)
    assert launched


@pytest.mark.parametrize(
    "kind, groups, specs",
    [(AxisType.Auto, 8, (P("data"), P())), (AxisType.Explicit, 2, (P(), P(None, None, None, "data")))],
)
def test_xla_computes_groups_shard_by_shard(kind, groups, specs, launched):
    case = Case((8, 4, 4, 8), (3, 3, 8 // groups, 8), groups=groups)
    args = normal(rng, *case.x, dtype=F32), normal(rng, *case.w, dtype=F32, scale=0.1)
    with jax.set_mesh(mesh_of(kind)), mock.patch("jax_cutlass.primitives.gain.judge", return_value="it is slower"):
        found = jax.jit(step(lambda x, w, _: case.ours("conv")(x, w)))(*map(jax.device_put, args, specs), 0.0)
    assert_close(found, on_cpu(step(lambda x, w, _: case.in_lax(x, w)), *args, F32(0)), 1e-5)
    assert not launched


def test_groups_that_are_too_large_for_a_kernel_are_still_divided(launched):
    mesh = mesh_of(AxisType.Auto)
    x = jax.ShapeDtypeStruct((4, 2**24, 16), F32, sharding=jax.NamedSharding(mesh, P("data")))
    w = jax.ShapeDtypeStruct((3, 8, 2**24), F32, sharding=jax.NamedSharding(mesh, P()))
    conv = lambda x, w: jc.conv_general_dilated(x, w, (1,), "SAME", None, None, ("NWC", "WIO", "NWC"), 2)
    with jax.set_mesh(mesh):
        assert "jax_cutlass_partitioned" in jax.jit(conv).lower(x, w).as_text()


def test_inside_shard_map(launched):
    *specs, out = STRATEGIES["features"][0]
    layer = jax.shard_map(ours, mesh=mesh_of(AxisType.Auto), in_specs=tuple(specs), out_specs=out)
    assert_close(jax.jit(step(layer))(*ARGS), on_cpu(step(plain), *map(wide, ARGS)), 0.02)
    assert len(launched) == 3
