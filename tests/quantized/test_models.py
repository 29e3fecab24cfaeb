"""`quantize_weights` finds each weight and its summed axes, and the quantized model runs on the stored values."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import errors, linen, nnx
from quantized_support import E2M1, E4M3
from support import BF16, assert_close, normal, plan_of

import jax_cutlass as jc
import jax_cutlass.linen
import jax_cutlass.nnx

rng = np.random.default_rng(0)


def is_quantized(x):
    return isinstance(x, jc.QuantizedArray)


def blocks_of(build, block=(32, 1), dtype=jnp.int4, **options):
    """Returns the block of each array of rank 2 or more, or None where it is left. Nothing is computed."""
    found = []
    jax.eval_shape(lambda: jc.quantize_weights(build(), dtype, block=block, report=found.append, **options))
    return {each.path: each.block for each in found if len(each.shape) > 1 and not each.path.endswith("bias")}


def layer(kernel, bias=None):
    return {"kernel": jnp.ones(kernel)} | ({"bias": jnp.ones(bias)} if bias else {})


@pytest.mark.parametrize(
    "name, kernel, bias, wanted",
    [
        ("layers", (4, 256, 128), None, (1, 32, 1)),
        ("layers", (64, 32, 32), (64, 32), (1, 32, 1)),
        ("stacked on the first or the second axis", (64, 32, 32), None, None),
        ("stacked on the second axis", (64, 32, 128), (128, 32), None),
        ("ensemble", (300, 64, 64), None, None),
        ("query", (4096, 32, 128), None, (32, 1, 1)),
        ("layers", (64, 64, 128), (64, 128), (1, 32, 1)),
        ("layers", (2, 8, 256, 128), None, (1, 1, 32, 1)),
        ("experts", (4, 4, 256, 128), None, (1, 1, 32, 1)),
        ("experts", (256, 2048, 512), None, (1, 32, 1)),
        ("stacked on the second axis", (512, 32, 2048), None, (32, 1, 1)),
        ("stacked on the last axis", (1024, 4096, 32), None, (32, 1, 1)),
        ("stacked on the last axis", (1024, 1024, 32), (1024, 32), (32, 1, 1)),
        ("experts", (256, 128, 64), None, (1, 32, 1)),
        ("ensemble", (100, 8, 32), None, None),
        ("query", (128, 4, 32), (4, 32), (32, 1, 1)),
        ("query", (64, 4, 128), None, (32, 1, 1)),
        ("query", (6, 128, 4, 32), None, (1, 32, 1, 1)),
        ("qkv", (256, 3, 4, 32), None, (32, 1, 1, 1)),
        ("out", (4, 64, 256), (256,), (1, 32, 1)),
        ("out", (16, 8, 128), (128,), (4, -1, 1)),
        ("out", (2, 2, 48, 96), (2, 96), (1, 1, 16, 1)),
        ("Conv_0", (3, 64, 128), None, None),
        ("stem", (3, 64, 128), (128,), None),
        ("stem", (7, 7, 3, 64), None, None),
        ("stem", (1, 7, 64, 64), None, None),
        ("patches", (16, 16, 3, 768), (768,), None),
        ("attention", (1, 1, 64, 64), (64,), None),
        ("blocks", (6, 3, 3, 64, 64), None, None),
        ("depthwise", (4, 1, 256), None, None),
        ("low rank", (80, 8, 4096), None, None),
        ("low rank in attention", (80, 8, 4096), None, None),
        ("patches", (32, 32, 3, 768), None, None),
    ],
)
def test_the_summed_axes_of_a_plain_kernel(name, kernel, bias, wanted):
    found = blocks_of(lambda: {"head": layer((64, 8)), name: layer(kernel, bias)})
    assert found == {"head/kernel": (32, 1), f"{name}/kernel": wanted}


@pytest.mark.parametrize("stack", [(), (80,)])
def test_projections_are_known_by_each_other(stack):
    shapes = {"a": (32, 4, 64), "b": (32, 1, 64), "c": (4, 64, 32)}
    found = blocks_of(lambda: {name: layer((*stack, *shape)) for name, shape in shapes.items()}, (-1, 1))
    assert [block[len(stack) :] for block in found.values()] == [(-1, 1, 1), (-1, 1, 1), (-1, -1, 1)]
    assert all(block[: len(stack)] == (1,) * len(stack) for block in found.values())


@pytest.mark.thorough
def test_a_block_of_all_columns_leaves_a_stack_on_the_second_axis_whole():
    weights = jc.quantize_weights(layer((272, 3, 272)), E4M3, block=(-1, -1))["kernel"]
    assert is_quantized(weights) and jax.vmap(lambda w: jnp.ones(272) @ w, 1)(weights).shape == (3, 272)


@pytest.mark.thorough
@pytest.mark.parametrize("norm, options", [(linen.WeightNorm, {}), (linen.SpectralNorm, {"update_stats": False})])
@pytest.mark.parametrize("is_field", [False, True])
def test_a_kernel_that_linen_normalises_is_left(norm, options, is_field):
    class Model(linen.Module):
        field: linen.Module

        @linen.compact
        def __call__(self, x):
            return linen.Dense(8)((self.field if is_field else norm(linen.DenseGeneral((2, 16))))(x, **options))

    model, x = Model(norm(linen.DenseGeneral((2, 16)))), jnp.ones((4, 32))
    variables = model.init(jax.random.key(0), x)
    assert_close(
        model.apply(jc.quantize_weights(variables, jnp.int8, block=(-1, 1)), x), model.apply(variables, x), 0.02
    )


def test_layers_that_declare_their_axes():
    def build():
        rngs, key = nnx.Rngs(0), jax.random.key(0)
        return {
            "einsum": nnx.Einsum("bd,ehd->bhe", (128, 2, 64), rngs=rngs),
            "filter": nnx.Conv(64, 64, 3, use_bias=False, rngs=rngs),
            "general": nnx.LinearGeneral(32, (64, 64), use_bias=False, rngs=rngs),
            "linear": eqx.nn.Linear(64, 16, key=key),
            "table": eqx.nn.Embedding(64, 64, key=key),
        }

    assert list(blocks_of(build).values()) == [(1, 1, 32), None, (32, 1, 1), (1, 32), None]
    picked = blocks_of(build, (1, 32), where=lambda path, _: path.endswith("weight"))
    assert list(picked.values()) == [None, None, None, (1, 32), (1, 32)]


def test_the_report_says_what_was_left_and_why():
    model, lines = {"conv": layer((3, 4, 4)), "embedding": jnp.ones((4, 4)), "up": layer((4, 4))}, []
    quantized = jc.quantize_weights(model, jnp.int8, block=(-1, 1), report=lambda outcome: lines.append(str(outcome)))
    assert quantized["conv"]["kernel"] is model["conv"]["kernel"] and lines == [
        "left conv/kernel [3, 4, 4], since it is a convolution's filter, or has the shape of one",
        "left embedding [4, 4], since it is not the weight of a known kind of layer",
        "took up/kernel [4, 4], in blocks of (-1, 1)",
    ]
    with pytest.raises(TypeError, match="report=True is not allowed: use a function"):
        jc.quantize_weights(model, jnp.int8, block=(-1, 1), report=True)


class LinenBlock(linen.Module):
    heads: int
    use_bias: bool

    @linen.compact
    def __call__(self, x, _):
        options = {"dtype": BF16, "use_bias": self.use_bias}
        x += linen.MultiHeadDotProductAttention(self.heads, **options)(x)
        x += linen.Conv(64, (3,), **options)(x)
        return x + linen.Einsum((64, 2, 32), "btd,dhe->bthe", **options)(x).reshape(x.shape), None


def linen_model(x, heads=2, use_bias=True):
    scanned = linen.scan(LinenBlock, variable_axes={"params": 0}, split_rngs={"params": True}, length=2)
    model = scanned(heads, use_bias)
    return jax.jit(model.init)(jax.random.key(0), x, None), lambda variables, x: model.apply(variables, x, None)[0], 5


def scanned(layers, x, call):
    return jax.lax.scan(lambda x, layer: (x + call(layer, x), None), x, layers)[0]


def nnx_model(x):
    def build(key):
        options = {"dtype": BF16, "rngs": nnx.Rngs(key)}
        attention = nnx.MultiHeadAttention(2, 64, decode=False, **options)
        return nnx.Sequential(attention, nnx.Einsum("btd,ed->bte", (64, 64), **options), nnx.Conv(64, 64, 3, **options))

    layers = jax.jit(jax.vmap(build))(jax.random.split(jax.random.key(0)))
    return layers, functools.partial(scanned, call=lambda layer, x: layer(x)), 5


def equinox_model(x):
    build = eqx.filter_vmap(lambda key: eqx.nn.MultiheadAttention(2, 64, dtype=BF16, key=key))
    layers, rest = eqx.partition(build(jax.random.split(jax.random.key(0))), eqx.is_array)

    def call(layer, x):
        is_weight = lambda x: x is None or is_quantized(x)
        return jax.vmap(eqx.combine(layer, rest, is_leaf=is_weight))(x, x, x)

    return layers, functools.partial(scanned, call=call), 4


def experts_model(x):
    build = lambda key: jc.nnx.MoE(64, 32, num_experts=4, top_k=4, dtype=BF16, rngs=nnx.Rngs(key))
    layers = jax.jit(jax.vmap(build))(jax.random.split(jax.random.key(0)))
    return layers, functools.partial(scanned, call=lambda layer, x: layer(x)), 3


MODELS = {
    "linen": linen_model,
    "linen with narrow heads and no bias": functools.partial(linen_model, heads=8, use_bias=False),
    "nnx": nnx_model,
    "equinox": equinox_model,
    "experts": experts_model,
}
FORMATS = [(jnp.int4, (32, 1)), (jnp.int8, (-1, 1)), (E2M1, (16, 1)), (E4M3, (128, 128))]


@pytest.mark.thorough
@pytest.mark.parametrize(
    "name, dtype, block",
    [
        (name, *form)
        for index, name in enumerate(MODELS)
        for form in (FORMATS if name == "linen" else (FORMATS[0], FORMATS[1 + index % 3]))
    ],
)
@pytest.mark.sampled
def test_a_scanned_model_runs_on_its_stored_values(name, dtype, block, emulated):
    x = normal(rng, 2, 8, 64)
    model, apply, count = MODELS[name](x)
    quantized = jc.quantize_weights(model, dtype, block=block)
    assert sum(map(is_quantized, jax.tree.leaves(quantized, is_leaf=is_quantized))) == count
    wanted = jax.jit(apply)(jax.tree.map(jnp.asarray, quantized, is_leaf=is_quantized), x)
    assert_close(wanted, jax.jit(apply)(model, x), 0.3)
    assert_close(jax.jit(apply)(quantized, x), wanted, 0.01)
    assert_close(jax.jit(jc.fuse(apply))(quantized, x), wanted, 0.02)
    decoding = [each for each in plan_of(jc.fuse(apply), quantized, x) if "decodes" in str(each)]
    assert len(decoding) == count - (name == "experts")  # The halves of a gate share a kernel.
    assert not any("columns" in str(each).partition("decodes")[2].partition("\n")[0] for each in decoding)
    assert all(copy.startswith("the table of scales") for each in decoding for copy in each.copies), decoding


class LinenMLP(linen.Module):
    @linen.compact
    def __call__(self, x, _):
        return x + linen.Dense(48)(linen.Dense(64, use_bias=False)(x)), None


def linen_stack(axis):
    model = linen.scan(LinenMLP, variable_axes={"params": axis}, split_rngs={"params": True}, length=3)()
    return lambda x: model.init(jax.random.key(0), x, None), lambda variables, x: model.apply(variables, x, None)[0]


def module_stack(build, axis):
    def apply(layers, x):
        if any(map(is_quantized, jax.tree.leaves(layers, is_leaf=is_quantized))):
            layers = jc.prepare(layers)
        layers = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, axis, 0), layers)
        return scanned(layers, x, lambda layer, x: jax.vmap(layer)(x))

    return lambda x: jax.vmap(build, out_axes=axis)(jax.random.split(jax.random.key(0), 3)), apply


STACKS = {
    "linen": linen_stack,
    "nnx": functools.partial(module_stack, lambda key: nnx.Linear(48, 48, rngs=nnx.Rngs(key))),
    "equinox": functools.partial(module_stack, lambda key: eqx.nn.Linear(48, 48, key=key)),
}


@pytest.mark.parametrize(
    "name, axis, dtype, block",
    [
        pytest.param(name, axis, *form, marks=() if (axis, form) == (-1, FORMATS[index + 1]) else pytest.mark.thorough)
        for index, name in enumerate(STACKS)
        for axis in (-1, 1)
        for form in FORMATS
    ],
)
def test_a_stack_on_a_later_axis_gives_the_results_of_its_dequantized_weights(name, axis, dtype, block):
    (build, apply), x = STACKS[name](axis), normal(rng, 4, 48, dtype=jnp.float32)
    model = jax.tree.map(lambda leaf: normal(rng, *leaf.shape, dtype=leaf.dtype) / 8, jax.eval_shape(build, x))
    quantized = jc.quantize_weights(model, dtype, block=block)
    weights = [each for each in jax.tree.leaves(quantized, is_leaf=is_quantized) if each.ndim == 3]
    assert all(is_quantized(each) and each.block[axis] == 1 for each in weights)
    wanted = jax.jit(apply)(jax.tree.map(jnp.asarray, quantized, is_leaf=is_quantized), x)
    assert_close(jax.jit(apply)(quantized, x), wanted, 1e-5)


def test_layers_declare_their_axes_in_a_stack_on_the_last_axis():
    def build(key):
        einsum = nnx.Einsum("bd,ed->be", (128, 64), rngs=nnx.Rngs(key))
        return [nnx.Linear(32, 64, rngs=nnx.Rngs(key)), einsum, eqx.nn.Linear(32, 64, key=key)]

    found = blocks_of(lambda: jax.vmap(build, out_axes=-1)(jax.random.split(jax.random.key(0), 48)), (32, 16))
    assert list(found.values()) == [(32, 16, 1), (16, 32, 1), (16, 32, 1)]


@pytest.mark.parametrize("axis, wanted", [(0, (1, -1, -1, 1)), (1, (-1, 1, -1, 1))])
def test_a_stack_that_is_as_long_as_a_declared_axis(axis, wanted):
    def build(key):
        rngs = nnx.Rngs(key)
        return {"attention": nnx.MultiHeadAttention(4, 64, rngs=rngs), "linear": nnx.Linear(4, 64, rngs=rngs)}

    found = blocks_of(lambda: jax.vmap(build, out_axes=axis)(jax.random.split(jax.random.key(0), 4)), (-1, 1))
    assert (found["attention/out/kernel"], found["linear/kernel"]) == (wanted, None)


@pytest.mark.parametrize("axis, length", [(1, 32), (1, 80), (0, 300)])
def test_no_block_spans_a_long_stack_of_small_layers(axis, length):
    class Block(linen.Module):
        @linen.compact
        def __call__(self, x, _):
            dense = functools.partial(linen.Dense, use_bias=False)
            return x + dense(16)(dense(48)(x)) / length, None

    model = linen.scan(Block, variable_axes={"params": axis}, split_rngs={"params": True}, length=length)()
    x, apply = normal(rng, 4, 16, dtype=jnp.float32), jax.jit(lambda tree, x: model.apply(tree["stack"], x, None)[0])
    shapes = jax.eval_shape(model.init, jax.random.key(0), x, None)
    stack = jax.tree.map(lambda leaf: normal(rng, *leaf.shape, dtype=leaf.dtype) / 8, shapes)
    quantized = jc.quantize_weights({"stack": stack, "head": layer((16, 8))}, jnp.int8, block=(32, 1))
    assert_close(apply(quantized, x), apply(jax.tree.map(jnp.asarray, quantized, is_leaf=is_quantized), x), 1e-5)


def transformer(width, bias):
    dense = lambda terms, columns: {"kernel": (*terms, *columns)} | ({"bias": columns} if bias else {})
    heads, one = (max(2, width // 64), min(width // 2, 64)), (width,)
    mlp = {"up": dense(one, (4 * width,)), "down": dense((4 * width,), one)}
    attention = {name: dense(one, heads) for name in ("query", "key", "value")} | {"out": dense(heads, one)}
    flat = {f"{name}_proj": dense(one, one) for name in "qkvo"}
    experts = {"wi": {"kernel": (8, width, 2 * width)}, "wo": {"kernel": (8, 2 * width, width)}}
    return [
        {"dense": dense(one, one)},
        mlp,
        {"attention": attention},
        {"attention": flat, "mlp": mlp, "norm": {"scale": one}},
        {"experts": experts},
        {"moe": {"gate": (8, width, 2 * width), "up": (8, width, 2 * width), "down": (8, 2 * width, width)}},
    ]


def stacked_weights(module, axis, length, dtype, block):
    """Returns the shapes of a stack of the module once it is quantized and prepared, and what was reported."""

    def stacked(shape):
        return jnp.moveaxis(jnp.ones((length, *shape)), 0, axis)

    def build():
        model = {
            "layers": jax.tree.map(stacked, module, is_leaf=lambda x: isinstance(x, tuple)),
            "head": layer((64, 8)),
        }
        return jc.prepare(jc.quantize_weights(model, dtype, block=block, report=outcomes.append))["layers"]

    outcomes = []
    return jax.eval_shape(build), outcomes


@pytest.mark.parametrize(
    "width, axis, length, dtype, block",
    [
        (16, 0, 300, jnp.int8, (32, 1)),
        (256, 0, 512, jnp.int4, (32, 1)),
        (64, 1, 256, jnp.int8, (-1, 1)),
        (256, 1, 256, jnp.int4, (32, 1)),
        (256, -1, 300, E4M3, (32, 32)),
        (32, -1, 64, E4M3, (32, 32)),
        (64, -1, 128, jnp.int8, (-1, 1)),
    ],
)
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.thorough
def test_a_long_or_late_stack_can_be_divided_or_is_left(width, axis, length, dtype, block, bias):
    for module in transformer(width, bias):
        layers, outcomes = stacked_weights(module, axis, length, dtype, block)
        assert {leaf.shape[axis] for leaf in jax.tree.leaves(layers)} == {length}, outcomes
        assert all(each.block or each.reason for each in outcomes)


@pytest.mark.parametrize("width, length", [(768, 12), (1024, 24), (4096, 32), (8192, 80)])
def test_the_usual_stacks_are_taken_whole(width, length):
    for module in transformer(width, bias=False):
        _, outcomes = stacked_weights(module, 0, length, E4M3, (128, 1))
        assert all(each.block for each in outcomes if len(each.shape) > 2), outcomes


@pytest.mark.parametrize("axis, is_taken", [(1, True), (-1, False)])
@pytest.mark.parametrize("dtype, block", [(E4M3, (32, 1)), (jnp.int8, (-1, 1))])
@pytest.mark.thorough
def test_a_prepared_stack_of_transposed_weights_runs(axis, is_taken, dtype, block):
    build = lambda key: eqx.nn.Linear(32, 32, key=key)
    shapes = jax.eval_shape(jax.vmap(build, out_axes=axis), jax.random.split(jax.random.key(0), 48))
    layers, x = jax.tree.map(lambda leaf: normal(rng, *leaf.shape, dtype=leaf.dtype), shapes), jnp.ones(32)
    quantized = jc.quantize_weights({"layers": layers, "head": layer((32, 8))}, dtype, block=block)
    assert is_quantized(quantized["layers"].weight) == is_taken
    apply = jax.jit(jax.vmap(lambda each: each(x), axis))
    wanted = apply(jax.tree.map(jnp.asarray, quantized["layers"], is_leaf=is_quantized))
    assert_close(apply(jc.prepare(quantized)["layers"]), wanted, 1e-5)


def test_a_block_along_the_last_axis_leaves_a_stack_that_may_lie_there():
    found = blocks_of(lambda: {"first": layer((32, 1024, 512)), "last": layer((1024, 512, 32))}, (1, 32))
    assert found == {"first/kernel": (1, 1, 32), "last/kernel": None}


@pytest.mark.thorough
def test_stock_linen_layers_take_prepared_weights():
    def model(features):
        boxed = linen.with_partitioning(linen.initializers.lecun_normal(), (None, None))
        return linen.Sequential([linen.MultiHeadDotProductAttention(2), linen.Dense(features, kernel_init=boxed)])

    x = normal(rng, 2, 4, 64, dtype=jnp.float32)
    shapes = jax.eval_shape(model(32).init, jax.random.key(0), x)
    variables = jax.tree.map(lambda leaf: normal(rng, *leaf.shape, dtype=leaf.dtype) / 8, shapes)
    quantized, apply = jc.quantize_weights(variables, E4M3, block=(32, 1)), jax.jit(model(32).apply)
    assert_close(apply(jc.prepare(quantized), x), apply(quantized, x), 1e-5)
    with pytest.raises(errors.ScopeParamShapeError, match="kernel"):
        jax.eval_shape(model(16).apply, jc.prepare(quantized), x)


def test_kernels_that_are_passed_to_lax():
    def apply(params, x):
        x = jax.lax.conv_general_dilated(x, params["stem"]["kernel"], [1], "SAME", None, None, ("NWC", "WIO", "NWC"))
        return jax.lax.dot_general(x, params["query"]["kernel"], (((2,), (0,)), ((), ())))

    x, shapes = normal(rng, 2, 8, 32), {"stem": (3, 32, 64), "query": (64, 2, 32)}
    quantized = jc.quantize_weights(
        {k: {"kernel": normal(rng, *v)} for k, v in shapes.items()}, jnp.int8, block=(-1, 1)
    )
    assert all(is_quantized(each["kernel"]) for each in quantized.values())
    wanted = jax.jit(apply)(jax.tree.map(jnp.asarray, quantized, is_leaf=is_quantized), x)
    assert_close(jax.jit(apply)(quantized, x), wanted, 0.01)
    assert "decodes int8" in str(plan_of(jc.fuse(apply), quantized, x))


def test_a_stack_on_the_second_axis_can_be_scanned():
    q = jc.quantize_weights({"kernel": normal(rng, 272, 2, 272)}, jnp.int8, block=(32, 1))["kernel"]
    assert q.block == (32, 1, 1)
    layers = jax.jit(jax.vmap(lambda each: jnp.stack([jc.prepare(each).dequantize(), each.T.dequantize().T]), 1, 2))(q)
    assert (layers == q.dequantize()).all()


@pytest.mark.parametrize("dtype, block", [(E4M3, (-1, 1, 1)), (jnp.int8, (-1, -1, 1))])
def test_prepare_leaves_the_axes_of_a_projection_as_they_lie(dtype, block):
    q = jax.eval_shape(lambda x: jc.prepare(jc.quantize(x, dtype, block=block)), jnp.ones((64, 2, 32)))
    assert jax.tree.leaves(q)[0].shape == (64, 2, 32)
