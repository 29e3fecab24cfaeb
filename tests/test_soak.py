"""The soak's problems are right, and each of its checks can fail."""

import sys
from dataclasses import replace

import jax
import numpy as np
import pytest

from soak import __main__ as command
from soak import cases, replays, sanitizers
from soak.bounds import Bounded, Wrong, check
from soak.problems import Trial, check_results
from soak.workers import ANSWER, Outcome

# Each operation has its last among these problems.
SAMPLE = {
    case.operation: replace(case, small=True)
    for case in (cases.numbered(0, x) for x in (*range(300), *range(1800, 1835), *range(2040, 2100)))
}


@pytest.mark.parametrize("operation", SAMPLE)
def test_a_problem_passes_and_fails_with_a_misplaced_element_or_a_dropped_term(operation, emulated, sm90):
    trial = Trial(SAMPLE[operation])
    first, *others = trial.run()
    assert emulated and trial.facts["traits"]

    swapped, ends = first.copy(), [np.argmin(first.real), np.argmax(first.real)]
    swapped.flat[ends] = first.flat[ends[::-1]]
    with pytest.raises(Wrong, match="result 0 has 2 wrong"):
        check_results(trial.problem, [swapped, *others])

    leaves, structure = jax.tree.flatten(trial.problem.arguments)
    leaves[0] = np.array(leaves[0])
    leaves[0][tuple(extent // 2 for extent in leaves[0].shape)] = 0
    trial.problem = replace(trial.problem, arguments=structure.unflatten(leaves))
    with pytest.raises(Wrong, match="wrong of"):
        trial.run()


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64", "complex64"])
def test_an_exact_result_may_not_be_off_in_its_last_place(dtype):
    exact = Bounded(np.array([3.0, 257.0, -1000.0]), 0, 0)
    found = exact.value.astype(dtype)
    check("y", found, exact, found.dtype)
    for wrong in (found.copy(), np.where([0, 1, 0], np.nan, exact.value).astype(dtype)):
        wrong.view(np.uint8)[-1 if dtype == "complex64" else 0] ^= 1
        with pytest.raises(Wrong):
            check("y", wrong, exact, found.dtype)


def test_only_a_refused_config_is_drawn_again(emulated):
    trial = Trial(cases.TINY["decoding"])
    trial.draw.configs.insert(0, Trial(cases.TINY["pingpong"]).draw.configs[0])
    trial.run()
    assert "hopper swapped" in trial.facts["traits"]
    function = trial.problem.function
    trial.problem = replace(trial.problem, function=lambda x, *rest, **kernel: function(x[:, 1:], *rest, **kernel))
    with pytest.raises(ValueError, match="287"):
        trial.run()
    assert trial.draw.chosen["config"].schedule == "pingpong"


@pytest.mark.thorough
def test_the_sanitizers_get_every_family_and_can_tell_their_kernels_apart(emulated, sm90):
    names, traits = set(), set()
    for case in cases.TINY_PRODUCTS.values():
        (trial := Trial(case)).run()
        names, traits = names | {*trial.facts["names"]}, traits | {*trial.facts["traits"]}
    both = ["split_k", "stream_k", "decoding", "promoted", "ragged rows", "ragged sums", "grouped", "gather"]
    both += ["segments", "states"]
    hopper = ["cooperative", "pingpong", "swapped", "multicast", "cluster_k", "crews", "im2col", "summed", "prologue"]
    hopper += ["ragged summed", "gathered rows", "symmetric"]
    families = {"hopper": both + hopper, "warp": [*both, "multistage", "gemv"], "collective": ["sm80", "sm90"]}
    families["direct"] = ["sliding fprop", "sliding wgrad", "sliding joint", "mma fprop", "mma wgrad"]
    assert traits == {f"{family} {part}" for family, parts in families.items() for part in parts}
    assert len(names) == len(cases.TINY_PRODUCTS)


RACE = ["Error: Race reported between Write access at k_kn_finish+0x10", "    and Read access at k_kn_finish+0x20", ""]
CLEAN, FOUND = "ERROR SUMMARY: 0 errors", "RACECHECK SUMMARY: 1 hazard displayed (1 error, 0 warnings)"


@pytest.mark.parametrize(
    "lines, status, failing",
    [
        ([CLEAN], 0, ""),
        ([*RACE, FOUND], 1, "a"),
        (["Invalid __global__ write of size 4 bytes", "    at k_kn_rows+0x70", "", "ERROR SUMMARY: 1 error"], 1, "b"),
        ([*RACE, "Warning: Race reported between Write access at other+0x10", FOUND], 1, "ab"),
        (["Error: Device not supported", CLEAN], 0, "ab"),
        ([FOUND], 0, "ab"),
        ([CLEAN], -9, "ab"),
        ([], 0, "ab"),
    ],
)
def test_a_sanitizers_log_gives_each_case_a_verdict(lines, status, failing):
    log = "".join(f"========= {line}\n" for line in ["COMPUTE-SANITIZER", *lines])
    found = sanitizers.verdicts(log, status, {"a": Outcome(names=["k_kn"]), "b": Outcome(names=["k_kn_rows"])})
    assert "".join(name for name, outcome in found.items() if outcome.error) == failing


def test_steady_growth_and_a_large_step_are_leaks_but_noise_is_not():
    def leaks(*samples):
        return bool([*replays.growth("memory", samples, steady=10, once=100)])

    assert leaks(*range(0, 22, 2)) and leaks(0, 0, *[101] * 9)
    assert not any(leaks(*x) for x in ([0] * 5 + [50] * 6, [0] * 10 + [500], [0, 20, 40] * 3 + [0, 20]))


WORKER = f"""if True:
    import json, os, sys, time
    jobs = open(sys.argv[-1])
    print("{ANSWER}{{}}", flush=True)
    for job in map(json.loads, jobs):
        if job["number"] == 21:
            os._exit(7)
        time.sleep(60 * (job["number"] == 23))
        print("{ANSWER}" + json.dumps({{"error": "wrong bits" if job["number"] == 26 else None}}), flush=True)
"""


@pytest.mark.thorough
def test_a_crash_a_hang_and_a_wrong_result_hide_no_other_problem(tmp_path, capsys, monkeypatch):
    def soak(flags, code=WORKER):
        status = command.main(["--workers=1", f"--logs={tmp_path}", *flags.split()], [sys.executable, "-c", code])
        return status, capsys.readouterr().out

    monkeypatch.setattr(command, "_PROBLEM_S", 2)
    status, output = soak("--problems 20-29 --seed 5")
    assert status == 1 and "problems: 7 passed, 3 FAILED 21,23,26" in output
    assert all(x in output for x in ("status 7", "no answer in 2 s", "wrong bits", "soak --seed 5 --problems 26"))
    assert soak("--problems 27-29")[0] == 0
    for flags, code in (("--problems 23-29 --seconds 0.5", WORKER), ("--problems 24-29", "exit(1)")):
        status, output = soak(flags, code)
        assert status == 1 and "NOT RUN" in output and "-29" in output
