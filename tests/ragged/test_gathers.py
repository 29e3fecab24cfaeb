"""Ragged products that gather their rows, and sums of two, against NumPy. Whole numbers make the results exact."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from groups import HAZARDS, SUMMED, rows_by_groups, sums_by_groups
from jax import lax
from support import BF16, F16, F32, assert_same, integers, plan_of, spec, wide, with_kernels

import jax_cutlass as jc
from jax_cutlass.plan import Gpu
from jax_cutlass.tuning import discovery
from jax_cutlass.variants.summed.ragged import SummedRagged
from soak.any_gain import any_group

TOKENS, ROWS = 175, 700
CONFIGS = [
    "hopper_cooperative_128x256_c2x1_m8",
    "hopper_cooperative_256x128_c1x2_m2",
    "hopper_pingpong_128x128_c2x2_n2",
    "hopper_cooperative_192x192_c1x1_m8",
    "hopper_pingpong_64x64_c1x1_s2_m8",
]
SIZES = np.int32([300, 0, 1, 127, 129, 143])
rng = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def at_any_size(sm90):
    with any_group():
        yield


def gathered(kernels):
    return [kernel.problem.demands.gathered for kernel in kernels]


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.thorough
def test_one_compiled_function_gathers_for_any_sizes(config, on_kernels):
    """The rows are those of A in a forward product and in one ragged sum, and those of B in the other."""

    @jc.fuse
    def products(x, w, y, indices, sizes):
        rows, ragged_sum = x[indices], functools.partial(jc.ragged_dot_general, config=config)
        forward = jc.ragged_dot(rows, w, sizes, config=config)
        return forward, ragged_sum(rows, y, sizes, SUMMED), ragged_sum(y, rows, sizes, SUMMED)

    x, w, y = integers(rng, TOKENS, 328), integers(rng, 6, 328, 200), integers(rng, ROWS, 200)
    indices, products = rng.integers(0, TOKENS, ROWS, np.int32), jax.jit(products)
    assert gathered(with_kernels(products, x, w, y, indices, SIZES)[1]) == ["m", "m", "n"]
    for sizes in map(np.int32, HAZARDS if on_kernels else HAZARDS[2:4]):
        wanted = rows_by_groups(x[indices], w, sizes), sums_by_groups(x[indices], y, sizes)
        for found, exact in zip(products(x, w, y, indices, sizes), (*wanted, wanted[1].mT)):
            assert_same(found, exact)


def both(take, x, w, y, indices, sizes):
    rows = take(x, indices)
    return lax.ragged_dot(rows, w, sizes), lax.ragged_dot_general(rows, y, sizes, SUMMED)


def checked(take, indices, width=72, dtype=BF16, x=None):
    """Checks a forward product and a ragged sum of the rows, and returns whether their kernels gathered those."""
    x = integers(rng, TOKENS, width, dtype=dtype) if x is None else x
    rows = jax.jit(take)(x, indices)
    w, y = integers(rng, 6, width, 40, dtype=rows.dtype), integers(rng, ROWS, 40, dtype=rows.dtype)
    results, kernels = with_kernels(jc.fuse(functools.partial(both, take)), x, w, y, indices, SIZES)
    assert_same(results[0], rows_by_groups(rows, w, SIZES))
    assert_same(results[1], sums_by_groups(rows, y, SIZES))
    assert gathered(kernels) in (["m", "m"], [None, None])
    return any(gathered(kernels))


@jax.custom_vjp
def sorted_rows(x, order):
    return x[order, ...]


sorted_rows.defvjp(
    lambda x, order: (sorted_rows(x, order), order), lambda order, g: (sorted_rows(g, order.argsort()), None)
)
WILD = np.int32([-(2**31), 2**31 - 1, -1, -TOKENS, -TOKENS - 1, TOKENS, *rng.integers(-300, 900, ROWS - 6)])
FORMS = {
    "an index": lambda x, indices: x[indices],
    "clipped": lambda x, indices: jnp.take(x, indices, axis=0, mode="clip"),
    "unsigned": lambda x, indices: x[indices.astype(jnp.uint32)],
    "narrow": lambda x, indices: x[:100][indices.astype(jnp.int8)],
    "repeated": lambda x, indices: jnp.repeat(x, 4, axis=0)[indices],
    "tiled": lambda x, indices: jnp.tile(x, (4, 1))[indices],
    "in runs": lambda x, indices: jnp.broadcast_to(x.reshape(7, 1, 25, -1), (7, 3, 25, 72)).reshape(-1, 72)[indices],
    "with a custom derivative": lambda x, indices: sorted_rows(jnp.repeat(x, 4, axis=0), indices),
    "filled, but known to be in range": lambda x, indices: jnp.take(x, indices.argsort() // 4, axis=0),
    "converted": lambda x, indices: (x.astype(F32) + 1)[indices].astype(F16),
}
LEFT_TO_XLA = {
    "filled with NaN": lambda x, indices: jnp.take(x, indices, axis=0),
    "filled with a number": lambda x, indices: x.at[indices].get(mode="fill", fill_value=2),
    "filled beyond the order's range": lambda x, indices: jnp.take(x, indices.argsort() // 3, axis=0, fill_value=1),
    "of columns": lambda x, indices: jnp.tile(x, (4, 1))[:, indices[:72]],
    "of a larger table": lambda x, indices: jnp.concatenate([x, -x] * 3)[indices],
    "in float32": lambda x, indices: x[indices].astype(F32),
}


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.thorough
def test_indices_that_repeat_or_are_out_of_range(name, on_kernels):
    assert checked(FORMS[name], WILD)


@pytest.mark.parametrize("name", LEFT_TO_XLA)
def test_other_gathers_stay_with_xla(name, emulated):
    assert not checked(LEFT_TO_XLA[name], WILD)


@pytest.mark.parametrize("width", [2, 67, 1001])
def test_rows_that_are_padded_first(width, on_kernels):
    assert checked(FORMS["an index"], WILD, width)


def test_a_nan_reaches_only_the_rows_and_the_groups_of_its_token(on_kernels):
    x, indices = integers(rng, TOKENS, 72), rng.integers(3, TOKENS, ROWS, np.int32)
    x[:3], indices[300] = np.nan, 1  # Token 0 stands in where a tile has no row.
    assert checked(FORMS["an index"], indices, x=x)


def test_rows_that_something_else_reads_are_written_once(emulated):
    def function(x, w, indices):
        rows = x[indices]
        return lax.ragged_dot(rows, w, SIZES), rows.max()

    _, kernels = with_kernels(jc.fuse(function), integers(rng, TOKENS, 72), integers(rng, 6, 72, 40), WILD)
    assert gathered(kernels) == [None]


@pytest.mark.parametrize("config", [None, "hopper_pingpong_64x128_c1x1_m8"])
def test_a_gate_with_a_bias_and_a_sum_of_each_row(config, on_kernels):
    def function(x, gate, up, bias, indices):
        epilogue = lambda g, u: (jnp.maximum(g, u), (g - u).sum(-1))
        options = {"bias": (bias, None), "epilogue": epilogue, "config": config, "preferred_element_type": F32}
        return jc.ragged_dot(x[indices], (gate, up), SIZES, **options)

    x, (gate, up), bias = integers(rng, TOKENS, 136), integers(rng, 2, 6, 136, 200), integers(rng, 6, 200)
    indices = rng.integers(0, TOKENS, ROWS, np.int32)
    (larger, sums), kernels = with_kernels(jc.fuse(function), x, gate, up, bias, indices)
    g, u = rows_by_groups(x[indices], gate, SIZES) + wide(bias).repeat(SIZES, 0), rows_by_groups(x[indices], up, SIZES)
    assert gathered(kernels) == ["m"]
    assert_same(larger, np.maximum(g, u))
    assert_same(sums, (g - u).sum(-1))


@pytest.mark.parametrize("config", [None, *CONFIGS[::2], "hopper_swapped_128x32_c1x1_m8"])
def test_one_kernel_sums_two_ragged_products(config, on_kernels):
    @jax.jit
    @jc.fuse
    def function(x, y, v, w, sizes):
        dot = functools.partial(jc.ragged_dot, config=config, preferred_element_type=F32)
        return jax.nn.relu(dot(x, v, sizes) + dot(y, w, sizes))

    (x, y), (v, w) = integers(rng, 2, ROWS, 136), integers(rng, 2, 6, 136, 328)
    (kernel,) = with_kernels(function, x, y, v, w, SIZES)[1]
    assert isinstance(kernel.fused.variant, SummedRagged) and kernel.problem.demands.work
    for sizes in map(np.int32, HAZARDS if on_kernels else HAZARDS[:1]):
        assert_same(
            function(x, y, v, w, sizes), np.maximum(rows_by_groups(x, v, sizes) + rows_by_groups(y, w, sizes), 0)
        )


@pytest.mark.parametrize("other", ["sizes", "reader"])
def test_products_that_differ_in_their_sizes_or_have_another_reader_stay_apart(other):
    def function(x, y, v, w, sizes):
        first = lax.ragged_dot(x, v, sizes)
        total = first + lax.ragged_dot(y, w, sizes[::-1] if other == "sizes" else sizes)
        return total, first if other == "reader" else None

    shapes = *[spec(ROWS, 64)] * 2, *[spec(6, 64, 128)] * 2, spec(6, dtype=jnp.int32)
    assert len(plan_of(jc.fuse(function), *shapes)) == 2


@pytest.mark.parametrize("arch, config", [("sm80", None), ("sm90", "hopper_swapped_128x32_c1x1_m8")])
def test_kernels_that_cannot_gather_get_the_rows_from_xla(arch, config):
    function = jc.fuse(
        lambda x, w, indices: jc.ragged_dot(x[indices], w, SIZES, config=config, implementation="cutlass")
    )
    (operation,) = jc.explain(function, spec(TOKENS, 72), spec(6, 72, 40), WILD, arch=arch).operations
    assert operation.path == "cutlass" and "gathered" not in str(operation)


@pytest.mark.thorough
def test_the_tuners_kernels_agree_with_its_reference(on_kernels):
    def function(x, v, w, y, indices):
        rows = x[indices]
        total = lax.ragged_dot(y, v.mT, SIZES) + lax.ragged_dot(y[::-1], w.mT, SIZES)
        return lax.ragged_dot(rows, w, SIZES), lax.ragged_dot_general(y, rows, SIZES, SUMMED), total

    shapes = spec(TOKENS, 72), *[spec(6, 72, 40)] * 2, spec(ROWS, 40), spec(ROWS, dtype=jnp.int32)
    tasks = discovery.tasks(discovery.Function(jc.fuse(function), shapes), Gpu.typical(90))
    assert sorted("gathered" in task.key or "k=40+40" in task.key for task in tasks) == [True] * 3
    for task in tasks:
        arrays = next(task.probes())
        (found,), ((wanted, _),) = jax.jit(task.on_kernel(task.shortlist()[0])[0])(*arrays), task.reference(*arrays)
        assert np.any(wide(wanted))
        assert_same(found, wanted)
        assert_same(jax.jit(task.in_xla)(*arrays)[0], wanted) if "+" not in task.key else None
