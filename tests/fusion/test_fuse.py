"""`fuse` changes no result, wherever the products are."""

import functools
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn
from jax.experimental import io_callback
from support import BF16, F32, assert_close, normal, on_cpu, plan_of, spec, wide

import jax_cutlass as jc
from jax_cutlass.plan.maths import DTYPES

fuse = functools.partial(jc.fuse, implementation="cutlass")
D = 64


def arrays(*shapes, seed=0):
    rng = np.random.default_rng(seed)
    return [normal(rng, *shape, scale=D**-0.5 if shape[-2:] == (D, D) else 1) for shape in shapes]


def exact(function, *args):
    return on_cpu(function, *jax.tree.map(wide, args))


def layer(x, w):
    return x + nn.gelu(x @ w) @ w


def energy(function):
    return lambda *args: jnp.square(function(*args).astype(F32)).mean()


@jax.custom_jvp
def with_jvp(x, w):
    return jnp.tanh(x @ w)


@with_jvp.defjvp
def _(primals, tangents):
    (x, w), (dx, dw) = primals, tangents
    y = jnp.tanh(x @ w)
    return y, (dx @ w + x @ dw) * (1 - y * y) + 0.5 * y * dx  # not the true derivative, so that losing it shows


@jax.custom_vjp
def with_vjp(x, w):
    return jnp.tanh(x @ w)


with_vjp.defvjp(lambda x, w: (jnp.tanh(x @ w), (x, w)), lambda saved, g: (2 * g @ saved[1].T, jnp.sin(saved[0].T @ g)))


@jax.custom_jvp
def with_loop_in_jvp(x, w):
    return x * 2


@with_loop_in_jvp.defjvp
def _(primals, tangents):
    x, w = primals
    return x * 2, lax.scan(lambda dx, w: (dx @ w * jnp.tanh(x @ w), None), tangents[0], w[None])[0]


@jax.custom_vjp
def with_dot_only_backward(x, w):
    return x * 2


with_dot_only_backward.defvjp(lambda x, w: (x * 2, (x, w)), lambda saved, g: (g @ saved[1], saved[0].T @ g))

PLACES = {
    "jit": jax.jit(layer),
    "scan": lambda x, w: lax.scan(lambda x, w: (layer(x, w), None), x, jnp.stack([w, -w]))[0],
    "cond": lambda x, w: lax.cond(x[0, 0] > 9, lambda: x @ w, lambda: layer(x, w)),
    "checkpoint": jax.checkpoint(layer),
    "vmap": lambda x, w: jax.vmap(lambda row: row + w @ nn.silu(w @ row + 1))(x),
    "custom_jvp": with_jvp,
    "custom_vjp": with_vjp,
    "loop_in_jvp": lambda x, w: with_loop_in_jvp(x @ w, w),
    "only_backward": lambda x, w: with_dot_only_backward(x @ w, w),
}


def dots_left(function, *args):
    return jax.jit(function).lower(*args).as_text().count("dot_general")


@pytest.mark.parametrize("outside", [False, True], ids=["fuse_of_grad", "grad_of_fuse"])
@pytest.mark.parametrize("place", PLACES)
def test_inside_calls_and_on_either_side_of_grad(place, outside, on_kernels):
    args, step = arrays((72, D), (D, D)), functools.partial(jax.value_and_grad, argnums=(0, 1))
    loss = energy(PLACES[place])
    fused = step(fuse(loss)) if outside else fuse(step(loss))
    assert_close(jax.jit(fused)(*args), exact(step(loss), *args), 2e-2)
    assert not dots_left(fused, *args)


def test_a_backward_rule_may_look_at_its_values_outside_jit():
    clipped = jax.custom_vjp(lambda x: x)
    clipped.defvjp(lambda x: (x, None), lambda _, g: (g / 2 if g.max() > 1 else g,))
    assert jax.grad(jc.fuse(lambda x: 4 * clipped(x)))(1.0) == 2
    assert jax.grad(jax.grad(jc.fuse(lambda x: 2 * clipped(x) ** 2)))(1.0) == 2
    shared = jax.custom_vjp(lambda x: x)
    shared.defvjp(lambda x: (x, None), lambda _, g: (g / g[g != 0].size,))
    assert (jax.grad(jc.fuse(lambda x: shared(x).sum()))(jnp.ones(4)) == 0.25).all()


def test_inside_while(on_kernels):
    def looped(x, w):
        return lax.while_loop(
            lambda c: (c[0] < 3) & ((c[1] @ w).sum() < 1e9), lambda c: (c[0] + 1, layer(c[1], w)), (0, x)
        )[1]

    args = arrays((72, D), (D, D))
    assert_close(jax.jit(fuse(looped))(*args), exact(looped, *args), 2e-2)
    assert not dots_left(fuse(looped), *args)


def random_program(seed):
    """A graph of products and the work that models put between them, with much sharing."""

    def run(x, w, bias, scale):
        rng, values = np.random.default_rng(seed), [x]
        pick = lambda: values[-1 - min(rng.geometric(0.6) - 1, len(values) - 1)]
        weight = lambda: w[rng.integers(len(w))]

        def gate():
            h = pick()
            return nn.silu(h @ weight() + bias) * (h @ weight())

        moves = [
            *[lambda: pick() @ weight()] * 3,
            lambda: jnp.einsum("btk,nk->btn", pick(), weight()),
            lambda: jnp.einsum("nk,btk->nbt", weight(), pick()).transpose(1, 2, 0),
            gate,
            lambda: pick() + bias,
            lambda: pick() * scale,
            lambda: pick() * 0.5 + pick(),
            lambda: nn.gelu(pick()),
            lambda: nn.softplus(pick()),
            lambda: jnp.tanh(pick()) * pick(),
            lambda: nn.standardize(pick().astype(F32)).astype(x.dtype),
            lambda: pick() - pick().mean((0, 1)),
            lambda: jnp.flip(pick(), 1),
            lambda: lax.stop_gradient(pick()) + pick(),
        ]
        for _ in range(10):
            values.append(moves[rng.integers(len(moves))]())
        return values[-1] @ weight() + pick()

    return run


@pytest.mark.parametrize("seed", range(10))
def test_random_programs(seed, emulated):
    args = arrays((2, 12, D), (3, D, D), (D,), (2, 12, 1), seed=seed)
    loss, step = energy(random_program(seed)), functools.partial(jax.value_and_grad, argnums=(0, 1, 2, 3))
    wanted = exact(step(loss), *args)
    for fused in (fuse(step(loss)), step(fuse(loss))):
        assert_close(jax.jit(fused)(*args), wanted, 4e-2)


def test_higher_orders_and_batches(emulated):
    x, w = arrays((3, 16, D), (D, D))

    def curvature(function):
        gradient = jax.grad(energy(function), 1)
        return lambda x, w: jax.vmap(lambda x: jax.jvp(lambda w: gradient(x, w), (w,), (w,))[1])(x)

    wanted = exact(curvature(layer), x, w)
    for fused in (curvature(fuse(layer)), fuse(curvature(layer)), fuse(curvature(fuse(layer)))):
        assert_close(jax.jit(fused)(x, w), wanted, 3e-2)


def test_relu_keeps_its_derivative_at_zero(emulated):
    x, w = jnp.zeros((8, 8), BF16), jnp.ones((8, 8), BF16)
    assert not jax.grad(fuse(lambda x: (nn.relu(x @ w) @ w).sum()))(x).any()


def test_an_explicit_narrowing_cast_stays(on_kernels):
    x, w = np.ones((8, 2), BF16), np.array([[1] * 8, [2**-9] * 8], BF16)
    product = functools.partial(jnp.matmul, preferred_element_type=F32)
    cast = jax.jit(fuse(lambda x, w: (product(x, w).astype(BF16) - 1).astype(F32)))
    assert not cast(x, w).any()
    assert not jax.jit(fuse(lambda x, w: lax.reduce_precision(x @ w, 8, 7) - 1))(x, w).any()


@pytest.mark.parametrize("dtype", ["float32", "int32", "int8", "complex64", "bool", "float8_e4m3fn"])
def test_other_dtypes_keep_their_results(dtype):
    x = np.random.default_rng(0).integers(-2, 3, (8, 8)).astype(dtype)
    function = lambda x: (x @ x.T, jnp.matmul(x, x, preferred_element_type="complex64" if "x" in dtype else F32))
    for ours, plain in zip(jax.jit(jc.fuse(function))(x), jax.jit(function)(x)):
        np.testing.assert_array_equal(ours, plain, strict=True)
    if dtype not in DTYPES:
        assert all(dtype in operation.reason for operation in plan_of(jc.fuse(function), x))


def test_what_is_not_an_array_is_static():
    def function(inputs, mode, *, repeats):
        assert isinstance(repeats, int)
        y = inputs["x"]
        for _ in range(repeats):
            y = y @ inputs["w"] if mode == "right" else y
        return {"y": y, "mode": mode, "nothing": None, "count": repeats}

    x = jnp.ones((2, 2), BF16)
    result = jc.fuse(function)({"x": x, "w": x}, "right", repeats=3)
    assert (result["y"][0, 0], result["mode"], result["nothing"], result["count"]) == (8, "right", None, 3)


def test_effects_keep_their_order(emulated):
    seen = []

    def function(x, w):
        early, late = x @ w, (x + 1) @ w
        for name, value in (("late", late), ("early", early), ("first", x)):
            io_callback(lambda _, name=name: seen.append(name), None, value, ordered=True)
        total = jax.new_ref(nn.silu(late))
        total[...] += early
        return total[...] @ w

    args = arrays((8, D), (D, D))
    result = jax.block_until_ready(jax.jit(fuse(function))(*args))
    jax.effects_barrier()
    assert seen == ["late", "early", "first"]
    assert_close(result, exact(function, *args), 2e-2)


def test_empty_and_symbolic_shapes():
    assert jax.jit(fuse(layer))(*arrays((0, D), (D, D))).shape == (0, D)
    (rows,) = jax.export.symbolic_shape("rows")
    exported = jax.export.export(jax.jit(jc.fuse(layer)))(spec(rows, D), spec(D, D))
    args = arrays((5, D), (D, D))
    assert_close(exported.call(*args), exact(layer, *args), 2e-2)


def test_its_time_grows_linearly():
    def seconds(depth):
        step = jax.grad(energy(lambda x, ws: functools.reduce(layer, ws, x)), 1)
        args = spec(8, D), [spec(D, D)] * depth
        plain = jax.extend.core.jaxpr_as_fun(jax.make_jaxpr(step)(*args))
        start = time.process_time()
        jax.make_jaxpr(jc.fuse(plain))(args[0], *args[1])
        return time.process_time() - start

    seconds(4)
    assert seconds(320) < 25 * seconds(40)  # 8 if linear, and 64 if quadratic


def test_bad_arguments():
    with pytest.raises(TypeError, match="fn=3 is not callable"):
        jc.fuse(3)
    with pytest.raises(ValueError, match="implementation='fast' is not allowed"):
        jc.fuse(layer, implementation="fast")


def test_the_gradients_of_each_use_of_a_weight_sum_in_its_own_dtype(emulated):
    x = np.full((8, 8), 5000, np.float16)
    twice = lambda w: (x @ w.astype(x.dtype)).astype(F32).sum() + (-x @ w.astype(x.dtype)).astype(F32).sum() * -1
    gate = lambda w: (w.astype(x.dtype) @ x + w.astype(x.dtype) @ x.T).astype(F32).sum()
    for function in (twice, gate):
        assert (jax.grad(fuse(function))(np.zeros((8, 8), F32)) == 80000).all()


def test_a_test_of_a_value_sees_what_is_stored(on_kernels):
    large = np.full((D, D), 100, np.float16)
    guarded, finite = jax.jit(fuse(lambda x: (jnp.nan_to_num(x @ x), jnp.isfinite(x @ x))))(large)
    assert (guarded == 65504).all() and not finite.any()
    h, mask = jax.jit(fuse(lambda x, w: (h := nn.gelu(x @ w), h > 0.5)))(*arrays((512, D), (D, D)))
    np.testing.assert_array_equal(mask, h > 0.5)


SELF_COMPARING = {
    "softplus": lambda x, u, v: nn.softplus(40 * (x @ u) * (x @ v)) @ u,
    "maximum": lambda x, u, v: jnp.maximum(1.3 * (x @ u) * (x @ v), -99) @ u,
    "clip of a function": lambda x, u, v: jnp.clip(nn.silu(x @ u) * 1.7, -99, 99) @ v,
    "between two stages": lambda x, u, v: jnp.maximum(nn.silu(x @ u) * 1.7, lax.stop_gradient(-x @ v) - 99) @ v,
    "with a matrix": lambda x, u, v: jnp.maximum(nn.silu(x @ u) * 1.7, x - 99) @ v,
    "returned too": lambda x, u, v: (h := jnp.maximum(nn.gelu(x @ u) * 1.7, -99)) @ v + jnp.flip(h),
}


@pytest.mark.parametrize("name", SELF_COMPARING)
def test_derivatives_that_compare_an_argument_with_a_result(name, emulated):
    args, step = arrays((72, D), (D, D), (D, D)), functools.partial(jax.grad, argnums=(0, 1, 2))
    loss = energy(SELF_COMPARING[name])
    wanted = exact(step(loss), *args)
    for fused in (fuse(step(loss)), step(fuse(loss)), jc.fuse(step(loss)), step(jc.fuse(loss))):
        assert_close(jax.jit(fused)(*args), wanted, 3e-2)
