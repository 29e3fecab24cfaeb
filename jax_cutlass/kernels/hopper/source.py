"""The lines that instantiate gemm.cuh for one kernel. No extent appears in them, so shapes share cubins."""

from jax_cutlass.epilogue.codegen import generate
from jax_cutlass.kernels import headers
from jax_cutlass.kernels.hopper.kernel import Kernel, Kind, Port
from jax_cutlass.plan.resources import slice_bytes
from jax_cutlass.runtime.compiler import Source

_ATOM_TYPES = {"bfloat16": "BF16BF16", "float16": "F16F16"}
_COMMON_WIDTHS = (32, 64, 96, 128, 192, 256)  # CuTe keeps the other atoms in a header that is slow to read


def emit(kernel: Kernel) -> Source:
    config, problem, resources = kernel.config, kernel.problem, kernel.resources
    constants = {
        "Groups": config.groups,
        "Registers": config.registers,
        "RowBlocks": config.row_blocks,
        "TileN": config.tile_n,
        "PingPong": config.pingpong,
        "ClusterM": config.cluster_m,
        "ClusterN": config.cluster_n,
        "SplitK": config.split_k,
        "KMajorA": problem.k_major_a,
        "KMajorB": problem.k_major_b,
        "Batched": kernel.layout.batched,
        "Stages": resources.stages,
        "SliceN": resources.slice_n,
        "LoadBuffers": resources.load_buffers,
        "LoadBufferBytes": resources.load_buffer_bytes,
        "StoreBuffers": resources.store_buffers,
        "StoreBufferBytes": resources.store_buffer_bytes,
        "DeferStores": resources.defer_stores,
        "StagingBytes": resources.staging_bytes,
        "SharedBytes": resources.shared_bytes,
    }
    parameters = ["Extents extents", "TensorMap a", "TensorMap b", "Function function"]
    arguments = ["extents", "a", "b", "function"]
    for prefix, ports in (("in", kernel.inputs), ("out", kernel.outputs)):
        offset = 0
        for index, port in enumerate(ports):
            staged = port.kind in (Kind.MAPPED_INPUT, Kind.MAPPED_OUTPUT, Kind.DIRECT_OUTPUT)
            declared, argument = _port(port, f"{prefix}{index}", offset if staged else None)
            parameters += declared
            arguments.append(argument)
            offset += staged * slice_bytes(resources.slice_n, port.placement.item_size)

    majors = "".join("k" if k_major else axis for k_major, axis in zip((problem.k_major_a, problem.k_major_b), "mn"))
    name = f"jax_cutlass_{config.schedule}_{config.tile_m}x{config.tile_n}_{problem.dtype}_{majors}"
    lines = [
        '#include "kernels/hopper/gemm.cuh"',
        '#include "epilogue/math.cuh"',
        "using namespace jc;",
        "using namespace jc::hopper;",
        "",
        "struct C {",
        *(f"  static constexpr {type(v).__name__} k{key} = {str(v).lower()};" for key, v in constants.items()),
        "  template <cute::SM90::GMMA::Major A, cute::SM90::GMMA::Major B>",
        f"  using Atom = cute::SM90::GMMA::MMA_64x{config.tile_n}x16_F32{_ATOM_TYPES[problem.dtype]}_SS<A, B>;",
        "};",
        "",
        generate(kernel.graph).text,
        "",
        f'extern "C" __global__ __launch_bounds__({config.threads}, 1) void {name}(',
        ",\n".join(f"    {p}" if "*" in p else f"    const __grid_constant__ {p}" for p in parameters) + ") {",
        "  Gemm<C>::run(\n      " + ",\n      ".join(arguments) + ");",
        "}",
        "",
    ]
    flags = ["-arch=sm_90a"]
    if config.tile_n not in _COMMON_WIDTHS:
        flags.append("-DCUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED")
    return Source(name, "\n".join(lines), tuple(flags), headers.FOLDER, headers.SKIPPED)


def _port(port: Port, member: str, offset: int | None) -> tuple[list[str], str]:
    """The kernel parameters of a port, and the expression that makes it."""
    element = headers.ELEMENTS[port.dtype]
    template = ["C", element, f"&Function::Values::{member}"] + [str(offset)] * (offset is not None)
    kind = f"{port.kind.value}<{', '.join(template)}>"
    if port.mapped:
        return [f"TensorMap {member}"], f"{kind}{{{{}}, {member}}}"
    declared = [f"{element}::Bits* {member}", f"Strides {member}_strides"]
    return declared, f"{kind}{{{{}}, {{{member}, {member}_strides}}}}"
