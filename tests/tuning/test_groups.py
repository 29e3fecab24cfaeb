"""Ragged and grouped products in the tuner and on the command line."""

import json

import jax
import jax.numpy as jnp
import pytest
from support import command, plan_of, spec

import jax_cutlass as jc
from jax_cutlass.lowering.kernel_call import Call

ARGS = spec(200, 64), spec(5, 64, 72), spec(5, 72), spec(5, dtype=jnp.int32)


def step(x, w, bias, sizes):
    y, pull_back = jax.vjp(lambda x, w: jc.ragged_dot(x, w, sizes, bias=bias, activation="relu"), x, w)
    return pull_back(y), jc.grouped_gemm([(x, w[0]), (y[:9], w[1].T)])


@pytest.mark.thorough
def test_autotune_finds_checks_and_stores_each(anywhere):
    outcomes = jc.autotune(step, *ARGS, progress=False).operations
    assert sorted(each.problem.split(" layout")[0] for each in outcomes) == [
        "grouped bfloat16 mnk=9x64x72,200x72x64",
        "ragged bfloat16 m=200 n=64 k=72 groups=5",
        "ragged bfloat16 m=200 n=72 k=64 groups=5",
        "ragged_sum bfloat16 m=64 n=72 k=200 groups=5",
    ]
    assert all(each.status == "tuned" and not each.rejected for each in outcomes)
    assert all("tuned" in str(each) for each in plan_of(step, *ARGS))


def test_a_kernel_that_misplaces_a_boundary_is_rejected(bench, emulated, monkeypatch):
    launch = Call.launch
    monkeypatch.setattr(Call, "launch", lambda call, arrays: launch(call, [*arrays[:-1], arrays[-1].at[-1].add(1)]))
    with pytest.warns(UserWarning, match="gave wrong values"):
        (outcome,) = jc.autotune(jc.ragged_dot, *ARGS[:2], ARGS[3], progress=False).operations
    assert outcome.status == "failed"


@pytest.mark.thorough
def test_a_grouped_product_that_xla_wins_runs_there(bench, emulated):
    bench[None] = 1.0
    function = lambda x, w: jc.grouped_gemm([(x, w), (x[:9], w)])
    jc.autotune(function, spec(40, 24), spec(24, 16), progress=False)
    emulated.clear()
    assert [int(y[0, 0]) for y in function(jnp.ones((40, 24), "bfloat16"), jnp.ones((24, 16), "bfloat16"))] == [24, 24]
    assert not emulated and "XLA was faster" in plan_of(function, spec(40, 24), spec(24, 16))[0].reason


@pytest.mark.parametrize("verify", ["baseline", "host"])
@pytest.mark.thorough
def test_profile(verify, anywhere):
    layouts = "--layout tt --sizes skewed" if verify == "host" else ""
    line = f"profile --op ragged,ragged_sum,grouped --groups 5 -m 200 -n 72 -k 136 {layouts} --verify {verify} --json"
    rows = json.loads(command(line).stdout)
    assert [(row["op"], row["verdict"]) for row in rows] == [(x, "passed") for x in ("ragged", "ragged_sum", "grouped")]


@pytest.mark.thorough
def test_a_file_mixes_operations_and_reads_back(bench, emulated, tmp_path):
    (tmp_path / "a.csv").write_text("m;n;k;Op;Groups\n40;24;72;;\n40;24;72;Ragged sum;3\n40;24;72;;4\n")
    first = command(f"profile --problems {tmp_path}/a.csv --csv").stdout
    (tmp_path / "b.csv").write_text(first)
    assert command(f"profile --problems {tmp_path}/b.csv --csv").stdout == first and first.count("passed") == 3


@pytest.mark.thorough
def test_list_and_emit():
    names = [row["name"] for row in json.loads(command("list --arch sm90 --op ragged_sum --json").stdout)]
    assert names == [*map(str, jc.configs("sm90", operation="ragged_sum"))]
    assert {name.split("_")[1] for name in names} == {"cooperative", "pingpong", "multistage"}
    assert "TileListBuilder<C>" in command("emit --arch sm90 --groups 8").stdout
    assert "beta=2 is not allowed with op=ragged" in command("emit --arch sm90 --groups 8 --beta 2", 2).stderr
    assert "groups=8 is not allowed with op=gemm" in command("emit --arch sm90 --groups 8 --op gemm", 2).stderr
