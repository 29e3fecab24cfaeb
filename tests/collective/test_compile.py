"""Builds libraries by nvcc. `--blackwell` builds two, and `--slow` builds every config that Blackwell is offered."""

import ctypes
import functools
import logging
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from host import library
from libraries import scale_offsets
from quantized_support import E2M1, E4M3, E8M0
from support import BF16, F32, command, lower_for_cuda, spec

import jax_cutlass as jc
from jax_cutlass.backends import kernels
from jax_cutlass.backends.collective.call import swizzled
from jax_cutlass.plan.arch import Gpu, parse_capability
from jax_cutlass.runtime import compiler, libraries, nvcc, toolchain
from jax_cutlass.tuning import discovery

# The matrix instruction of each kind of operand.
NATIVE = {
    "sm100": {"bfloat16": "UTCHMMA", "float16": "UTCHMMA", "float32": "UTCHMMA", "float8_e4m3fn": "UTCQMMA"}
    | {"MXFP8": "UTCQMMA", "NVFP4": "UTCOMMA"},
    "sm120": {"bfloat16": "HMMA.16816.F32.BF16", "float16": "HMMA.16816.F32", "float32": "HMMA.1688.F32.TF32"}
    | {"float8_e4m3fn": "QMMA.16832.F32.E4M3", "MXFP8": "QMMA.SF.16832", "NVFP4": "OMMA.SF.16864"},
}
SCALED = {"MXFP8": (E4M3, E8M0, 32), "NVFP4": (E2M1, E4M3, 16)}


@pytest.fixture
def with_nvcc(request):
    try:
        nvcc.find()
    except toolchain.ToolchainError:
        if request.config.getoption("--blackwell"):
            raise
        pytest.skip("needs nvcc and a host compiler")


def offered(arch, kind):
    found = jc.configs(arch, SCALED.get(kind, [kind])[0], family="collective", block_scaled=kind in SCALED)
    return [config for config in found if config.collective == found[0].collective]


def problem(kind, config, variant, batch=(2,), m=300, k=1024, n=520):
    """Variants take the layouts in turn, and every third has the whole epilogue."""
    flips = {"trans_a": variant % 4 > 1, "trans_b": variant % 2 == 1 or kind in SCALED}
    shapes = (*batch, *((k, m) if flips["trans_a"] else (m, k))), (*batch, *((n, k) if flips["trans_b"] else (k, n)))
    operands = [spec(*shape, dtype=BF16 if kind in SCALED else kind) for shape in shapes]
    if kind in SCALED:
        values, scales, block = SCALED[kind]
        blocks = ((*[1] * len(batch), *((block, 1) if x else (1, block))) for x in (flips["trans_a"], False))
        quantize = functools.partial(jc.quantize, dtype=values, scale_dtype=scales)
        operands = [jax.eval_shape(functools.partial(quantize, block=b), x) for x, b in zip(operands, blocks)]
    if variant % 3:
        return functools.partial(jc.gemm, config=config, **flips), operands
    function = lambda a, b, c, bias, alpha: jc.gemm(
        a, b, c, alpha=alpha, bias=bias, activation="gelu", config=config, **flips
    )
    return function, [*operands, spec(*batch, m, n), spec(n), spec(dtype=F32)]


def kernel_of(arch, function, arguments):
    (kernel,) = discovery.kernels_of(function, arguments, Gpu.typical(parse_capability(arch, "arch")))
    return kernel


def check_native(arch, kind, function, arguments):
    kernel = kernel_of(arch, function, arguments)
    code = compiler.sass(compiler.build(kernels.emit(kernel)))
    assert NATIVE[arch][kind] in code and not kernel.unfused
    assert bool(re.search(r"MMA\S*\.2CTA", code)) == (kernel.config.schedule == "2sm")
    assert "PREEXIT" not in code  # which would let XLA's next kernel start before the results are written


@pytest.mark.blackwell
def test_nvfp4_on_sm100_compiles_to_its_own_instruction_and_exports(with_nvcc, monkeypatch, caplog):
    monkeypatch.setenv("JAX_CUTLASS_ARCH", "sm100")
    function, arguments = problem("NVFP4", offered("sm100", "NVFP4")[0], variant=0)
    source = kernels.emit(kernel_of("sm100", function, arguments))
    cached = compiler.Cache.default().get(compiler.library_key(source))
    with caplog.at_level(logging.WARNING, "jax_cutlass"):
        (target,) = re.findall(r"custom_call @(jax_cutlass\w+)", lower_for_cuda(function, *arguments).as_text())
    assert cached or f"compiling {source.name} with nvcc" in caplog.text
    check_native("sm100", "NVFP4", function, arguments)

    checks = [jax.export.DisabledSafetyCheck.custom_call(target)]
    flat, tree = jax.tree.flatten(arguments)
    plain = jax.jit(lambda *arrays: function(*jax.tree.unflatten(tree, arrays)))
    exported = jax.export.export(plain, platforms=["cuda"], disabled_checks=checks)(*flat)
    assert dict(libraries.sources_in(exported.mlir_module())) == {target: source}
    assert jc.load_kernels(exported) == 1

    compiler._build.cache_clear()  # another process finds it on disk
    monkeypatch.setattr(nvcc, "compile_library", lambda *_: pytest.fail("it was compiled again"))
    assert compiler.build(source).library.startswith(b"\x7fELF")


@pytest.mark.blackwell
def test_emit_prints_a_whole_source_for_sm120(with_nvcc):
    config = next(x for x in offered("sm120", "MXFP8") if x.schedule == "pingpong")
    line = f"emit {config} --arch sm120 --dtype e4m3 --weights e4m3 --block 32"
    text = command(line).output
    assert "CollectiveBuilder" in text and "mx_float8_t" in text
    included = re.findall(r'#include "(.*)"', text)
    assert not [name for name in included if (Path(jc.__file__).parent / name).exists()]
    assert NATIVE["sm120"]["MXFP8"] in command(f"{line} --format sass").output


@pytest.mark.slow
@pytest.mark.parametrize(
    "arch, kind, config, variant",
    [
        (arch, kind, config, index + shift)
        for arch, kinds in NATIVE.items()
        for shift, kind in enumerate(kinds)
        for index, config in enumerate(offered(arch, kind))
        if kind != "float16" or index == 0  # which differs from bfloat16 in its type alone
    ],
    ids=str,
)
def test_each_config_for_blackwell_has_the_native_instruction(arch, kind, config, variant, with_nvcc):
    check_native(arch, kind, *problem(kind, config, variant))


@pytest.mark.slow
def test_sm120s_pingpong_releases_its_last_tile_before_announcing_it(with_nvcc):
    config = next(x for x in offered("sm120", "MXFP8") if x.schedule == "pingpong")
    ptx = compiler.ptx(kernels.emit(kernel_of("sm120", *problem("MXFP8", config, variant=1))))
    steps = re.findall(r"st\.shared\.v4|fence\.release|mbarrier\.complete_tx", ptx)
    assert "st.shared.v4 fence.release mbarrier.complete_tx" in " ".join(steps)


def test_a_kernel_that_nvcc_refuses_gives_its_first_errors(with_nvcc):
    with pytest.raises(compiler.CompileError, match=r'could not compile broken:\n.*"missing" is undefined'):
        compiler.build(compiler.Source("broken", "int x = missing;", (), None))


@pytest.mark.parametrize("body, message", [("2:AAAA", "version 2, and this release reads 1"), ("1:AAAA", "damaged")])
def test_an_exported_source_that_cannot_be_read_says_why(body, message):
    with pytest.raises(ValueError, match=message):
        list(libraries.sources_in(f'source = "jax_cutlass:{body}"'))


_LAYOUT = """
    #include "cute/tensor.hpp"
    #include "cutlass/detail/sm100_blockscaled_layout.hpp"
    template <int Block, class Shape>
    void fill(Shape shape, int side, long* offsets) {
      using Scales = cutlass::detail::Sm1xxBlockScaledConfig<Block>;
      const auto layout = side ? Scales::tile_atom_to_shape_SFB(shape) : Scales::tile_atom_to_shape_SFA(shape);
      const auto [m, n, k, batch] = shape;
      for (int z = 0; z < batch; ++z)
        for (int line = 0; line < (side ? n : m); ++line)
          for (int term = 0; term < k; term += Block) *offsets++ = layout(line, term, z);
      *offsets = cute::cosize(layout);
    }
    extern "C" void offsets(int block, int side, int m, int n, int k, int batch, long* found) {
      const auto shape = cute::make_shape(m, n, k, batch);
      block == 16 ? fill<16>(shape, side, found) : fill<32>(shape, side, found);
    }
"""


def test_scales_lie_where_cutlass_reads_them():
    folders = (f"-I{folder}" for folder in (toolchain.cutlass_headers(), *toolchain.cuda_headers()))
    offsets, rng = ctypes.CDLL(library(_LAYOUT, "-w", *folders)).offsets, np.random.default_rng(0)
    for kind, (_, dtype, block) in SCALED.items():
        for batch, m, k, n in [(1, 128, 256, 256), (3, 130, 224, 40), (2, 8, 1056, 520)]:
            function, arguments = problem(kind, offered("sm100", kind)[0], 1, (batch,), m, k, n)
            for side, factors in enumerate(kernel_of("sm100", function, arguments).scale_factors):
                scales = rng.integers(1, 127, factors.placement.shape, np.uint8)
                found = np.empty(scales.size + 1, np.int64)
                offsets(block, side, m, n, k, batch, ctypes.c_void_p(found.ctypes.data))
                stored = np.asarray(swizzled(jnp.asarray(scales.view(dtype)), factors, batch)).ravel()
                assert stored.size == found[-1] and (stored[found[:-1]] == scales.ravel()).all()
                assert (scale_offsets((m, n)[side], k // block, batch).ravel() == found[:-1]).all()
