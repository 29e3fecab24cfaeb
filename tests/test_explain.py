import functools
import inspect

import jax
import jax.numpy as jnp
import pytest
from flax import linen
from jax import lax, nn
from support import BF16, F32, plan_of, spec

import jax_cutlass as jc
from jax_cutlass.api.reports.explanation import SCREEN

X = spec(512, 512)


def test_each_operation_has_its_path_config_and_reason():
    config = jc.Config(tile_n=64)

    def model(x, y):
        return jc.gemm(x, x, config=config), jc.gemm(y, y)

    explanation = jc.explain(model, X, spec(8, 8, dtype="int32"), arch="sm90")
    kernel, fallback = explanation.operations
    assert (kernel.path, kernel.config, kernel.reason) == ("cutlass", config, None)
    assert (fallback.path, fallback.config) == ("xla", None)
    assert all(text in str(explanation) for text in (config.name, fallback.reason, "1 of 2", "bfloat16[512,512]"))


def test_it_looks_inside_control_flow_and_skips_dead_code():
    def model(x):
        jc.gemm(x, x)
        inner = jax.checkpoint(lambda x, _: (jc.gemm(x, x), None))
        return jax.lax.cond(True, lambda: jax.lax.scan(inner, x, length=3)[0], lambda: jc.gemm(x, x, x))

    assert len(jc.explain(jax.jit(model), X, arch="sm90").operations) == 2


def test_padding_is_reported():
    (operation,) = jc.explain(jc.gemm, spec(8192, 768), spec(768, 50257), arch="sm90").operations
    (copy,) = operation.copies
    assert "the right operand bfloat16[768,50257] is padded to [768, 50304]" in copy


def test_arguments_that_are_not_arrays_are_static():
    def model(inputs, flip, dtype):
        return {
            "y": jc.gemm(inputs["x"], inputs["x"], trans_b=flip, preferred_element_type=dtype),
            "note": "done",
        }

    assert "-> float32[512,512]" in str(jc.explain(model, {"x": spec(512, 8)}, True, F32, arch="sm90"))


def test_it_compiles_on_request():
    assert "0 bytes spilled" in str(jc.explain(jc.gemm, X, X, arch="sm90", compile=True))


def test_bad_arguments():
    with pytest.raises(ValueError, match="arch='H100' is not an architecture"):
        jc.explain(jc.gemm, X, X, arch="H100")
    with pytest.raises(TypeError, match="is not callable"):
        jc.explain(jnp.ones(2))
    with pytest.raises(ValueError, match="leaves too little of the 227 KiB"):
        jc.explain(
            functools.partial(jc.gemm, config=jc.Config(tile_n=192, stages=5), preferred_element_type=F32),
            X,
            X,
            spec(512, 512, dtype=F32),
            arch="sm90",
        )


def test_keyword_arguments_reach_the_function():
    (operation,) = jc.explain(jc.gemm, X, b=spec(64, 512), bias=spec(64), trans_b=True, arch="sm90").operations
    assert operation.description.endswith("-> bfloat16[512,64]") and operation.epilogue == ("bias",)


def test_it_says_when_the_function_was_not_fused():
    plain = jc.explain(lambda x: nn.relu(x @ x), X, arch="sm90")
    assert "was not fused" in str(plain) and (plain.operations, plain.flops, plain.fused_share) == ((), 2 * 512**3, 0)
    partly = jc.explain(lambda x: jc.gemm(x, x) @ x, X, arch="sm90")
    assert "was not fused" not in str(partly) and "outside fuse" in str(partly) and partly.fused_share == 0.5
    assert "no product" in str(jc.explain(jc.fuse(jnp.sin), X, arch="sm90"))


def test_flops_count_the_steps_of_scans_and_the_devices_of_shard_maps():
    def model(x):
        inner = lambda x, _: (nn.relu(x @ x), None)
        return lax.scan(lambda x, _: lax.scan(inner, x, length=3), x, length=5)[0]

    (operation,) = plan_of(jc.fuse(model), X)
    assert (operation.repeats, operation.flops) == (15, 15 * 2 * 512**3)
    mesh, rows = jax.sharding.Mesh(jax.devices("cpu")[:4], "x"), jax.P("x")
    sharded = jax.shard_map(jc.gemm, mesh=mesh, in_specs=(rows, jax.P()), out_specs=rows)
    assert jc.explain(sharded, X, X, arch="sm90").flops == 2 * 512**3


def convolution(groups, stride):
    numbers = "NHWC", "HWIO", "NHWC"
    return lambda x, w: lax.conv_general_dilated(x, w, (stride, stride), "SAME", None, None, numbers, groups)


@pytest.mark.parametrize(
    ("function", "shapes", "multiplications"),
    [
        (functools.partial(jnp.einsum, "bik,bkj->bij"), [(3, 16, 32), (3, 32, 8)], 3 * 16 * 32 * 8),
        (lambda x, w: lax.ragged_dot(x, w, jnp.full(4, 16)), [(64, 32), (4, 32, 8)], 64 * 32 * 8),
        (convolution(1, 2), [(2, 8, 8, 16), (3, 3, 16, 32)], 2 * 4 * 4 * 9 * 16 * 32),
        (convolution(4, 1), [(2, 8, 8, 16), (3, 3, 4, 32)], 2 * 8 * 8 * 9 * 4 * 32),
    ],
)
def test_flops_are_the_same_with_and_without_fuse_and_for_each_gradient(function, shapes, multiplications):
    loss = lambda *args: jnp.sin(function(*args)).sum()
    for each in (jax.grad(loss, (0, 1)), jax.grad(jc.fuse(loss), (0, 1)), jc.fuse(jax.grad(loss, (0, 1)))):
        found = jc.explain(each, *(spec(*shape) for shape in shapes), arch="sm90")
        assert [x.flops for x in found.operations or found.outside] == [2 * multiplications] * 3


def squared_relu(x):
    return jnp.square(jnp.maximum(x, 0))


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        (lambda x, w: x + nn.gelu(x @ w + w[0]), ("bias", "gelu", "residual")),
        (lambda x, w: nn.silu(x @ w) * (x @ -w), ("silu", "multiply")),
        (lambda x, w: jnp.tanh(x @ w / 8), ("scale", "tanh")),
        (lambda x, w: squared_relu(x @ w), ("squared_relu",)),
    ],
)
def test_an_epilogue_has_the_names_of_the_functions_that_were_called(layer, words):
    assert [each.epilogue for each in plan_of(jc.fuse(layer, implementation="cutlass"), X, X)] == [words]


@pytest.mark.parametrize("activation", [nn.relu, nn.gelu])
def test_a_derivative_has_the_name_of_its_function(activation):
    loss = lambda w, x: jnp.sin(activation(x @ w) @ x).sum()
    fuse = functools.partial(jc.fuse, implementation="cutlass")
    for gradient in (jax.grad(fuse(loss)), fuse(jax.grad(loss))):
        found = [x.phase for x in plan_of(gradient, X, X) if x.epilogue == (activation.__name__,)]
        assert found == ["forward", "backward"]


def test_the_operation_that_blocks_an_epilogue_is_named():
    def model(x, w):
        return nn.gelu(jnp.sort(x @ w)), (x @ -w) @ w

    x, line = spec(4096, 4096), inspect.getsourcelines(model)[1] + 1
    blocked, inner, last = plan_of(jc.fuse(model), x, x)
    assert blocked.blocker.startswith("blocked by sort") and blocked.blocker in str(blocked)
    assert "another product" in inner.blocker and "returned" in last.blocker
    assert blocked.source == f"test_explain.py:{line} in model" and "nothing fuses" not in str(blocked)
    (cut,) = plan_of(lambda x: nn.gelu(jc.fuse(jnp.matmul)(x, x)), x)
    assert "leaves the fused function" in cut.blocker


class Stack(linen.Module):
    widths: tuple[int, ...]

    @linen.compact
    def __call__(self, x):
        for width in self.widths:
            x = nn.gelu(linen.Dense(width, dtype=BF16)(x))
        return x


def explained(widths):
    model = Stack(widths)
    params = jax.eval_shape(model.init, jax.random.key(0), X)
    return jc.explain(jc.fuse(model.apply, implementation="cutlass"), params, X, arch="sm90")


def test_equal_operations_are_grouped_and_the_largest_group_is_first():
    explanation = explained((512, 512, 512, 1024))
    assert [each.scope for each in explanation.operations] == [f"Stack/Dense_{i}" for i in range(4)]
    _, heading, place, *rest = str(explanation).splitlines()
    assert heading.split()[:2] == ["60.0%", "3×"] and any(line.split()[:2] == ["40.0%", "1×"] for line in rest)
    assert place.split() == ["[0]", "Stack/Dense_*", *explanation.operations[0].source.split()]
    assert explanation.operations[0].source.startswith("test_explain.py:")


@pytest.mark.thorough
def test_a_large_function_takes_one_screen_and_the_rest_stays_reachable():
    def model(x, weights):
        return [jc.gemm(x, w) for w in weights]

    explanation = jc.explain(model, X, [spec(512, 64 * i) for i in range(1, 21)], arch="sm90")
    shown = str(explanation)
    assert len(shown.splitlines()) <= SCREEN and "[19]" in shown.splitlines()[2] and "[0]" not in shown
    assert "4 more have 4.8%" in shown and "[0]" in explanation.text()
    assert "stages" not in explanation.text() and "stages" in explanation.text(details=True)
