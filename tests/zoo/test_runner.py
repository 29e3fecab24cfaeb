"""The zoo's steps, its check of their results, and the command that runs them."""

import functools
import sys
import time
from concurrent.futures.process import BrokenProcessPool

import jax
import jax.numpy as jnp
import pytest
import training as command
import zoo_models
from zoo import checking, runner
from zoo.catalog import MODELS, Entry
from zoo.model import Size
from zoo.placeholders import placeholders
from zoo.steps import FUSED_SIDES, Training

import jax_cutlass as jc

SIZE = Size(2, 4, 32, 256)


@pytest.fixture(scope="module")
def training():
    return Training(zoo_models.mlp(SIZE))


@pytest.fixture(scope="module")
def reference(training):
    start = functools.partial(jax.jit(training.start), jax.random.key(0))
    return checking.Reference(jax.jit(training.step("xla")), start)


@pytest.mark.thorough
def test_a_step_trains_the_weights_and_updates_the_buffers(training):
    step, (first, batch) = jax.jit(training.step("inside")), jax.jit(training.start)(jax.random.key(0))
    second, before = step(first, batch)
    assert step(second, batch)[1] < before
    assert first.buffers and all((x != y).any() for x, y in zip(first.buffers, second.buffers, strict=True))


@pytest.mark.thorough
@pytest.mark.parametrize("side", FUSED_SIDES)
def test_a_step_on_kernels_passes_the_check(training, reference, side, emulated):
    verdict = reference.judge(jax.jit(training.step(side)))
    assert emulated and verdict.wrong == () and 0 < verdict.difference < 0.02


@pytest.mark.parametrize("factor", [1.1, jnp.nan])
def test_the_check_names_one_small_gradient_that_is_off(training, reference, factor):
    def step(state, batch):
        state, loss = training.step("xla")(state, batch)
        state.momenta["layers_3/bias"] *= factor
        return state, loss

    assert reference.judge(jax.jit(step)).wrong == ("layers_3/bias",)


@pytest.mark.thorough
def test_only_the_fused_sides_use_the_library(training):
    assert not jc.explain(training.step("xla"), *training.arguments, arch="sm90").operations
    assert all(jc.explain(training.step(side), *training.arguments, arch="sm90").operations for side in FUSED_SIDES)


@pytest.fixture
def main(monkeypatch):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["training.py", *arguments])
        command.main()

    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.75")  # The command sets it, and this puts it back.
    return run


@pytest.mark.thorough
def test_the_command_times_a_model_after_one_that_crashes(main, monkeypatch, capsys):
    for name in ("crash", "mlp"):
        monkeypatch.setitem(MODELS, name, Entry(name, f"zoo_models:{name}", SIZE))
    with pytest.raises(SystemExit, match=r"These failed: crash$"):
        main("--small", "--rounds=1", "crash", "mlp")
    out, err = capsys.readouterr()
    rows = [line.split(" | ") for line in out.splitlines() if line.startswith("| mlp")]
    assert [row[1] for row in rows] == ["none", "inside", "outside"] and rows[0][3] == "1.000×"
    assert all(float(row[2]) > 0 for row in rows) and "WRONG" not in out and "crash failed, crashed" in err


@pytest.mark.thorough
def test_a_process_that_hangs_is_ended():
    with pytest.raises(BrokenProcessPool):
        runner.isolated(1, time.sleep, 60)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["lama"], "no model 'lama'. The models are llama,"),
        (["--shard=1", "vit"], "either --shard or"),
        (["--rounds=0"], "--rounds is 0, and must be at least 1"),
    ],
)
def test_bad_arguments(main, capsys, arguments, message):
    with pytest.raises(SystemExit):
        main(*arguments)
    assert message in capsys.readouterr().err


def test_placeholders_last_only_as_long_as_their_block():
    with placeholders("not_installed"):
        import not_installed.part

        with pytest.raises(ModuleNotFoundError):
            import not_installed_either  # noqa: F401
    assert not_installed.part.anything
    with pytest.raises(ModuleNotFoundError):
        import not_installed.part
