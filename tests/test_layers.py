"""The Flax layers have the parameters and the results of Flax's own."""

import doctest
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from support import BF16, F32, assert_close, normal, plan_of, run_python

import jax_cutlass as jc

X = normal(np.random.default_rng(0), 3, 24, 16, dtype=F32)
BIAS = jax.nn.initializers.normal(1)


def with_gradients(apply):
    return jax.jit(jax.value_and_grad(lambda *args: jnp.square(apply(*args).astype(F32)).mean(), (0, 1)))


def assert_identical(ours, stock):
    assert jax.tree.structure(ours) == jax.tree.structure(stock)
    for x, y in zip(jax.tree.leaves(ours), jax.tree.leaves(stock)):
        np.testing.assert_array_equal(x, y, strict=True)


class StockMlp(linen.Module):
    gated: bool

    @linen.compact
    def __call__(self, x):
        dense = functools.partial(linen.Dense, dtype=BF16, bias_init=BIAS)
        hidden = linen.gelu(dense(40)(x))
        hidden = hidden * dense(40)(x) if self.gated else hidden
        return dense(16)(hidden)


PARTITIONED = linen.with_partitioning(jax.nn.initializers.lecun_normal(), (None, "model"))
LINEN = {
    "Dense": lambda m, **x: m.Dense(40, dtype=BF16, bias_init=BIAS, kernel_init=PARTITIONED, **x),
    "DenseGeneral": lambda m, **x: m.DenseGeneral((2, 8), axis=(-2, -1), param_dtype=BF16, dtype=BF16, **x),
    "Conv": lambda m, **x: m.Conv(40, 3, padding="CAUSAL", kernel_dilation=2, dtype=BF16, bias_init=BIAS, **x),
    "ConvTranspose": lambda m, **x: m.ConvTranspose(40, (3,), (2,), dtype=BF16, bias_init=BIAS, **x),
}


@pytest.mark.parametrize("name", LINEN)
@pytest.mark.thorough
def test_linen_layers(name, on_kernels):
    ours, stock = LINEN[name](jc.linen, activation="silu", implementation="cutlass"), LINEN[name](linen)
    variables = stock.init(jax.random.key(0), X)
    assert_identical(ours.init(jax.random.key(0), X), variables)
    plain = lambda variables, x: linen.silu(stock.apply(variables, x))
    assert_close(with_gradients(ours.apply)(variables, X), with_gradients(plain)(variables, X), 3e-2)
    (operation,) = plan_of(ours.apply, variables, X)
    assert "fused: add quick_logistic" in str(operation) and not operation.copies


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.thorough
def test_linen_mlp_loads_a_stock_checkpoint(gated, on_kernels):
    names = [f"Dense_{index}" for index in range(2 + gated)]
    ours = jc.linen.MLP(40, gated=gated, names=names, dtype=BF16, bias_init=BIAS, implementation="cutlass")
    variables = StockMlp(gated).init(jax.random.key(0), X)
    assert_identical(ours.init(jax.random.key(0), X), variables)
    assert_close(*(with_gradients(each.apply)(variables, X) for each in (ours, StockMlp(gated))), 3e-2)
    assert len(plan_of(ours.apply, variables, X)) == 2


def test_linen_records_each_result_once():
    model = linen.Sequential([jc.linen.Dense(8), jc.linen.MLP(8)])
    y, state = model.apply(model.init(jax.random.key(0), X), X, capture_intermediates=True)
    assert [leaf.shape for leaf in jax.tree.leaves(state)] == [y.shape] * 3
    assert np.isfinite(sum(jax.tree.leaves(state))).all()


NNX = {
    "Linear": lambda m, **x: m.Linear(16, 40, dtype=BF16, bias_init=BIAS, kernel_metadata={"note": "kept"}, **x),
    "LinearGeneral": lambda m, **x: m.LinearGeneral(16, (2, 8), dtype=BF16, bias_init=BIAS, **x),
    "Conv": lambda m, **x: m.Conv(16, 40, 3, 2, padding="CIRCULAR", dtype=BF16, bias_init=BIAS, **x),
    "ConvTranspose": lambda m, **x: m.ConvTranspose(16, 40, 4, 2, transpose_kernel=True, dtype=BF16, **x),
}


def nnx_apply(module, after=lambda y: y):
    graph, _ = nnx.split(module)
    return lambda state, x: after(nnx.merge(graph, state)(x))


@pytest.mark.parametrize("name", NNX)
@pytest.mark.thorough
def test_nnx_layers(name, on_kernels):
    ours = NNX[name](jc.nnx, activation=nnx.silu, implementation="cutlass", rngs=nnx.Rngs(0))
    stock = NNX[name](nnx, rngs=nnx.Rngs(0))
    state = nnx.state(stock)
    assert_identical(nnx.state(ours), state)
    assert isinstance(ours, type(stock))
    assert_close(with_gradients(nnx_apply(ours))(state, X), with_gradients(nnx_apply(stock, nnx.silu))(state, X), 3e-2)
    assert "fused: add quick_logistic" in str(plan_of(nnx_apply(ours), state, X)[0])


@pytest.mark.thorough
def test_nnx_mlp(on_kernels):
    options = {"dtype": BF16, "use_bias": False, "output_options": {"use_bias": True, "bias_init": BIAS}}
    ours = jc.nnx.MLP(16, 40, gated=True, activation="silu", implementation="cutlass", rngs=nnx.Rngs(0), **options)
    assert ours.gate.bias is None and ours.down.bias.shape == (16,)
    plain = lambda m, x: x + m.down(nnx.silu(m.gate(x)) * m.up(x))
    fused = lambda m, x: m(x, residual=x)
    assert_close(with_gradients(fused)(ours, X), with_gradients(plain)(ours, X), 3e-2)
    assert sum("quick_logistic" in str(each) for each in plan_of(with_gradients(fused), ours, X)) == 2


def test_the_drop_in_serves_as_flaxs_hook(emulated):
    hook = functools.partial(jc.dot_general, implementation="cutlass")
    ours, stock = (nnx.Linear(16, 8, dtype=BF16, rngs=nnx.Rngs(0), **x) for x in ({"dot_general": hook}, {}))
    assert_close(ours(X), stock(X), 1e-2)
    ours, stock = (linen.DenseGeneral((2, 4), dtype=BF16, **x) for x in ({"dot_general": hook}, {}))
    variables = stock.init(jax.random.key(0), X)
    assert_close(ours.apply(variables, X), stock.apply(variables, X), 1e-2)
    assert len(emulated) == 2


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"activation='gleu' is not allowed.*'gelu'"):
        jc.nnx.Linear(2, 2, activation="gleu", rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="implementation='fast'"):
        jc.linen.Dense(2, implementation="fast").init(jax.random.key(0), X)
    with pytest.raises(ValueError, match=r"names=\('a', 'b'\) is not allowed with gated=True"):
        jc.nnx.MLP(2, 2, gated=True, names=("a", "b"), rngs=nnx.Rngs(0))


@pytest.mark.parametrize("module", [jc.nnx, jc.linen])
@pytest.mark.thorough
def test_docstrings(module):
    result = doctest.testmod(module, extraglobs={"jnp": jnp})
    assert result.attempted >= len(module.__all__) and not result.failed


@pytest.mark.thorough
def test_flax_is_optional():
    code = """if True:
        import sys; sys.modules["flax"] = None
        import jax.numpy as jnp, jax_cutlass as jc
        print(jc.fuse(jnp.dot)(jnp.ones(2), jnp.ones(2)))
        try: jc.nnx
        except ImportError as error: print(error)
    """
    value, message = run_python(code).splitlines()
    assert value == "2.0" and "need Flax" in message


def test_an_activation_may_have_state():
    layer = jc.nnx.MLP(16, 8, activation=nnx.Dropout(0.5, rngs=nnx.Rngs(1)), rngs=nnx.Rngs(0))
    assert (layer(X) != layer(X)).any() and layer.activation.rngs.count[...] == 2
