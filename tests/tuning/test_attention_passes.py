"""Attention in the tuner, in the tuning file and on the command line."""

import functools
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import shards
from attentions import TOLERANCE, by_jax, inputs
from jax.sharding import AxisType, NamedSharding
from support import BF16, F32, assert_close, command, lower_for_cuda, on_cpu, plan_of, spec

import jax_cutlass as jc
from jax_cutlass.attention import reference, scalars
from jax_cutlass.attention.kernels import calls
from jax_cutlass.attention.planned import PlannedPass
from jax_cutlass.attention.primitives import attend
from jax_cutlass.attention.spec import BATCH, GROUP, HEAD, KEY, QUERY, Arrays, Attention, Score
from jax_cutlass.fusion.functions import Function
from jax_cutlass.plan import tuning_file
from jax_cutlass.plan.arch import Gpu
from jax_cutlass.runtime import compiler, ffi
from jax_cutlass.tuning import configs, discovery
from jax_cutlass.tuning.attention import lean, task

GPU = Gpu(90, 132, "Test GPU")
ARGS = spec(2, 77, 4, 64), spec(2, 77, 2, 64), spec(2, 77, 2, 64)
LARGE = spec(4, 2048, 8, 64), spec(4, 2048, 2, 64), spec(4, 2048, 2, 64)
causal = functools.partial(jc.dot_product_attention, is_causal=True)
tune = functools.partial(jc.autotune, progress=False)


def trained(function, count=3):
    return jax.value_and_grad(lambda *x: jnp.square(function(*x).astype(F32)).sum(), range(count))


def keys_of(function, *args):
    return [each.key for each in discovery.passes_of(Function(function, args), GPU)]


def store(file, key, config, path="cutlass", **others):
    tuning_file.store(file, [tuning_file.Entry(GPU.model, key, path, config, **others)])


def in_16_bits(query, key, value):
    """An attention whose scores are bfloat16 and large, as `fuse` may find it."""
    types = [jax.core.ShapedArray((), jnp.dtype(x)) for x in (BF16, jnp.int32, jnp.int32)]
    program = scalars.traced(lambda product, q, k: [product * 0.3 + k.astype(BF16) * 0.7, q >= k], types)
    rows, columns = (BATCH, QUERY, HEAD, GROUP), (BATCH, KEY, HEAD)
    described = Attention(rows, columns, columns, rows, Score(program, fill=-np.inf, loose=True))
    return attend(described, Arrays(query.reshape(*query.shape[:2], 2, 2, -1), key, value)).out


def packed(query, key, value, slopes, sinks, bias, documents, lengths):
    return causal(
        *(query, key, value, bias),
        sinks=sinks,
        key_value_seq_lengths=lengths,
        score_mod=lambda s, b, h, q, k: 30 * jnp.tanh(s / 30) - slopes[h] * (q - k),
        mask_mod=lambda b, h, q, k: (documents[b, q] == documents[b, k]) & (documents[b, k] != 0),
    )


PACKED = *ARGS, *[spec(4, dtype=F32)] * 2, spec(1, 4, 77, 1), spec(2, 77, dtype=jnp.int32), spec(2, dtype=jnp.int32)


@pytest.fixture
def columns(emulated, monkeypatch):
    """The list gets the columns of the first kernel of each call that is traced."""
    found, launch = [], ffi.launch

    def watched(source, *args, **options):
        found.append(int(re.search(r"kColumns = (\d+)", source.text)[1]))
        return launch(source, *args, **options)

    monkeypatch.setattr(ffi, "launch", watched)
    return found


def test_stored_keys_keep_their_words():
    extents = "bfloat16 batch=2 heads=4 key_heads=2 queries=77 keys=77 width=64 layout=bqhg,bkh,bkh,bqhg"
    assert keys_of(trained(causal), *ARGS) == [
        f"attention {extents} training ops=mul mask=ge",
        f"attention_backward {extents} ops=mul mask=ge",
    ]
    window = functools.partial(jc.dot_product_attention, local_window_size=(16, 0))
    assert keys_of(window, *ARGS) == [f"attention {extents} ops=mul mask=and,le*2,sub*2 limits=0,16"]
    words = keys_of(trained(packed, 6), *PACKED)[1].split()
    assert "sinks" in words and words[-1] == "gradients=bfloat16[hgq],float32[hg]" and "tanh" in words[-4]


@pytest.mark.thorough
def test_the_winners_are_stored_lowered_and_explained(bench, columns):
    step, arrays = jax.jit(trained(causal)), inputs(np.random.default_rng(0))
    step(*arrays)
    assert not columns  # The estimate leaves so small an attention to XLA.
    bench |= {configs.parse("hopper_attention_128x32"): 50, configs.parse("hopper_attention_dq_128x64"): 50}
    outcomes = tune(step, *ARGS).operations
    assert [(x.status, x.rejected, x.xla_microseconds) for x in outcomes] == [("tuned", (), 200)] * 2
    assert {*columns} == {128, 64, 32}
    columns.clear()
    assert_close(step(*arrays)[1], trained(functools.partial(by_jax, is_causal=True))(*arrays)[1], TOLERANCE)
    assert columns == [32, 64]
    for operation, name in zip(plan_of(step, *ARGS), ("attention_128x32", "attention_dq_128x64"), strict=True):
        assert name in str(operation) and "tuned, as" in str(operation)
    assert [(x.status, x.config) for x in tune(step, *ARGS).operations] == [("kept", x.config) for x in outcomes]


@pytest.mark.thorough
def test_xla_may_win_unless_its_scores_are_too_many(bench, emulated, monkeypatch):
    bench[None] = 10
    assert tune(causal, *ARGS).operations[0].path == "xla"
    assert "XLA was faster" in plan_of(causal, *ARGS)[0].reason
    assert plan_of(functools.partial(causal, implementation="cutlass"), *ARGS)[0].path == "cutlass"
    monkeypatch.setattr(task, "_XLA_SCORES", 1000)
    (outcome,) = tune(causal, *ARGS, retune=True).operations
    assert (outcome.path, outcome.xla_microseconds) == ("cutlass", None)


@pytest.mark.parametrize(
    ("function", "count", "args"), [(packed, 6, PACKED), pytest.param(in_16_bits, 3, ARGS, marks=pytest.mark.thorough)]
)
@pytest.mark.thorough
def test_right_kernels_pass_and_a_small_fault_is_rejected(function, count, args, bench, emulated, monkeypatch):
    launch = PlannedPass.launch

    def faulty(planned, query, key, value, *others):
        return launch(planned, query, key, value.at[:, 40].set(0) if planned.config.columns == 32 else value, *others)

    monkeypatch.setattr(PlannedPass, "launch", faulty)
    monkeypatch.setattr(lean, "_HELD_SCORES", 10000)  # This makes five parts, of which the last is not full.
    with pytest.warns(UserWarning, match="128x32 gave wrong values"):
        outcomes = tune(trained(function, count), *args).operations
    assert [(x.status, len(x.rejected)) for x in outcomes] == [("tuned", 1)] * 2


@pytest.mark.thorough
def test_an_attention_that_fuse_recognises_is_tuned(bench, emulated, monkeypatch):
    monkeypatch.setenv("JAX_CUTLASS_ARCH", "sm90")

    def model(query, key, value):
        scores = jnp.einsum("bqhd,bkhd->bhqk", query, key) / 8
        weights = jax.nn.softmax(jnp.where(jnp.tri(77, dtype=bool), scores, -1e9).astype(F32))
        return jnp.einsum("bhqk,bkhd->bqhd", weights.astype(BF16), value)

    step, args = trained(jc.fuse(model, implementation="cutlass")), [ARGS[0]] * 3
    found = [(x.problem.split()[0], x.status, x.rejected) for x in tune(step, *args).operations]
    assert found == [("attention_backward", "tuned", ()), ("attention", "tuned", ())]
    assert all("tuned, as" in str(x) for x in plan_of(step, *args))


@pytest.mark.thorough
def test_timed_operands_mask_no_more_than_the_indices_do():
    (found,) = discovery.tasks(Function(packed, PACKED), GPU)
    work = found._work
    kept = reference.scores(work.spec, work.arrays(found.sample())) > work.spec.score.fill
    assert (kept == np.tri(77, dtype=bool)).all()


def test_the_check_holds_no_array_of_all_scores():
    for found in discovery.tasks(Function(trained(causal), [spec(1, 2**15, 4, 64)] * 3), GPU):
        memory = jax.jit(found.reference).lower(*found.arguments).compile().memory_analysis()
        assert not found.times_xla and memory.temp_size_in_bytes < 4 * 2**30  # That is a byte for each score.


def test_a_backward_pass_follows_its_forward_pass_to_xla(file, pretend_gpu):
    forward, backward = keys_of(trained(causal), *LARGE)
    store(file, backward, "hopper_attention_dq_128x64")
    for key, paths in ((*keys_of(causal, *LARGE), ["cutlass"] * 2), (forward, ["xla"] * 2)):
        store(file, key, None, "xla")
        assert [x.path for x in plan_of(trained(causal), *LARGE)] == paths


@pytest.mark.parametrize("name", ["hopper_attention_128x128", "hopper_attention_dq_128x32", "gone"])
def test_an_entry_that_cannot_run_is_skipped(name, file, pretend_gpu):
    args = [spec(4, 2048, 8, 256)] * 3
    store(file, *keys_of(causal, *args), name)
    with pytest.warns(UserWarning, match=f"{name}' cannot run this attention.*Tune it again"):
        assert "tuned" not in str(*plan_of(causal, *args))


def test_batch_invariance_leaves_no_choice(monkeypatch):
    monkeypatch.setenv("JAX_CUTLASS_BATCH_INVARIANT", "1")
    (found,) = discovery.tasks(Function(causal, ARGS), GPU)
    assert len(found.shortlist()) == 1 and not found.may_use_xla and "invariant" in found.key


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=lambda kind: kind.name)
@pytest.mark.thorough
def test_shards_are_found_and_use_their_entries(kind, file, monkeypatch):
    shards.install(monkeypatch, GPU)
    seen = []
    monkeypatch.setattr(calls, "forward", lambda *args: seen.append(args[4]) or reference.attend(*args[:2]))
    sharding = NamedSharding(shards.mesh_of(kind), jax.P("data", None, "model"))
    args = [x.update(sharding=sharding) for x in LARGE]
    (key,) = keys_of(causal, *args)
    assert "batch=1 heads=4 key_heads=1 queries=2048" in key
    for path, wanted in (("cutlass", {32}), ("xla", set())):
        store(file, key, "hopper_attention_128x32", path)
        seen.clear()
        jax.jit(lambda *x: causal(*x)).lower(*args).compile()
        jax.clear_caches()
        assert {*seen} == wanted


def test_a_program_compiles_its_passes_together(monkeypatch):
    monkeypatch.setenv("JAX_CUTLASS_ARCH", "sm90")
    built, launched = [], []
    monkeypatch.setattr(compiler, "build_all", built.append)
    monkeypatch.setattr(
        ffi,
        "launch",
        lambda source, _, __, results, *a, **k: launched.append(source) or [*map(jnp.zeros_like, results)],
    )
    lower_for_cuda(trained(causal), *LARGE)
    assert built == [{*launched}] and len(launched) == 2


# The next three share five compilations on a GPU: three forward, and two backward.
WIDE = "--batch 2 --queries 300 --heads 4 --key-heads 2 --width 128 --causal yes"


@pytest.mark.thorough
def test_autotune_on_both_passes(anywhere):
    arrays = inputs(np.random.default_rng(0), queries=300 if anywhere else 20, width=128)
    step = trained(functools.partial(causal, implementation="cutlass"))
    outcomes = tune(step, *arrays).operations
    assert [(x.status, x.rejected) for x in outcomes] == [("tuned", ())] * 2, outcomes
    assert all(x.microseconds > 0 and x.xla_microseconds > 0 for x in outcomes)
    assert all("tuned, as" in str(x) for x in plan_of(step, *arrays))
    exact = trained(functools.partial(by_jax, is_causal=True))
    assert_close(jax.jit(step)(*arrays)[1], on_cpu(exact, *arrays)[1], TOLERANCE)


@pytest.mark.thorough
def test_profile(anywhere):
    line = f"profile --op attention,attention_backward {WIDE} --config all --verify host --rounds 1 --json"
    rows = json.loads(command(line if anywhere else f"{line} --queries 20").stdout)
    assert [(row["verdict"], row["baseline"]) for row in rows] == [("passed", "xla")] * 5


@pytest.mark.gpu
def test_profile_beside_cudnn():
    line = f"profile --op attention,attention_backward {WIDE} --queries 512 --baseline cudnn --rounds 1 --json"
    assert [(row["verdict"], row["baseline"]) for row in json.loads(command(line).stdout)] == [("passed", "cudnn")] * 2


@pytest.mark.thorough
def test_the_commands_tune_what_programs_run_and_read_their_own_rows(bench, emulated, tmp_path):
    problem = "--op attention_backward --batch 2 --queries 77 --heads 4 --key-heads 2 --width 64 --causal true"
    rows = json.loads(command(f"tune {problem} --json").stdout)
    assert [row["problem"] for row in rows] == keys_of(trained(causal), *ARGS)
    first = command(f"profile {problem} --keys 40 --value-width 32 --csv").stdout
    (tmp_path / "a.csv").write_text(first)
    assert command(f"profile --problems {tmp_path}/a.csv --csv").stdout == first and "passed" in first
    assert "cannot run" in command(f"profile {problem} --config hopper_attention_128x64", 1).stdout
    assert "is attention's" in command("profile -m 8 -n 8 -k 8 --config hopper_attention_128x64", 1).stdout


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("profile --queries 8 --heads 2", "--width is missing"),
        (f"profile {WIDE} --key-heads 3", "key_heads=3 is not allowed: it must divide heads=4"),
        (f"profile {WIDE} --value-width 60", "value_width=60 is not allowed: use a multiple of 8 up to 256"),
        (f"tune {WIDE} --dtype f32", "dtype=float32 is not allowed with op=attention"),
        (f"profile {WIDE} --alpha 2", "alpha=2 is not allowed with op=attention"),
        (f"profile {WIDE} --config hopper_attention_128x48", "use one of hopper_attention_128x128"),
        ("emit --arch sm90 --op attention", "emit takes products and convolutions"),
    ],
)
def test_bad_options(line, message):
    assert message in command(line, 2).stderr
