"""No entry point that traces a user's function damages an NNX object."""

import functools

import flax
import jax
import jax.numpy as jnp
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
    return [*(value for node in nodes for value in vars(node).values()), *jax.tree.leaves(objects)]


def assert_untouched(before, *objects):
    assert list(map(id, contents(*objects))) == list(map(id, before))


@pytest.mark.parametrize("tool", TOOLS)
def test_an_object_that_is_closed_over_stays_whole(tool, pretend_gpu):
    model, table = nnx.Sequential(nnx.Linear(8, 8, rngs=nnx.Rngs(0))), Table()
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
    before, cached = contents(model, optimizer, table), nnx.cached_partial(step, model, optimizer)
    for fn in (lambda x: step(model, optimizer, x), jax.jit(lambda x: table(x)), lambda x: cached(x)):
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
