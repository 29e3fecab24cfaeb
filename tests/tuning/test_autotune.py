"""What `autotune` finds, chooses, refuses and keeps."""

import re
import time
import warnings
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import shards
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import BF16, F32, assert_same, integers, lower_for_cuda, plan_of, spec, wide

import jax_cutlass as jc
from jax_cutlass.fusion.functions import Function
from jax_cutlass.lowering import target
from jax_cutlass.lowering.kernel_call import Call
from jax_cutlass.plan import tuning_file
from jax_cutlass.runtime import compiler
from jax_cutlass.tuning import discovery, search, timing

A, B = spec(96, 64), spec(64, 72)


def tune(function, *args, **options):
    return jc.autotune(function, *args, progress=False, **options).operations


def shortlist(function, *args):
    return discovery.tasks(Function(function, args), target.find_gpu())[0].shortlist()


def two_products(a, b):
    return jc.gemm(a[:8], b), jc.gemm(a, b)


@pytest.mark.parametrize("wrap", [jax.jit, lambda function: function], ids=["jit", "eager"])
@pytest.mark.thorough
def test_a_later_call_uses_the_result(bench, emulated, wrap, capsys):
    rng, product = np.random.default_rng(0), wrap(jc.gemm)
    a, b = integers(rng, *A.shape), integers(rng, *B.shape)
    heuristic, _, winner = shortlist(product, a, b)
    bench[winner] = 80.0
    product(a, b)
    assert emulated[-1].config == heuristic
    report = jc.autotune(product, a, b)
    (found,) = report.operations
    assert (found.status, found.path, found.config, found.heuristic_config) == ("tuned", "cutlass", winner, heuristic)
    assert (found.microseconds, found.heuristic_microseconds, found.xla_microseconds) == (80, 100, 200)
    assert "Tuning 1/1" in capsys.readouterr().err and f"80.0 µs: {winner}" in str(report)
    emulated.clear()
    assert_same(product(a, b), wide(a) @ wide(b))
    assert emulated[-1].config == winner


def test_noise_is_no_reason_to_change(bench, emulated):
    heuristic, other, _ = shortlist(jc.gemm, A, B)
    bench.update({other: 99.5, None: 99.5})
    (found,) = tune(jc.gemm, A, B)
    assert (found.path, found.config) == ("cutlass", heuristic)


def test_xla_can_win(bench, emulated):
    bench[None] = 50.0
    assert tune(jc.gemm, A, B)[0].path == plan_of(jc.gemm, A, B)[0].path == "xla"


@pytest.mark.thorough
def test_the_order_of_tiles_is_tuned_too(bench, emulated):
    a, b = spec(700, 16), spec(16, 700)
    winner = replace(shortlist(jc.gemm, a, b)[0], raster="m", band=1)
    bench[winner] = 90.0
    assert winner not in shortlist(jc.gemm, a, b) and tune(jc.gemm, a, b)[0].config == winner


@pytest.mark.parametrize("activation", [None, "gelu"])
@pytest.mark.parametrize(
    "fault, cause",
    [
        (lambda y: y.at[5, 7].add(0.5), "gave wrong values"),
        (lambda y: y.at[-1, -1].set(jnp.nan), "gave wrong values"),
        (lambda y: y * 1.03, "gave wrong values"),
        (lambda y: jax.pure_callback(lambda y: 1 / 0, y, y), "failed to run"),
        (None, "failed to compile: NVRTC refused"),
    ],
)
@pytest.mark.thorough
def test_a_bad_candidate_is_skipped_and_reported(bench, emulated, monkeypatch, fault, cause, activation):
    layer, launch = lambda a, b: jc.gemm(a, b, activation=activation), Call.launch
    bad, _, good = shortlist(layer, A, B)
    bench.update({bad: 1.0, good: 90.0})

    def faulty(call, operands):
        if replace(call.kernel.config, band=bad.band) != bad:
            return launch(call, operands)
        if fault is None:
            raise compiler.CompileError("NVRTC refused")
        return [fault(*launch(call, operands))]

    monkeypatch.setattr(Call, "launch", faulty)
    with pytest.warns(UserWarning, match=f"{bad} {cause}"):
        (found,) = tune(layer, A, B)
    assert found.config == good and found.heuristic_microseconds is None and cause in found.rejected[0]


def test_where_no_kernel_is_right_xla_runs(bench, emulated, monkeypatch):
    monkeypatch.setattr(Call, "launch", lambda call, operands: [-each for each in call.in_xla(operands)])
    with pytest.warns(UserWarning, match="gave wrong values"):
        (found,) = tune(jc.gemm, A, B)
    assert (found.status, found.config) == ("failed", None) and "no kernel was right" in plan_of(jc.gemm, A, B)[
        0
    ].reason
    with pytest.warns(UserWarning, match="A kernel is demanded .* but none was right"):
        lower_for_cuda(lambda a, b: jc.gemm(a, b, implementation="cutlass"), A, B)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_reference_of_nans_passes_nothing(bench, emulated, monkeypatch, sign):
    monkeypatch.setattr(Call, "launch", lambda call, operands: [3 - 7 * each for each in call.in_xla(operands)])
    layer = lambda a, b, scale: jc.gemm(a, b, epilogue=lambda x: x / jnp.sqrt(sign * scale))
    with warnings.catch_warnings(action="ignore"):
        assert tune(layer, A, B, spec(dtype=F32))[0].status == "failed"


@pytest.mark.thorough
def test_the_gradients_of_a_step_that_updates_its_arguments_are_found(bench):
    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda model: model(x).var())(model))

    model = nnx.Sequential(jc.nnx.Linear(64, 128, rngs=nnx.Rngs(0)), jc.nnx.Linear(128, 32, rngs=nnx.Rngs(0)))
    arguments = model, nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param), spec(96, 64, dtype=F32)
    assert len(tune(nnx.jit(step), *arguments, budget=0)) == 5


def test_jaxs_strict_settings_do_not_stop_it(bench, emulated):
    with jax.numpy_dtype_promotion("strict"), jax.transfer_guard("disallow"), jax.debug_nans(True):
        assert tune(jc.gemm, A, B)[0].status == "tuned"


def training_step(x, gate, up, down, bias):
    def loss(*weights):
        gate, up, down, bias = weights
        hidden = jax.nn.gelu(jax.nn.silu(x @ gate) * (x @ up) @ down + bias)
        return jnp.square(jax.nn.relu(hidden @ down.T)).mean()

    return jc.fuse(jax.grad(loss, range(4)))(gate, up, down, bias)


FUNCTIONS = {
    "a training step": (training_step, spec(72, 64), spec(64, 128), spec(64, 128), spec(128, 64), spec(64)),
    "integers": (lambda a, b: jc.gemm(a, b, trans_b=True), *[spec(40, 3000, dtype="int8")] * 2),
    "complex": (lambda a, b: jc.gemm(a, b, trans_a="conj", alpha=2j), *[spec(40, 40, dtype="complex64")] * 2),
    "a steep function": (jc.fuse(lambda a, b, c: jnp.exp(a @ b / 0.07 + c)), spec(64, 512), spec(512, 72), spec(72)),
    "a step": (jc.fuse(lambda a, b, c: jnp.where(a @ b * 0.1 + c > 0, c, 0)), A, B, spec(72)),
    "a pole": (lambda a, b: jc.gemm(a, b, epilogue=lambda x: 1 / (x * 0.1 - 0.075)), *[spec(40, 40, dtype=F32)] * 2),
    "a long sum": (jc.gemm, spec(8, 20000), spec(20000, 8)),
    "NaNs, a mask and sums": (
        lambda a, b, mask: jc.gemm(a, b, epilogue=lambda x: (jnp.log(x), jnp.where(mask, x, 0).sum(0), x > 0.3)),
        *[spec(40, 40, dtype=F32)] * 2,
        spec(40, 40, dtype=bool),
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.thorough
def test_no_right_kernel_is_refused(bench, emulated, name, file):
    found = tune(*FUNCTIONS[name])
    assert found and all(each.status == "tuned" and not each.rejected for each in found)
    assert len(tuning_file.read(file)) == len(found)
    assert all("tuned, as" in str(operation) for operation in plan_of(*FUNCTIONS[name]))


@pytest.mark.thorough
def test_it_finds_each_problem_once_and_leaves_explicit_configs(bench, emulated):
    def function(a, b, count):
        inner = jax.lax.scan(lambda _, x: (0, jc.gemm(x, b)), 0, jnp.stack([a] * count))[1]
        return inner, jc.gemm(a + 1, b), jc.gemm(a[:8], b, config=jc.Config())

    assert [each.problem.split()[2] for each in tune(function, A, B, 3)] == ["m=96"]


@pytest.mark.thorough
def test_an_interruption_keeps_what_was_found(bench, emulated, monkeypatch, file):
    microseconds, finals = timing.Rig.microseconds, []

    def interrupted(rig, programs, rounds, burst_s):
        finals.extend([rounds] * (rounds == search._FINAL_ROUNDS))
        if len(finals) == 2 and rounds == search._FINAL_ROUNDS:
            raise KeyboardInterrupt
        return microseconds(rig, programs)

    monkeypatch.setattr(timing.Rig, "microseconds", interrupted)
    with pytest.raises(KeyboardInterrupt):
        tune(two_products, A, B)
    assert {key.split()[2]: x.partial for (_, key), x in tuning_file.read(file).items()} == {"m=96": False, "m=8": True}
    assert [each.status for each in tune(two_products, A, B)] == ["kept", "tuned"]
    assert [each.status for each in tune(two_products, A, B, retune=True)] == ["tuned", "tuned"]


@pytest.mark.thorough
def test_the_budget_ends_the_search(bench, emulated, monkeypatch):
    assert [each.status for each in tune(two_products, A, B, budget=0)] == ["skipped"] * 2
    microseconds, monotonic = timing.Rig.microseconds, time.monotonic

    def slow(*args):
        monkeypatch.setattr(time, "monotonic", lambda: monotonic() + 1000)
        return microseconds(*args)

    monkeypatch.setattr(timing.Rig, "microseconds", slow)
    assert [each.status for each in tune(two_products, A, B, budget=999)] == ["partial", "skipped"]


@pytest.mark.thorough
def test_another_file_is_written_and_used(bench, emulated, file):
    bench[None], other = 50.0, file.parent / "team" / "ours.json"
    assert jc.autotune(jc.gemm, A, B, file=str(other), progress=False).file == other
    assert not file.read_text() and str(other) in plan_of(jc.gemm, A, B)[0].reason


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.thorough
def test_shards_are_tuned_at_their_own_shapes(bench, monkeypatch, kind):
    shards.install(monkeypatch, target.find_gpu())
    configs, launch = [], Call.launch

    def spy(call, operands):
        configs.append(call.kernel.config)
        return [x.astype(BF16) for x in launch(call, operands)]

    monkeypatch.setattr(Call, "launch", spy)
    mesh, rng = jax.make_mesh((4,), ("x",), (kind,), devices=jax.devices("cpu")[:4]), np.random.default_rng(0)
    a, b = jax.device_put(integers(rng, 4 * 96, 64), NamedSharding(mesh, P("x"))), integers(rng, 64, 72)
    product, winner = jax.jit(jc.gemm), shortlist(jc.gemm, A, B)[2]
    with jax.set_mesh(mesh):
        product(a, b)
        for times, wanted in (({winner: 80.0}, {winner}), ({None: 50.0}, set())):
            bench.update(times)
            assert [each.problem.split()[2] for each in tune(product, a, b, retune=True)] == ["m=96"]
            configs.clear()
            assert_same(product(a, b), wide(a) @ wide(b))
            assert {*configs} == wanted


@pytest.mark.parametrize(
    "options, message",
    [
        ({"budget": -1}, "budget=-1 is not allowed: use a number of seconds"),
        ({"budget": "1m"}, "budget='1m' is not allowed"),
        ({"file": 3}, "file=3 is not allowed: use a path"),
        ({"retune": "yes"}, "retune='yes' is not allowed"),
        ({"file": "/proc/nowhere/tuning.json"}, "/proc/nowhere/tuning.json cannot be written"),
    ],
)
def test_bad_arguments(bench, options, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        jc.autotune(jc.gemm, A, B, **options)


def test_it_needs_a_gpu_and_untraced_arguments(monkeypatch):
    monkeypatch.setattr(target, "attached_gpu", lambda: None)
    with pytest.raises(RuntimeError, match="needs a CUDA GPU"):
        jc.autotune(jc.gemm, A, B)
    with pytest.raises(TypeError, match="call autotune outside jit"):
        jax.eval_shape(lambda a, b: jc.autotune(jc.gemm, a, b), A, B)


def test_timing_tells_slow_from_fast():
    runs = {delay: lambda repeats, delay=delay: time.sleep(delay * repeats) for delay in (0.001, 0.02)}
    found = timing.medians(runs, rounds=3)
    assert 0.001 <= found[0.001] < 0.02 <= found[0.02]


@pytest.mark.gpu
@pytest.mark.parametrize("name", FUNCTIONS)
def test_on_the_gpu(name, monkeypatch):
    monkeypatch.setattr("jax_cutlass.backends.shortlist._COUNT", 2)
    monkeypatch.setattr(timing, "_MAX_SETS", 2)
    monkeypatch.setattr(search, "_FINAL_ROUNDS", 1)
    found = tune(*FUNCTIONS[name])
    assert found and all(each.status == "tuned" and each.microseconds > 0 and not each.rejected for each in found)
