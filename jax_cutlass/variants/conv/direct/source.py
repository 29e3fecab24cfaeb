"""Generates a direct kernel's source and its recipe. The source holds all extents, so that addresses are constants."""

from collections.abc import Iterator
from dataclasses import dataclass

from jax_cutlass.backends import headers
from jax_cutlass.backends.instance import Binding, declared
from jax_cutlass.backends.kernel import Kernel
from jax_cutlass.backends.source import ARITHMETIC_FLAGS, entry
from jax_cutlass.epilogue.codegen import generate, member
from jax_cutlass.epilogue.operations import STATES as COMPLEX_STATES
from jax_cutlass.epilogue.operations import VALUE_TYPES
from jax_cutlass.plan import Placement
from jax_cutlass.runtime.compiler import Source
from jax_cutlass.runtime.recipe import Argument, Launch, Pointer, Recipe
from jax_cutlass.variants.conv.direct.cost import Grid
from jax_cutlass.variants.conv.direct.placing import has_channels, strides_of, varies_in_item
from jax_cutlass.variants.conv.direct.problem import STATES
from jax_cutlass.variants.conv.direct.walks import UNIT, constants_of
from jax_cutlass.variants.conv.windows import FILTER

PREFIX = "jax_cutlass_sliding"


@dataclass(frozen=True, eq=False, kw_only=True)
class DirectKernel(Kernel):
    """A planned direct kernel. `image` is the index of the operand that it slides along."""

    grid: Grid
    image: int

    @property
    def written(self) -> list[tuple[tuple[int, ...], str]]:
        """The shape and the dtype of each array that it writes. Sums over pixels have one entry for each part."""
        parts, tile = self.grid.parts, self.grid.tile
        if tile.problem.is_wgrad:
            return [((parts, *self.outputs[0].placement.shape), "float32")]
        features = tile.lanes * tile.features
        return [
            ((parts, features, STATES[x.reduction].words), "float32") if x.reduction else (y.placement.shape, y.dtype)
            for x, y in zip(self.graph.outputs, self.outputs)
        ]


def emit(kernel: DirectKernel) -> Source:
    grid, tile, dtype = kernel.grid, kernel.grid.tile, kernel.problem.math.dtype
    problem, image, other = tile.problem, kernel.operands[kernel.image], kernel.operands[1 - kernel.image]
    constants = {
        **dict(Features=tile.features, Groups=tile.groups, Channels=tile.channels, Turns=tile.turns),
        **dict(GroupFeatures=problem.features, GroupChannels=problem.channels, Stages=tile.stages),
        **dict(Runs=grid.runs, RunSteps=grid.run_steps, LeadingStep=grid.leading_step, FirstStep=grid.first_step),
        **dict(Lanes=grid.block.lanes, Slots=grid.block.slots, LaneBlocks=grid.lane_blocks, AllLanes=tile.lanes),
        **dict(Items=grid.items, Parts=grid.parts, SharedBytes=kernel.resources.shared_bytes),
        "Overlaps": kernel.gpu.architecture.overlaps,
    }
    axes = {f"Outer{index}": constants_of(x) for index, x in enumerate([*tile.outer, UNIT, UNIT, UNIT][:3])}
    axes |= {"Rows": tile.rows.constants(), "Columns": tile.columns.constants()}
    members = [line for name, each in axes.items() for line in declared(name, each, ())[:-1]]
    members += _array("Image", dtype, tile.groups * tile.channels, image)
    members += _array("Result" if problem.is_wgrad else "Filter", dtype, tile.features, other)
    if problem.is_wgrad:
        members += _array("Filter", "float32", tile.features, kernel.outputs[0].placement)
        members.append(f"static constexpr int64_t kFilterItems = {problem.count(FILTER)};")
    kind, template = ("wgrad", "Wgrad<C>") if problem.is_wgrad else ("fprop", "Fprop<C, Epilogue>")
    name = f"{PREFIX}_{kernel.config.tile_m}x{kernel.config.tile_n}_{dtype}_{kind}"
    lines = [
        f'#include "variants/conv/direct/{kind}.cuh"',
        "namespace jc::direct {\n",
        *declared("C", constants, members),
        *(() if problem.is_wgrad else (generate(kernel.graph).text, *_epilogue(kernel))),
        entry(name, f"{grid.block.threads}, {grid.resident}", f"{template}::run", _bound(kernel)),
        "}  // namespace jc::direct\n",
    ]
    flags = f"-arch=sm_{kernel.gpu.capability}", *ARITHMETIC_FLAGS, *["-fmad=false"] * kernel.problem.invariant
    return Source(name, "\n".join(lines), flags, headers.FOLDER, headers.SKIPPED)


def recipe(kernel: DirectKernel) -> Recipe:
    launch = Launch(
        blocks=kernel.grid.blocks,
        threads=kernel.grid.block.threads,
        shared_bytes=kernel.resources.shared_bytes,
        overlaps=kernel.gpu.architecture.overlaps,
        arguments=tuple(_bound(kernel).parameters.values()),
    )
    return Recipe((launch,))


def _array(name: str, dtype: str, count: int, placement: Placement) -> list[str]:
    """Returns the lines that declare an array's type."""
    strides = ", ".join(f"k{role} = {stride}" for role, stride in strides_of(placement).items())
    arguments = f"{headers.ELEMENTS[dtype]}, {count if has_channels(placement) else 1}, {name}Strides"
    return [f"struct {name}Strides {{ static constexpr int64_t {strides}; }};", f"using {name} = Array<{arguments}>;"]


def _bound(kernel: DirectKernel) -> Binding:
    grid, dtype = kernel.grid, kernel.problem.math.dtype
    tile, parameters = grid.tile, dict[str, Argument]()

    def array(name: str, buffer: int, dtype: str, placement: Placement, count: int, copies: int = 1) -> str:
        size = placement.item_size * (count if has_channels(placement) else 1)
        pointer = Pointer(buffer, placement.size_bytes * copies, alignment=min(size & -size, 16))
        parameters[f"{headers.ELEMENTS[dtype]}::Bits* {name}"] = pointer
        return f"{{{name}}}"

    image, other = kernel.image, 1 - kernel.image
    operands = [array("image", image, dtype, kernel.operands[image], tile.groups * tile.channels)]
    operands.append(array("other", other, dtype, kernel.operands[other], tile.features))
    if tile.problem.is_wgrad:
        parts = array("parts", 2, "float32", kernel.outputs[0].placement, 1, grid.parts)
        return Binding(", ".join([*operands, parts]), parameters)
    ports = [array(f"in{i}", 2 + i, x.dtype, x.placement, tile.features) for i, x in enumerate(kernel.inputs)]
    for index, (output, own) in enumerate(zip(kernel.graph.outputs, kernel.outputs)):
        buffer = 2 + len(kernel.inputs) + index
        if output.reduction:
            size = 4 * STATES[output.reduction].words
            parameters[f"void* out{index}"] = Pointer(buffer, grid.parts * tile.lanes * tile.features * size, size)
            ports.append(f"out{index}")
        else:
            ports.append(array(f"out{index}", buffer, own.dtype, own.placement, tile.features))
    parameters["Function function"] = generate(kernel.graph).constants
    return Binding(", ".join([*operands, f"{{{', '.join(['function', *ports])}}}"]), parameters)


def _epilogue(kernel: DirectKernel) -> Iterator[str]:
    """Yields the lines of the struct through which fprop.cuh moves the epilogue's arrays, and calls its function."""
    graph, count = kernel.graph, kernel.grid.tile.features
    inputs = {f"in{index}": each for index, each in enumerate(kernel.inputs)}
    outputs = {f"out{index}": each for index, each in enumerate(kernel.outputs)}
    reduced = {name: each.reduction for name, each in zip(outputs, graph.outputs) if each.reduction}
    stored = {name: each for name, each in outputs.items() if name not in reduced}
    fetched = [name for name, each in inputs.items() if varies_in_item(each.placement)]

    def function(signature: str, body: list[str]) -> Iterator[str]:
        yield from (f"  JC_INLINE {signature} const {{", *(f"    {line}" for line in body), "  }")

    yield "struct Epilogue {"
    for name, each in (inputs | stored).items():
        yield from (f"  {line}" for line in _array(name.capitalize(), each.dtype, count, each.placement))
    yield f"  struct Inputs {{ {' '.join(f'{x.capitalize()}::Own {x};' for x in inputs)} }};"
    yield f"  struct Totals {{ {' '.join(f'Total<C, {STATES[kind].struct}> {x};' for x, kind in reduced.items())} }};"
    yield "  const Function& function;"
    yield from (f"  {'void*' if x in reduced else x.capitalize()} {x};" for x in inputs | outputs)
    moved = (x if x in reduced else f"{x}.from(at)" for x in inputs | outputs)
    yield from function("Epilogue from(const Place& at)", [f"return {{function, {', '.join(moved)}}};"])
    yield from function("void hold(Inputs& held)", [f"held.{x} = {x}.read();" for x in inputs if x not in fetched])
    reads = [f"own.{x} = {x}.moved(rows, columns).read();" for x in fetched]
    yield from function("void fetch(Inputs& own, int rows, int columns)", reads)

    each_feature = ["Function::Values v;", "v.acc0 = sums[i];"]
    for index, (name, each) in enumerate(inputs.items()):
        item = f"{'own' if name in fetched else 'held'}.{name}[{'i' if has_channels(each.placement) else 0}]"
        each_feature.append(f"v.{member('in', index, 0)} = {item};")
    each_feature.append("function(v);")
    for index, name in enumerate(outputs):
        # The function makes a state of one value, which is its first number.
        value = f"v.{member('out', index, 0)}" + ".re" * (reduced.get(name) in COMPLEX_STATES)
        each_feature.append(f"totals.{name}.add(i, {value});" if name in reduced else f"{name}_values[i] = {value};")
    body = [f"{VALUE_TYPES[each.dtype]} {name}_values[{count}];" for name, each in stored.items()]
    body += ["#pragma unroll", f"for (int i = 0; i < {count}; ++i) {{", *(f"  {line}" for line in each_feature), "}"]
    body += [f"{name}.moved(rows, columns).write({name}_values);" for name in stored]
    parameters = f"const float (&sums)[{count}], const Inputs& held, const Inputs& own, int rows, int columns"
    yield from function(f"void finish({parameters}, Totals& totals)", body)
    writes = [f"totals.{name}.write(thread, {name});" for name in reduced]
    yield from function("void write(const Thread<C>& thread, const Totals& totals)", writes)
    yield "};\n"
