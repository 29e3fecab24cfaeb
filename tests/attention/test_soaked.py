"""The soak's attentions are right, reach every kernel, and fail where a kernel has a fault."""

import sys

import attention_emulator
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cutlass.attention.kernels import blocks, calls
from jax_cutlass.attention.kernels.tiling import Pass
from soak import __main__ as command
from soak import cases, sanitizers
from soak.attention.scoring import MASKS, SCORES
from soak.attention.trial import AttentionTrial
from soak.bounds import Wrong
from soak.problems import check_results
from soak.workers import ANSWER, Outcome

KINDS = range(0, 144, cases.ATTENTION_SHAPES)
CAUSAL = cases.TINY_ATTENTION["attention-causal"]


@pytest.mark.parametrize(
    "number",
    [pytest.param(x + kind % 3, marks=[pytest.mark.thorough] if kind >= 3 else []) for kind, x in enumerate(KINDS)],
)
@pytest.mark.sampled
def test_an_attention_passes_and_fails_with_a_misplaced_element(number, emulated):
    trial = AttentionTrial(cases.attention(0, number))
    results = trial.run()
    for index in (0, 3):  # These are the result and the values' gradient, which no mask makes all zeros.
        swapped, ends = results[index].copy(), [np.argmin(results[index]), np.argmax(results[index])]
        swapped.flat[ends] = swapped.flat[ends[::-1]]
        with pytest.raises(Wrong, match=f"result {index} has 2 wrong"):
            check_results(trial.problem, [*results[:index], swapped, *results[index + 1 :]])


@pytest.mark.parametrize("number", [144, *(pytest.param(x, marks=pytest.mark.thorough) for x in range(151, 216, 7))])
@pytest.mark.sampled
def test_a_step_of_decoding_passes_and_fails_if_it_is_off_by_two_percent(number, emulated):
    trial = AttentionTrial(cases.attention(0, number))
    (result,) = trial.run()
    assert all("decoding" in name for name in trial.facts["names"])
    with pytest.raises(Wrong, match="result 0 has"):
        check_results(trial.problem, [(result * 1.02).astype(result.dtype)])


def test_the_kinds_have_every_mask_and_score_function_and_both_interfaces():
    drawn = [AttentionTrial(cases.attention(0, number)).draw.chosen for number in KINDS]
    for name, options in {"mask": MASKS, "score": SCORES, "labelled": (False, True), "sinks": (False, True)}.items():
        assert {each[name] for each in drawn if name in each} == {*options}


@pytest.mark.thorough
def test_the_sanitizers_get_every_kernel_and_can_tell_the_cases_apart(emulated):
    ran = {}
    for name, case in cases.TINY_ATTENTION.items():
        (trial := AttentionTrial(case, crowded=True)).run()
        ran[name] = Outcome(**trial.facts)
    traits = {"decoding_forward", *(f"attention{x.value or '_forward'}" for x in Pass)}
    assert {x for each in ran.values() for x in each.traits} == traits
    for name, outcome in ran.items():
        for kernel in outcome.names:
            log = f"========= Invalid __global__ read\n=========     at {kernel}+0x70\n========= ERROR SUMMARY: 1 error"
            assert [x for x, found in sanitizers.verdicts(log, 1, ran).items() if found.error] == [name]


def test_a_block_that_is_wrongly_skipped_fails(emulated, monkeypatch):
    table = blocks.table
    monkeypatch.setattr(blocks, "table", lambda *args: (table(*args)[0].at[4, :2].set(2), table(*args)[1]))
    with pytest.raises(Wrong, match=r"result 0 has .* within \[0, 256, "):
        AttentionTrial(CAUSAL).run()


@pytest.mark.parametrize("index, name", [(1, "query"), (2, "key"), (3, "value")])
def test_a_gradient_that_is_off_by_two_percent_fails(index, name, emulated, monkeypatch):
    backward = calls.backward

    def faulty(*args):
        found = backward(*args)
        return found._replace(**{name: getattr(found, name) * jnp.bfloat16(1.02)})

    monkeypatch.setattr(calls, "backward", faulty)
    with pytest.raises(Wrong, match=f"result {index} has"):
        AttentionTrial(CAUSAL).run()


def test_a_last_bit_that_differs_in_the_second_run_fails(emulated, monkeypatch):
    run, runs = attention_emulator.run, []

    def unsteady(*args):
        runs.append(written := run(*args))
        written[0].reshape(-1).view(np.uint8)[0] ^= len(runs) == 4
        return written

    monkeypatch.setattr(attention_emulator, "run", unsteady)
    with pytest.raises(Wrong, match="other bits"):
        AttentionTrial(CAUSAL).run()


def test_the_command_reports_each_attention(tmp_path, capsys):
    worker = f"""if True:
        import json, sys
        jobs = open(sys.argv[-1])
        print("{ANSWER}{{}}", flush=True)
        for job in map(json.loads, jobs):
            is_wrong = job == {{"job": "attention", "seed": 5, "number": 7}}
            print("{ANSWER}" + json.dumps({{"error": "wrong bits" if is_wrong else None}}), flush=True)
    """
    status = command.main(
        ["--attention", "--seed=5", "--workers=1", f"--logs={tmp_path}"], [sys.executable, "-c", worker]
    )
    output = capsys.readouterr().out
    assert status == 1 and "attention: 215 passed, 1 FAILED 7" in output and "--seed 5 --attention 7" in output
    assert "problems" not in output
