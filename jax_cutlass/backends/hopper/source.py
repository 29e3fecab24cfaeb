"""Generates the constants that instantiate gemm.cuh."""

from jax_cutlass.backends.hopper.resources import promoted_piece, registers
from jax_cutlass.backends.instance import Instance
from jax_cutlass.backends.kernel import Kernel

# This ends the name of each unit's wgmma atoms. Only 16-bit operands can have either major.
_ATOM_ENDINGS = {"half": "<A, B>", "tf32": "_TN<>", "fp8": "_TN<>", "int8": "_TN"}
_COMMON_WIDTHS = (16, 32, 64, 96, 128, 192, 256)  # CuTe keeps the other atoms in a header that is slow to read.


def instance(kernel: Kernel) -> Instance:
    config, shape, staging = kernel.config, kernel.resources.shape, kernel.resources.staging
    assert staging
    math = kernel.problem.math
    plain = not (kernel.layout.batched or kernel.members or kernel.problem.demands.im2col)
    width = (math.promotes and promoted_piece(shape)) or config.tile_n  # This is the width of one wgmma.
    constants = {
        "Warps": shape.warps,
        "SlicedK": config.crews,
        "Resident": kernel.resources.resident,
        "PieceN": width,
        **dict(zip(("Registers", "ProducerRegisters"), registers(config, shape, plain, kernel.problem.demands))),
        "PingPong": config.schedule == "pingpong",
        "SwapAB": config.schedule == "swapped",
        "Warpwise": shape.warpwise,
        "Complex": math.is_complex,
        "ClusterM": shape.cluster_rows,
        "ClusterN": shape.cluster_columns,
        "ClusterK": config.cluster_k,
        "Stages": kernel.resources.stages,
        **{field.title().replace("_", ""): value for field, value in vars(staging).items()},
        "StagingBytes": staging.staging_bytes,
    }
    atom = f"MMA_64x{width}x{math.atom}_{'RS' if config.schedule == 'swapped' else 'SS'}{_ATOM_ENDINGS[math.unit]}"
    return Instance(
        template="Gemm",
        constants=constants,
        aliases=(
            f"template <Major A, Major B> using Atom = cute::SM90::GMMA::{atom};",
            *([f"using WarpAtom = cute::SM80_16x8x{math.atom}F32_TN;"] if shape.warpwise else []),
            "using StoreMatrices = cute::SM90_U32x4_STSM_N;",
        ),
        flags=() if width in _COMMON_WIDTHS else ("-DCUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED",),
    )
