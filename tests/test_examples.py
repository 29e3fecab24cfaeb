"""Each example runs, and shows what it says it does."""

import re
from pathlib import Path

import pytest
from support import run_python

FOLDER = Path(__file__).parent.parent / "examples"


@pytest.fixture(params=["cpu", pytest.param("cuda,cpu", marks=pytest.mark.gpu, id="gpu")])
def run(request, tmp_path):
    """On the CPU in the small mode, and on the GPU at full size with no network."""

    def example(name, kernel="hopper_"):
        args = ["--small"] * (request.param == "cpu")
        settings = {"JAX_PLATFORMS": request.param, "HF_HUB_OFFLINE": 1, "JAX_CUTLASS_CACHE_DIR": tmp_path / "kernels"}
        output = run_python((FOLDER / name).read_text(), *args, **settings)
        assert any((tmp_path / "kernels").rglob("*")) == (request.param != "cpu")  # only lowering compiles them
        assert f"cutlass: {kernel}" in output
        return output

    return example


@pytest.mark.parametrize("name", ["quickstart.py", "custom_epilogue.py"])
def test_the_short_ones(name):
    assert "cutlass: hopper_" in run_python((FOLDER / name).read_text())


@pytest.mark.parametrize("name, count", [("train_flax.py", 2), ("train_unet.py", 1)])
@pytest.mark.thorough
def test_the_loss_falls_as_with_stock_layers(name, count, run):
    stock, *others = ([*map(float, line.split())] for line in re.findall(r"loss (.*)", run(name)))
    assert len({*map(tuple, others)}) == count
    for ours in others:
        assert ours[0] == pytest.approx(stock[0], rel=0.01) and ours[-1] == pytest.approx(stock[-1], rel=0.1)
        assert ours[-1] < ours[0] / 4


@pytest.mark.thorough
def test_a_language_model_learns_the_same_under_fuse(run):
    output = run("train_language_model.py")
    plain, fused = (
        [*map(float, line.split())] for line in re.findall(r"^(?:plain|fused) loss (.*)", output, re.MULTILINE)
    )
    assert fused == pytest.approx(plain, rel=0.02) and fused[-1] < 0.7 * fused[0]


@pytest.mark.thorough
def test_unchanged_models_learn_the_same(run):
    losses = [float(loss) for loss in re.findall(r"loss (\S+),", run("fuse_models.py"))]
    assert len(losses) == 4 and losses[1::2] == pytest.approx(losses[::2], rel=0.05)


@pytest.mark.thorough
def test_gpt2_with_random_weights(run, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    output = run("gpt2.py")
    assert "seeded random weights" in output and float(re.search(r"differ by (\S+)", output)[1]) < 0.03


@pytest.mark.thorough
@pytest.mark.parametrize(
    "name, prompt, tokens, wanted",
    [
        ("gpt2.py", "Monday, Tuesday, Wednesday,", 3, "Wednesday, Thursday, Friday"),
        pytest.param("generate.py", "What is the capital of France?", 12, "Paris", marks=pytest.mark.slow),
    ],
)
def test_a_published_model_writes_english(name, prompt, tokens, wanted):
    output = run_python((FOLDER / name).read_text(), prompt, "--tokens", tokens)
    if "random weights" in output:
        pytest.skip("needs the network")
    assert wanted in output


@pytest.mark.thorough
def test_generating_with_random_weights(run, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    output = run("generate.py", "in a chain")
    assert "seeded random weights" in output and "tokens a second" in output


@pytest.mark.thorough
def test_gpt2s_perplexity_barely_rises_in_eight_bits():
    code = f"import sys; sys.path.insert(0, {str(FOLDER)!r}); import quantize_gpt2; quantize_gpt2.main()"
    output = run_python(code, "--formats", "int8", "int4", JAX_PLATFORMS="cpu")
    if "random weights" in output:
        pytest.skip("needs the network")
    found = re.findall(r"(\S+), weights (\S+) MB", output)
    (before, large), (eight, half), (four, quarter) = (map(float, each) for each in found)
    assert 10 < before < 60 and eight == pytest.approx(before, rel=0.03) and 1.02 * before < four < 1.15 * before
    assert half < 0.52 * large and quarter < 0.32 * large


@pytest.mark.thorough
def test_the_mixture_of_experts_learns(run):
    errors = [*map(float, re.search(r"error (.*)", run("train_moe.py"))[1].split())]
    assert errors[-1] < errors[0] / 4
