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


def emit(backend: "TemplateBackend", kernel: Kernel) -> Source:
    config, problem, shape = kernel.config, kernel.problem, kernel.resources.shape
    instance, halves = backend.instance(kernel), problem.demands.halves
    majors = "".join("k" if k_major else axis for k_major, axis in zip((problem.k_major_a, problem.k_major_b), "mn"))
    declarations, members = kernel.fused.variant.declarations(kernel), len(kernel.members)
    name = f"jax_cutlass_{config.schedule}_{config.tile_m}x{config.tile_n}_{problem.math.name}_{majors}"
    name += declarations.suffix
    # The epilogue reads these constants. Their values here are those of the split-K reduction kernel.
    finish = {
        "Hopper": False,
        "Overlaps": kernel.gpu.architecture.overlaps,
        "Batched": kernel.layout.batched,
        **dict.fromkeys(("Listed", "RaggedRows", "RaggedSums", "Members"), False),
        "WindowAxes": 0,
        "Packed": False,
        "Phased": False,
        "Sides": halves,
        "Interleaved": False,
        "RowBlocks": 1,
        "BlockPitch": 16,
        "WarpN": 32 * halves,
        "BoxN": 32,
        "Unrolled": True,
        "SliceParts": kernel.parts.sliced,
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
        "KMajorA": problem.k_major_a,
        "KMajorB": problem.k_major_b,
        **dict(zip(("ConjugateA", "ConjugateB"), kernel.fused.conjugates[:: -1 if kernel.layout.swapped else 1])),
        "WholeTiles": config.split_k == 1,
        "Splits": bool(kernel.finish_ports),
        "SharedBytes": kernel.resources.shared_bytes,
    }
    # The atoms for integers take unsigned ones, which also wrap around.
    total = f"using Sum = {VALUE_TYPES[problem.math.accumulator].replace('int32', 'uint32')};"
    staged = kernel.resources.staging
    # A skewed kernel loses more from one resident block fewer than from a few spills in a large epilogue.
    resident = kernel.resources.resident if staged or kernel.resources.skewed else 1
    quantized, codes = scale_factors.declarations(problem, shape, len(kernel.factor_parts))
    lines = [
        *(f'#include "{header}"' for header in (instance.header, *declarations.headers)),
        "using namespace jc;",
        f"using namespace jc::{backend.name};",
        "",
        *declared("C", main | quantized | dict(instance.constants), [total, *codes, *instance.aliases]),
        generate(kernel.graph).text,
        "",
        *_entry(
            f"__launch_bounds__({shape.threads}, {resident}) void {name}",
            instance.template,
            "C",
            (
                [*declarations.parameters, *(several(each, members) for each in instance.parameters)],
                [declarations.tile_list, declarations.geometry, instance.operands],
            ),
            list(_ports("C", kernel.ports, staged.box_n if staged else 0, members)),
            bool(kernel.finish_ports),
        ),
    ]
    if kernel.finish_ports:
        teams = max_finish_teams(problem)
        ports = list(_ports("S", kernel.finish_ports, 0))
        lines += declared("S", finish | {"AheadBytes": finish_ahead_bytes(config), "MaxTeams": teams}, [total])
        lines += _entry(f"__launch_bounds__({128 * teams}) void {name}{FINISH}", "Finish", "S", ([], []), ports, True)
    lines += [line.replace("{name}", name) for line in declarations.entries]
    # These flags make division and square roots accurate to two units in the last place, as XLA's are, and need no
    # subroutine.
    flags = [
        f"-arch=sm_{kernel.gpu.capability}{backend.arch_suffix}",
        "-prec-div=false",
        "-prec-sqrt=false",
    ]
    if problem.invariant:  # Otherwise, kernels could differ in which products and sums the compiler merges.
        flags.append("-fmad=false")
    return Source(name, "\n".join(lines), (*flags, *instance.flags), headers.FOLDER, headers.SKIPPED)


def _entry(
    head: str,
    template: str,
    constants: str,
    operands: tuple[Sequence[str], Sequence[str]],
    ports: Sequence[tuple[list[str], str]],
    splits: bool,
) -> list[str]:
    """Returns the lines of one kernel. Its parameters are in the order in which launch.py gives the arguments."""
    workspace = [f"Partials<{constants}>::Quad* workspace"] * splits
    parameters = [
        "Extents extents",
        *operands[0],
        *workspace,
        "Function function",
        *(x for each, _ in ports for x in each),
    ]
    arguments = ["extents", *operands[1], "{workspace}" if splits else "{}", "function", *(made for _, made in ports)]
    return [
        f'extern "C" __global__ {head}(',
        ",\n".join(f"    {p}" if "* " in p else f"    const __grid_constant__ {p}" for p in parameters) + ") {",
        f"  {template}<{constants}>::run(\n      " + ",\n      ".join(arguments) + ");",
        "}",
        "",
    ]


def _ports(constants: str, ports: Sequence[Port], box_n: int, members: int = 0) -> Iterator[tuple[list[str], str]]:
    """Yields each port's kernel parameters, and the expression that makes it. If `box_n` is 0, they share staging."""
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
        bits, entries = "uint32_t" if len(port.members) == 2 else f"{element}::Bits", ".items" * bool(members)
        parameters, made = [], ""
        if port.addressed:
            parameters = [several(f"{bits}* {name}", members), several(f"Strides {name}_strides", members)]
            made = f"{{}}, {{{name}{entries}, {name}_strides{entries}}}"
        if port.kind in SCATTERED:
            parameters, made = [*parameters, f"Scatter {name}_rows"], f"{made}, {name}_rows"
        if port.mapped:
            parameters, made = [*parameters, f"TensorMap {name}_map"], f"{{{made}}}, {name}_map"
        yield parameters, f"{kind}{{{made}}}"
