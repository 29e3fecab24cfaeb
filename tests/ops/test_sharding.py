"""The real partitioning path on eight CPU devices. In place of a kernel, each shard runs its formula in JAX."""

import functools
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import shards
from jax import nn
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from shards import mesh_of
from support import (
    BF16,
    F32,
    assert_close,
    lower_for_cuda,
    normal,
    on_cpu,
    output_of,
    plan_of,
    spec,
    start_python,
    wide,
)

import jax_cutlass as jc
from jax_cutlass.lowering.kernel_call import Call
from jax_cutlass.runtime import compiler

ROWS, D, HIDDEN = 256, 128, 512
# Of x, the two first weights, their bias, and the last weight.
STRATEGIES = {
    "data": (P(("data", "model")), P(), P(), P()),
    "tensor": (P(), P(None, ("data", "model")), P(("data", "model")), P(("data", "model"))),
    "fsdp": (P("data"), P("data"), P(), P(None, "data")),
    "sequence": (P(("data", "model")), P(None, "model"), P("model"), P("model")),
    "fsdp and tensor": (P("data"), P("data", "model"), P("model"), P("model", "data")),
}
KINDS = {"auto": AxisType.Auto, "explicit": AxisType.Explicit}


def placed(mesh, shapes, specs):
    rng = np.random.default_rng(0)
    arrays = [normal(rng, *shape, scale=0.1 if index else 1) for index, shape in enumerate(shapes)]
    return arrays, [jax.device_put(x, NamedSharding(mesh, each)) for x, each in zip(arrays, specs)]


def plain(x, gate, up, bias, down, out_sharding=None):
    return x + jnp.matmul(nn.silu(x @ gate + bias) * (x @ up), down, out_sharding=out_sharding)


def with_mlp(x, gate, up, bias, down, out_sharding=None):
    options = {"bias_in": (bias, None), "epilogue": lambda y: x + y, "out_sharding": out_sharding}
    return jc.mlp(x, (gate, up), down, activation="silu", implementation="cutlass", **options)


@pytest.mark.parametrize("way", ["mlp", "fuse_of_grad", "grad_of_fuse"])
@pytest.mark.parametrize(
    ("kind", "strategy"), [(x, y) for x in KINDS for y in STRATEGIES if (x, y) != ("explicit", "sequence")]
)
def test_forward_and_backward_with_the_collectives_of_matmul(kind, strategy, way, launched):
    mesh, (rows, first, bias, last) = mesh_of(KINDS[kind]), STRATEGIES[strategy]
    specs, shapes = (rows, first, first, bias, last), [(ROWS, D), (D, HIDDEN), (D, HIDDEN), (HIDDEN,), (HIDDEN, D)]
    arrays, args = placed(mesh, shapes, specs)
    fuse = functools.partial(jc.fuse, implementation="cutlass")

    def step(layer, out_sharding=rows if kind == "explicit" else None):
        loss = lambda *args: jnp.square(layer(*args, out_sharding).astype(F32)).mean()
        return jax.value_and_grad(loss, range(5))

    ours = {"mlp": step(with_mlp), "fuse_of_grad": fuse(step(plain)), "grad_of_fuse": step(fuse(plain))}[way]
    with jax.set_mesh(mesh):
        wanted = (NamedSharding(mesh, P()), tuple(arg.sharding for arg in args))
        ours, stock = (jax.jit(each, out_shardings=wanted).lower(*args).compile() for each in (ours, step(plain)))
    assert_close(ours(*args), on_cpu(step(plain, None), *map(wide, arrays)), 3e-2)
    assert not shards.collectives(ours) - shards.collectives(stock)
    devices = 4 if strategy == "fsdp" else 8
    assert launched and {x.m * x.n * x.k // x.demands.halves for x in launched} == {ROWS * D * HIDDEN // devices}


def test_shardings_that_contradict_each_other_are_settled_as_for_a_dot(launched):
    specs = [P("data", None, "model"), P("model"), P("model")]
    arrays, args = placed(mesh_of(AxisType.Auto), [(8, 32, 64), (64, 128), (128,)], specs)
    step = jax.grad(lambda x, w, bias: jnp.square(nn.relu(x @ w + bias)).mean(), range(3))
    ours, stock = (jax.jit(each).lower(*args).compile() for each in (jc.fuse(step, implementation="cutlass"), step))
    assert_close(ours(*args), on_cpu(step, *map(wide, arrays)), 3e-2)
    assert launched and ours.output_shardings == stock.output_shardings
    assert not shards.collectives(ours) - shards.collectives(stock)


@pytest.mark.parametrize("out", [P(("data", "model")), P("data", "model")])
@pytest.mark.parametrize("kind", KINDS)
def test_a_residual_stays_sharded_over_the_axis_that_divided_k(kind, out, launched):
    mesh = mesh_of(KINDS[kind])
    arrays, args = placed(mesh, [(64, 64), (64, 32), (64, 32)], [P("data", "model"), P("model"), out])

    def layer(x, w, residual, **options):
        return jc.gemm(x, w, epilogue=lambda y: (y + residual, (y * residual).sum()), **options)

    with jax.set_mesh(mesh):
        ours = functools.partial(layer, implementation="cutlass", out_sharding=out if kind == "explicit" else None)
        compiled = jax.jit(ours).lower(*args).compile()
    assert_close(compiled(*args), on_cpu(functools.partial(layer, implementation="xla"), *map(wide, arrays)), 2e-2)
    assert launched and set(shards.collectives(compiled)) == {"all-reduce"}


def test_the_kernels_of_auto_shards_compile_side_by_side(launched, monkeypatch):
    monkeypatch.setattr(compiler.os, "sched_getaffinity", lambda _: range(4))
    together, met, launch = threading.Barrier(3, timeout=60), [], Call.launch

    def launch_together(call, operands):
        if len(met) < 3:
            together.wait()
            met.append(call.kernel.problem)
        return launch(call, operands)

    monkeypatch.setattr(Call, "launch", launch_together)
    model = jc.fuse(lambda x, w: jnp.tanh(nn.silu(nn.relu(x @ w) @ w) @ w))
    jax.jit(model).lower(*placed(mesh_of(AxisType.Auto), [(1024, 256), (256, 256)], [P("data"), P()])[1]).compile()
    assert len(met) == 3 and set(met) == set(launched)


@pytest.mark.parametrize("split", [None, "halves", "interleaved"])
@pytest.mark.parametrize("kind", KINDS)
def test_with_k_sharded_the_epilogue_runs_once_after_the_sum(kind, split, launched):
    mesh = mesh_of(KINDS[kind])
    arrays, args = placed(mesh, [(64, 64), (64, 64), (64,)], [P("data", "model"), P("model"), P()])

    def layer(x, w, bias, **options):
        def epilogue(first, second=1):
            y = nn.gelu(first) * second
            return y, y.sum(0), y.max(), (y > 0).any(1)

        return jc.gemm(x, w, bias=bias, epilogue=epilogue, split=split, **options)

    with jax.set_mesh(mesh):
        sharding = P("data") if kind == "explicit" else None
        found = jax.jit(functools.partial(layer, implementation="cutlass", out_sharding=sharding))(*args)
    assert_close(found, on_cpu(functools.partial(layer, implementation="xla"), *map(wide, arrays)), 2e-2)
    assert {(x.m, x.k) for x in launched} == {(16, 32)}


@pytest.mark.parametrize("kind", KINDS)
def test_reductions_and_batches_across_shards(kind, launched):
    mesh = mesh_of(KINDS[kind])
    arrays, args = placed(mesh, [(4, 1, 24, 16), (4, 1, 16, 32)], [P("data"), P("data", None, None, "model")])
    epilogue = lambda y: (y, y.sum((0, 1, 2)), y.min(-1), (y > 1).all(), y.max(2))
    with jax.set_mesh(mesh):
        found = jax.jit(functools.partial(jc.gemm, epilogue=epilogue, implementation="cutlass"))(*args)
    assert_close(found, epilogue(wide(arrays[0]) @ wide(arrays[1])), 1e-2)
    assert {(x.batch, x.n) for x in launched} == {(1, 16)}


@pytest.mark.parametrize("rows", [4, 64])
def test_the_recipes_of_explicit_shards(rows, emulated):
    mesh = mesh_of(AxisType.Explicit)
    arrays, args = placed(mesh, [(rows, 24), (24, 2 * 9), (rows, 1)], [P("data"), P(None, "model"), P("data")])
    layer = lambda x, w, scale: jc.gemm(x, w, epilogue=lambda y: (y * scale, y.sum(0)), implementation="cutlass")
    exact = wide(arrays[0]) @ wide(arrays[1])
    assert_close(jax.jit(layer)(*args), (exact * wide(arrays[2]), exact.sum(0)), 1e-2)
    assert [(kernel.problem.m, kernel.problem.n) for kernel in emulated] == [(rows // 4, 9)]


def test_fuse_inside_shard_map(emulated):
    def layer(x, up, down):
        return x + jax.lax.psum(nn.gelu(x @ up) @ down, "model")

    mesh, specs = mesh_of(AxisType.Auto), (P("data"), P(None, "model"), P("model"))
    arrays, args = placed(mesh, [(64, 32), (32, 64), (64, 32)], specs)
    sharded = jax.shard_map(layer, mesh=mesh, in_specs=specs, out_specs=P("data"), check_vma=True)
    step = lambda f: jax.grad(lambda *args: jnp.square(f(*args).astype(F32)).sum(), range(3))
    wanted = on_cpu(step(lambda x, up, down: x + nn.gelu(x @ up) @ down), *map(wide, arrays))
    for fused in (jc.fuse(step(sharded)), step(jc.fuse(sharded))):
        assert_close(jax.jit(fused)(*args), wanted, 3e-2)
    assert {kernel.problem.m for kernel in emulated} == {16}


def test_what_cannot_be_divided_is_left_to_xla_with_the_reason(sm90):
    rows = lambda mesh: jax.ShapeDtypeStruct((512, 512), BF16, sharding=NamedSharding(mesh, P("data")))
    auto, w = mesh_of(AxisType.Auto), spec(512, 512)
    partly = jax.shard_map(jc.gemm, mesh=auto, in_specs=(P("data"), P()), out_specs=P("data"), axis_names={"data"})
    mixed = rows(mesh_of(AxisType.Explicit, AxisType.Auto))
    for function, x, reason in ((partly, rows(auto), "only some axes"), (jc.gemm, mixed, "both Auto and Explicit")):
        assert reason in plan_of(function, x, w)[0].reason
        assert "jax_cutlass" not in lower_for_cuda(function, x, w).as_text()
    assert "on the shards" in str(plan_of(jc.gemm, rows(auto), w)[0])
    assert "@jax_cutlass_partitioned" in lower_for_cuda(jc.gemm, rows(auto), w).as_text()
    assert "dot_general" in jax.export.export(jax.jit(jc.gemm), platforms=["cuda"])(rows(auto), w).mlir_module()


def test_a_bad_out_sharding():
    with pytest.raises(ValueError, match=r"out_sharding=.*'data'.* is not allowed"):
        jc.gemm(np.ones((2, 2)), np.ones((2, 2)), out_sharding=P("data"))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.thorough
def test_the_persistent_cache_hits_in_a_second_process(kind, tmp_path):
    code = """if True:
        import sys, jax, jax.numpy as jnp, pytest, shards, jax_cutlass as jc
        from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
        shards.install(pytest.MonkeyPatch())
        mesh = jax.make_mesh((8,), ("data",), (AxisType[sys.argv[1]],))
        x = jax.ShapeDtypeStruct((256, 256), jnp.bfloat16, sharding=NamedSharding(mesh, P("data")))
        events = []
        jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
        step = jax.grad(lambda w, x: jc.mlp(x, w, w, implementation="cutlass").sum())
        jax.jit(step).lower(jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, P())), x).compile()
        print(sum(name.endswith("cache_hits") for name in events))
    """
    cache = {"JAX_COMPILATION_CACHE_DIR": tmp_path, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0}
    runs = (start_python(code, kind.title(), PYTHONHASHSEED=seed, JAX_PLATFORMS="cpu", **cache) for seed in "12")
    assert [output_of(run).strip() for run in runs] == ["0", "1"]
