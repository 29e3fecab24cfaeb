"""Binds a kernel's parameters, which source.py declares, and builds the recipe that launches it with their values."""

from collections.abc import Iterator, Sequence

from jax_cutlass.backends import headers
from jax_cutlass.backends.backend import templates_of
from jax_cutlass.backends.instance import Binding
from jax_cutlass.backends.kernel import Kernel
from jax_cutlass.backends.ports import SCATTERED, STORES, Kind, Port, box_bytes
from jax_cutlass.backends.structs import EXTENTS, STRIDES, pack
from jax_cutlass.epilogue.codegen import generate
from jax_cutlass.epilogue.operations import REDUCTIONS, STATES
from jax_cutlass.plan import ceil_div
from jax_cutlass.plan.layout import OUTER
from jax_cutlass.plan.split_k import finish_teams, slices, slot_shape
from jax_cutlass.runtime.recipe import Argument, Launch, Pointer, Recipe

FINISH = "_finish"  # This ends the name of the kernel that adds partial sums.
_BETWEEN_ARGUMENTS = ",\n      "


def recipe(kernel: Kernel) -> Recipe:
    """Returns the launches of one call: any of the variant's, the main kernel, and any reduction of partial sums."""
    problem, split, shape = kernel.problem, kernel.split, kernel.resources.shape
    clusters, persistent = templates_of(kernel.config).grid(kernel)
    before = kernel.fused.variant.additions(kernel).launches
    main = Launch(
        blocks=clusters * shape.cluster,
        threads=shape.threads,
        cluster=shape.cluster,
        shared_bytes=kernel.resources.shared_bytes,
        persistent=persistent,
        overlaps=kernel.gpu.architecture.overlaps,
        arguments=tuple(of_main(kernel).parameters.values()),
    )
    if not split.spans:
        return Recipe((*before, main))
    finish = Launch(
        blocks=split.split_tiles * slices(problem, kernel.config),
        threads=128 * finish_teams(problem, split),
        overlaps=main.overlaps,
        arguments=tuple(of_finish(kernel).parameters.values()),
        suffix=FINISH,
    )
    return Recipe((*before, main, finish))


def of_main(kernel: Kernel) -> Binding:
    """Binds all the parameters of the main kernel."""
    variant, staging = kernel.fused.variant, kernel.resources.staging
    operands = variant.bound(kernel, templates_of(kernel.config).operands)
    ports = variant.bound(kernel, lambda each: _ports(each, each.ports, "C", staging.box_n if staging else 0))
    return _bound(kernel, "C", [variant.additions(kernel).pointers, operands], ports)


def of_finish(kernel: Kernel) -> Binding:
    """Binds all the parameters of the kernel that adds partial sums."""
    return _bound(kernel, "S", [], _ports(kernel, kernel.finish_ports, "S", 0))


def _bound(kernel: Kernel, constants: str, operands: Sequence[Binding], ports: Binding) -> Binding:
    """Joins the extents, the operands, the workspace of split-K, the epilogue's function and its ports."""
    partials = {f"Partials<{constants}>::Quad* workspace": workspace(kernel) if kernel.workspace_bytes else bytes(8)}
    bindings = [
        Binding("extents", {"Extents extents": extents(kernel)}),
        *operands,
        Binding("{workspace}", partials) if kernel.finish_ports else Binding("{}", {}),
        Binding("function", {"Function function": generate(kernel.graph).constants}),
        ports,
    ]
    parameters = {declaration: value for each in bindings for declaration, value in each.parameters.items()}
    return Binding(_BETWEEN_ARGUMENTS.join(each.arguments for each in bindings if each.arguments), parameters)


def workspace(kernel: Kernel) -> Pointer:
    return Pointer(len(kernel.operand_placements) + len(kernel.outputs), kernel.workspace_bytes, alignment=16)


def extents(kernel: Kernel) -> bytes:
    config, problem, split = kernel.config, kernel.problem, kernel.split
    batch = [kernel.layout.extent(role) for role in OUTER]
    batch[0] = kernel.layout.phases if kernel.layout.sums_outer else batch[0]
    rows, columns = problem.tile_grid(config)
    band = min(config.band, rows if config.raster == "m" else columns)
    # A block of a cluster that would have no step of its own multiplies zeros from beyond the end of K.
    per_repeat = max(ceil_div(problem.k, problem.math.tile_k), ceil_div(config.cluster_k, problem.k_repeats))
    steps = per_repeat * problem.k_repeats
    height, width = slot_shape(problem, config)
    part_steps, longer_parts = divmod(split.span_tiles * steps, split.span_parts)
    return pack(
        EXTENTS,
        **dict(m=problem.m, n=kernel.layout.extent("n"), k=problem.k, k_repeats=problem.k_repeats, batch=batch),
        **dict(tile_rows=rows, tile_columns=columns, tiles=problem.tiles(config), tile_height=height, tile_width=width),
        **dict(raster_swizzle=band, bands_of_rows=config.raster == "m", steps_per_repeat=per_repeat, steps=steps),
        **dict(vars(split), items=split.items, part_steps=part_steps, longer_parts=longer_parts),
    )


def _ports(kernel: Kernel, ports: Sequence[Port], constants: str, box_n: int) -> Binding:
    """Binds the epilogue's loads and stores. If `box_n` is 0, they share their staging."""
    first_output, entries = len(kernel.operand_placements), ".items" if kernel.members else ""
    parameters: dict[str, Argument] = {}
    arguments = []
    for port, kind in zip(ports, _types(ports, constants, box_n)):
        first = len(kernel.operands) if port.buffer < len(kernel.inputs) else first_output - len(kernel.inputs)
        buffer, placement, name, made = first + port.buffer, port.placement, port.members[0], ""
        if port.addressed:
            bits = "uint32_t" if len(port.members) == 2 else f"{headers.ELEMENTS[port.dtype]}::Bits"
            in_vectors = port.kind in (Kind.VECTOR_OUTPUT, Kind.CLIPPED_OUTPUT, Kind.SCATTERED_VECTORS)
            alignment = 16 if in_vectors else min(port.table.load_bytes, 16) if port.table else placement.item_size
            row, column, *outer = map(placement.stride, ("m", "n", *OUTER))
            parameters[f"{bits}* {name}"] = Pointer(buffer, placement.size_bytes - port.offset, alignment, port.offset)
            parameters[f"Strides {name}_strides"] = pack(STRIDES, row=row, column=column, outer=outer)
            made = f"{{}}, {{{name}{entries}, {name}_strides{entries}}}"
        if port.kind in SCATTERED:
            parameters[f"Scatter {name}_rows"] = kernel.fused.variant.additions(kernel).scatter
            made = f"{made}, {name}_rows"
        if port.mapped:
            parameters[f"TensorMap {name}_map"] = templates_of(kernel.config).port_map(kernel, buffer, port)
            made = f"{{{made}}}, {name}_map"
        arguments.append(f"{kind}{{{made}}}")
    return Binding(_BETWEEN_ARGUMENTS.join(arguments), parameters)


def _types(ports: Sequence[Port], constants: str, box_n: int) -> Iterator[str]:
    """Yields the C++ type of each port, which says where in the staging memory it has its part."""
    used = {"load": 0, "store": 0}  # The bytes that are taken of each staging buffer.
    for port in ports:
        element = headers.ELEMENTS[port.dtype]
        fields = ", ".join(f"&Function::Values::{member}" for member in port.members)
        template = [constants, f"{'Fields' if len(port.members) == 2 else 'Field'}<{element}, {fields}>"]
        if port.reduction in STATES:
            template[1] = f"StateField<math::{STATES[port.reduction]}, {fields}>"
        if port.table:
            template += [str(port.table.period), str(port.table.is_paired).lower()]
        if port.reduction:
            template += [f"Combine::{REDUCTIONS[port.reduction]}", *(str(x in port.reduced).lower() for x in "mn")]
        if staging := "load" if port.kind is Kind.MAPPED_INPUT else "store" if port.kind in STORES else None:
            template.append(str(used[staging]))
            used[staging] += box_bytes(box_n, port.placement.item_size)
        yield f"{port.kind.value}<{', '.join(template)}>"
