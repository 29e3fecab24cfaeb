"""Traces the custom calls of attention's forward and backward passes, on the arrays of one device."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cutlass.attention.kernels import blocks, functions, launches, source, tiling
from jax_cutlass.attention.kernels.buffers import Buffers
from jax_cutlass.attention.kernels.launches import Buffer, Grid, array, joined, named, pointer
from jax_cutlass.attention.kernels.tiling import GRANULE, MAX_WIDTH, TILE_ROWS, Pass
from jax_cutlass.attention.spec import BATCH, GROUP, HEAD, KEY, QUERY, ROWS, Arrays, Attention, Results
from jax_cutlass.backends.instance import Binding
from jax_cutlass.backends.planning import MAX_PORTS, MAX_WORK
from jax_cutlass.epilogue.graph import Graph
from jax_cutlass.epilogue.operations import NARROW_FLOATS
from jax_cutlass.epilogue.simplify import work
from jax_cutlass.plan import Gpu, ceil_div
from jax_cutlass.plan.arch import HOPPER
from jax_cutlass.plan.layout import TMA_ALIGNMENT, Labels
from jax_cutlass.runtime import environment
from jax_cutlass.runtime.recipe import Launch

_MAX_COUNT = 2**30  # Rows and work tiles are counted in 32 bits, with room to run past the last.
_WAVES = 2  # With fewer waves of work tiles than this, each query head gets its own for the keys' gradients.
_PLANES = BATCH, HEAD, GROUP


def refusal(spec: Attention, arrays: Arrays, gpu: Gpu) -> str | None:
    """Returns why the Hopper kernels cannot run this attention, or None. The arrays may be types."""
    if gpu.capability != HOPPER:
        return f"the kernels of attention are for sm{HOPPER}, and the GPU is sm{gpu.capability}"
    return why_unfit(spec, arrays)


def why_unfit(spec: Attention, arrays: Arrays) -> str | None:
    """Returns why no kernel can run this attention on any GPU, or None."""
    dtypes, extents = [x.dtype.name for x in arrays[:3]], arrays.extents(spec)
    if len({*dtypes}) > 1 or dtypes[0] not in NARROW_FLOATS:
        return f"its arrays are of {', '.join(dict.fromkeys(dtypes))}, and kernels take all in bfloat16 or in float16"
    if not all(isinstance(extent, int) and extent > 0 for each in arrays[:3] for extent in each.shape):
        return "one of its extents is symbolic or 0"
    if unfit := [width for width in _widths(arrays) if width % 8 or width > MAX_WIDTH]:
        return f"its heads have a width of {unfit[0]}, and kernels take multiples of 8 up to {MAX_WIDTH}"
    longest = max(extents[QUERY], extents[KEY])
    if max(longest, math.prod(map(extents.__getitem__, _PLANES)) * ceil_div(longest, TILE_ROWS)) > _MAX_COUNT:
        return f"it has over {_MAX_COUNT} rows or tiles"
    if len(arrays.operands) > MAX_PORTS:
        return f"its score function reads over {MAX_PORTS} arrays"
    floats = tuple(index for index, x in enumerate(arrays.operands) if jnp.issubdtype(x.dtype, jnp.floating))
    try:
        is_long = work(functions.graph_of(spec.score, floats)) > MAX_WORK
    except functions.Refused as refused:
        return str(refused)
    return f"its score function and the derivative of that take over {MAX_WORK} instructions" if is_long else None


def forward(
    spec: Attention, arrays: Arrays, gpu: Gpu, has_remainder: bool = False, columns: int | None = None
) -> Results:
    """Runs the forward pass. With a mask, a second launch repeats the few tiles that cannot skip blocks after all."""
    call, extents, widths = _Call(spec, arrays, functions.graph_of(spec.score)), arrays.extents(spec), _widths(arrays)
    sinks = None if arrays.sinks is None else call.operand(arrays.sinks, _PLANES)
    out = call.result(spec.out, arrays.query.dtype, widths[1])
    statistics = [call.result(ROWS, jnp.float32) for _ in range(2)]
    remainder = call.result(spec.out, arrays.query.dtype, widths[1]) if has_remainder else None
    granules = ceil_div(extents[QUERY], TILE_ROWS) * TILE_ROWS // GRANULE
    dense = call.result(_PLANES, jnp.uint32, granules) if call.table else None
    counters = call.counters()
    grid = Grid(tiling.tiling(Pass.FORWARD, *widths, is_crowded(spec, Pass.FORWARD), columns), extents, widths)
    members = [
        call.score(),
        array("const float", "sinks", sinks),
        array("uint16_t", "out", out, TMA_ALIGNMENT),
        array("uint16_t", "remainder", remainder, TMA_ALIGNMENT),
        *(pointer("float", name, each) for name, each in zip(("maxima", "log_sums"), statistics)),
        Binding("counters, dense", {}),
    ]
    maps, consumer = launches.maps(grid.tiling, [call.query], call.keys_and_values, None), "Forward"
    bindings = [call.bound(grid, counters, dense, maps, consumer, members, x) for x in (False, True)[: 1 + bool(dense)]]
    declarations = call.constants(grid, 0, HasSinks=sinks is not None)
    steps = [launches.start(counters), *(grid.launch(each, gpu) for each in bindings)]
    return Results(*call.run("forward", declarations, {Pass.FORWARD: bindings[0]}, steps)[: 4 if remainder else 3])


def backward(
    spec: Attention,
    arrays: Arrays,
    results: Results,
    d_out: jax.Array,
    d_log_sum: jax.Array | None,
    wanted: tuple[int, ...],
    gpu: Gpu,
    dq_columns: int | None = None,
) -> Arrays:
    """Returns the gradients of the query, the key, the value, any sinks, and the operands with indices in `wanted`."""
    call = _Call(spec, arrays, functions.graph_of(spec.score, wanted), wanted)
    extents, widths, dtype = arrays.extents(spec), _widths(arrays), arrays.query.dtype
    # A score's cotangent is its weight times the difference between the weight's cotangent and this sum of its row.
    # Without the barrier, XLA fuses it into the stacking, where one thread sums each row at a sixth of the speed.
    cotangents, out, remainder = (x.astype(jnp.float32) for x in (d_out, results.out, results.remainder))
    offsets = lax.optimization_barrier((cotangents * (out + remainder)).sum(-1))
    offsets = offsets.transpose([spec.out.index(label) for label in ROWS])
    offsets = offsets if d_log_sum is None else offsets - d_log_sum
    sinks = arrays.sinks
    sunk = 0 if sinks is None else jnp.exp(sinks[..., None] - results.maximum - results.log_sum) * offsets
    by_rows = [results.maximum, results.log_sum * np.float32(math.log2(math.e)), offsets]
    if spec.is_precise:  # This is what the cotangents of a row's scores must sum to.
        by_rows.append(jnp.zeros_like(offsets) + sunk + (0 if d_log_sum is None else d_log_sum))
    stacked = jnp.stack(by_rows, -2)
    stacked = jnp.pad(stacked, [(0, 0)] * (stacked.ndim - 1) + [(0, -extents[QUERY] % TILE_ROWS)])
    cotangent, statistics = call.operand(d_out, spec.out), call.operand(stacked, (*_PLANES, KEY, QUERY))
    fill = spec.score.fill
    dense = None if fill is None else call.operand(blocks.dense_granules(results.maximum, fill), _PLANES)
    call.add_gradients()

    grids = [
        Grid(each, extents, widths) for each in tiling.backward(*widths, is_crowded(spec, Pass.QUERIES), dq_columns)
    ]
    joint = [each._replace(tile_groups=extents[GROUP]) for each in grids[1:]]
    if environment.batch_invariant() or joint[0].tiles >= _WAVES * gpu.multiprocessors:
        grids[1:] = joint
    parts = () if grids[1].tile_groups == extents[GROUP] else (GROUP,)
    d_query = call.result(spec.query, dtype, widths[0])
    d_key, d_value = (call.result((*parts, *own), dtype, n) for own, n in zip((spec.key, spec.value), widths))
    counters, bindings = call.counters(), {}
    for grid in grids:
        kind, sides = grid.tiling.kind, [[call.query, cotangent], call.keys_and_values]
        members = [
            call.score(),
            array("const float", "statistics", statistics),
            array("uint16_t", "of_slopes", d_key if kind.is_transposed else d_query, TMA_ALIGNMENT),
            array("uint16_t", "of_weights", d_value, TMA_ALIGNMENT),
        ]
        rows, columns = reversed(sides) if kind.is_transposed else sides
        maps = launches.maps(grid.tiling, rows, columns, statistics)
        bindings[kind] = call.bound(grid, counters, dense, maps, "Backward", members)
    declarations = [line for index, grid in enumerate(grids) for line in call.constants(grid, index)]
    steps = [launches.start(counters), *(grid.launch(bindings[grid.tiling.kind], gpu) for grid in grids)]
    *terms, query, key, value, _ = call.run("backward", declarations, bindings, steps)

    key, value = (x.sum(0, jnp.float32).astype(dtype) if parts else x for x in (key, value))
    summed = {i: _summed(x, spec.score.operands[i]).astype(arrays.operands[i].dtype) for i, x in zip(wanted, terms)}
    d_sinks = None if sinks is None else -jnp.sum(sunk, -1)
    return Arrays(query, key, value, list(map(summed.get, range(len(arrays.operands)))), d_sinks)


def is_crowded(spec: Attention, kind: Pass) -> bool:
    """Returns whether a kernel needs registers for more than its sums: for operands, or for its slopes' remainders."""
    return bool(spec.score.operands) or (spec.is_precise and kind is Pass.QUERIES)


def _widths(arrays: Arrays) -> tuple[int, int]:
    return arrays.query.shape[-1], arrays.value.shape[-1]


def _summed(terms: jax.Array, labels: Labels) -> jax.Array:
    """Returns an operand's gradient from its terms, which have the first axes of `SCORES`."""
    total = terms.sum([label for label in range(terms.ndim) if label not in labels])
    return total.transpose([sorted(labels).index(label) for label in labels])


class _Call(Buffers):
    """The buffers of a call of the Hopper kernels, with the bindings that all of those take."""

    def __init__(self, spec: Attention, arrays: Arrays, graph: Graph, wanted: Sequence[int] = ()) -> None:
        super().__init__(spec, arrays, graph, wanted)
        self.table = None if spec.score.fill is None else self.operand(*blocks.table(spec, arrays))

    def counters(self) -> Buffer:
        return self.result((), launches.COUNTERS.dtype, launches.COUNTERS.size)

    def bound(
        self,
        grid: Grid,
        counters: Buffer,
        dense: Buffer | None,
        maps: Binding,
        consumer: str,
        members: Sequence[Binding],
        repeats: bool = False,
    ) -> Binding:
        """Binds the arguments of `run` in kernel.cuh, for a consumer with these members."""
        parts = [
            named("Extents", "extents", grid.packed(repeats)),
            pointer("Counters", "counters", counters),
            joined("", [array("const uint8_t", "table", self.table), pointer("uint32_t", "dense", dense)]),
            maps,
            joined(f"{consumer}<{grid.tiling.kind.name}, Score>", members),
        ]
        return Binding(",\n      ".join(each.arguments for each in parts), joined("", parts).parameters)

    def constants(self, grid: Grid, counter: int, **others: bool) -> list[str]:
        dtype, is_masked = self.query.aval.dtype.name, self.table is not None
        others["Precise"] = self._spec.is_precise and grid.tiling.kind is Pass.QUERIES
        return source.constants(grid.tiling, dtype, grid.widths, Counter=counter, Masked=is_masked, **others)

    def run(
        self, direction: str, declarations: list[str], kernels: dict[Pass, Binding], steps: Sequence[Launch]
    ) -> list[jax.Array]:
        """Traces the call. Any loop may pass it slices."""
        name = f"jax_cutlass_attention_{direction}_{self.query.aval.shape[-1]}_{self.query.aval.dtype.name}"
        unit = source.unit(name, direction, [*declarations, *source.score(self._graph, self._wanted)], kernels)
        return self.trace(unit, steps, is_steady=False)
