"""Generates the source that instantiates a family's templates. It holds no extents, so shapes share cubins."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from jax_cutlass.backends import headers, scale_factors
from jax_cutlass.backends.instance import declared, several
from jax_cutlass.backends.kernel import Kernel
from jax_cutlass.backends.ports import SCATTERED, STORES, Kind, Port, box_bytes
from jax_cutlass.epilogue.codegen import generate
from jax_cutlass.epilogue.operations import REDUCTIONS, VALUE_TYPES
from jax_cutlass.plan.split_k import finish_ahead_bytes, max_finish_teams
from jax_cutlass.runtime.compiler import Source

if TYPE_CHECKING:
    from jax_cutlass.backends.templates import TemplateBackend

FINISH = "_finish"  # This ends the name of the kernel that adds partial sums.
_Binding = tuple[Sequence[str], str]  # Some of a kernel's parameters, and the arguments of `run` that are made of them.


def emit(backend: "TemplateBackend", kernel: Kernel) -> Source:
    config, problem, shape = kernel.config, kernel.problem, kernel.resources.shape
    instance, halves = backend.instance(kernel), problem.demands.halves
    majors = "".join("k" if k_major else axis for k_major, axis in zip((problem.k_major_a, problem.k_major_b), "mn"))
    declarations, members = kernel.fused.variant.declarations(kernel), len(kernel.members)
    name = f"jax_cutlass_{config.schedule}_{config.tile_m}x{config.tile_n}_{problem.math.name}_{majors}"
    name += declarations.suffix
    # The epilogue reads these constants. Their values here are those of the split-K reduction kernel.
    finish = {
        "Overlaps": kernel.gpu.architecture.overlaps,
        "Batched": kernel.layout.batched,
        **dict.fromkeys(("HasTileList", "MGrouped", "KGrouped", "Grouped"), False),
        "SpatialAxes": 0,
        "PacksTaps": False,
        "Phased": False,
        "Halves": halves,
        "Interleaved": False,
        "RowBlocks": 1,
        "BlockPitch": 16,
        "WarpN": 32 * halves,
        "BoxN": 32,
        "Unrolled": True,
        "SubtileParts": kernel.parts.sliced,
        "PartRows": kernel.parts.rows,
        **declarations.constants,
    }
    main = finish | {
        "Interleaved": problem.demands.interleaved,
        "RowBlocks": shape.row_blocks,
        "BlockPitch": shape.block_pitch,
        "WarpN": shape.warp_columns,
        "Unrolled": problem.demands.unrolled(shape),
        "TileM": shape.rows,
        "TileN": shape.columns,
        "ItemBytes": problem.math.item_size,
        "TileK": problem.math.tile_k,
        "PartsB": 1 if problem.demands.interleaved else halves,
        **dict.fromkeys(("ClusterM", "ClusterN", "ClusterK"), 1),
        "Promotes": problem.math.promotes,
        "KMajorA": problem.k_major_a,
        "KMajorB": problem.k_major_b,
        **dict(zip(("ConjugateA", "ConjugateB"), kernel.fused.conjugates[:: -1 if kernel.layout.swapped else 1])),
        "WholeTiles": config.split_k == 1,
        "SplitK": bool(kernel.finish_ports),
        "SharedBytes": kernel.resources.shared_bytes,
    }
    # The atoms for integers take unsigned ones, which also wrap around.
    total = f"using Sum = {VALUE_TYPES[problem.math.accumulator].replace('int32', 'uint32')};"
    staged = kernel.resources.staging
    # A skewed kernel loses more from one resident block fewer than from a few spills in a large epilogue.
    resident = kernel.resources.resident if staged or kernel.resources.skewed else 1
    quantized, formats = scale_factors.declarations(problem, shape, len(kernel.factor_parts))
    bindings = [
        (declarations.parameters, f"{declarations.tile_list}, {declarations.geometry}"),
        ([several(each, members) for each in instance.parameters], instance.operands),
        *_epilogue("C", kernel, kernel.ports, staged.box_n if staged else 0),
    ]
    lines = [
        f'#include "backends/{backend.name}/{instance.template.lower()}.cuh"',
        "using namespace jc;",
        f"using namespace jc::{backend.name};\n",
        *declared("C", main | quantized | dict(instance.constants), [total, *formats, *instance.aliases]),
        generate(kernel.graph).text + "\n",
        _entry(name, f"{shape.threads}, {resident}", f"{instance.template}<C>", bindings),
    ]
    if kernel.finish_ports:
        teams, bindings = max_finish_teams(problem), list(_epilogue("S", kernel, kernel.finish_ports, 0))
        lines += declared("S", finish | {"AheadBytes": finish_ahead_bytes(config), "MaxTeams": teams}, [total])
        lines.append(_entry(name + FINISH, str(128 * teams), "SplitKReduction<S>", bindings))
    lines += [line.replace("{name}", name) for line in declarations.entries]
    # These flags make division and square roots accurate to two units in the last place, as XLA's are, and need no
    # subroutine.
    flags = [f"-arch=sm_{kernel.gpu.capability}{backend.arch_suffix}", "-prec-div=false", "-prec-sqrt=false"]
    if problem.invariant:  # Otherwise, kernels could differ in which products and sums the compiler merges.
        flags.append("-fmad=false")
    return Source(name, "\n".join(lines), (*flags, *instance.flags), headers.FOLDER, headers.SKIPPED)


def _entry(name: str, launch_bounds: str, template: str, bindings: Sequence[_Binding]) -> str:
    """Returns the text of one kernel. Its parameters are in the order in which launch.py gives the arguments."""
    bindings = [(["Extents extents"], "extents"), *bindings]
    parameters = (x if "* " in x else f"const __grid_constant__ {x}" for each, _ in bindings for x in each)
    signature = f"{name}(\n    " + ",\n    ".join(parameters) + ")"
    call = f"{template}::run(\n      " + ",\n      ".join(argument for _, argument in bindings) + ")"
    return f'extern "C" __global__ __launch_bounds__({launch_bounds}) void {signature} {{\n  {call};\n}}\n'


def _epilogue(constants: str, kernel: Kernel, ports: Sequence[Port], box_n: int) -> Iterator[_Binding]:
    """Yields the split-K workspace, the epilogue's function and its ports. If `box_n` is 0, the ports share staging."""
    yield ([f"Partials<{constants}>::Quad* workspace"], "{workspace}") if kernel.finish_ports else ([], "{}")
    yield ["Function function"], "function"
    members, entries = len(kernel.members), ".items" if kernel.members else ""
    used = {"load": 0, "store": 0}  # The bytes that are taken of each staging buffer.
    for port in ports:
        name, element = port.members[0], headers.ELEMENTS[port.dtype]
        fields = ", ".join(f"&Function::Values::{member}" for member in port.members)
        template = [constants, f"{'Fields' if len(port.members) == 2 else 'Field'}<{element}, {fields}>"]
        if port.reduction:
            template += [f"Combine::{REDUCTIONS[port.reduction]}", *(str(x in port.reduced).lower() for x in "mn")]
        if staging := "load" if port.kind is Kind.MAPPED_INPUT else "store" if port.kind in STORES else None:
            template.append(str(used[staging]))
            used[staging] += box_bytes(box_n, port.placement.item_size)
        kind = f"{port.kind.value}<{', '.join(template)}>"
        bits = "uint32_t" if len(port.members) == 2 else f"{element}::Bits"
        parameters, made = [], ""
        if port.addressed:
            parameters = [several(f"{bits}* {name}", members), several(f"Strides {name}_strides", members)]
            made = f"{{}}, {{{name}{entries}, {name}_strides{entries}}}"
        if port.kind in SCATTERED:
            parameters, made = [*parameters, f"Scatter {name}_rows"], f"{made}, {name}_rows"
        if port.mapped:
            parameters, made = [*parameters, f"TensorMap {name}_map"], f"{{{made}}}, {name}_map"
        yield parameters, f"{kind}{{{made}}}"
