"""Under each of JAX's transformations, gemm agrees with the same formula in plain JAX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import BF16, F32, assert_close, normal

import jax_cutlass as jc

FORMS = {
    "plain": (lambda a, b, c, s, **kw: jc.gemm(a, b, **kw), lambda a, b, c, s: a @ b),
    "scaled": (
        lambda a, b, c, s, **kw: jc.gemm(a, b, c, alpha=s, beta=1 - s, **kw),
        lambda a, b, c, s: s * (a @ b) + (1 - s) * c,
    ),
}
ALL = (0, 1, 2, 3)


def loss(f):
    return lambda *args: jnp.square(f(*args).astype(F32)).sum()


def stacked(args, axes):
    return [x if axis is None else jnp.stack([x, -x, x / 2], axis) for x, axis in zip(args, axes)]


def mapped(*axes):
    return lambda f, *args: jax.vmap(f, axes)(*stacked(args, axes))


def scanned(f, a, b, c, s):
    def layers(a, weights):
        return jax.lax.scan(lambda x, w: (f(x, w, c, s) / 4, None), a, weights)[0]

    return jax.grad(loss(layers), (0, 1))(a, jnp.stack([b, -b, b.T]))


TRANSFORMATIONS = {
    "jvp": lambda f, *args: jax.jvp(f, args, args),
    "grad": lambda f, *args: jax.grad(loss(f), ALL)(*args),
    "grad of one operand": lambda f, *args: jax.grad(loss(f), 1)(*args),
    "grad of grad": lambda f, *args: jax.grad(loss(jax.grad(loss(f))), ALL)(*args),
    "jvp of grad": lambda f, *args: jax.jvp(jax.grad(loss(f), ALL), args, args),
    "jacfwd": lambda f, *args: jax.jacfwd(f, 1)(*args),
    "jacrev": lambda f, *args: jax.jacrev(f, 0)(*args),
    "linear_transpose": lambda f, a, b, c, s: jax.linear_transpose(lambda a, c: f(a, b, c, s), a, c)(c),
    "vmap rows": mapped(0, None, None, None),
    "vmap weights": mapped(None, 0, None, None),
    "vmap inner axes": mapped(1, 2, 1, 0),
    "vmap all": mapped(0, 0, 0, 0),
    "vmap c": mapped(None, None, 0, None),
    "vmap of grad": lambda f, *args: mapped(0, None, 0, None)(jax.grad(loss(f), ALL), *args),
    "grad of vmap": lambda f, *args: jax.grad(loss(functools.partial(mapped(2, None, None, 0), f)), ALL)(*args),
    "scan": scanned,
    "checkpoint": lambda f, *args: jax.grad(loss(jax.checkpoint(f)), ALL)(*args),
    "cond": lambda f, *args: jax.grad(loss(lambda *x: jax.lax.cond(x[3] > 0, f, lambda *y: y[2], *x)), ALL)(*args),
}


def operands(dtype, scale=0.25):
    rng = np.random.default_rng(0)
    arrays = (normal(rng, 16, 8), normal(rng, 8, 8), normal(rng, 16, 8))
    return (*(jnp.asarray(x, dtype) for x in arrays), jnp.asarray(scale, F32))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_the_reference(name, form):
    ours, plain = (functools.partial(TRANSFORMATIONS[name], f) for f in FORMS[form])
    assert_close(ours(*operands(F32)), plain(*operands(F32)), 1e-5)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_kernels(name, form, emulated):
    ours = functools.partial(TRANSFORMATIONS[name], functools.partial(FORMS[form][0], implementation="cutlass"))
    exact = jax.jit(functools.partial(TRANSFORMATIONS[name], FORMS[form][1]))(*operands(F32))
    assert_close(jax.jit(ours)(*operands(BF16)), exact, 3e-2)
    assert {op.path for op in jc.explain(ours, *operands(BF16), arch="sm90").operations} == {"cutlass"}


@pytest.mark.parametrize("trans_b", [False, True])
def test_the_cpu_runs_a_scaled_gradient_that_sums_over_two_axes(trans_b):
    x, w = jnp.ones((2, 36, 16), BF16), jnp.ones((32, 16) if trans_b else (16, 32), BF16)
    gradient = jax.jit(jax.grad(lambda w: jc.gemm(x, w, trans_b=trans_b, alpha=0.5).astype(F32).sum()))(w)
    assert (gradient == 36).all()


def test_the_gradient_of_a_traced_beta_at_zero():
    ours, plain = (jax.grad(loss(f), 3)(*operands(F32, scale=1.0)) for f in FORMS["scaled"])
    assert_close(ours, plain, 1e-5)


@pytest.mark.parametrize("form", FORMS)
def test_inside_shard_map(form, emulated):
    mesh = jax.make_mesh((2, 2), ("rows", "columns"), (AxisType.Auto,) * 2, devices=jax.devices("cpu")[:4])
    specs = (P("rows"), P(None, "columns"), P("rows", "columns"), P())
    ours, plain = functools.partial(FORMS[form][0], implementation="cutlass"), FORMS[form][1]
    sharded = jax.shard_map(ours, mesh=mesh, in_specs=specs, out_specs=specs[2], check_vma=True)
    found = jax.jit(jax.value_and_grad(loss(sharded), ALL))(*operands(BF16))
    assert_close(found, jax.value_and_grad(loss(plain), ALL)(*operands(F32)), 3e-2)
    assert {kernel.problem.m * kernel.problem.n * kernel.problem.k for kernel in emulated} == {8 * 4 * 8}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_operands_keep_the_sharding_of_matmul(form, axis_type):
    mesh = jax.make_mesh((2, 2), ("rows", "columns"), (axis_type,) * 2, devices=jax.devices("cpu")[:4])
    specs = (P("rows"), P(None, "columns"), P("rows", "columns"), P())
    with jax.set_mesh(mesh):
        args = [jax.device_put(x, NamedSharding(mesh, spec)) for x, spec in zip(operands(F32), specs)]
        ours, plain = (jax.jit(lambda *x, f=f: (f(*x), jax.grad(loss(f), ALL)(*x)))(*args) for f in FORMS[form])
    assert_close(ours, plain, 1e-5)
    assert ours[0].sharding.is_equivalent_to(plain[0].sharding, 2)
