"""The constants that instantiate gemm.cuh."""

from jax_cutlass.kernels.instance import Instance
from jax_cutlass.kernels.kernel import Kernel
from jax_cutlass.plan.hopper_resources import registers

# An atom's depth and types, and its template arguments.
_ATOMS = {
    "bfloat16": ("16_F32BF16BF16", "<A, B>"),
    "float16": ("16_F32F16F16", "<A, B>"),
    "tf32": ("8_F32TF32TF32", "_TN<>"),
    "int8": ("32_S32S8S8", "_TN"),
    "uint8": ("32_S32U8U8", "_TN"),
}
_COMMON_WIDTHS = (16, 32, 64, 96, 128, 192, 256)  # CuTe keeps the other atoms in a header that is slow to read


def instance(kernel: Kernel) -> Instance:
    config, shape, staging = kernel.config, kernel.resources.shape, kernel.resources.staging
    assert staging
    gathers = bool(kernel.unfolding and kernel.unfolding.packed)
    plain = not (kernel.layout.batched or kernel.members or kernel.unfolding)
    constants = {
        "Hopper": True,
        "Groups": shape.groups,
        **dict(zip(("Registers", "ProducerRegisters"), registers(config, shape, plain, gathers))),
        "PingPong": config.schedule == "pingpong",
        "Swapped": config.schedule == "swapped",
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
        "StagingBytes": staging.staging_bytes,
    }
    types, tail = _ATOMS[kernel.problem.math.name]
    atom = f"MMA_64x{config.tile_n}x{types}_{'RS' if config.schedule == 'swapped' else 'SS'}{tail}"
    maps = [f"b{part}" for part in range(len(kernel.sides) - 1)]
    first = ".items[0]" * bool(kernel.members)
    return Instance(
        header="kernels/hopper/gemm.cuh",
        template="Gemm",
        constants=constants,
        aliases=(
            f"template <Major A, Major B> using Atom = cute::SM90::GMMA::{atom};",
            "using StoreMatrices = cute::SM90_U32x4_STSM_N;",
        ),
        parameters=["const char* a" if gathers else "TensorMap a", *(f"TensorMap {name}" for name in maps)],
        operands=f"a{first}, {{{', '.join(f'&{name}{first}' for name in maps)}}}",
        flags=() if config.tile_n in _COMMON_WIDTHS else ("-DCUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED",),
    )
