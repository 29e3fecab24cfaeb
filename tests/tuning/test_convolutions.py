"""Convolutions in the tuner and on the command line."""

import json

import bottlenecks
import jax
import pytest
from support import command, plan_of, spec

import jax_cutlass as jc
from jax_cutlass.lowering.kernel_call import Call
from jax_cutlass.tuning import task
from soak.any_gain import any_prologue

ARGS = spec(2, 9, 8, 16), spec(3, 3, 16, 24), spec(24)
SMALL = "--batch 2 --input 9x8 --channels 8 --features 24 --filter 3x2"


def step(x, w, bias):
    y, pull_back = jax.vjp(lambda x, w: jc.conv(x, w, strides=(2, 1), bias=bias, activation="relu"), x, w)
    return pull_back(y)


@pytest.mark.thorough
def test_autotune_finds_checks_and_stores_each_direction(anywhere):
    outcomes = jc.autotune(step, *ARGS, progress=False).operations
    geometry = "bfloat16 images=2 channels=16 features=24 input=9x8 filter=3x3 output=5x8 stride=2x1 padding=1x1"
    assert sorted(each.problem.split(" ")[0] for each in outcomes) == ["conv", "conv_dgrad", "conv_wgrad"]
    assert all(geometry in each.problem and each.status == "tuned" and not each.rejected for each in outcomes)
    assert all("tuned" in str(each) for each in plan_of(step, *ARGS))


@pytest.mark.thorough
def test_depthwise_convolutions_are_tuned_and_profiled_on_direct_kernels(anywhere, monkeypatch):
    monkeypatch.setattr(task, "_OWN_CONFIGS", 2)
    configs, launch = [], Call.launch
    monkeypatch.setattr(Call, "launch", lambda call, arrays: configs.append(call.kernel.config) or launch(call, arrays))
    layer, args = lambda x, w: jc.conv(x, w, groups=16, activation="relu"), (ARGS[0], spec(3, 3, 1, 16))
    (outcome,) = jc.autotune(layer, *args, progress=False).operations
    assert outcome.status == "tuned" and not outcome.rejected
    assert len({each for each in configs if each.family == "direct"}) == 2
    (row,) = json.loads(command(f"profile --op conv_wgrad {SMALL} --groups 8 --json").stdout)
    assert row["verdict"] == "passed" and configs[-1].family == "direct"


@pytest.mark.thorough
def test_products_with_a_prologue_are_tuned_and_then_kept_beside_a_shortcut_of_their_shape(anywhere):
    def loss(weights, x, mean, scale):
        images = jax.nn.hard_swish((x - mean) * scale), x
        return sum(jax.numpy.sin(bottlenecks.conv(image, w)).sum() for image, w in zip(images, weights))

    gradient = jax.grad(jc.fuse(loss, implementation="cutlass"))
    args = [spec(1, 1, 16, 24)] * 2, spec(1, 1, 150, 16), spec(16), spec(16)
    with any_prologue():
        outcomes = jc.autotune(gradient, *args, progress=False).operations
        assert len(outcomes) == 4 and all(x.status == "tuned" and not x.rejected for x in outcomes)
        assert sum("tuned" in str(x) and "as it is loaded" in str(x) for x in plan_of(gradient, *args)) == 2


@pytest.mark.thorough
def test_a_kernel_that_reverses_the_filter_is_rejected(bench, emulated, monkeypatch):
    launch = Call.launch
    monkeypatch.setattr(Call, "launch", lambda call, arrays: launch(call, [arrays[0], arrays[1][::-1]]))
    with pytest.warns(UserWarning, match="gave wrong values"):
        (outcome,) = jc.autotune(jc.conv, *ARGS[:2], progress=False).operations
    assert outcome.status == "failed"


@pytest.mark.parametrize(
    "options", ["--baseline cudnn --stride 2", "--verify host --padding 2x0 --dilation 2 --beta 2"]
)
@pytest.mark.thorough
def test_profile(options, anywhere):
    rows = json.loads(command(f"profile --op conv,conv_dgrad,conv_wgrad {SMALL} {options} --json").stdout)
    assert [(row["op"], row["verdict"]) for row in rows] == [
        (x, "passed") for x in ("conv", "conv_dgrad", "conv_wgrad")
    ]
    assert {row["baseline"] for row in rows} == {"cudnn" if anywhere and "cudnn" in options else "xla"}


def test_profile_of_integers(anywhere):
    assert json.loads(command(f"profile {SMALL} --dtype s8 --json").stdout)[0]["error"] == 0


def test_a_file_mixes_operations_and_reads_back(bench, emulated, tmp_path):
    (tmp_path / "a.csv").write_text("m;n;k;Input;Channels;Features;Filter\n40;24;72;;;;\n;;;9 × 8;8;24;3,0\n")
    first = command(f"profile --problems {tmp_path}/a.csv --csv").stdout
    (tmp_path / "b.csv").write_text(first)
    assert command(f"profile --problems {tmp_path}/b.csv --csv").stdout == first and first.count("passed") == 2


@pytest.mark.thorough
def test_list_and_emit():
    names = [row["name"] for row in json.loads(command("list --arch sm90 --op conv_wgrad --json").stdout)]
    assert names == [*map(str, jc.configs("sm90", operation="conv_wgrad"))]
    assert {name.split("_")[1] for name in names} == {"cooperative", "pingpong", "multistage"}
    assert ".im2col" in command("emit --arch sm90 --op conv --format ptx").stdout


@pytest.mark.parametrize(
    "options, message",
    [
        ("--input 8x8 --channels 8 --filter 3", "--features is missing"),
        (f"{SMALL} --stride 1x1x1", "stride=1x1x1 does not fit input=9x8"),
        (f"{SMALL} --stride 0", "--stride='0' is not allowed: use a whole number from 1 on"),
        (f"{SMALL} --padding full", "--padding='full' is not allowed: use same, same_lower, valid,"),
        (f"{SMALL} --padding valid --dilation 5", "is larger than input=9x8"),
        (f"{SMALL} --groups 3", "groups=3 is not allowed: it must divide channels=8"),
        (f"{SMALL} --layout nt", "layout=nt is not allowed with op=conv"),
        ("-m 8 -n 8 -k 8 --stride 2", "stride=2 is not allowed with op=gemm"),
    ],
)
def test_bad_options(options, message):
    assert message in command(f"profile {options}", 2).stderr
