"""No entry point that traces a user's function damages an NNX object."""

import functools

import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jax_cutlass as jc

X = jnp.ones((8, 8))
TOOLS = {
    "compare": jc.compare,
    "explain": functools.partial(jc.explain, arch="sm90"),
    "autotune": functools.partial(jc.autotune, progress=False),
    "fuse": lambda fn, x: jc.fuse(fn)(x),
    "an epilogue": lambda fn, x: jc.gemm(x, x, epilogue=fn),
}


class Table(nnx.Module):
    """A module with a plain array and no `nnx.Variable`, in which Flax would leave a tracer without raising."""

    def __init__(self):
        self.rows = jnp.ones((8, 8))

    @nnx.jit
    def __call__(self, x):
        return x @ self.rows

    @nnx.jit
    def grow(self, x):
        self.rows = self.rows + x
        return x


class Double(nnx.Module):
    def __call__(self, x):
        return 2 * x


@nnx.jit
def step(model, optimizer, x):
    optimizer.update(model, nnx.grad(lambda model: model(x).sum())(model))
    return x


def contents(*objects):
    """Returns all that the objects hold, which is to be compared by identity."""
    nodes = [node for _, node in nnx.iter_graph(objects) if isinstance(node, nnx.Pytree)]
    return [*(vars(node)[name] for node in nodes for name in sorted(vars(node))), *jax.tree.leaves(objects)]


def assert_untouched(before, *objects):
    assert list(map(id, contents(*objects))) == list(map(id, before))


@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.thorough
def test_an_object_that_is_closed_over_stays_whole(tool, pretend_gpu):
    model, table = nnx.Sequential(nnx.Linear(8, 8, rngs=nnx.Rngs(0))), Table()
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
    before, cached = contents(model, optimizer, table), nnx.cached_partial(step, model, optimizer)
    for fn in (lambda x: step(model, optimizer, x), jax.jit(lambda x: table.grow(x)), lambda x: cached(x)):
        with pytest.raises(flax.errors.TraceContextError) as raised:
            TOOLS[tool](fn, X)
        assert sum("must be an argument" in note for note in raised.value.__notes__) == 1
        assert_untouched(before, model, optimizer, table)
    cached(X)
    step(model, optimizer, X)
    assert optimizer.step[...] == 2


@pytest.mark.parametrize("tool", ["explain", "autotune", "fuse", "an epilogue"])
@pytest.mark.parametrize("transform", [nnx.jit, nnx.remat])
def test_an_object_without_arrays_may_be_closed_over(tool, transform, pretend_gpu):
    model = nnx.Sequential(Double(), nnx.Dropout(0.5, deterministic=True))
    TOOLS[tool](lambda x: transform(lambda model, x: model(x))(model, x), X)
    assert (model(X) == 2).all()
    model.train()  # This raises if an object now belongs to the trace that has ended.


class Mixed(nnx.Module):
    """A module with a value of each kind that Flax passes through a transformation."""

    def __init__(self):
        self.linear, self.drop = nnx.Linear(8, 8, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(1))
        self.rows, self.other = jnp.arange(8.0), jnp.ones(8)
        self.host, self.count = nnx.data([np.arange(8.0)]), nnx.Variable(3)

    def __call__(self, x):
        return self.linear(x) * self.rows + self.host[0] + self.count.get_value()


def thorough(*cases):
    return [pytest.param(each, marks=pytest.mark.thorough) for each in cases]


@pytest.mark.parametrize("transform", [nnx.jit, *thorough(nnx.remat, lambda f: nnx.jit(nnx.remat(f)))])
@pytest.mark.parametrize("outer", [jax.jit, *thorough(lambda f: f, jax.grad)])
def test_an_object_that_is_only_read_may_be_closed_over(transform, outer):
    before, apply = contents(model := Mixed()), transform(lambda model, x: model(x))
    result = outer(jc.fuse(lambda x: apply(model, apply(model, x)).sum()))(X)
    assert_untouched(before, model)
    np.testing.assert_allclose(result, outer(lambda x: model(model(x)).sum())(X), rtol=1e-3)
    model.drop(X)  # This raises if a variable now belongs to the trace that has ended.


@pytest.mark.thorough
def test_an_object_that_is_being_differentiated_may_be_closed_over():
    apply, model = nnx.jit(lambda model, x: model(x).sum()), Mixed()
    ours = nnx.jit(nnx.grad(lambda model: jc.fuse(lambda x: apply(model, x))(X)))(model)
    np.testing.assert_allclose(ours["linear"]["kernel"][...], 8 * X * model.rows, rtol=1e-3)


CHANGES = {
    "an exchange": lambda model: vars(model).update(rows=model.other, other=model.rows),
    "one branch": lambda model: setattr(model, "rows", jax.lax.cond(True, jnp.sin, lambda x: x, model.rows)),
    "a number": lambda model: model.count.set_value(4),
    "random numbers": lambda model: model.drop(X),
}


@pytest.mark.parametrize("name", ["an exchange", "a number", *thorough("one branch", "random numbers")])
def test_no_change_to_an_object_that_is_closed_over_is_lost_in_silence(name):
    before = contents(model := Mixed())
    with pytest.raises(flax.errors.TraceContextError):
        jc.fuse(lambda: nnx.jit(CHANGES[name])(model))()
    assert_untouched(before, model)


def test_an_object_that_is_closed_over_gains_no_tracer():
    @nnx.jit
    def keep(model, x):
        model.last = nnx.Intermediate(x)

    before = contents(model := Double())
    with pytest.raises(flax.errors.TraceContextError):
        jc.fuse(lambda x: keep(model, x @ x))(X)
    assert_untouched(before, model)


@pytest.mark.parametrize("tool", ["explain", "autotune"])
def test_an_object_that_the_function_holds_is_copied(tool, pretend_gpu):
    before = contents(table := Table())
    for fn in (table, table.__call__, functools.partial(Table.__call__, table)):
        TOOLS[tool](fn, X)
        assert_untouched(before, table)
