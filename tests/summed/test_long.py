"""One kernel sums up to four long products, such as those of the gradient of an input that several layers share."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from bounds import calls_within_bound
from jax import lax, nn
from support import F32, assert_same, integers, normal, plan_of, spec, wide

import jax_cutlass as jc
from jax_cutlass.backends import heuristic, kernels
from jax_cutlass.lowering import kernel_call
from jax_cutlass.plan import Gpu
from jax_cutlass.runtime import compiler
from jax_cutlass.tuning import discovery
from jax_cutlass.variants.summed.variant import Summed

thorough = functools.partial(pytest.param, marks=pytest.mark.thorough)
dot = functools.partial(jnp.matmul, preferred_element_type=F32)

# Each has a config, the K of each product, whether the weights are transposed, and whether the sum is.
CASES = {
    "cooperative": ("cooperative_128x256_c1x1_m8", (200, 72, 136), True, False),
    "four": ("pingpong_128x128_c2x1_m8", (64, 136, 64, 200), False, False),
    "unaligned": ("pingpong_64x96_c1x2_m8", (100, 75, 90), True, False),
    "split_k": ("cooperative_128x64_c1x1_split7_m8", (136, 72, 128), False, False),  # Each step is a part.
    "stream_k": ("cooperative_128x128_c1x1_stream_m8", (520, 264, 264), True, False),
    "transposed_sum": ("pingpong_64x128_c2x1_m8", (200, 72, 136), False, True),
}


def total(name, lefts, rights, product=dot):
    *_, transposes_weights, transposes_sum = CASES[name]
    found = functools.reduce(
        lambda x, y: x + y, (product(x, w.T if transposes_weights else w) for x, w in zip(lefts, rights))
    )
    return found.T * 2 if transposes_sum else found


def shapes(name, m, n):
    _, terms, transposes_weights, _ = CASES[name]
    return [spec(m, k) for k in terms], [spec(n, k) if transposes_weights else spec(k, n) for k in terms]


@pytest.fixture(params=CASES)
def name(request, monkeypatch, always_merged):
    """The name of each case in turn, whose config the heuristic chooses for a sum."""
    config, choose = jc.Config.parse(f"hopper_{CASES[request.param][0]}"), heuristic.choose
    monkeypatch.setattr(heuristic, "choose", lambda x, gpu: config if x.demands.policies else choose(x, gpu))
    return request.param


def test_one_kernel_is_exact(name, on_kernels):
    m, n = (2600, 2824) if on_kernels and name != "split_k" else (136, 200)
    rng = np.random.default_rng(0)
    arrays = jax.tree.map(lambda x: integers(rng, *x.shape), shapes(name, m, n))
    with kernel_call.watching() as calls:
        result = jax.jit(jc.fuse(functools.partial(total, name)))(*arrays)
    (kernel,) = (call.kernel for call in calls)
    assert len(kernel.fused.variant.later) == len(CASES[name][1]) - 1
    assert kernel.config.name == f"hopper_{CASES[name][0]}" and kernel.layout.swapped == CASES[name][3]
    assert_same(result, total(name, *jax.tree.map(wide, arrays), np.matmul))


@pytest.mark.thorough
def test_its_loaders_need_no_local_memory(name):
    function = jc.fuse(functools.partial(total, name))
    (kernel,) = discovery.kernels_of(function, shapes(name, 2600, 2824), Gpu.typical(90))
    binary = compiler.build(kernels.emit(kernel))
    code = compiler.sass(binary)
    assert not binary.spilled_bytes and " STL" not in code and " LDL" not in code


def counts(function, *args):
    """Returns how many products each kernel of a sum has."""
    return [x.description.count(" @ ") for x in plan_of(function, *args) if " + " in x.description]


def projections(weights, x):
    q, k, v = (jnp.einsum("btd,dhw->bthw", x, w) for w in weights)
    return jnp.sum((jnp.sin(q) * jnp.tile(k * jnp.cos(v), (1, 1, 2, 1))).astype(jnp.promote_types(x.dtype, F32)))


def gate(weights, x):
    return jnp.sum(jnp.sin((nn.silu(x @ weights[0]) * (x @ weights[1])) @ weights[2]))


def gradient(loss, inside):
    return jax.grad(jc.fuse(loss), (0, 1)) if inside else jc.fuse(jax.grad(loss, (0, 1)))


@pytest.mark.parametrize("inside", [True, thorough(False)])
@pytest.mark.parametrize(
    ("loss", "weights", "count"),
    [(projections, [(64, 4, 16), (64, 2, 16), (64, 2, 16)], 3), thorough(gate, [(64, 200), (64, 200), (200, 64)], 2)],
)
def test_the_gradient_of_a_shared_input_is_one_sum(loss, weights, count, inside, emulated, always_merged):
    rng = np.random.default_rng(0)
    args = [normal(rng, *shape, scale=0.1) for shape in weights], normal(rng, 2, 24, 64)
    calls = calls_within_bound(jax.grad(loss, (0, 1)), gradient(loss, inside), *args)
    assert [len(x.spec.variant.later) + 1 for x in calls if isinstance(x.spec.variant, Summed)] == [count]


def test_the_estimate_merges_the_gradient_of_a_large_gate():
    weights = spec(1024, 3072), spec(1024, 3072), spec(3072, 1024)
    assert counts(gradient(gate, True), weights, spec(8, 1024, 1024)) == [2]


def test_six_products_take_two_kernels_and_each_is_counted_once(always_merged):
    function = jc.fuse(lambda xs, ws: functools.reduce(lax.add, map(jnp.matmul, xs, ws)))
    args = [spec(48, 128)] * 6, [spec(128, 64)] * 6
    assert counts(function, *args) == [4, 2]
    assert sum(each.flops for each in plan_of(function, *args)) == 6 * 2 * 48 * 128 * 64


# Each takes two inputs of 256 columns, and two weights of 64 columns.
APART = {
    "a scale": lambda x, y, v, w: x @ v + 2 * (y @ w),
    "weights that lie differently": lambda x, y, v, w: x @ v + y @ w.reshape(64, 256).T,
    "wide operands that would wait": lambda x, y, v, w: jnp.sin(x) @ v + jnp.sin(y) @ w,
    "wide operands that only a pass reads too": lambda x, y, v, w: (
        (a := jnp.sin(x)) @ v + (b := jnp.sin(y)) @ w,
        a.max() + b.max(),
    ),
    "wide parts that XLA would copy": lambda x, y, v, w: lax.add(
        *map(jnp.matmul, jnp.split(jnp.tile(x, (1, 2)).cumsum(1), 2, 1), (v, w))
    ),
    "a product that is returned too": lambda x, y, v, w: (z := x @ v, z + y @ w),
}


@pytest.mark.parametrize("form", APART)
def test_other_forms_stay_apart(form, always_merged):
    args = spec(48, 256), spec(48, 256), spec(256, 64), spec(256, 64)
    assert counts(jc.fuse(lambda x, y, v, w: x @ v + y @ w), *args) == [2]
    assert not counts(jc.fuse(APART[form]), *args)


def test_weights_that_must_be_converted_stay_apart(always_merged):
    function = jc.fuse(lambda x, y, v, w: x @ v.astype(x.dtype) + y @ w.astype(y.dtype))
    assert not counts(function, spec(512, 64), spec(512, 64), spec(64, 64, dtype=F32), spec(64, 64, dtype=F32))
