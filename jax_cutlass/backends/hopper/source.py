"""Generates the constants that instantiate gemm.cuh."""

from jax_cutlass.backends import scale_factors
from jax_cutlass.backends.hopper.resources import promoted_piece, registers
from jax_cutlass.backends.instance import Instance
from jax_cutlass.backends.kernel import Kernel
from jax_cutlass.plan.maths import FLOAT8, MATHS

# An atom's depth and types, and its template arguments.
_ATOMS = {
    "bfloat16": ("16_F32BF16BF16", "<A, B>"),
    "float16": ("16_F32F16F16", "<A, B>"),
    "tf32": ("8_F32TF32TF32", "_TN<>"),
    "complex_tf32": ("8_F32TF32TF32", "_TN<>"),
    "int8": ("32_S32S8S8", "_TN"),
    "uint8": ("32_S32U8U8", "_TN"),
    **{
        name: (f"32_F32{''.join(FLOAT8[x] for x in each.dtypes).upper()}", "_TN<>")
        for name, each in MATHS.items()
        if each.unit == "fp8"
    },
}
_COMMON_WIDTHS = (16, 32, 64, 96, 128, 192, 256)  # CuTe keeps the other atoms in a header that is slow to read.


def instance(kernel: Kernel) -> Instance:
    config, shape, staging = kernel.config, kernel.resources.shape, kernel.resources.staging
    assert staging
    gathers = bool((im2col := kernel.problem.demands.im2col) and im2col.packed)
    plain = not (kernel.layout.batched or kernel.members or im2col)
    width = (kernel.problem.math.promotes and promoted_piece(shape)) or config.tile_n  # This is the width of one wgmma.
    constants = {
        "Hopper": True,
        "Warps": shape.warps,
        "Crews": config.crews,
        "Resident": staging.resident,
        "PieceN": width,
        **dict(zip(("Registers", "ProducerRegisters"), registers(config, shape, plain, gathers))),
        "PingPong": config.schedule == "pingpong",
        "Swapped": config.schedule == "swapped",
        "Warpwise": shape.warpwise,
        "ClusterM": shape.cluster_rows,
        "ClusterN": shape.cluster_columns,
        "ClusterK": config.cluster_k,
        "Stages": staging.stages,
        "BoxN": staging.box_n,
        "LoadBuffers": staging.load_buffers,
        "LoadBufferBytes": staging.load_buffer_bytes,
        "StoreBuffers": staging.store_buffers,
        "StoreBufferBytes": staging.store_buffer_bytes,
        "Clears": staging.clears,
        "DeferStores": staging.defer_stores,
        "SplitSumBytes": staging.split_sum_bytes,
        "CrewSumBytes": staging.crew_sum_bytes,
        "StagingBytes": staging.staging_bytes,
    }
    types, tail = _ATOMS[kernel.problem.math.name]
    atom = f"MMA_64x{width}x{types}_{'RS' if config.schedule == 'swapped' else 'SS'}{tail}"
    maps = [f"b{part}" for part in range(len(kernel.operand_parts) - 1)]
    first = ".items[0]" * bool(kernel.members)
    declared, made = scale_factors.addressed(count := len(kernel.factor_parts))
    if kernel.problem.demands.dequant:
        declared = [f"TensorMap table{index}" for index in range(count)]
        made = f"{{{', '.join(f'&table{index}' for index in range(count))}}}"
    return Instance(
        header="backends/hopper/gemm.cuh",
        template="Gemm",
        constants=constants,
        aliases=(
            f"template <Major A, Major B> using Atom = cute::SM90::GMMA::{atom};",
            f"template <class A, class B> using Multiplier = {_multiplier(kernel)}<C, A, B>;",
            *[f"using WarpAtom = cute::SM80_16x8x{types}F32_TN;"] * shape.warpwise,
            "using StoreMatrices = cute::SM90_U32x4_STSM_N;",
        ),
        parameters=["const char* a" if gathers else "TensorMap a", *(f"TensorMap {name}" for name in maps), *declared],
        operands=f"a{first}, {{{', '.join(f'&{name}{first}' for name in maps)}}}, {made}",
        flags=() if width in _COMMON_WIDTHS else ("-DCUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED",),
    )


def _multiplier(kernel: Kernel) -> str:
    """Returns the name of the struct in multipliers.cuh or complex.cuh that issues the kernel's MMAs."""
    if kernel.config.schedule != "swapped":
        return "Straight"
    return (
        "Warpwise"
        if kernel.resources.shape.warpwise
        else "SwappedComplex"
        if kernel.problem.math.is_complex
        else "Swapped"
    )
