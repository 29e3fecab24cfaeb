"""A value has one definition under `fuse`, whoever reads it: so `h == h.max()` holds somewhere."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn
from support import BF16, F32, assert_close, normal, on_cpu, plan_of, wide

import jax_cutlass as jc

ROWS, D = 72, 64
ACTIVATIONS = {
    "gelu": nn.gelu,
    "softplus": lambda z: nn.softplus(z * 1.7),
    "clipped": lambda z: jnp.maximum(jnp.sin(z) * 1.3 + z, -5),
    "widened": lambda z: nn.silu(z.astype(F32) * 1.1),
}


def _kth(h, k=3):
    return lax.top_k(h, k)[0][:, -1:]


# Each gives a bool for each row, which is true in plain JAX. `h` is `f(z)`, and `later` is a product of it.
IDENTITIES = {
    "maximum": lambda f, z, h, later: (h == h.max(1, keepdims=True)).any(1),
    "top_k": lambda f, z, h, later: (h == _kth(h)).any(1),
    "sort": lambda f, z, h, later: (h == jnp.sort(h)[:, 5:6]).any(1),
    "gather": lambda f, z, h, later: (h == jnp.take_along_axis(h, later.argmax(1, keepdims=True), 1)).any(1),
    "cast": lambda f, z, h, later: (h.astype(F32) == _kth(h).astype(F32)).any(1),
    "quotient": lambda f, z, h, later: (h.astype(F32) - h.max(1, keepdims=True).astype(F32)).max(1) == 0,
    "written twice": lambda f, z, h, later: (f(z) == _kth(h)).any(1),
    "in a later kernel": lambda f, z, h, later: (h == lax.top_k(jnp.where(later < 1e9, h, 0), 1)[0]).any(1),
    "in a branch": lambda f, z, h, later: (h == lax.cond(later[0, 0] > 0, _kth, _kth, h)).any(1),
}


def arrays(dtype):
    rng = np.random.default_rng(0)
    return (
        normal(rng, D, D, dtype=dtype, scale=D**-0.5),
        normal(rng, D, D, dtype=dtype),
        normal(rng, ROWS, D, dtype=dtype),
    )


def sides_of_grad(loss, **options):
    return jc.fuse(jax.grad(loss, (0, 1), **options)), jax.grad(jc.fuse(loss), (0, 1), **options)


@pytest.mark.parametrize("identity", IDENTITIES)
def test_a_value_equals_itself_wherever_it_is_read(identity, on_kernels):
    def loss(w, u, x):
        total, held = 0, []
        for index, f in enumerate(ACTIVATIONS.values()):
            z = x @ (w + index / 64)
            h = f(z)
            later = h.astype(u.dtype) @ u
            held.append(IDENTITIES[identity](f, z, h, lax.stop_gradient(later)))
            total += jnp.sin(later).astype(F32).sum()
        return total, jnp.stack(held)

    args, step = arrays(BF16), jc.fuse(jax.grad(loss, (0, 1), has_aux=True))
    assert sum(each.path == "cutlass" for each in plan_of(step, *args)) >= len(ACTIVATIONS)
    np.testing.assert_array_equal(jax.jit(step)(*args)[1].mean(1), 1)


@pytest.mark.parametrize("side", [0, 1], ids=["fuse_of_grad", "grad_of_fuse"])
@pytest.mark.parametrize("dtype", [BF16, F32])
@pytest.mark.thorough
def test_the_gradient_of_a_maximum_finds_it(dtype, side, on_kernels):
    def loss(w, u, x):
        h = nn.gelu(x @ w)
        return h.max(0).astype(F32).sum() + (h @ u).astype(F32).mean()

    args = arrays(dtype)
    step = sides_of_grad(loss)[side]
    assert any(each.path == "cutlass" for each in plan_of(step, *args))
    # Two entries that are nearly equal may change places, which moves one column of the gradient.
    assert_close(jax.jit(step)(*args), on_cpu(jax.grad(loss, (0, 1)), *map(wide, args)), 0.25)


def test_a_returned_value_holds_its_returned_maximum(on_kernels):
    def layer(w, u, x):
        z = x @ w
        h = nn.gelu(z)
        return h, (h * 2).astype(F32).max(1), jnp.tanh(z).sum(1), h @ u

    h, largest, *_ = jax.jit(jc.fuse(layer))(*arrays(BF16))
    np.testing.assert_array_equal(wide(h).max(1) * 2, largest)


def test_a_value_that_is_stored_in_two_dtypes_is_one_value(on_kernels):
    def layer(w, u, x):
        z = x @ w
        h = jnp.sin(x @ u) * 3
        return z, z.astype(F32), h, h.astype(F32)

    z, wide_z, h, wide_h = jax.jit(jc.fuse(layer, implementation="cutlass"))(*arrays(BF16))
    np.testing.assert_array_equal(wide(z), wide_z)
    np.testing.assert_array_equal(wide(h), wide_h)


@pytest.mark.thorough
def test_a_guard_sees_the_value_that_it_guards(on_kernels):
    def layers(w, u, x):
        z, y, t, s = (x @ (w + index / 64) for index in range(4))
        return (
            jnp.where(z >= 1, jnp.sqrt(z - 1), 0),
            jnp.where(y * 2 >= 2, jnp.sqrt(y.astype(F32) - 1), 0),
            jnp.where(abs(t) <= 1, jnp.sqrt(1 - t * t), 0),
            s,
            s - 1,
        )

    w, u, x = arrays(BF16)
    *roots, s, shifted = jax.jit(jc.fuse(layers, implementation="cutlass"))(
        w, u, np.vstack([x, x * 0.9, x * 1.1]).astype(BF16)
    )
    assert all(np.isfinite(wide(root)).all() for root in roots)
    assert (s == 1).any() and not shifted[s == 1].any()


@pytest.mark.parametrize("implementation", ["auto", "cutlass"])
def test_a_layer_that_is_called_twice_gives_one_value(implementation, on_kernels):
    def twice(w, u, x):
        layer = lambda x: nn.relu(x.astype(BF16) @ w.astype(BF16) + 0.1) @ u.astype(BF16) + 0.3
        return jnp.sqrt(layer(x).max(1, keepdims=True) - layer(lax.stop_gradient(x)))

    distances = jax.jit(jc.fuse(twice, implementation=implementation))(*arrays(F32))
    np.testing.assert_array_equal(wide(distances).min(1), 0)


def test_the_cotangent_of_a_squared_error_stays_in_the_last_kernel(any_gain):
    def loss(w, u, x):
        return jnp.square(x + nn.gelu(x @ w) @ u - x[::-1]).mean()

    last = plan_of(jc.fuse(jax.value_and_grad(loss, (0, 1, 2))), *arrays(BF16))[1]
    assert last.description.split(" -> ")[1].count("[") > 1 and "mul" in str(last)


def test_an_activation_that_a_maximum_reads_too_stays_in_the_kernel(any_gain):
    def loss(w, u, x):
        h = nn.gelu(x @ w)
        return h.max(0).astype(F32).sum() + jnp.sin(h @ u).astype(F32).mean()

    assert "quick_falling" in str(plan_of(sides_of_grad(loss)[0], *arrays(BF16))[0])
