"""`fuse` sees through the ways in which people write models, and gives plain JAX's results."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from forcing import SIDES, assert_right, forced, widened
from jax import lax, nn
from jax.ad_checkpoint import checkpoint_name
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from support import BF16, F32, assert_close, assert_same, integers, lower_for_cuda, normal, on_cpu, plan_of, spec

import jax_cutlass as jc
from jax_cutlass.fusion.idioms import builder

rng = np.random.default_rng(0)


def results_of(operation):
    return operation.description.split(" -> ")[1].split(", ")


def fused_in(operation):
    return next((line.split()[1:] for line in operation.details if line.startswith("fused")), [])


def stacked(sums):
    return sums.reshape(*sums.shape[:-1], 2, -1)


GATES = {
    "split": lambda p: jnp.split(p, 2, -1),
    "slices": lambda p: (p[..., 64:], p[..., :64]),
    "alternate": lambda p: (p[..., ::2], p[..., 1::2]),
    "stacked": lambda p: (stacked(p)[..., 0, :], stacked(p)[..., 1, :]),
    "unstacked": lambda p: jnp.unstack(stacked(p), axis=-2),
    "moved": lambda p: tuple(jnp.moveaxis(stacked(p), -2, 0)),
}


def gated_loss(halves, multiply=jnp.matmul):
    def loss(x, w, bias, down):
        gate, up = halves(multiply(x, w) + bias)
        return jnp.square(multiply(nn.silu(gate) * up, down)).astype(F32).mean()

    return loss


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("form", GATES)
def test_a_gate_from_one_weight_is_one_kernel_in_each_direction(form, side):
    args = spec(2, 40, 64), spec(64, 128), spec(128), spec(64, 64)
    operations = plan_of(SIDES[side](gated_loss(GATES[form]), 4), *args)
    forward, backward = (each for each in operations if "quick_logistic" in fused_in(each))
    assert "bfloat16[2,40,64]" in results_of(forward) and len(results_of(forward)) == 2
    # The two cotangents are written side by side, as the gradients' products read them.
    assert sorted(results_of(backward)[0].removeprefix("bfloat16[")[:-1].split(",")) == ["2", "2", "40", "64"]
    assert not any(each.unfused or each.copies for each in (forward, backward))


@pytest.mark.parametrize("form", ["slices", "alternate", "moved"])
@pytest.mark.thorough
def test_a_gate_from_one_weight_is_right(form, on_kernels):
    args = normal(rng, 2, 40, 64), normal(rng, 64, 128, scale=1 / 8), normal(rng, 128), normal(rng, 64, 64, scale=1 / 8)
    loss = gated_loss(GATES[form])
    assert_right(SIDES["inside"](loss, 4), jax.value_and_grad(loss, range(4)), *args)


@pytest.mark.thorough
def test_a_ragged_gate_from_one_weight(on_kernels):
    sizes = jnp.array([30, 0, 50])
    args = (
        normal(rng, 80, 64),
        normal(rng, 3, 64, 128, scale=1 / 8),
        normal(rng, 128),
        normal(rng, 3, 64, 64, scale=0.1),
    )
    loss = gated_loss(GATES["stacked"], lambda x, w: lax.ragged_dot(x, w, sizes))
    step = SIDES["outside"](loss, 4)
    assert sum("quick_logistic" in fused_in(each) for each in plan_of(step, *args)) == 2
    assert_right(step, jax.value_and_grad(loss, range(4)), *args)


@pytest.mark.thorough
def test_a_gate_whose_weight_is_on_the_left(on_kernels):
    layer = jax.vmap(lambda row, w: nn.glu(w @ row), (0, None))
    args = normal(rng, 40, 64), normal(rng, 128, 64, scale=1 / 8)
    assert results_of(plan_of(forced(layer), *args)[0]) == ["bfloat16[40,64]"]
    assert_right(forced(layer), layer, *args)


def test_halves_that_never_meet_and_those_of_each_head_stay_in_xla():
    def keys_and_values(x, w):
        return jnp.split(x @ w, 2, -1)

    def rotated(x, w):
        first, second = jnp.split((x @ w).reshape(40, 4, 32), 2, -1)
        return first * second

    for function in (keys_and_values, rotated):
        assert results_of(plan_of(forced(function), spec(40, 64), spec(64, 128))[0]) == ["bfloat16[40,128]"]


# Each has the shapes of its two operands and of a term, a product, and what is done with both.
RESHAPES = {
    "rows": ([(48, 64), (64, 96), (2, 1, 96)], jnp.matmul, lambda p, t: p.reshape(2, 24, 96) * t),
    "columns": ([(48, 64), (64, 96), (3, 32)], jnp.matmul, lambda p, t: nn.relu(p - 1).reshape(48, 3, 32) + t),
    "merged": ([(48, 64), (3, 64, 32), (96,)], jnp.dot, lambda p, t: nn.relu(p.reshape(48, 96) + t)),
    "across": ([(48, 64), (64, 96), (192,)], jnp.matmul, lambda p, t: p.reshape(24, 192) + t),
    "twice": (
        [(48, 64), (64, 96), (72, 2, 32)],
        jnp.matmul,
        lambda p, t: p.reshape(2, 24, 3, 32).transpose(0, 2, 1, 3).reshape(2, 72, 32) + t.transpose(1, 0, 2),
    ),
    "residual": ([(48, 64), (64, 96), (2, 24, 96)], jnp.matmul, lambda p, t: t + nn.relu(p.reshape(t.shape))),
}


@pytest.mark.parametrize("name", RESHAPES)
@pytest.mark.thorough
def test_work_after_a_reshape_is_fused(name, on_kernels):
    shapes, multiply, finish = RESHAPES[name]
    args, layer = [integers(rng, *shape, dtype=F32) for shape in shapes], lambda x, w, t: finish(multiply(x, w), t)
    (operation,) = plan_of(forced(layer), *args)
    assert fused_in(operation)[-1] in ("add", "mul", "max") and not operation.unfused
    assert len(fused_in(operation)) == {"columns": 3, "merged": 2, "residual": 2}.get(name, 1)
    assert_same(jax.jit(forced(layer))(*args), on_cpu(layer, *args))


def test_a_reshape_whose_extents_do_not_divide_ends_the_epilogue(on_kernels):
    layer = lambda x, w: nn.relu((x @ w + 1).reshape(32, 36))
    args = integers(rng, 48, 64, dtype=F32), integers(rng, 64, 24, dtype=F32)
    assert fused_in(plan_of(forced(layer), *args)[0]) == ["add"]
    assert_same(jax.jit(forced(layer))(*args), on_cpu(layer, *args))


@pytest.mark.parametrize("side", SIDES)
def test_the_derivative_and_the_bias_gradient_fuse_across_reshapes(side):
    def loss(x, w, bias, down):
        hidden = nn.gelu(jnp.einsum("btc,chd->bthd", x, w).reshape(2, 40, 128) + bias)
        return jnp.square(hidden.reshape(80, 128) @ down).sum()

    operations = plan_of(SIDES[side](loss, 4), spec(2, 40, 64), spec(64, 4, 32), spec(128), spec(128, 64))
    forward, backward = (each for each in operations if "quick_falling" in fused_in(each))
    assert len(results_of(forward)) == 2 and "reduce_sum" in fused_in(backward)


@pytest.mark.thorough
def test_two_results_that_are_concatenated_are_written_in_place(on_kernels):
    features = lambda x, w: jnp.concatenate([jnp.sin(x @ w), jnp.cos(x @ w)], -1)
    args = normal(rng, 40, 64), normal(rng, 64, 64, scale=1 / 16)
    assert results_of(plan_of(forced(features), *args)[0]) == ["bfloat16[40,2,64]"]
    assert_right(forced(features), features, *args)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("reduce", [jnp.min, jnp.argmin, jnp.argmax])
@pytest.mark.thorough
def test_a_product_that_is_only_reduced_is_never_written(reduce, axis, on_kernels):
    nearest = lambda x, centres, norms: reduce(x @ centres.T - norms, axis)
    x, centres, norms = (np.array(integers(rng, *shape, dtype=F32)) for shape in [(200, 16), (300, 16), (200, 300)])
    # Integers have many ties. A line may also have NaNs after an infinity, or be infinite throughout.
    norms[3, 5] = norms[5, 3] = -np.inf
    norms[3, [150, 170]] = norms[[150, 170], 3] = 0 if reduce is jnp.min else np.nan  # The CPU's minimum can lose it.
    norms[7], norms[9], norms[:, 7], norms[:, 9] = np.inf, -np.inf, np.inf, -np.inf
    for offsets in (norms, norms[0]):
        (operation,) = plan_of(forced(nearest), x, centres, offsets)
        assert [each.split("[")[1] for each in results_of(operation)] == ["200]" if axis else "300]"]
        exact = getattr(np, reduce.__name__)(x @ centres.T - offsets, axis)
        np.testing.assert_array_equal(jax.jit(forced(nearest))(x, centres, offsets), exact)


@pytest.mark.parametrize("dtype", [BF16, jnp.float16])
@pytest.mark.thorough
def test_argmax_sees_the_ties_of_rounded_values(dtype, on_kernels):
    x, w = np.ones((40, 16), dtype), np.zeros((16, 200), dtype)
    w[0], w[1, 70] = 4096, 1  # Column 70 leads by less than half a unit in the last place.
    for best in (lambda x, w: (x @ w).argmax(1), lambda x, w: (x @ w[:, :100] * 2 + w[1, :100]).argmax(1)):
        assert "reduce_max" in fused_in(plan_of(forced(best), x, w)[0])
        assert not jax.jit(forced(best))(x, w).any()


@pytest.mark.parametrize("count", [2**15, 2**15 + 8])
def test_argmax_finds_the_last_of_many_columns(count, on_kernels):
    x, w = np.ones((8, 8), "float32"), np.zeros((8, count), "float32")
    w[0, -1] = 1
    assert (jax.jit(forced(lambda x, w: (x @ w).argmax(1)))(x, w) == count - 1).all()


@pytest.mark.filterwarnings("error")
def test_argmax_keeps_an_index_of_64_bits(on_kernels):
    def best(x, w):
        with jax.enable_x64():
            return (x @ w).argmax(1).astype("int32")

    args = np.asarray(integers(rng, 8, 16, dtype=F32)), np.asarray(integers(rng, 16, 512, dtype=F32))
    assert_same(jax.jit(forced(best))(*args), np.int32(np.dot(*args).argmax(1)))


@pytest.mark.parametrize("dtype", [BF16, F32])
@pytest.mark.parametrize("reduce", [jnp.argmin, jnp.argmax])
@pytest.mark.parametrize("rows", [1, 8])
@pytest.mark.thorough
def test_a_product_that_is_left_to_xla_gets_its_argmax_back(reduce, dtype, rows):
    best = lambda x, w: reduce(-(x @ w), 1)
    x, w = (np.array(integers(rng, *shape, dtype=dtype)) for shape in [(rows, 16), (16, 24)])
    x[3:4, 0] = np.nan
    assert "complex" not in jax.jit(jc.fuse(best)).lower(x, w).as_text()
    assert_same(jax.jit(jc.fuse(best))(x, w), jax.jit(best)(x, w))


@pytest.mark.parametrize("implementation", ["cutlass", "auto"])
def test_argmax_over_columns_that_a_mesh_divides(implementation, request):
    launched = request.getfixturevalue("launched") if implementation == "cutlass" else []
    mesh = jax.make_mesh((4,), ("model",), axis_types=(AxisType.Auto,))
    x, w = np.array(integers(rng, 40, 16, dtype=F32)), np.array(integers(rng, 16, 256, dtype=F32))
    x[3, 0], x[5, 0], w[0, :200] = np.nan, -np.inf, 1
    best = jc.fuse(lambda x, w: (x @ w).argmax(1), implementation=implementation)
    found = jax.jit(best)(x, jax.device_put(w, NamedSharding(mesh, P(None, "model"))))
    assert {problem.n for problem in launched} == ({64} if implementation == "cutlass" else set())
    np.testing.assert_array_equal(found, on_cpu(lambda x, w: (x @ w).argmax(1), x, w))


def mixed_precision_loss(weights, x):
    up, down = (each.astype(BF16) for each in weights)
    return jnp.square(nn.gelu(x @ up) @ down).astype(F32).mean()


def clipped(loss):
    return lambda weights, x: optax.clip_by_global_norm(0.01).update(jax.grad(loss)(weights, x), ())[0]


@pytest.mark.thorough
def test_the_squared_norm_for_clipping_comes_with_a_gradient(on_kernels):
    args = [normal(rng, *shape, dtype=F32, scale=1 / 8) for shape in [(64, 128), (128, 64)]], normal(rng, 40, 64)
    step = clipped(mixed_precision_loss)
    assert sum("float32[]" in results_of(each) for each in plan_of(forced(step), *args)) == 2
    assert_close(jax.jit(forced(step))(*args), on_cpu(step, *args), 2e-2)


def test_a_gradient_is_written_wide_only_if_it_is_stored_wide():
    args = [spec(64, 128, dtype=F32), spec(128, 64, dtype=F32)], spec(40, 64)
    count = lambda step: sum("float32" in each.description for each in plan_of(step, *args))
    assert count(jax.grad(forced(mixed_precision_loss))) == count(forced(jax.grad(mixed_precision_loss))) == 2
    assert count(clipped(forced(mixed_precision_loss))) == 0


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.thorough
def test_the_gradients_of_a_float32_head_run_on_kernels(side, on_kernels):
    loss = lambda x, w: nn.logsumexp(jnp.dot(x, w, preferred_element_type=F32), -1).mean()
    args = normal(rng, 40, 64), normal(rng, 64, 200, scale=1 / 8)
    assert [each.path for each in plan_of(SIDES[side](loss, 2), *args)] == ["cutlass"] * 3
    assert_right(SIDES[side](loss, 2), jax.value_and_grad(loss, range(2)), *args, tolerance=4e-3)


@pytest.mark.thorough
def test_a_dot_that_sums_over_nothing_is_a_multiplication(sm90):
    def layer(x, scale, w):
        return nn.relu(jnp.einsum("btd,d->btd", x, scale) @ w)

    args = spec(4, 1024, 1024), spec(1024), spec(1024, 4096)
    assert len(plan_of(jc.fuse(layer), *args)) == 1
    assert "transpose" not in lower_for_cuda(jc.fuse(layer), *args).as_text()
    small = integers(rng, 2, 3, 4), integers(rng, 4), integers(rng, 4, 5)
    assert_same(on_cpu(jc.fuse(layer), *small), on_cpu(layer, *small))


def marked_loss(mark):
    def loss(x, gate, up, down):
        hidden = mark(nn.silu(mark(checkpoint_name(x @ gate, "gate"))) * mark(x @ up))
        return jnp.square(mark(x + mark(hidden @ down))).astype(F32).mean()

    return loss


def marks():
    one = NamedSharding(Mesh(jax.devices()[:1], ("data",), axis_types=(AxisType.Auto,)), P("data"))
    four = NamedSharding(jax.make_mesh((4,), ("data",), axis_types=(AxisType.Auto,)), P("data"))
    return [functools.partial(lax.with_sharding_constraint, shardings=each) for each in (one, four)]


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.thorough
def test_constraints_change_no_epilogue(side, monkeypatch):
    monkeypatch.setattr(
        "jax_cutlass.fusion.sums._gains", lambda merged, apart: False
    )  # No mesh has kernels for sums of products.

    def plan(mark):
        args = spec(8, 16, 64), spec(64, 128), spec(64, 128), spec(128, 64)
        return sorted((results_of(x), sorted(fused_in(x))) for x in plan_of(SIDES[side](marked_loss(mark), 4), *args))

    assert [plan(mark) for mark in marks()] == [plan(lambda x: x)] * 2


def test_a_reshard_that_moves_nothing_does_not_end_an_epilogue():
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), axis_types=(AxisType.Explicit,) * 2)):
        x, w = jax.sharding.reshard(jnp.ones((32, 64), BF16), P("data")), jnp.ones((64, 64), BF16)
        for wanted, steps in (P("data"), ["max"]), (P("data", "model"), []):
            layer = lambda x, w, wanted=wanted: nn.relu(jax.sharding.reshard(x @ w, wanted))
            assert fused_in(plan_of(forced(layer), x, w)[0]) == steps


def sharded_loss(dot):
    def loss(x, gate, up, down):
        hidden = nn.silu(dot(x, gate, P("data", "model"))) * dot(x, up, P("data", "model"))
        return jnp.square(x + dot(hidden, down, P("data"))).astype(F32).mean()

    return loss


def in_auto_axes(x, w, sharding):
    return jax.sharding.auto_axes(jnp.dot, out_sharding=sharding)(x, w)


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.thorough
def test_auto_axes_around_a_product_changes_no_epilogue(side, launched):
    def plan(side, dot):
        operations = plan_of(SIDES[side](sharded_loss(dot), 4), *args)
        return sorted((results_of(x), sorted(fused_in(x))) for x in operations if fused_in(x))

    arrays = [normal(rng, *shape, scale=1 / 8) for shape in ((32, 64), (64, 128), (64, 128), (128, 64))]
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), axis_types=(AxisType.Explicit,) * 2)):
        args = jax.device_put(arrays, [P("data"), P(None, "model"), P(None, "model"), P("model")])
        plain = plan("outside", lambda x, w, sharding: jnp.dot(x, w, out_sharding=sharding))
        assert plan(side, in_auto_axes) == plain and len(plain) == 5
        found = jax.jit(SIDES[side](sharded_loss(in_auto_axes), 4))(*args)
        assert [jax.typeof(x) for x in found[1]] == [jax.typeof(x) for x in args] and launched
    assert_close(
        found, on_cpu(jax.value_and_grad(sharded_loss(lambda x, w, _: x @ w), range(4)), *map(widened, arrays)), 2e-2
    )


def test_metadata_that_is_set_inside_auto_axes_is_kept():
    def dot(x, w):
        with set_xla_metadata(tag="inner"):
            return x @ w

    layer = lambda x, w: nn.relu(jax.sharding.auto_axes(dot, out_sharding=P("data"))(x, w))
    with jax.set_mesh(jax.make_mesh((4,), ("data",), axis_types=(AxisType.Explicit,))):
        args = jax.device_put([jnp.ones((64, 64), BF16)] * 2, [P("data"), P()])
        assert 'tag = "inner"' in jax.jit(jc.fuse(layer)).lower(*args).as_text()


@pytest.mark.parametrize("finish", [nn.relu, lambda p: nn.relu(p).T, lambda p: nn.relu(p).max(1)])
@pytest.mark.thorough
def test_a_constraint_inside_an_epilogue_still_divides_the_product(finish, launched):
    layer = lambda x, w: finish(marks()[1](x @ w))
    replicated = marks()[1].keywords["shardings"].update(spec=P())
    args = jax.device_put((integers(rng, 64, 32, dtype=F32), integers(rng, 32, 48, dtype=F32)), replicated)
    found, plain = (jax.jit(each)(*args) for each in (forced(layer), layer))
    assert found.sharding == plain.sharding and not plain.sharding.is_fully_replicated
    assert {problem.m * problem.n for problem in launched} == {16 * 48} and launched[0].demands.work
    assert_same(found, plain)


@pytest.mark.parametrize("axes", [{"data"}, pytest.param({"data", "model"}, marks=pytest.mark.thorough)], ids=len)
@pytest.mark.thorough
def test_idioms_inside_a_shard_map_keep_track_of_what_varies(axes, launched):
    def layer(x, w, bias):
        return (x @ w).reshape(-1, 2, 16) + bias + 1, (x @ w[:, :16]).argmax(1)

    mesh = jax.make_mesh((2, 1), ("data", "model"), (AxisType.Auto,) * 2)
    mapped = jax.shard_map(layer, mesh=mesh, in_specs=(P("data"), P(), P()), out_specs=P("data"), axis_names=axes)
    args = integers(rng, 32, 16), integers(rng, 16, 32), integers(rng, 2, 16)
    with jax.set_mesh(mesh):
        results = jax.jit(forced(mapped))(*args)
    assert len(launched) == 2 and all(problem.demands.work for problem in launched)
    jax.tree.map(assert_same, results, on_cpu(layer, *args))


def test_a_call_takes_a_token_beside_a_reshaped_result():
    def layer(x, w):
        y = ((x @ w).reshape(32, 2, 16) + 1).reshape(32, 32).astype(F32)
        call = jax.ffi.ffi_call("sink", [jax.typeof(token := lax.create_token()), spec(4)], has_side_effect=True)
        return call(token, y - (y * y).sum(1, keepdims=True))[1]

    assert "@sink" in jax.jit(jc.fuse(layer)).lower(spec(32, 16), spec(16, 32)).as_text()


def test_a_constraint_to_one_device_still_decides_where_the_program_runs():
    device = jax.devices()[3]
    sharding = NamedSharding(Mesh([device], ("data",), axis_types=(AxisType.Auto,)), P("data"))
    layer = jc.fuse(lambda x: nn.relu(lax.with_sharding_constraint(x @ x, sharding)))
    assert jax.jit(layer)(np.ones((8, 8), "float32")).devices() == {device}


@jax.custom_jvp
def through_a_unit_axis(x):
    return jnp.abs(x.reshape(1, *x.shape)).reshape(x.shape)


through_a_unit_axis.defjvps(lambda tangent, _, x: tangent * jnp.sign(x))


def both_signs(sums):
    return jnp.concatenate([nn.relu(sums), nn.relu(-sums)], -1)


# None of these is the idiom that it resembles.
LOOKALIKES = {
    "a broadcast that permutes": lambda x, w: jnp.abs(lax.broadcast_in_dim(x @ w, (512, 8), (1, 0))) + 1,
    "a call with shapes of its own": lambda x, w: through_a_unit_axis((x @ w)[None]).reshape(8, 4, 128) + 1,
    "an index that wraps": lambda x, w: lax.argmax(x @ w, 1, jnp.uint8),
    "halves of a convolution": lambda x, w: both_signs(lax.conv(x[None], w.reshape(-1, 8, 4)[:16], (1,), "SAME")),
    "a constraint before a stack": lambda x, w: jnp.stack([p := marks()[1](x @ w)[None], abs(p)], 1).squeeze(0) * 2,
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_lookalikes_are_right(name, launched):
    args = np.asarray(integers(rng, 8, 16, dtype=F32)), np.asarray(integers(rng, 16, 512, dtype=F32))
    assert_same(jax.jit(forced(LOOKALIKES[name]))(*args), jax.jit(LOOKALIKES[name])(*args))
    assert launched


def test_a_constraint_to_one_device_leaves_the_results_on_other_meshes_alone():
    mesh = Mesh(jax.devices()[:1], ("other",), axis_types=(AxisType.Explicit,))
    other, x = jax.device_put(np.ones(4, "float32"), NamedSharding(mesh, P("other"))), np.ones((8, 8), "float32")
    layer = lambda other, x: (other * 2, nn.relu(marks()[0](x @ x)))
    found, plain = (jax.jit(each)(other, x) for each in (jc.fuse(layer), layer))
    assert [each.sharding for each in found] == [each.sharding for each in plain]


@pytest.mark.gpu
@pytest.mark.parametrize("reduce", [jnp.argmin, jnp.argmax])
def test_indices_from_the_hopper_family(reduce, poisoned):
    x, centres = integers(rng, 8200, 256), integers(rng, 3000, 256)
    for axis in (0, 1):
        nearest = forced(lambda x, c, axis=axis: reduce(jnp.dot(x, c.T, preferred_element_type=F32), axis))
        assert plan_of(nearest, x, centres)[0].config.family == "hopper"
        exact = getattr(np, reduce.__name__)(np.float32(x) @ np.float32(centres).T, axis)
        np.testing.assert_array_equal(jax.jit(nearest)(x, centres), exact)


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["split", "alternate"])
def test_a_large_gate_from_one_weight_is_right(form, poisoned):
    args = [
        normal(rng, *shape, scale=x)
        for *shape, x in [(4, 1000, 512, 1), (512, 2048, 0.05), (2048, 1), (1024, 512, 0.03)]
    ]
    loss = gated_loss(GATES[form])
    step = SIDES["outside"](loss, 4)
    assert {each.config.family for each in plan_of(step, *args) if "quick_logistic" in fused_in(each)} == {"hopper"}
    assert_right(step, jax.value_and_grad(loss, range(4)), *args)


@pytest.mark.thorough
def test_layers_share_the_tracing_of_equal_steps_and_of_no_others(emulated, monkeypatch):
    def layers(powers, x, w):
        for power in powers:
            x = (((x @ w) ** power).reshape(16, 4, 4) + 1).reshape(16, 16)
        return x

    counts, emitted = [], builder.emitted
    monkeypatch.setattr(builder, "emitted", lambda *args: counts.append(counts.pop() + 1) or emitted(*args))
    x, w = integers(rng, 16, 16, dtype=F32), np.eye(16, dtype=F32)
    for powers in (2,), (2, 2), (2, 3):
        counts.append(0)
        assert_same(jax.jit(forced(functools.partial(layers, powers)))(x, w), layers(powers, x, w))
    assert 0 < counts[0] == counts[1] < counts[2]


@pytest.mark.parametrize("shape", [(8, 16, 64), (128, 64), (8, 16, 4, 16)])
def test_a_broadcast_that_is_rounded_afterwards_keeps_its_values(shape, emulated):
    def function(x, w, rows):
        spread = lax.broadcast_in_dim(rows, shape, [0])
        return (x @ w).reshape(shape) + spread.astype(BF16), spread

    args = integers(rng, 128, 32) % 2, integers(rng, 32, 64) % 2, jnp.arange(shape[0], dtype=F32) + 2**-10
    (total, spread), exact = jax.jit(forced(function))(*args), on_cpu(function, *args)
    assert emulated
    assert_close(total, exact[0], 1e-2)
    assert_same(spread, exact[1])


@pytest.mark.parametrize("side", SIDES)
def test_an_algorithm_rounds_the_float32_cotangent_of_its_product(side, emulated):
    def loss(x, w):  # `jax.nn.dot_product_attention` computes its logits so.
        logits = jnp.dot(x, w, precision=lax.DotAlgorithmPreset.BF16_BF16_F32, preferred_element_type=F32)
        return jnp.sin(logits).sum()

    args = integers(rng, 64, 32) % 2, integers(rng, 32, 64) % 2
    assert_right(SIDES[side](loss, 2), jax.value_and_grad(loss, (0, 1)), *args)
    assert [kernel.problem.math.name for kernel in emulated] == ["bfloat16"] * 3


@pytest.mark.thorough
def test_masks_that_are_joined_after_broadcasts_keep_their_values(emulated):
    def function(x, w, square, rows):
        shape = 2, 3, 16, 16  # The mask is square, so that only its values show a wrong order of axes.
        turned = lax.broadcast_in_dim(square, shape, (2, 3)).swapaxes(2, 3)
        mask = (jnp.ones(shape, bool) & turned | ~lax.broadcast_in_dim(rows, shape, (0, 2))) & True
        return jnp.where(mask, x @ w, -1), mask

    masks = rng.random((16, 16)) < 0.5, rng.random((2, 16)) < 0.7
    args = integers(rng, 2, 3, 16, 32) % 2, integers(rng, 32, 16) % 2, *masks
    for result, exact in zip(jax.jit(forced(function))(*args), on_cpu(function, *args)):
        assert_same(result, exact)
    assert [x.dtype for kernel in emulated for x in kernel.graph.inputs if len(x.labels) == 3] == ["bool"]
