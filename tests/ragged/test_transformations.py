"""Ragged and grouped products under JAX's transformations and `fuse`, against plain JAX."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from groups import SUMMED, group_ids
from jax import lax, nn
from support import BF16, F32, assert_close, assert_same, integers, normal, on_cpu, plan_of, spec, wide

import jax_cutlass as jc

ragged_dot, general, grouped_gemm = (
    functools.partial(each, implementation="cutlass")
    for each in (jc.ragged_dot, jc.ragged_dot_general, jc.grouped_gemm)
)
rng = np.random.default_rng(0)
SIZES = np.int32([30, 0, 70, 11])
X, W, BIAS, SHARES = normal(rng, 120, 64), normal(rng, 4, 64, 80, scale=0.1), normal(rng, 4, 80), normal(rng, 120, 1)


def mask(sizes, rows):
    ends = jnp.cumsum(sizes)
    return ((jnp.arange(rows)[:, None] < ends) & (jnp.arange(rows)[:, None] >= ends - sizes)).astype(F32)


def plain(x, w, sizes, bias=None):
    """In float32, with no ragged operation."""
    x, w, member = x.astype(F32), w.astype(F32), mask(sizes, len(x))
    return jnp.einsum("mk,gkn,mg->mn", x, w, member) + (0 if bias is None else member @ bias.astype(F32))


def loss(function):
    return lambda *args: sum((1 + jnp.sin(x.astype(F32))).sum() for x in jax.tree.leaves(function(*args)))


def swiglu(gate, up):
    return nn.silu(gate) * up


# Of x, w, a bias, a share for each row, and the sizes.
LAYERS = {
    "bare": (lambda x, w, b, s, z: ragged_dot(x, w, z), lambda x, w, b, s, z: plain(x, w, z)),
    "bias": (
        lambda x, w, b, s, z: ragged_dot(x, w, z, bias=b, activation="gelu", epilogue=lambda y: y * s),
        lambda x, w, b, s, z: nn.gelu(plain(x, w, z, b)) * s,
    ),
    "halves": (
        lambda x, w, b, s, z: ragged_dot(x, w, z, bias=b, split="halves", epilogue=swiglu),
        lambda x, w, b, s, z: swiglu(*jnp.split(plain(x, w, z, b), 2, -1)),
    ),
    "pair": (
        lambda x, w, b, s, z: ragged_dot(x, (w, w[::-1]), z, bias=(None, b), epilogue=swiglu),
        lambda x, w, b, s, z: swiglu(plain(x, w, z), plain(x, w[::-1], z, b)),
    ),
    "sum": (
        lambda x, w, b, s, z: general(x, s * x[:, :40], z, SUMMED, epilogue=lambda y: y / 16),
        lambda x, w, b, s, z: jnp.einsum("mk,mn,mg->gkn", x, s * x[:, :40], mask(z, len(x))) / 16,
    ),
}
ARGS = X, W, BIAS, SHARES, SIZES


def check(transform, name, *args, tolerance=0.02):
    ours, theirs = (transform(each) for each in LAYERS[name])
    floats = [each if each.dtype == np.int32 else wide(each) for each in args]
    assert_close(jax.jit(ours)(*args), on_cpu(theirs, *floats), tolerance)
    return plan_of(ours, *args)


@pytest.mark.parametrize("name", LAYERS)
def test_gradients_run_on_kernels_with_no_copy(name, on_kernels):
    plan = check(lambda f: jax.value_and_grad(loss(f), range(4)), name, *ARGS)
    copies = [
        copy for each in plan for copy in each.copies if "bfloat16[120] is padded" not in copy
    ]  # ones, for a bias
    assert len(plan) >= 3 and {each.path for each in plan} == {"cutlass"} and not copies and not plan[0].unfused


@pytest.mark.parametrize("name", ["bias", "sum"])
def test_jvp_and_second_derivatives(name, on_kernels):
    check(lambda f: lambda *a: jax.jvp(lambda *b: f(*b, a[4]), a[:4], a[:4]), name, *ARGS)
    check(lambda f: jax.grad(loss(jax.grad(lambda *a: loss(f)(*a) / 8, (0, 1))), (0, 3)), name, *ARGS, tolerance=0.05)


@pytest.mark.parametrize("name", ["bias", "sum"])
@pytest.mark.parametrize(
    "axes",
    [
        (0, None, None, 0, 0),
        (None, None, None, None, 1),
        (1, None, None, None, None),
        (None, 1, 2, None, None),
        (0,) * 5,
    ],
    ids=str,
)
@pytest.mark.thorough
def test_vmap_inside_and_outside_grad(name, axes, on_kernels):
    batches = [[x, np.roll(x, 1, 0), x[::-1]] for x in ARGS]
    args = [x[0] if axis is None else np.stack(x, axis) for x, axis in zip(batches, axes)]
    check(lambda f: jax.vmap(jax.value_and_grad(loss(f), range(4)), axes), name, *args)
    check(lambda f: jax.grad(loss(jax.vmap(f, axes)), range(4)), name, *args)


def test_unused_rows_put_no_nan_in_any_gradient(on_kernels):
    unused = (group_ids(SIZES, 120) == 4)[:, None]
    x, cotangent = (np.where(unused, np.nan, each).astype(BF16) for each in (X, np.ones((120, 80))))
    y, pull_back = jax.vjp(lambda x, w, b: ragged_dot(x, w, SIZES, bias=b, activation="silu"), x, W, BIAS)
    dx, dw, db = pull_back(cotangent)
    assert all(np.isfinite(wide(each)).all() for each in (y, dx, dw, db))
    assert not any(wide(each).any() for each in (y[111:], dx[111:], dw[1], db[1]))


def test_a_float32_result_has_its_gradients_on_kernels_too(on_kernels):
    function = jax.grad(loss(lambda x, w: ragged_dot(x, w, SIZES, preferred_element_type=F32)), (0, 1))
    assert_close(jax.jit(function)(X, W), on_cpu(jax.grad(loss(lambda x, w: plain(x, w, SIZES)), (0, 1)), X, W), 0.01)
    plan = plan_of(function, X, W)
    assert [each.path for each in plan] == ["cutlass"] * 3
    assert [sum("is converted to float32" in line for line in each.copies) for each in plan] == [0, 1, 1]


def test_symbolic_rows_export_through_the_reference():
    (rows,) = jax.export.symbolic_shape("rows")
    layer = lambda x: jc.ragged_dot(x, W, SIZES, bias=BIAS)
    assert_close(jax.export.export(jax.jit(layer))(spec(rows, X.shape[1])).call(X), layer(X), 0.01)


def test_no_rank_is_promoted():
    layer = lambda x, sizes: jc.ragged_dot(x, W, sizes, bias=BIAS, group_offset=0)
    with jax.numpy_rank_promotion("raise"):
        found = jax.vmap(layer)(X[None], SIZES[None])
    assert_close(found[0], layer(X, SIZES), 0.01)


def test_a_member_whose_result_is_unused_is_not_computed(emulated):
    first = jax.jit(lambda x, w: grouped_gemm([(x, w[0]), (x[:8], w[1])])[1])
    assert_close(first(X, W), wide(X[:8]) @ wide(W[1]), 0.01)
    assert [len(each.members) for each in emulated] == [1]


@pytest.mark.parametrize("policy, products", [(None, 4), (jax.checkpoint_policies.dots_saveable, 3)])
def test_remat(policy, products, emulated):
    plan = check(lambda f: jax.value_and_grad(loss(jax.checkpoint(f, policy=policy)), (0, 1)), "halves", *ARGS)
    assert len(plan) == products
    layer = jax.checkpoint(lambda x, w: jnp.sin(grouped_gemm([(x, w[0]), (x[:7], w[1])])[0]), policy=policy)
    assert len(plan_of(jax.value_and_grad(loss(layer), (0, 1)), X, W)) == products


def numbers(summed, batch, ragged, group=None):
    return lax.RaggedDotDimensionNumbers((summed, batch), [ragged], [] if group is None else [group])


NONE = ((), ())


@pytest.mark.parametrize(
    "lhs, rhs, sizes, dimensions",
    [
        ((24, 40), (16, 24, 3), (3,), numbers(((0,), (1,)), NONE, 1, 2)),
        ((2, 40, 24), (2, 3, 24, 16), (2, 3), numbers(((2,), (2,)), ((0,), (0,)), 1, 1)),
        ((2, 5, 40, 24), (3, 2, 16, 24), (2, 5, 3), numbers(((3,), (3,)), ((0,), (1,)), 2, 0)),
        ((5, 40, 2, 4, 8), (4, 3, 8, 2, 8), (3,), numbers(((3, 4), (0, 2)), NONE, 1, 1)),
        ((1, 24), (1, 24, 16), (1,), numbers(((1,), (1,)), NONE, 0, 0)),
        ((24, 40), (40, 16), (3,), numbers(((1,), (0,)), NONE, 1)),
        ((2, 24, 5, 40), (2, 5, 40, 16), (2, 5, 3), numbers(((2, 3), (1, 2)), ((0,), (0,)), 3)),
        ((40, 5, 24), (5, 16, 40), (3,), numbers(((0, 1), (2, 0)), NONE, 0)),
        ((1, 24), (1, 16), (1,), numbers(((0,), (0,)), NONE, 0)),
        ((6, 8, 24), (6, 24, 16), (3,), numbers(((2,), (1,)), ((0,), (0,)), 0)),
    ],
)
def test_dimension_numbers_mean_what_they_do_in_jax(lhs, rhs, sizes, dimensions, on_kernels):
    rng = np.random.default_rng(0)
    args = integers(rng, *lhs, dtype=F32), integers(rng, *rhs, dtype=F32), rng.integers(1, 18, sizes, np.int16)
    wanted = on_cpu(lambda *args: lax.ragged_dot_general(*args, dimensions), *args)
    for implementation in ("cutlass", "xla"):
        ours = lambda x, y: jc.ragged_dot_general(x, y, args[2], dimensions, implementation=implementation)  # noqa: B023
        result, pull_back = jax.vjp(jax.jit(ours), *(each.astype(BF16) for each in args[:2]))
        assert_same(result, wanted)
        # Each gradient is that of a function which is linear in its argument.
        cotangent = np.sign(wanted)
        for gradient, argument in zip(pull_back(cotangent.astype(BF16)), args):
            assert np.vdot(wide(gradient), argument) == pytest.approx(np.vdot(wanted, cotangent), rel=0.005)


@pytest.mark.parametrize("offset", [0, 1, 3, 9])
def test_a_group_offset(offset, on_kernels):
    w, bias = (np.concatenate([np.zeros_like(x, shape=(offset, *x.shape[1:])), x[:2], 0 * x])[:4] for x in (W, BIAS))
    ours = lambda x, w, b: ragged_dot(x, w, SIZES, group_offset=np.int32([offset]), bias=b)
    (value, (dx, dw, db)) = jax.jit(jax.value_and_grad(loss(ours), (0, 1, 2)))(X, W[:2], BIAS[:2])
    wanted, gradients = on_cpu(jax.value_and_grad(loss(lambda x, w, b: plain(x, w, SIZES, b)), (0, 1, 2)), X, w, bias)
    own = [np.concatenate([each[offset:], 0 * each])[:2] for each in gradients[1:]]
    assert_close((value, dx, dw, db), (wanted, gradients[0], *own), 0.02)


@pytest.mark.parametrize("order", ["around grad", "inside grad"])
def test_fuse_rewrites_ragged_dots_and_their_gradients(order, on_kernels):
    def layer(x, w, sizes):
        hidden = swiglu(lax.ragged_dot(x, w, sizes), lax.ragged_dot(x, w[::-1], sizes)) * SHARES.astype(x.dtype)
        return lax.ragged_dot(hidden, w.mT, sizes)

    for fuse in (jc.fuse, functools.partial(jc.fuse, implementation="cutlass")):
        step = fuse(jax.grad(loss(layer), (0, 1))) if order == "around grad" else jax.grad(loss(fuse(layer)), (0, 1))
        plan = plan_of(step, X, W, SIZES)
        assert [each.path for each in plan] == ["cutlass"] * 8 and not any(each.copies for each in plan)
    wanted = on_cpu(jax.grad(loss(layer), (0, 1)), wide(X), wide(W), SIZES)
    assert_close(jax.jit(step)(X, W, SIZES), wanted, 0.02)


@pytest.mark.parametrize("wider", ["x", "w"])
def test_fuse_keeps_the_epilogue_of_a_ragged_dot_of_two_dtypes(wider, on_kernels):
    layer = lambda x, w, sizes: jax.nn.gelu(lax.ragged_dot(x, w, sizes, precision="highest"))
    x, w = (X.astype(np.float32), W) if wider == "x" else (X, W.astype(np.float32))
    (planned,) = plan_of(jc.fuse(layer), x, w, SIZES)
    assert planned.path == "cutlass" and re.search("fused: .*tanh", str(planned))
    both = lambda *args: (layer(*args), jax.grad(loss(layer), (0, 1))(*args))
    assert_close(jax.jit(jc.fuse(both))(x, w, SIZES), on_cpu(both, wide(x), wide(w), SIZES), 0.02)


@pytest.mark.parametrize("flips", [{}, {"trans_a": True}, {"trans_b": True}], ids=str)
def test_grouped_products_under_transformations(flips, on_kernels):
    rng, shapes = np.random.default_rng(0), [(40, 24, 16), (8, 72, 136), (3, 5, 7)]
    pairs = [(normal(rng, m, k), normal(rng, k, n, scale=0.1)) for m, k, n in shapes]
    ours = lambda pairs: grouped_gemm(
        [(a.T if "trans_a" in flips else a, b.T if "trans_b" in flips else b) for a, b in pairs], **flips
    )
    theirs = lambda pairs: [a.astype(F32) @ b.astype(F32) for a, b in pairs]
    for transform in (
        lambda f: jax.value_and_grad(loss(f)),
        lambda f: lambda p: jax.jvp(f, (p,), (p,)),
        lambda f: lambda p: jax.grad(lambda a: loss(f)([p[0], (a, p[1][1]), p[2]]))(p[1][0]),
        lambda f: lambda p: jax.vmap(lambda a: f([(a, p[0][1]), p[1]]))(jnp.stack([p[0][0], -p[0][0]])),
    ):
        assert_close(jax.jit(transform(ours))(pairs), on_cpu(transform(theirs), pairs), 0.02)
    assert [each.details[0][:24] for each in plan_of(jax.grad(loss(ours)), pairs)] == ["3 products in one launch"] * 3


@pytest.mark.parametrize("rows, k, n, groups", [(0, 8, 8, 2), (8, 0, 8, 2), (8, 8, 0, 2), (8, 8, 8, 0)])
def test_an_extent_of_zero(rows, k, n, groups, emulated):
    x, w, sizes = jnp.ones((rows, k), BF16), jnp.ones((groups, k, n), BF16), jnp.full(groups, 3)
    y, pull_back = jax.vjp(lambda x, w: ragged_dot(x, w, sizes, epilogue=lambda acc: acc + 1), x, w)
    assert_same(y, np.ones((rows, n)))
    assert [each.shape for each in pull_back(y)] == [x.shape, w.shape] and not emulated


def test_the_workspace_does_not_grow_with_rows_times_groups():
    def workspace(rows, groups):
        function = functools.partial(jc.ragged_dot, config="hopper_cooperative_128x256_c1x1_m8")
        (operation,) = plan_of(function, spec(rows, 512), spec(groups, 512, 512), spec(groups, dtype=jnp.int32))
        return int(next(line for line in operation.details if "workspace" in line).split()[-2])

    assert workspace(2**20, 1024) < workspace(2**20, 1) + workspace(1024, 1024) < 2**20


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: jc.ragged_dot(X[0], W, SIZES), ValueError, r"lhs has shape \(64,\), and must be \[m, k\]"),
        (lambda: jc.ragged_dot(X, W.mT, SIZES), ValueError, "k must be the same"),
        (lambda: jc.ragged_dot(X, W, SIZES[1:]), ValueError, r"group_sizes has shape \(3,\).*one size for each group"),
        (lambda: jc.ragged_dot(X, W, SIZES / 2), TypeError, "group_sizes has dtype float32, and must hold integers"),
        (lambda: jc.ragged_dot(X, W, SIZES, bias=X), ValueError, r"bias has shape .*\[groups, n\], which is \(4, 80\)"),
        (lambda: jc.ragged_dot(X, W, SIZES, group_offset=SIZES), ValueError, "group_offset has shape"),
        (lambda: jc.ragged_dot_general(X, X, SIZES, ((0,), (0,))), TypeError, "RaggedDotDimensionNumbers"),
        (lambda: jc.grouped_gemm(X), TypeError, "use a list of pairs"),
        (lambda: jc.grouped_gemm([X]), TypeError, r"pairs\[0\] has shape \(120, 64\), and must be a pair"),
        (lambda: jc.grouped_gemm([(X, W)]), ValueError, r"pairs\[0\]\[1\] has shape .* must be a matrix"),
        (lambda: jc.grouped_gemm([(X, W[0]), (X, X)]), ValueError, r"pairs\[1\] .* 64 and 120, and must be equal"),
        (lambda: plan_of(lambda: jc.ragged_dot(X, W, SIZES, config=jc.Config(split_k=2))), ValueError, "divides K"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
