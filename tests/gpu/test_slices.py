"""Kernels on the slices that XLA passes in place, which may overlap or be misaligned, with and without CUDA graphs."""

import functools
import lzma
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import slices
from jax import lax
from samples import cases
from support import BF16, assert_same, integers, run_python, spec, wide

import jax_cutlass as jc
from jax_cutlass.runtime import ffi, libraries

pytestmark = pytest.mark.gpu
GRAPHS = {
    "no graphs": {"xla_gpu_enable_command_buffer": ""},
    "graphs": {"xla_gpu_graph_min_graph_size": 1},
}
COLLECTIVE = jc.Config(collective="sm80", schedule="multistage", stages=4)
gemm = functools.partial(jc.gemm, implementation="cutlass")


def shuffle(rng, n):
    """Returns a permutation matrix, whose products are exact however often they are repeated."""
    return np.eye(n, dtype=BF16)[rng.permutation(n)]


def exported(function, *shapes):
    targets = jax.jit(function).lower(*shapes).as_text().split("custom_call @")[1:]
    checks = [jax.export.DisabledSafetyCheck.custom_call(text.split("(")[0]) for text in targets]
    return jax.export.export(jax.jit(function), disabled_checks=checks)(*shapes).call


def convolved(x, w):
    return jc.conv(x.reshape(8, -1, len(w)), jnp.stack([w * 0, w, w * 0]), implementation="cutlass").reshape(x.shape)


ROWS, WIDTH = 8192, 2048
LAYERS = {
    "hopper": gemm,
    "warp": functools.partial(gemm, config="warp_multistage_128x128_w64x64_m8"),
    "split": functools.partial(gemm, config="hopper_cooperative_128x128_c1x1_stream_m8"),
    "collective": functools.partial(gemm, config=COLLECTIVE),
    "fuse": jc.fuse(lambda x, w: jnp.minimum(x @ w, 9)),
    "ragged": lambda x, w: jc.ragged_dot(x, jnp.stack([w, w]), jnp.int32([999, ROWS - 999]), implementation="cutlass"),
    "grouped": lambda x, w: jc.grouped_gemm([(x, w)], implementation="cutlass")[0],
    "convolution": convolved,
    "exported": lambda x, w: exported(gemm, spec(*x.shape), spec(*w.shape))(x, w),
}


@pytest.mark.parametrize("layer", LAYERS)
def test_a_result_that_is_written_over_its_own_operand(layer):
    rng = np.random.default_rng(0)
    x, w = integers(rng, 2, ROWS, WIDTH), shuffle(rng, WIDTH)
    wanted = np.stack([x[0], x[1][:, wide(w).argmax(0)]])
    for options in GRAPHS.values():
        run = jax.jit(lambda x, w: x.at[1].set(LAYERS[layer](x[1], w)), donate_argnums=0, compiler_options=options)
        assert "jax_cutlass" in run.lower(x, w).as_text()
        for _ in range(2):
            assert_same(run(jnp.asarray(x), w), wanted)


def test_a_result_that_is_written_over_a_weight_or_a_transposed_input():
    rng = np.random.default_rng(0)
    x, w = integers(rng, 2, 4096, 4096), shuffle(rng, 4096)
    over_weight = jax.jit(lambda x, w: x.at[1].set(gemm(w, x[1])))(x, w)
    assert_same(over_weight[1], x[1][wide(w).argmax(1)])
    over_input = jax.jit(lambda x, w: x.at[1].set(gemm(w, w, trans_b=True, epilogue=lambda acc: acc + x[1].T)))(x, w)
    assert_same(over_input[1], wide(x[1]).T + np.eye(4096))


def check_loop(loop, product, options, n=1024):
    rng = np.random.default_rng(0)
    run = jax.jit(functools.partial(loop, product), compiler_options=options)
    plain = jax.jit(functools.partial(loop, lambda x, w: lax.optimization_barrier(jnp.matmul(x, w))))
    kept = []  # so that each run has new addresses
    for _ in range(3):
        args = jnp.asarray(integers(rng, slices.STEPS, n, n)), jnp.asarray(shuffle(rng, n))
        kept.append((run(*args), args))
        assert_same(kept[-1][0], wide(plain(*args)))


@pytest.mark.parametrize("graphs", GRAPHS)
@pytest.mark.parametrize("name", slices.STEADY | slices.UNSTEADY)
def test_loops_over_slices(name, graphs):
    check_loop((slices.STEADY | slices.UNSTEADY)[name], gemm, GRAPHS[graphs])


@pytest.mark.parametrize("name", ["overlap on one step", "shifted operands", "shifted results"])
@pytest.mark.parametrize("layer", ["split", "collective", "exported"])
def test_loops_over_slices_in_a_graph_with_other_kernels(layer, name):
    check_loop(slices.UNSTEADY[name], LAYERS[layer], GRAPHS["graphs"])


@pytest.mark.parametrize("config", [None, COLLECTIVE], ids=["own", "collective"])
@pytest.mark.parametrize("name", ["overlap on one step", "shifted operands"])
def test_loops_over_slices_with_calls_that_have_no_hints(name, config, monkeypatch):
    """The calls that version 0.1 exported lack the attribute `staging`."""
    ffi_call = jax.ffi.ffi_call

    def without_hints(*args, **options):
        return lambda *operands, staging, **attributes: ffi_call(*args, **options)(*operands, **attributes)

    monkeypatch.setattr(jax.ffi, "ffi_call", without_hints)
    jax.clear_caches()
    product = lambda x, w: gemm(x, w, x * 0, config=config)
    text = jax.jit(product).lower(spec(64, 64), spec(64, 64)).as_text()
    assert "staging" not in text and (libraries.TARGET if config else ffi.TARGET) in text
    check_loop(slices.UNSTEADY[name], product, GRAPHS["graphs"])
    jax.clear_caches()


def test_the_stored_export_takes_shifted_slices_in_a_graph():
    stored = lzma.decompress((Path(__file__).parent.parent / "samples/exported-sm90-4.xz").read_bytes())
    function, rng = jax.export.deserialize(bytearray(stored)), np.random.default_rng(0)
    x, w, *others = (integers(rng, *each.shape, dtype=each.dtype) for each in cases.EXPORTED_ARGUMENTS)
    flat = integers(rng, w.size + 8)
    first = lambda w: function.call(x, w, *others)[0].astype(jnp.float32)
    body = lambda i, total: total + first(lax.dynamic_slice(flat, (i,), (w.size,)).reshape(w.shape))
    total = jax.jit(lambda: lax.fori_loop(0, 8, body, first(w)), compiler_options=GRAPHS["graphs"])()
    assert_same(total, first(w) + sum(first(flat[i:][: w.size].reshape(w.shape)) for i in range(8)))


@pytest.mark.parametrize("graphs", GRAPHS)
@pytest.mark.parametrize("dtype, offset", [(BF16, 1), (BF16, 8), (jnp.int8, 3)])
def test_operands_and_results_that_are_slices_at_odd_offsets(dtype, offset, graphs):
    def product(multiply, flat, into):
        a, b = (flat[start + offset :][:4096].reshape(64, 64) for start in (0, 5000))
        return lax.dynamic_update_slice(into, multiply(a, b).astype(into.dtype).ravel(), (offset,))

    multiply = functools.partial(gemm, trans_b=True)
    run, kept = jax.jit(functools.partial(product, multiply), donate_argnums=1, compiler_options=GRAPHS[graphs]), []
    for seed in range(24):
        flat, into = integers(np.random.default_rng(seed), 2, 10000, dtype=dtype)
        into = into.astype(BF16 if dtype == BF16 else np.int32)
        kept.append(run(flat, jnp.asarray(into)))
        assert_same(kept[-1], product(lambda a, b: a @ b.T, wide(flat), wide(into)))


def test_copies_come_from_xlas_pool_and_return_to_it():
    code = """if True:
        import gc, jax, jax.numpy as jnp, jax_cutlass as jc
        used = lambda name: jax.devices()[0].memory_stats()[name] / 2**28
        flat, w = jnp.ones(2**27 + 8, jnp.bfloat16), jnp.ones((2**13, 8), jnp.bfloat16)
        product = lambda flat, w: jc.gemm(flat[1:][: 2**27].reshape(-1, len(w)), w, implementation="cutlass")
        for options in {"xla_gpu_enable_command_buffer": ""}, {"xla_gpu_graph_min_graph_size": 1}:
            run = jax.jit(product, compiler_options=options).lower(flat, w).compile()
            assert (run(flat, w) == len(w)).all()
            planned = run.memory_analysis().temp_size_in_bytes
            print(planned < 2**24, round(used("peak_bytes_in_use")), round(used("bytes_in_use")))
        del run
        jax.clear_caches(), gc.collect()
        for _ in range(100):
            jc.gemm(w, w, trans_a=True, implementation="cutlass").block_until_ready()
        print(round(used("bytes_in_use")))
    """
    settings = {"XLA_PYTHON_CLIENT_PREALLOCATE": "true", "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.02"}
    assert run_python(code, **settings).splitlines() == ["True 2 1", "True 2 2", "1"]
