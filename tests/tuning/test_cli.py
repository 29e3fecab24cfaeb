"""The commands, as a user types them."""

import csv
import io
import json
import re

import pytest
from support import command as run
from support import plan_of, run_python, spec

import jax_cutlass as jc
from jax_cutlass.cli import plot
from jax_cutlass.lowering import target
from jax_cutlass.lowering.kernel_call import Call
from jax_cutlass.runtime import compiler
from jax_cutlass.tuning import timing

SMALL = "-m 40 -n 24 -k 72"
NAME = "hopper_pingpong_64x64_c1x1_m8"


def rows(command, code=0):
    return json.loads(run(f"{command} --json", code).stdout)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_CUTLASS_CACHE_DIR", str(tmp_path))
    compiler._build.cache_clear()
    return tmp_path


def test_list():
    assert [row["name"] for row in rows("list --arch sm86 --dtype f64")] == [*map(str, jc.configs("sm86", "float64"))]
    gated = list(csv.DictReader(io.StringIO(run("list 'hopper*128x*c2x1_m8' --arch sm90 --op gated --csv").stdout)))
    assert {row["tile_n"] for row in gated} == {"64", "128", "192", "256"}
    assert re.search(rf"^{NAME} +\d+ +384 +\d+$", run("list PingPong_64x64 --arch sm90").stdout, re.MULTILINE)
    assert "matches 'hopper'" in run("list hopper --arch sm80", 1).stderr


@pytest.mark.parametrize("code, text", [("cuda", "__launch_bounds__"), ("ptx", "wgmma.mma_async"), ("sass", "HGMMA")])
@pytest.mark.thorough
def test_emit(code, text):
    printed = run(f"emit {NAME} --arch sm90 --format {code}").stdout
    assert text in printed and "// registers: 168" in printed and re.search(r"// shared bytes: \d{5,6}\n", printed)


@pytest.mark.thorough
def test_emit_for_a_problem():
    (row,) = rows("emit --arch sm80 -m 1 --dtype f64 --format sass")
    assert row["config"].startswith("warp_multistage") and "DMMA" in row["code"] and 32 < row["registers"] <= 255


@pytest.mark.parametrize(
    "command, message",
    [
        ("list --arch sm70", "--arch='sm70' has no kernels: use one of sm80"),
        ("list --arch sm90 --dtype f9", "--dtype='f9' is not allowed: use one of bfloat16"),
        ("list --arch sm90 --json --csv", "use one"),
        (f"emit {NAME} --arch sm80", "runs only on sm90"),
        ("emit --arch sm90 -m 1,2", "emit takes one"),
        ("profile -m 1 -n 1", "-k is missing"),
        ("profile -m 8:1:1 -n 1 -k 1", "-m='8:1:1' is not a range"),
        ("profile -m 1:999:1 -n 1:999:1 -k 1", "998001 problems"),
        (f"profile {SMALL} --layout nx", "--layout='nx' is not allowed: use one of nn, nt"),
        (f"profile {SMALL} --alpha nan", "--alpha='nan' is not allowed: use a finite number"),
        (f"profile {SMALL} --config fast", "--config='fast' is not auto, all"),
        (f"profile {SMALL} --plot chart.doc", "end it with .png"),
        ("tune --problems nowhere.csv", "--problems='nowhere.csv' cannot be read"),
        ("tune --problems nowhere.csv -m 1", "drop one"),
    ],
)
def test_bad_input_exits_with_2(command, message):
    assert message in run(command, 2).stderr


def test_without_a_gpu(monkeypatch):
    monkeypatch.setattr(target, "attached_gpu", lambda: None)
    assert all("needs a CUDA GPU" in run(f"{command} {SMALL}", 1).stderr for command in ("profile", "tune"))
    assert "--arch is needed" in run("list", 2).stderr


@pytest.mark.thorough
def test_the_cache_is_filled_for_another_machine_shown_and_cleared(cache, file):
    file.write_text("")
    assert [row["stored"] for row in rows(f"cache fill --arch sm89 {SMALL} --layout nn,nt")] == [True, True]
    code = """if True:
        import jax_cutlass as jc
        from support import lower_for_cuda, spec
        jc.runtime.compiler.compile_source = None
        lower_for_cuda(jc.gemm, spec(40, 72), spec(72, 24))
    """
    run_python(code, JAX_CUTLASS_ARCH="sm89")
    assert rows("cache show")[0]["kernels"] == rows("cache clear")[0]["removed_kernels"] == 2
    assert list(cache.iterdir()) == [file]


@pytest.mark.parametrize("op", ["ragged", "ragged_sum", "grouped"])
def test_a_pattern_selects_no_collective_config_that_the_operation_refuses(op):
    assert "'cutlass*' matches none" in run(f"cache fill --arch sm90 {SMALL} --op {op} --config cutlass*", 2).stderr


@pytest.mark.thorough
def test_a_cache_that_keeps_nothing_is_a_failure(cache, monkeypatch):
    monkeypatch.setenv("JAX_CUTLASS_CACHE_MB", "0")
    assert "did not keep every kernel" in run(f"cache fill --arch sm89 {SMALL}", 1).stderr


SWEEPS = [
    "--dtype bf16,f32 --layout nn,tt --beta 0,-1.5",
    "--dtype c64 --layout cn,tc --alpha 1+2j --precision highest --batch 3",
    "--dtype s8,u8 --alpha 3,0.5 --beta 1",
    "--dtype f16,f64,c128",
]


@pytest.mark.parametrize("sweep, verify", [*((each, "host") for each in SWEEPS), (SWEEPS[0], "baseline")])
@pytest.mark.thorough
def test_profile_passes_right_kernels(bench, emulated, sweep, verify, request):
    if "f64" in sweep:
        request.getfixturevalue("x64")
    found = rows(f"profile {SMALL} {sweep} --verify {verify}")
    assert len(found) > 1 and {row["verdict"] for row in found} == {"passed"}


@pytest.mark.thorough
def test_profiles_figures_and_verdicts(bench, emulated, monkeypatch):
    launch = Call.launch

    def faulty(call, operands):
        if call.kernel.config.band == 2:
            raise compiler.CompileError("NVRTC refused")
        return [x.at[3, 3].add(call.kernel.config.band == 1) for x in launch(call, operands)]

    monkeypatch.setattr(Call, "launch", faulty)
    names = [NAME, NAME[:-1] + "1", NAME[:-1] + "2", "warp_multistage_128x256_w64x64_s16_m8"]
    found = rows(f"profile {SMALL} --config {','.join(names)}", 1)
    assert [row["verdict"] for row in found] == ["passed", "incorrect", "failed", "not supported"]
    figures = [found[0][name] for name in ("microseconds", "speedup", "tflops", "gbps")]
    assert figures == pytest.approx([100, 2, 2 * 40 * 24 * 72 / 1e8, 2 * (40 * 72 + 72 * 24 + 40 * 24) / 1e5])
    assert re.search(r"40 +24 +72 +hopper.* 2\.00 +not verified", run(f"profile {SMALL} --verify none").stdout)


def test_profile_is_strict_where_it_can_be_and_silent_where_it_cannot(bench, emulated, monkeypatch):
    found = rows(f"profile {SMALL} --dtype f16 --alpha 1e-7,30000 --verify host")
    assert [row["verdict"] for row in found] == ["passed", "not verified"]
    launch = Call.launch
    monkeypatch.setattr(Call, "launch", lambda call, operands: [x * 1.01 for x in launch(call, operands)])
    assert rows("profile -m 64 -n 64 -k 512", 1)[0]["verdict"] == "incorrect"


def test_a_baseline_that_is_not_cublas_is_not_called_so(bench, emulated):
    (row,) = rows(f"profile {SMALL} --baseline cublas")
    assert (row["baseline"], row["note"]) == ("xla", "XLA does not give this product to cuBLAS")


@pytest.mark.parametrize(
    "command, field, value", [("profile", "verdict", "not supported"), ("tune", "status", "skipped")]
)
def test_a_problem_that_is_too_large_is_a_row(bench, emulated, monkeypatch, command, field, value):
    monkeypatch.setattr(type(target.attached_device()), "memory_stats", lambda _: {"bytes_limit": 2**30})
    fits, huge = rows(f"{command} -m 40,2000000000 -n 24 -k 72")
    assert fits["microseconds"] and huge[field] == value and "too large for the GPU" in huge["note"]


@pytest.mark.thorough
def test_plot(bench, emulated, monkeypatch, tmp_path):
    monkeypatch.setattr(plot, "CUBE", 16)
    monkeypatch.setattr(plot, "COPIED_ITEMS", 16)
    run(f"profile {SMALL} --plot {tmp_path}/chart.svg")
    assert all(text in (tmp_path / "chart.svg").read_text() for text in ("Roofline", "2.00×", "24"))


@pytest.mark.thorough
def test_nvfp4_is_plotted_under_the_roof_of_bfloat16(bench, emulated, monkeypatch, tmp_path):
    monkeypatch.setattr(plot, "CUBE", 16)
    monkeypatch.setattr(plot, "COPIED_ITEMS", 16)
    run(f"profile -m 16 -n 32 -k 64 --dtype fp4 --weights fp4 --block 16 --plot {tmp_path}/chart.svg")
    assert "bfloat16: XLA reaches" in (tmp_path / "chart.svg").read_text()


@pytest.mark.thorough
def test_tune_reads_what_profile_prints_and_programs_use_its_file(bench, emulated, tmp_path, file):
    (tmp_path / "shapes.csv").write_text(run(f"profile {SMALL} --layout nn,nt --csv").stdout)
    bench[None] = 50.0
    for status in ("tuned", "kept"):
        result = run(f"tune --problems {tmp_path}/shapes.csv --json")
        assert [(row["status"], row["path"]) for row in json.loads(result.stdout)] == [(status, "xla")] * 2
        assert "Warning" not in result.stderr
    assert str(file) in plan_of(jc.gemm, spec(40, 72), spec(72, 24))[0].reason
    file.write_text("{")
    assert all(f"{file} cannot be read" in run(f"{command} {SMALL}", 1).stderr for command in ("tune", "profile"))


@pytest.mark.gpu
@pytest.mark.parametrize("sweep", SWEEPS)
def test_profile_on_the_gpu(sweep, monkeypatch):
    monkeypatch.setattr(timing, "_MAX_SETS", 2)
    found = rows(f"profile -m 200 -n 136 -k 520 {sweep} --verify host --baseline cublas --rounds 1")
    assert {row["verdict"] for row in found} == {"passed"} and all(row["speedup"] > 0 for row in found)


@pytest.mark.gpu
@pytest.mark.parametrize("baseline", ["cublas", "cublas-best"])
def test_cublas_is_the_baseline_and_a_huge_problem_is_a_row(baseline):
    fits, huge = rows(f"profile -m 1024,2000000000 -n 1024 -k 1024 --baseline {baseline} --rounds 1")
    assert (fits["baseline"], fits["verdict"]) == (baseline, "passed") and "too large for the GPU" in huge["note"]
