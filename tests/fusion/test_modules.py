"""`fuse` on the modules of Flax and Equinox."""

import functools

import equinox as eqx
import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from support import BF16, F32, assert_close, normal, plan_of

import jax_cutlass as jc

forced = functools.partial(jc.fuse, implementation="cutlass")
X = normal(np.random.default_rng(0), 32, 16)


class Stateful(nnx.Module):
    def __init__(self, rngs):
        self.up = nnx.Linear(16, 64, use_bias=False, dtype=BF16, rngs=rngs)
        self.norm, self.drop = nnx.BatchNorm(64, dtype=BF16, rngs=rngs), nnx.Dropout(0.25, rngs=rngs)
        self.down = nnx.Linear(64, 16, dtype=BF16, rngs=rngs)

    def __call__(self, x):
        return x + self.down(self.drop(nnx.gelu(self.norm(self.up(x)))))


def numbers(*objects):
    return [x for x in jax.tree.leaves(nnx.state(objects)) if not jnp.issubdtype(x.dtype, jax.dtypes.prng_key)]


def loss(model, x):
    return jnp.square(model(x).astype(F32)).mean()


def step(model, optimizer, x, loss=loss):
    value, gradients = nnx.value_and_grad(loss)(model, x)
    optimizer.update(model, gradients)
    return value


STEPS = {
    "around the step": nnx.jit(jc.fuse(step)),
    "around jit": jc.fuse(nnx.jit(step)),
    "inside grad": nnx.jit(functools.partial(step, loss=jc.fuse(loss))),
    "the module": nnx.jit(functools.partial(step, loss=lambda model, x: loss(jc.fuse(model), x))),
    "its method": nnx.jit(functools.partial(step, loss=lambda model, x: loss(jc.fuse(model.__call__), x))),
    "by keyword": nnx.jit(
        lambda model, optimizer, x: jc.fuse(functools.partial(step, model))(x=x, optimizer=optimizer)
    ),
}


@pytest.mark.parametrize("name", STEPS)
def test_three_steps_drop_no_update(name, emulated):
    def train(step):
        model = Stateful(nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, optax.sgd(0.1, momentum=0.9), wrt=nnx.Param)
        losses = [step(model, optimizer, X) for _ in range(3)]
        assert optimizer.step[...] == 3 and model.drop.rngs.count[...] == 3 and model.norm.mean[...].any()
        return losses, numbers(model, optimizer)

    assert_close(train(STEPS[name]), train(nnx.jit(step)), 3e-2)
    assert emulated


@pytest.mark.parametrize(
    "inner", [step, nnx.jit(step), functools.partial(nnx.jit(step, static_argnames="loss"), loss=loss)]
)
@pytest.mark.thorough
def test_jax_jit_never_stops_a_step_from_training_in_silence(inner):
    model = Stateful(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
    with pytest.raises(TypeError, match=r"fn=step updates down.bias of an NNX argument.*use nnx.jit"):
        jax.jit(jc.fuse(inner))(model, optimizer, X)
    assert jax.eval_shape(jc.fuse(inner), model, optimizer, X).shape == ()


@pytest.mark.parametrize("inner", [lambda f: f, nnx.jit], ids=["plain", "nnx.jit"])
@pytest.mark.thorough
def test_jax_jit_is_allowed_where_no_update_is_lost(inner):
    def returning(model, optimizer):
        step(model, optimizer, X)
        return model, optimizer

    model = nnx.Linear(16, 4, rngs=nnx.Rngs(0))
    assert_close(jax.jit(jc.fuse(inner(loss)))(model, X), loss(model, X), 1e-5)
    trained, _ = jax.jit(jc.fuse(inner(returning)))(model, nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param))
    assert loss(trained, X) < loss(model, X)


FORWARD = {
    "remat": nnx.remat(lambda model, optimizer: model(X)),
    "nested jits": nnx.jit(lambda *objects: nnx.jit(lambda model, optimizer: model(X))(*objects)),
    "a loop": lambda *objects: nnx.fori_loop(0, 2, lambda _, c: (*c[:2], c[0](c[2])), (*objects, X.astype(F32)))[2],
}


@pytest.mark.parametrize("name", FORWARD)
@pytest.mark.parametrize("wrap", [lambda layer, rngs: layer, nnx.WeightNorm], ids=["Linear", "WeightNorm"])
def test_jax_jit_is_allowed_around_any_forward_pass(name, wrap):
    model = wrap(nnx.Linear(16, 16, rngs=nnx.Rngs(0)), rngs=nnx.Rngs(0))
    objects = model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
    assert_close(jax.jit(jc.fuse(FORWARD[name]))(*objects), jax.jit(FORWARD[name])(*objects), 1e-5)


def test_jax_jit_is_allowed_around_a_step_that_returns_the_state_of_its_model():
    model = nnx.Linear(16, 4, rngs=nnx.Rngs(0))
    returning = nnx.jit(lambda model, optimizer: (step(model, optimizer, X), nnx.state(model)))
    _, state = jax.jit(jc.fuse(returning))(model, nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param))
    assert state["bias"][...].any()


def test_jax_jit_does_not_drop_the_steps_of_a_loop_in_silence():
    def steps(*objects):
        nnx.fori_loop(0, 2, lambda _, objects: (step(*objects, X), objects)[1], objects)

    model = nnx.Linear(16, 4, rngs=nnx.Rngs(0))
    with pytest.raises(TypeError, match="fn=steps updates bias"):
        jax.jit(jc.fuse(nnx.jit(steps)))(model, nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param))


def test_new_variables_and_shared_modules_survive():
    def function(first, second):
        assert first is second
        first.seen = nnx.Intermediate(first(X))
        return first

    layer = nnx.Linear(16, 4, rngs=nnx.Rngs(0))
    assert jc.fuse(function)(layer, layer) is layer
    np.testing.assert_allclose(layer.seen[...], layer(X), rtol=1e-5)


def test_a_bare_variable_is_updated():
    def add(total, x):
        total[...] += (x @ x.T).sum()

    total = nnx.Variable(jnp.zeros(()))
    jc.fuse(add)(total, jnp.ones((2, 2)))
    assert total[...] == 8


@pytest.mark.thorough
def test_linen_apply(on_kernels):
    class Model(linen.Module):
        @linen.compact
        def __call__(self, x, train):
            h = linen.BatchNorm(not train, dtype=BF16)(linen.gelu(linen.Dense(64, dtype=BF16)(x)))
            return linen.Dense(8, dtype=BF16)(linen.Dropout(0.5, deterministic=not train)(h))

    variables = Model().init(jax.random.key(0), X, False)
    options = {"train": True, "mutable": ["batch_stats"], "rngs": {"dropout": jax.random.key(1)}}
    ours, plain = (jax.jit(functools.partial(f, **options)) for f in (forced(Model().apply), Model().apply))
    assert_close(ours(variables, X), plain(variables, X), 3e-2)
    assert [each.path for each in plan_of(ours, variables, X)] == ["cutlass"] * 2


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.thorough
def test_equinox(on_kernels):
    model = eqx.nn.MLP(16, 16, 64, 2, activation=jax.nn.gelu, dtype=BF16, key=jax.random.key(0))
    step = eqx.filter_value_and_grad(lambda model, x: loss(jax.vmap(model), x))
    assert_close(eqx.filter_jit(forced(step))(model, X), eqx.filter_jit(step)(model, X), 3e-2)
    operations = plan_of(jax.vmap(jc.fuse(model)), X)
    assert [(each.path, each.copies, each.unfused) for each in operations] == [("cutlass", (), ())] * 3


@pytest.mark.thorough
def test_a_module_from_outside_the_trace_is_only_read():
    layer, counter = nnx.Linear(16, 16, rngs=nnx.Rngs(0)), nnx.Variable(0)
    wanted = layer(X)
    for transform in (jax.jit, nnx.jit, jax.vmap):
        assert_close(transform(jc.fuse(layer))(X), wanted, 1e-5)

    def count(layer, counter):
        counter[...] += 1
        return layer(X)

    assert_close(nnx.jit(lambda counter: jc.fuse(count)(layer, counter))(counter), wanted, 1e-5)
    assert counter[...] == 1


def test_a_change_that_nnx_forbids_raises_and_harms_nothing():
    layer = nnx.Linear(16, 16, rngs=nnx.Rngs(0))
    kernel = layer.kernel[...]

    def record(layer):
        layer.seen = nnx.Intermediate(layer(X))

    for forbidden in (jax.jit(lambda: jc.fuse(record)(layer)), jc.fuse(lambda: record(layer))):
        with pytest.raises(flax.errors.TraceContextError) as raised:
            forbidden()
        assert "must be an argument" in str(raised.value.__notes__) and layer.kernel[...] is kernel


@pytest.mark.parametrize(
    "change",
    [
        lambda norm: norm(X),
        lambda norm: norm.eval(),
        lambda norm: nnx.update(norm, jax.tree.map(jnp.ones_like, nnx.state(norm))),
        lambda norm: nnx.jit(lambda norm: norm(X))(norm),
        lambda norm: jc.fuse(norm)(X),
    ],
)
@pytest.mark.parametrize("also_an_argument", [False, True])
def test_an_update_to_a_closed_over_object_is_never_lost_in_silence(change, also_an_argument):
    norm = nnx.BatchNorm(16, rngs=nnx.Rngs(0))
    with pytest.raises(flax.errors.TraceContextError):
        jc.fuse(lambda _: change(norm))(norm if also_an_argument else None)


@pytest.mark.thorough
def test_an_update_leaks_no_tracer():
    plain, fused = (nnx.BatchNorm(16, rngs=nnx.Rngs(0)) for _ in range(2))
    plain(X)
    with jax.checking_leaks():
        jc.fuse(fused)(X)
    assert jnp.allclose(fused.mean[...], plain.mean[...]) and plain.mean[...].any()


def test_a_linen_module_itself_is_refused():
    with pytest.raises(TypeError, match=r"fn is the Linen module Dense.*pass its apply"):
        jc.fuse(linen.Dense(4))
