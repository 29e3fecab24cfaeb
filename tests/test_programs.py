"""Random whole programs keep to the error bound under `fuse`, and the check of that bound can fail."""

import sys

import jax.numpy as jnp
import numpy as np
import pytest
import tf32

import jax_cutlass as jc
from jax_cutlass.lowering import kernel_call
from jax_cutlass.variants.summed.variant import Summed
from soak import __main__ as command
from soak.bounds import Wrong
from soak.cases import PROGRAM_SHAPES
from soak.programs.bound import Errors
from soak.programs.generator import generate
from soak.programs.program import Input, Program
from soak.programs.trial import ProgramTrial
from soak.workers import ANSWER

FIRST = [generate(0, number) for number in range(0, 24 * PROGRAM_SHAPES, PROGRAM_SHAPES)]
# Programs that have found a fault, by the kind of fault. A change to the generator gives these numbers to others.
FINDERS = {
    "a result over its operand": [150, 1110],
    "two definitions of a value": [375],
    "an integer by a float, and a lost symbolic zero": [225, 175, 240],
    "an update of a kernel's result": [1020],
}
MERGING = 285  # This program has siblings and a norm under a gradient.


class EmulatedTrial(ProgramTrial):
    def plain(self):
        return tf32.round_in_xla(super().plain())


@pytest.fixture
def checked(on_kernels, monkeypatch):
    """Gives a function that checks a program, and returns how many of its products ran on kernels."""
    if not on_kernels:
        tf32.round_in_kernels(monkeypatch)

    def check(program):
        trial = (ProgramTrial if on_kernels else EmulatedTrial)(program)
        try:
            trial.run()
        except Exception as error:
            error.add_note(f"{trial.program}\npython -m soak --programs {program.seed[1]}")
            raise
        return trial.facts["on_kernels"]

    return check


@pytest.mark.parametrize("part", range(4))
@pytest.mark.thorough
def test_a_sample_of_programs_keeps_to_the_bound(part, checked):
    programs = [x for x in FIRST[part::4] if "many tiles" not in x.features]
    assert sum(map(checked, programs)) > 0


@pytest.mark.parametrize("fault", FINDERS)
def test_the_programs_that_found_a_fault_keep_to_the_bound(fault, checked, on_kernels):
    programs = [generate(0, number) for number in FINDERS[fault]]
    if not on_kernels and "many tiles" in programs[0].features:
        pytest.skip("the emulator never gets one buffer as both an operand and a result")
    assert sum(map(checked, programs)) > 0


@pytest.mark.thorough
def test_the_programs_reach_long_sums_shared_launches_and_the_sums_of_a_norm(checked, sm90):
    with kernel_call.watching() as calls:
        checked(generate(0, MERGING))
    assert any(call.kernel.members for call in calls)
    assert any(isinstance(x.spec.variant, Summed) and len(x.spec.variant.later) > 1 for x in calls)
    # As jax 0.11 writes this short norm, the kernel takes all of it.
    norms = [x.kernel.graph for x in calls if "square" in x.kernel.fused.steps]
    assert any(graph.outputs[-1].reduction or graph.segment for graph in norms)


def test_a_number_names_one_program_and_the_soak_has_every_feature():
    programs = [generate(0, number) for number in range(0, 2000, PROGRAM_SHAPES)]
    assert programs[: len(FIRST)] == FIRST and generate(1, 0).source != FIRST[0].source
    assert len({x.source for x in programs}) > 0.95 * len(programs)
    assert generate(0, 1).source == FIRST[0].source and generate(0, 1).extents != FIRST[0].extents
    features = (
        *("several readers", "comparison", "reduction", "top_k", "in-place update", "loop", "cond", "checkpoint"),
        *("mixed dtypes", "integer operand", "degenerate shape", "stop_gradient", "ragged dot", "convolution"),
        *("outer product", "matrix-vector product", "row-by-row product", "siblings", "sum of products", "norm"),
    )
    for feature in features:
        modes = {x.mode for x in programs if feature in x.features}
        assert "fuse(f)" in modes and modes & {"fuse(grad(f))", "grad(fuse(f))"}, feature


@pytest.mark.parametrize(
    "fault, message",
    [
        (lambda y, x: y * (1 + 2.0**-20), "has an error of"),
        (lambda y, x: jnp.where(x[0, 0] > 0.7, y.at[3, 5].set(0), y), "has an error of"),  # in a quarter of the draws
        (lambda y, x: y.at[3, 5].set(jnp.nan), "1 NaNs"),
        (lambda y, x: y.astype(jnp.float16), r"is float16\[16, 16\], and plain JAX gives float32"),
        (lambda y, x: y[None], r"is float32\[1, 16, 16\]"),
        (lambda y, x: [y], "the results are"),
    ],
)
def test_a_planted_fault_is_found(fault, message, monkeypatch):
    monkeypatch.setattr(jc, "fuse", lambda f, implementation: lambda x: fault(f(x), x))
    source, inputs = "main = fuse(lambda x: jnp.tanh(x @ x / 4))", (Input("x", ("m", "m"), "f32"),)
    with pytest.raises(Wrong, match=message):
        ProgramTrial(Program(source, inputs, {"m": 16}, "fuse(f)", "auto", frozenset(), (0, 0))).run()


@pytest.mark.parametrize("factor, fails", [(1, False), (1.7, False), (4, True)])
def test_luck_raises_no_alarm_and_hides_no_fault(factor, fails):
    """Each error is that of a scalar. Where nothing is wrong, one in fifty is a thousand times larger."""
    rng = np.random.default_rng(0)
    for _ in range(50):
        plain, fused = abs(rng.normal(size=(2, 400))) * np.where(rng.random((2, 400)) < 0.02 * (not fails), 1000, 1)
        looks = (Errors("y", 0, [1e6] * n, [*plain[:n]], [*factor * fused[:n]]) for n in range(8, 401, 8))
        assert any(x.is_surely_beyond_bound for x in looks) == fails


def test_one_outlier_hides_no_steady_error():
    assert Errors("y", 0, [1] * 24, [1e-7] * 24, [3e-4] * 23 + [1]).is_surely_beyond_bound


def test_a_result_that_plain_jax_gets_wholly_wrong_is_undecided_but_an_exact_zero_is_not():
    lost = Errors("y", 0, [1] * 24, [1] * 24, [60] * 24)
    assert not lost.is_within_bound and not lost.is_surely_beyond_bound
    assert Errors("y", 0, [0] * 24, [0] * 24, [1e-9] * 24).is_surely_beyond_bound


WORKER = f"""if True:
    import json, sys
    jobs = open(sys.argv[-1])
    print("{ANSWER}{{}}", flush=True)
    for number in (json.loads(job)["number"] for job in jobs):
        error = f"result[0] has {{number}} NaNs" if number in (3, 4, 7) else None
        facts = dict(error=error, about="its source", products=4, on_kernels=number % 2, verdict="within the bound")
        print("{ANSWER}" + json.dumps(facts), flush=True)
"""


def test_the_soak_counts_structures_and_kernels_and_groups_failures(tmp_path, capsys):
    status = command.main(["--workers=1", f"--logs={tmp_path}", "--programs=0-9"], [sys.executable, "-c", WORKER])
    output = capsys.readouterr().out
    assert status == 1 and output.count("its source") == 2 and "soak --seed 0 --programs 4" in output
    assert "10 of 2 structures, and 5 with a kernel. Kernels took 5 of 40 products" in output
    assert "failed with 'has N NaNs': 3-4,7" in output and "programs: 7 passed, 3 FAILED" in output
