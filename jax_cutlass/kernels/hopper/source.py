"""The lines that instantiate gemm.cuh for one kernel. No extent appears in them, so shapes share cubins."""

from jax_cutlass.epilogue.codegen import generate
from jax_cutlass.epilogue.operations import REDUCTIONS
from jax_cutlass.kernels import headers
from jax_cutlass.kernels.hopper.kernel import Kernel
from jax_cutlass.kernels.hopper.ports import STORES, Kind, Port
from jax_cutlass.plan.resources import box_bytes, registers
from jax_cutlass.runtime.compiler import Source

_ATOM_TYPES = {"bfloat16": "BF16BF16", "float16": "F16F16"}
_COMMON_WIDTHS = (32, 64, 96, 128, 192, 256)  # CuTe keeps the other atoms in a header that is slow to read


def emit(kernel: Kernel) -> Source:
    config, problem, resources = kernel.config, kernel.problem, kernel.resources
    constants = {
        "Groups": config.groups,
        **dict(zip(("Registers", "ProducerRegisters"), registers(config, kernel.layout.batched))),
        "RowBlocks": config.row_blocks,
        "TileN": config.tile_n,
        "Sides": problem.demands.sides,
        "Interleaved": kernel.interleaved,
        "PingPong": config.pingpong,
        "ClusterM": config.cluster_m,
        "ClusterN": config.cluster_n,
        "SplitK": config.split_k,
        "KMajorA": problem.k_major_a,
        "KMajorB": problem.k_major_b,
        "Batched": kernel.layout.batched,
        "Stages": resources.stages,
        "BoxN": resources.box_n,
        "LoadBuffers": resources.load_buffers,
        "LoadBufferBytes": resources.load_buffer_bytes,
        "StoreBuffers": resources.store_buffers,
        "StoreBufferBytes": resources.store_buffer_bytes,
        "Clears": resources.clears,
        "Unrolled": resources.unrolled,
        "DeferStores": resources.defer_stores,
        "StagingBytes": resources.staging_bytes,
        "SharedBytes": resources.shared_bytes,
    }
    maps = ["b0", "b1"] if problem.demands.sides == 2 and not kernel.interleaved else ["b0"]
    parameters = ["Extents extents", *(f"TensorMap {name}" for name in ("a", *maps)), "Function function"]
    arguments = ["extents", "a", f"{{{', '.join(f'&{name}' for name in maps)}}}", "function"]
    used = {"load": 0, "store": 0}  # bytes of each staging buffer
    for port in kernel.ports:
        staging = "load" if port.kind is Kind.MAPPED_INPUT else "store" if port.kind in STORES else None
        declared, argument = _port(port, used[staging] if staging else None)
        parameters += declared
        arguments.append(argument)
        if staging:
            used[staging] += box_bytes(resources.box_n, port.placement.item_size)

    majors = "".join("k" if k_major else axis for k_major, axis in zip((problem.k_major_a, problem.k_major_b), "mn"))
    name = f"jax_cutlass_{config.schedule}_{config.tile_m}x{config.tile_n}_{problem.dtype}_{majors}"
    lines = [
        '#include "kernels/hopper/gemm.cuh"',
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
    # Division and square roots to two units in the last place, as XLA's are, and with no subroutine.
    flags = ["-arch=sm_90a", "-prec-div=false", "-prec-sqrt=false"]
    if config.tile_n not in _COMMON_WIDTHS:
        flags.append("-DCUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED")
    return Source(name, "\n".join(lines), tuple(flags), headers.FOLDER, headers.SKIPPED)


def _port(port: Port, offset: int | None) -> tuple[list[str], str]:
    """The kernel parameters of a port, and the expression that makes it."""
    name, members = port.members[0], ", ".join(f"&Function::Values::{member}" for member in port.members)
    template = ["C", f"{'Fields' if len(port.members) == 2 else 'Field'}<{headers.ELEMENTS[port.dtype]}, {members}>"]
    if port.reduction:
        template += [f"Combine::{REDUCTIONS[port.reduction]}", *(str(role in port.reduced).lower() for role in "mn")]
    if offset is not None:
        template.append(str(offset))
    kind = f"{port.kind.value}<{', '.join(template)}>"
    if port.mapped:
        return [f"TensorMap {name}"], f"{kind}{{{{}}, {name}}}"
    declared = [f"uint{8 * port.placement.item_size}_t* {name}", f"Strides {name}_strides"]
    return declared, f"{kind}{{{{}}, {{{name}, {name}_strides}}}}"
