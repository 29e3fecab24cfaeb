"""CUTLASS's own kernels for sm80 and sm90, on the GPU and on a stand-in. Each takes a minute, so tests share them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from quantized_support import E4M3, E5M2, exact_array, meaning
from support import BF16, F16, F32, assert_close, assert_same, integers, normal, on_cpu, run_python, spec, wide

import jax_cutlass as jc
from jax_cutlass.runtime import libraries

BUILDER = functools.partial(jc.Config, collective="sm90")
THREADBLOCK = functools.partial(jc.Config, collective="sm80", schedule="multistage")
PLAIN = {"sm90": BUILDER(tile_n=256, cluster_m=2), "sm80": THREADBLOCK(stages=4)}
STREAMED = {"sm90": BUILDER(tile_n=256, cluster_m=2, stream_k=True), "sm80": THREADBLOCK(stages=4, stream_k=True)}
TF32 = {"sm90": BUILDER(tile_k=32, alignment=4, cluster_m=2), "sm80": THREADBLOCK(tile_k=16, alignment=4, stages=4)}
FP8 = {
    "sm90": BUILDER(tile_k=128, alignment=16, cluster_m=2),
    "sm80": THREADBLOCK(tile_k=64, alignment=16, stages=4, warp_n=32),
}
BOTH = pytest.mark.parametrize("interface", ["sm90", "sm80"])
SHAPES = [(7, 33, 17), (256, 64, 512), (383, 200, 777), (129, 1032, 264), (2, 8, 8)]
rng = np.random.default_rng(0)


def check(config, m, k, n, flips=(False, False), dtype=BF16, left=(), right=()):
    a, b = integers(rng, *left, m, k, dtype=dtype), integers(rng, *right, k, n, dtype=dtype)
    stored = (np.ascontiguousarray(x.mT) if flip else x for x, flip in zip((a, b), flips))
    assert_same(jc.gemm(*stored, trans_a=flips[0], trans_b=flips[1], config=config), wide(a) @ wide(b))


@BOTH
@pytest.mark.parametrize("flips", [(False, False), (False, True), (True, False), (True, True)])
def test_every_layout_at_any_extent(interface, flips, on_kernels):
    for shape in SHAPES if on_kernels else SHAPES[:1]:
        check(PLAIN[interface], *shape, flips)
    check(PLAIN[interface], 130, 72, 40, flips, left=(3,), right=(3,))


@BOTH
def test_batches_broadcast_and_extents_of_one(interface, on_kernels):
    for left, right in [((2, 3), (2, 3)), ((3,), ()), ((), (3,)), ((2, 1), (1, 3))]:
        check(PLAIN[interface], 20, 24, 40, left=left, right=right)
    for shape in [(1, 64, 72), (1, 1, 1), (9, 16, 1)]:
        check(PLAIN[interface], *shape)


@BOTH
def test_gradients_run_on_the_same_config(interface, on_kernels):
    x, w, dy = integers(rng, 136, 72), integers(rng, 72, 200), integers(rng, 136, 200)
    gradients = lambda x, w, dy: jax.vjp(functools.partial(jc.gemm, config=PLAIN[interface]), x, w)[1](dy)
    assert {each.config for each in jc.explain(gradients, x, w, dy, arch="sm90").operations} == {PLAIN[interface]}
    dx, dw = jax.jit(gradients)(x, w, dy)
    assert_same(dx, wide(dy) @ wide(w).T)
    assert_same(dw, wide(x).T @ wide(dy))


@pytest.mark.parametrize(
    "config, dtype, activation",
    [
        (BUILDER(schedule="pingpong", tile_m=64, cluster_n=2), F16, "gelu"),
        (STREAMED["sm90"], BF16, "silu"),
        (BUILDER(schedule="warpspecialized", tile_m=64, tile_n=96), BF16, "hard_swish"),
        (TF32["sm90"], F32, "tanh"),
        (THREADBLOCK(tile_m=64, tile_n=64, tile_k=64), F16, "gelu_exact"),
        (STREAMED["sm80"], BF16, "relu"),
    ],
    ids=str,
)
@pytest.mark.thorough
def test_alpha_beta_a_bias_and_an_activation_fuse(config, dtype, activation, on_kernels):
    def layer(a, b, c, bias, rows, alpha, beta, **options):
        terms = {"alpha": alpha, "beta": beta, "bias": bias, "activation": activation}
        return jc.gemm(a, b, c, **terms, epilogue=lambda acc: acc * rows, **options)

    ours, reference = (functools.partial(layer, **x) for x in ({"config": config}, {"implementation": "xla"}))
    for batch, m, k, n in [((3,), 150, 72, 203), ((2,), 256, 4096, 512), ((2,), 140, 4096, 136)][
        : 3 if on_kernels else 1
    ]:
        a, b, c = (integers(rng, *batch, *shape, dtype=dtype) for shape in ((m, k), (k, n), (m, n)))
        vectors = normal(rng, *batch, 1, n, dtype=dtype), normal(rng, m, 1, dtype=F32)
        (operation,) = jc.explain(ours, a, b, c, *vectors, F32(1), F32(1), arch="sm90").operations
        assert not operation.unfused
        for given, beta in ((c, 0.5), (np.full_like(c, np.nan), 0)):
            arguments = a, b, given, *vectors, np.float32(0.25 / k**0.5), np.float32(beta)
            assert_close(jax.jit(ours)(*arguments), on_cpu(reference, *arguments), float(jnp.finfo(dtype).eps) * 4)


@BOTH
def test_other_epilogues_run_in_xla_afterwards(interface, on_kernels):
    a, b, c = integers(rng, 140, 72), integers(rng, 72, 48), integers(rng, 72, 48)
    first, second = wide(a) @ wide(b), wide(a) @ wide(c)
    cases = [
        (b, {"epilogue": lambda acc: (acc + 1, acc.sum(0))}, (first + 1, first.sum(0))),
        ((b, c), {"epilogue": lambda x, y: (x - y,)}, (first - second,)),
        (np.hstack([b, c]), {"epilogue": lambda x, y: (x - y,), "split": "halves"}, (first - second,)),
        (b, {"epilogue": lambda acc: (acc > 0,)}, (first > 0,)),
    ]
    for weights, options, wanted in cases:
        function = functools.partial(jc.gemm, config=PLAIN[interface], **options)
        (operation,) = jc.explain(function, a, weights, arch="sm90").operations
        assert "since CUTLASS's epilogue" in operation.unfused[0]
        for found, exact in zip(function(a, weights), wanted, strict=True):
            assert_same(found, exact)


@pytest.mark.parametrize(
    "config",
    [
        BUILDER(schedule="warpspecialized", tile_m=64, epilogue_schedule="nosmem", stages=3),
        BUILDER(schedule="cpasync", tile_m=64, alignment=2),
        BUILDER(schedule="cpasync_pingpong", tile_m=64, alignment=4),
        BUILDER(schedule="cpasync_cooperative", alignment=2),
        THREADBLOCK(tile_m=64, tile_n=128, alignment=2),
    ],
    ids=str,
)
def test_other_schedules_and_alignments(config, on_kernels):
    for shape in [(7, 33, 17), (383, 204, 780), (130, 4100, 132)][: 3 if on_kernels else 1]:
        check(config, *shape)
    check(config, 130, 72, 40, left=(3,), right=(3,))


@pytest.mark.parametrize(
    "interface, flips",
    [
        *(("sm90", (a, b)) for a in (False, True) for b in (False, True)),
        ("sm80", (False, False)),
        ("sm80", (True, True)),
    ],
)
def test_float32_is_rounded_to_the_nearest_tf32(interface, flips, on_kernels):
    for shape in SHAPES[:3] if on_kernels else SHAPES[:1]:
        check(TF32[interface], *shape, flips, F32)
    function = functools.partial(jc.gemm, trans_a=flips[0], trans_b=flips[1], config=TF32[interface])
    assert not jc.explain(function, *[spec(64, 64, dtype=F32)] * 2, arch="sm90").operations[0].copies
    if on_kernels:
        almost = np.full((64, 64), 1 + 2**-10 - 2**-13, np.float32)
        assert_same(function(almost, almost), np.full((64, 64), 64 * (1 + 2**-10) ** 2))


@BOTH
def test_fp8_has_its_scales_fused_and_its_sums_promoted(interface, on_kernels):
    function = functools.partial(jc.gemm, config=FP8[interface], preferred_element_type=F32)
    a, b = exact_array(rng, (150, 200), E4M3, (1, -1), F32), exact_array(rng, (200, 90), E5M2, (-1, 1), F32)
    assert not jc.explain(function, a, b, arch="sm90").operations[0].unfused
    assert_same(function(a, b), meaning(a) @ meaning(b))
    if on_kernels:
        a, b = (
            jc.quantize(abs(normal(rng, *s)), t, block=x)
            for s, t, x in (((64, 16384), E4M3, (1, -1)), ((16384, 64), E5M2, (-1, 1)))
        )
        assert_close(function(a, b), meaning(a) @ meaning(b), 1e-3)


@BOTH
def test_fp8_can_accumulate_fast(interface, on_kernels):
    a, b = integers(rng, 150, 80, dtype=E4M3), integers(rng, 90, 80, dtype=E4M3)
    options = {"trans_b": True, "precision": "ANY_F8_ANY_F8_F32_FAST_ACCUM", "config": FP8[interface]}
    assert_same(jc.gemm(a, b, **options), wide(a) @ wide(b).T)


@pytest.mark.gpu
@BOTH
def test_stream_k_gives_the_same_bits_in_each_replay(interface, poisoned):
    a, b = normal(rng, 300, 8192), normal(rng, 8192, 520)
    function = functools.partial(jc.gemm, config=STREAMED[interface])
    compiled = jax.jit(function).lower(a, b).compile({"xla_gpu_graph_min_graph_size": 1})
    assert "u8[" in compiled.as_text()  # a workspace
    first = compiled(a, b)
    assert_close(first, wide(a) @ wide(b), 3e-3)
    assert all((compiled(a, b) == first).all() for _ in range(100))


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", ["", "CUSTOM_CALL,FUSION,DYNAMIC_SLICE_FUSION"])
def test_slices_at_odd_offsets(graphs):
    def product(multiply, flat, into):
        a, b = (flat[start + 3 :][:4096].reshape(64, 64) for start in (0, 5000))
        return jax.lax.dynamic_update_slice(into, multiply(a, b).ravel(), (3,))

    options = {"xla_gpu_enable_command_buffer": graphs, "xla_gpu_graph_min_graph_size": 1}
    ours = functools.partial(product, functools.partial(jc.gemm, config=PLAIN["sm80"]))
    run, flat = jax.jit(ours, donate_argnums=1, compiler_options=options), integers(rng, 10000)
    for _ in range(3):
        wanted = on_cpu(functools.partial(product, jnp.matmul), flat, np.zeros(5000, BF16))
        assert_same(run(flat, jnp.zeros(5000, BF16)), wanted)


@pytest.mark.gpu
def test_more_results_than_an_int_counts_and_a_long_batch():
    a, b = jnp.ones((65537, 16), BF16).at[-1].set(2), jnp.ones((16, 32768), BF16)
    for config in PLAIN.values():
        found = jc.gemm(a, b, config=config)
        assert (found[:-1].min(), found[:-1].max(), found[-1].min(), found[-1].max()) == (16, 16, 32, 32)
        del found
    check(PLAIN["sm90"], 8, 8, 8, left=(65537,), right=(65537,))


@pytest.mark.gpu
@pytest.mark.parametrize("config", jc.configs("sm90", family="collective"), ids=str)
def test_each_config_that_is_offered(config, poisoned):
    check(config, 1100, 4104, 776)


@pytest.mark.gpu
@pytest.mark.parametrize("byte", [0, 28, 33])
def test_a_damaged_problem_is_an_error(byte, monkeypatch):
    launch, x = libraries.launch, jnp.ones((64, 64), BF16)
    flipped = lambda problem: problem[:byte] + bytes([problem[byte] ^ 16]) + problem[byte + 1 :]
    monkeypatch.setattr(libraries, "launch", lambda source, problem, *rest: launch(source, flipped(problem), *rest))
    jax.clear_caches()
    with pytest.raises(jax.errors.JaxRuntimeError, match="its checksum does not match"):
        jax.jit(lambda x: jc.gemm(x, x, config=PLAIN["sm80"]))(x).block_until_ready()
    jax.clear_caches()


@pytest.mark.gpu
def test_an_exported_function_runs_after_load_kernels(tmp_path):
    function, types = jax.jit(functools.partial(jc.gemm, config=PLAIN["sm80"])), (spec(64, 40), spec(40, 24))
    text = function.lower(*types).as_text()
    checks = [jax.export.DisabledSafetyCheck.custom_call(text.split("custom_call @")[1].split("(")[0])]
    (tmp_path / "exported").write_bytes(jax.export.export(function, disabled_checks=checks)(*types).serialize())
    code = """if True:
        import sys, jax, jax.numpy as jnp, jax_cutlass as jc
        function = jax.export.deserialize(bytearray(open(sys.argv[1], "rb").read()))
        count = jc.load_kernels(function)
        result = function.call(jnp.ones((64, 40), jnp.bfloat16), jnp.ones((40, 24), jnp.bfloat16))
        print(count, result.min(), result.max())
    """
    assert run_python(code, tmp_path / "exported").split() == ["1", "40", "40"]


@pytest.mark.gpu
def test_the_persistent_cache_hits(tmp_path):
    code = """if True:
        import sys, jax, jax.numpy as jnp, jax_cutlass as jc
        hits = []
        jax.monitoring.register_event_listener(lambda name, **_: hits.append(name.endswith("cache_hits")))
        x = jnp.ones((64, 64), jnp.bfloat16)
        hits.clear()
        result = jax.jit(lambda x: jc.gemm(x, x, config=sys.argv[1]))(x)
        print(any(hits), result[0, 0])
    """
    settings = {"JAX_COMPILATION_CACHE_DIR": tmp_path, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0}
    assert [run_python(code, PLAIN["sm80"], **settings).split() for _ in range(2)] == [["False", "64"], ["True", "64"]]
