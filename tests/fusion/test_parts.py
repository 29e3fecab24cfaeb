"""`fuse` slices or concatenates a product's operands in place of its result, where that saves a pass over memory."""

import functools
import itertools
import math
import random
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import nn
from jax.sharding import AbstractMesh, AxisType
from part_layers import layers, qkv, with_gradients
from support import BF16, F32, assert_close, assert_same, integers, normal, on_cpu, plan_of, spec

import jax_cutlass as jc
from jax_cutlass.fusion.idioms import savings
from jax_cutlass.lowering import kernel_call
from jax_cutlass.plan import Gpu, tuning_file
from jax_cutlass.tuning import discovery

M, K = 16384, 1024
LARGE, SMALL = layers(M, K), layers(320, 64)
forced = functools.partial(jc.fuse, implementation="cutlass")
thorough = functools.partial(pytest.param, marks=pytest.mark.thorough)


@pytest.fixture
def always_faster(monkeypatch, sm90):
    """A rewrite that needs no more memory is made, however small its products are."""
    monkeypatch.setattr(savings, "_is_faster", lambda *_: True)


def result_sizes(operations):
    first_results = (re.search(r"-> \w+\[(.*?)\]", each.description)[1] for each in operations)
    return [math.prod(map(int, each.split(","))) for each in first_results]


def drawn(shapes):
    rng = np.random.default_rng(0)
    return [normal(rng, *shapes[0].shape), *(normal(rng, *x.shape, scale=x.shape[-1] ** -0.5) for x in shapes[1:])]


@pytest.mark.parametrize("name", [x if x in ("qkv", "prefix", "concatenation") else thorough(x) for x in LARGE])
def test_each_part_has_a_kernel_with_its_epilogue(name):
    layer, shapes, sizes = LARGE[name]
    operations = plan_of(jc.fuse(layer), *shapes)
    assert result_sizes(operations)[: len(sizes)] == [each * M * K for each in sizes]
    assert operations[0].path == "cutlass" and operations[0].epilogue and not operations[0].copies


def assert_right(name, side):
    layer, shapes, sizes = SMALL[name]
    args, plain = drawn(shapes), layer if side == "forward" else with_gradients(layer, len(shapes))
    fused = with_gradients(forced(layer), len(shapes)) if side == "inside" else forced(plain)
    assert result_sizes(plan_of(fused, *args))[: len(sizes)] == [each * 320 * 64 for each in sizes]
    with kernel_call.watching() as calls:
        results = jax.jit(fused)(*args)
    assert calls
    assert_close(results, on_cpu(plain, *(x.astype(F32) for x in args)), 2e-2)


DEFAULT_CASES = ("qkv", "forward"), ("two dense layers", "forward")
CASES = [(name, side) for name in SMALL for side in ("forward", "inside", "outside")]


@pytest.mark.parametrize(("name", "side"), [x if x in DEFAULT_CASES else thorough(*x) for x in CASES])
def test_the_results_and_gradients_are_right(name, side, emulated, always_faster):
    assert_right(name, side)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "side"), list(zip(SMALL, itertools.cycle(["inside", "outside"]))))
def test_each_layer_trains_on_the_gpu(name, side, poisoned, always_faster):
    assert_right(name, side)


@pytest.mark.thorough
def test_a_cast_before_a_slice_still_rounds(on_kernels, always_faster):
    def layer(x, w):
        return (jnp.dot(x, w, preferred_element_type=F32).astype(BF16).astype(F32) - 4096)[:, 64:]

    x, w = np.ones((128, 16), BF16), np.zeros((16, 128), BF16)
    w[0], w[1] = 4096, 1
    assert result_sizes(plan_of(forced(layer), x, w)) == [128 * 64]
    assert not jax.jit(forced(layer))(x, w).any()


def attention(x, w, weigh=nn.softmax):
    q, k, v = (each.reshape(16, -1, 16, 64) for each in jnp.split(x @ w, 3, -1))
    return jnp.einsum("bhts,bshd->bthd", weigh(jnp.einsum("bthd,bshd->bhts", q * 0.125, k)), v)


def custom_attention(x, w):
    call = jax.custom_vjp(jax.ffi.ffi_call("attention", spec(16, M // 16, 16, 64)))
    call.defvjp(lambda *parts: (call(*parts), None), lambda _, cotangent: (cotangent,) * 3)
    return call(*(each.reshape(16, -1, 16, 64) for each in jnp.split(x @ w, 3, -1)))


def test_a_custom_call_gets_its_parts_from_kernels():
    (launch,) = plan_of(jc.fuse(custom_attention), spec(M, K), spec(K, 3 * K))
    assert launch.path == "cutlass" and launch.description.count(f"-> bfloat16[{M},{K}]") == 3


def test_a_recognised_attention_gets_its_parts_from_kernels():
    operations = plan_of(jc.fuse(attention), spec(M, K), spec(K, 3 * K))
    assert {each.path for each in operations} == {"cutlass"} and {*result_sizes(operations)} == {M * K}


# Each takes `x` and `w`, whose product it needs whole.
WHOLE = {
    "parts that XLA transposes": lambda x, w: attention(x, w, nn.sigmoid),
    "parts that a later pass reads": lambda x, w: [nn.softmax(each) for each in jnp.split(x @ w, 3, -1)],
    "parts that overlap": lambda x, w: (nn.relu((p := x @ w)[:, : 2 * K]), nn.relu(p[:, K:])),
    "parts along two axes": lambda x, w: (nn.relu((p := x @ w)[:8]), nn.relu(p[:, K:])),
    "a product that is returned": lambda x, w: (p := x @ w, nn.relu(p[:, :K])),
    "a sum that is read whole": lambda x, w: ((p := x @ w + 1).max(0), nn.relu(p[:, :K])),
    "a stride": lambda x, w: nn.relu((x @ w)[:, ::3]),
    "an unaligned part": lambda x, w: nn.relu((x @ w)[:, :1001]),
    "a pinned config": lambda x, w: nn.relu(jc.gemm(x, w, config=jc.Config())[:, :K]),
    "a quantized weight": lambda x, w: nn.relu((x @ jc.quantize(w, jnp.int8, block=(-1, 1)))[:, :K]),
}


@pytest.mark.parametrize("name", WHOLE)
def test_other_slices_stay_after_the_product(name):
    assert result_sizes(plan_of(jc.fuse(WHOLE[name]), spec(M, K), spec(K, 3 * K)))[0] == 3 * M * K


APART = {
    "two left operands": lambda x, v, w: nn.relu(jnp.concatenate([x @ v, jnp.flip(x) @ w], -1)),
    "two scales": lambda x, v, w: nn.relu(jnp.concatenate([2 * (x @ v), 3 * (x @ w)], -1)),
    "a part that is returned": lambda x, v, w: (p := x @ v, nn.relu(jnp.concatenate([p, x @ w], -1))),
    "a later pass": lambda x, v, w: nn.softmax(jnp.concatenate([x @ v, x @ w], -1)),
}


@pytest.mark.parametrize("name", APART)
def test_other_concatenations_stay_after_the_products(name):
    operations = plan_of(jc.fuse(APART[name]), spec(M, K), spec(K, 2 * K), spec(K, K))
    assert result_sizes(operations) == [2 * M * K, M * K]


@pytest.mark.parametrize("cause", ["few rows", "a long sum", "sm80", "invariance", "mesh"])
def test_the_product_stays_whole_where_no_gain_is_sure(cause, monkeypatch):
    x, w, bias = layers(*{"few rows": (512, K), "a long sum": (8192, 8192)}.get(cause, (M, K)))["qkv"][1]
    if cause == "invariance":
        monkeypatch.setenv("JAX_CUTLASS_BATCH_INVARIANT", "1")
    elif cause == "mesh":
        mesh = jax.make_mesh((2,), ("rows",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
        x = jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=jax.NamedSharding(mesh, jax.P("rows")))
    assert len(jc.explain(jc.fuse(qkv), x, w, bias, arch="sm80" if cause == "sm80" else "sm90").operations) == 1


def test_the_product_stays_whole_where_jit_is_given_an_abstract_mesh(sm90):
    whole = jax.NamedSharding(AbstractMesh((2,), ("model",), (AxisType.Auto,)), jax.P())
    layer = jax.jit(jc.fuse(qkv), in_shardings=(whole, whole.update(spec=jax.P(None, "model")), whole))
    assert layer.trace(*LARGE["qkv"][1]).lower(lowering_platforms=("cpu",)).as_text().count("dot_general") == 1


def test_an_earlier_entry_for_the_whole_product_asks_to_be_tuned_again(monkeypatch):
    gpu, shapes = Gpu(90, 132, "NVIDIA H100"), LARGE["qkv"][1]
    (whole,) = discovery.kernels_of(jc.fuse(lambda x, w, bias: x @ w + bias), shapes, gpu)
    entries = {(gpu.model, whole.key): tuning_file.Entry(gpu.model, whole.key, "xla")}
    monkeypatch.setattr(tuning_file, "in_use", lambda: ["tuning.json"])
    monkeypatch.setattr(tuning_file, "read", lambda file: entries)
    with pytest.warns(UserWarning, match="m=16384 n=3072 k=1024.* slices or concatenates.* Tune it again"):
        discovery.kernels_of(jc.fuse(qkv), shapes, gpu)
    with warnings.catch_warnings(action="error"):
        discovery.kernels_of(jc.fuse(qkv), layers(2 * M, K)["qkv"][1], gpu)


def random_layer(seed):
    """Returns a layer that reshapes a batched product, adds terms to it, and cuts it. All its arithmetic is exact."""
    shapes = (4, 64, 48), (4, 8, 8, 48), (256, 48), (4, 64, 3, 16), (2, 2, 64, 6, 8), (4, 1, 3072), (4, 128, 24)

    def layer(x, w):
        draw, rng = random.Random(seed), np.random.default_rng(seed)
        y = jnp.einsum(*draw.choice([("bmk,bkn->bmn", x, w), ("bmk,kn->bmn", x, w[0])]))
        for _ in range(draw.randrange(4)):
            y = y.reshape(draw.choice(shapes))
            term = integers(rng, *(draw.choice([1, extent]) for extent in y.shape))
            y = draw.choice([jnp.add, jnp.maximum, lambda y, t: jnp.where(y > t, y, -y)])(y, term)
        axis = draw.choice([axis for axis, extent in enumerate(y.shape) if extent > 1])
        parts = jnp.split(y, sorted({draw.randrange(1, y.shape[axis]) for _ in range(2)}), axis)
        parts = draw.choice([parts, jnp.unstack(y, axis=axis)[-2:], [jax.lax.index_in_dim(y, 1, axis)]])
        return [abs(part) for part in draw.sample(parts, draw.randint(1, len(parts)))]

    return layer


@pytest.mark.thorough
def test_random_parts_have_the_right_elements(always_faster):
    rng, changed = np.random.default_rng(0), 0
    args = integers(rng, 4, 64, 16), integers(rng, 4, 16, 48)
    for layer in map(random_layer, range(60)):
        changed += result_sizes(plan_of(jc.fuse(layer), *args)) != [4 * 64 * 48]
        for result, exact in zip(on_cpu(jc.fuse(layer), *args), on_cpu(layer, *args), strict=True):
            assert_same(result, exact)
    assert changed >= 18
