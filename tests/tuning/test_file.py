"""The tuning file: what it decides, and what it survives."""

import json
import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest
from support import F32, lower_for_cuda, output_of, plan_of, spec, start_python

import jax_cutlass as jc
from jax_cutlass.lowering.target import find_gpu
from jax_cutlass.plan import tuning_file
from jax_cutlass.plan.tuning_file import Entry
from jax_cutlass.tuning import discovery

pytestmark = pytest.mark.usefixtures("pretend_gpu")
A, B = spec(512, 256), spec(256, 384)
KEY = "gemm bfloat16 m=512 n=384 k=256 layout=nn out=bfloat16[m,n]"
NAME = "hopper_pingpong_128x192_c1x2_n3"
ENTRY = Entry("Test GPU", KEY, "cutlass", NAME, 5.0, 6.0)
# As version 1 wrote it. Every later release must read this text.
VERSION_1 = """{
  "version": 1,
  "entries": [
    {"gpu": "Test GPU", "problem": "gated bfloat16 m=512 n=384 k=256 layout=nn ops=mul out=bfloat16[m,n]", "path": "xla", "partial": true},
    {"gpu": "Test GPU", "problem": "gemm bfloat16 m=512 n=384 k=256 layout=nn out=bfloat16[m,n]", "path": "cutlass", "config": "hopper_pingpong_128x192_c1x2_n3", "microseconds": 5.0, "xla_microseconds": 6.0}
  ]
}
"""  # noqa: E501


def gated(a, b, other):
    return jc.gemm(a, (b, other), epilogue=jnp.multiply)


def key_of(function, *args):
    return discovery.kernels_of(function, args, find_gpu())[0].key


def test_version_1_is_written_and_read(file):
    tuning_file.store(file, [ENTRY, Entry("Test GPU", key_of(gated, A, B, B), "xla", partial=True)])
    assert file.read_text() == VERSION_1
    assert plan_of(jc.gemm, A, B)[0].config.name == NAME
    assert [each.path for each in plan_of(gated, A, B, B)] == ["xla", "xla"]


def test_keys_tell_problems_apart():
    layer = lambda a, b, bias: jc.gemm(a, b, bias=bias, activation="relu", trans_b=True)
    assert key_of(layer, spec(3, 40, 50, dtype=F32), spec(3, 8, 50, dtype=F32), spec(8, dtype=F32)) == (
        "gemm float32/tf32 m=40 n=8 k=50 batch=3 layout=nt alignment=8,8 in=float32[n] ops=add,max "
        "out=float32[batch,m,n]"
    )


def test_keys_tell_reductions_apart():
    keys = [
        key_of(lambda a, b, axis=axis: jc.gemm(a, b, epilogue=lambda x: x.sum(axis)), A, B) for axis in (0, 1, None)
    ]
    assert [key.split(" out=")[1] for key in keys] == ["float32[n]", "float32[m]", "float32[]"]


def test_a_config_wins_over_the_file_and_the_file_over_the_heuristic(file):
    untuned = plan_of(jc.gemm, A, B)[0].config
    tuning_file.store(file, [replace(ENTRY, gpu="Another GPU")])
    assert plan_of(jc.gemm, A, B)[0].config == untuned != jc.Config.parse(NAME)
    tuning_file.store(file, [ENTRY])
    (tuned,) = plan_of(jc.gemm, A, B)
    assert tuned.config.name == NAME and str(file) in str(tuned)
    assert plan_of(lambda a, b: jc.gemm(a, b, config=jc.Config()), A, B)[0].config == jc.Config()


def test_an_entry_for_xla_binds_only_auto(file):
    tuning_file.store(file, [replace(ENTRY, path="xla")])
    assert "XLA was faster" in plan_of(jc.gemm, A, B)[0].reason
    assert "jax_cutlass" not in lower_for_cuda(lambda a, b: jc.gemm(a, b), A, B).as_text()
    assert plan_of(lambda a, b: jc.gemm(a, b, implementation="cutlass"), A, B)[0].config.name == NAME


@pytest.mark.parametrize("path", ["cutlass", "xla"])
def test_an_entry_decides_for_a_declined_convolution_that_is_a_plain_product(file, path):
    numbers = "NHWC", "HWIO", "NHWC"
    layer = jc.fuse(lambda x, w: jax.lax.conv_general_dilated(x, w, (4, 4), "SAME", dimension_numbers=numbers))
    args = spec(64, 224, 224, 16), spec(4, 4, 16, 16)
    assert " conv " in plan_of(layer, *args)[0].description
    (task,) = discovery.tasks(discovery.Function(layer, args), find_gpu())
    tuning_file.store(file, [replace(ENTRY, problem=task.key, path=path, config="hopper_cooperative_128x64_c1x1_m4")])
    (operation,) = plan_of(layer, *args)
    assert operation.path == path and " @ " in operation.description


def test_an_entry_overrides_what_fuse_expects(file):
    assert plan_of(jc.fuse(jnp.matmul), A, B)[0].path == "xla"
    tuning_file.store(file, [ENTRY])
    assert plan_of(jc.fuse(jnp.matmul), A, B)[0].config.name == NAME


@pytest.mark.parametrize(
    "name, cause",
    [("hopper_gone_1x1_m8", "does not exist"), ("warp_multistage_128x256_w64x64_s16_m8", "needs 16 stages")],
)
def test_a_config_that_no_longer_exists_is_skipped_and_kept(file, name, cause):
    untuned = plan_of(jc.gemm, A, B)[0].config
    tuning_file.store(file, [replace(ENTRY, config=name)])
    with pytest.warns(UserWarning, match=f"{re.escape(str(file))} is skipped: its config '{name}' {cause}"):
        assert plan_of(jc.gemm, A, B)[0].config == untuned
    tuning_file.store(file, [replace(ENTRY, problem="another")])
    assert name in file.read_text()


def test_no_entry_breaks_batch_invariance(file, monkeypatch):
    monkeypatch.setenv("JAX_CUTLASS_BATCH_INVARIANT", "1")
    split = replace(ENTRY, problem=key_of(jc.gemm, A, B), config="hopper_cooperative_128x128_c1x1_split2_m8")
    tuning_file.store(file, [replace(ENTRY, path="xla"), split])
    with pytest.warns(UserWarning, match="is not batch-invariant"):
        assert plan_of(jc.gemm, A, B)[0].config.split_k == 1


@pytest.mark.parametrize(
    "content, cause",
    [
        (VERSION_1[:90], r"not JSON .*line 4"),
        ("\x00\x01\udcff" * 5, "not JSON"),
        ("[]", "must be an object"),
        ('{"version": 2, "entries": []}', "version 2, which needs a later jax-cutlass"),
        ('{"version": 1}', '"entries" must be a list'),
        (VERSION_1.replace('"cutlass"', '"fast"'), 'entry 2 has "path": "fast"'),
        (VERSION_1.replace("5.0", '"5"'), 'entry 2 has "microseconds": "5"'),
        (VERSION_1.replace("[\n", "[\n<<<<<<< ours\n"), "merge conflict"),
    ],
)
def test_a_damaged_file_is_named_and_left_as_it_is(file, content, cause):
    file.write_bytes(content := content.encode(errors="surrogateescape"))
    for use in (lambda: lower_for_cuda(lambda a, b: jc.gemm(a, b), A, B), lambda: jc.autotune(jc.gemm, A, B)):
        with pytest.raises(ValueError, match=f"{re.escape(str(file))} cannot be read: .*{cause}"):
            use()
    assert file.read_bytes() == content and list(file.parent.iterdir()) == [file]


def test_of_two_merged_entries_the_faster_counts(file):
    entries = [vars(replace(ENTRY, microseconds=time, config=f"{NAME}{time}")) for time in (7, 4, 9)]
    file.write_text(json.dumps({"version": 1, "entries": entries}), encoding="utf-8-sig")
    assert plan_of(jc.gemm, A, B)[0].config.name == f"{NAME}4"


def test_a_write_keeps_links_permissions_and_unknown_fields(file):
    real = file.with_name("real.json")
    real.write_text(json.dumps({"version": 1, "team": "ours", "entries": [vars(ENTRY) | {"note": "keep"}]}))
    real.chmod(0o640)
    file.unlink()
    file.symlink_to(real)
    tuning_file.store(file, [replace(ENTRY, problem="another")])
    document = json.loads(real.read_text())
    assert file.is_symlink() and real.stat().st_mode & 0o777 == 0o640
    assert document["team"] == "ours" and [each.get("note") for each in document["entries"]] == [None, "keep"]


def test_a_write_that_fails_leaves_the_old_file(file, monkeypatch):
    def full(descriptor):
        raise OSError("No space left on device")

    file.write_text(VERSION_1)
    monkeypatch.setattr(tuning_file.os, "fsync", full)
    with pytest.raises(ValueError, match="cannot be written: No space"):
        tuning_file.store(file, [replace(ENTRY, problem="another")])
    assert file.read_text() == VERSION_1 and not [each for each in file.parent.glob(".*") if each.suffix != ".lock"]


def test_processes_lose_none_of_each_others_entries(file):
    code = """if True:
        import pathlib, sys, time
        from jax_cutlass.plan.tuning_file import Entry, read, store
        file = pathlib.Path(sys.argv[1])
        file.with_name(sys.argv[2]).touch()
        while len(list(file.parent.glob("gpu*"))) < 2:
            time.sleep(0.001)
        for index in range(60):
            store(file, [Entry(sys.argv[2], str(index), "xla")])
            read(file)
    """
    for process in [start_python(code, file, name) for name in ("gpu0", "gpu1")]:
        output_of(process)
    assert len(tuning_file.read(file)) == 120


def test_nothing_tunes_or_writes_unasked(file, emulated):
    file.unlink()
    with pytest.warns(UserWarning, match="JAX_CUTLASS_TUNING_FILE=.* does not exist"):
        assert jax.jit(jc.gemm)(jnp.ones((8, 8)), jnp.ones((8, 8)))[0, 0] == 8
    assert emulated and not list(file.parent.iterdir())
