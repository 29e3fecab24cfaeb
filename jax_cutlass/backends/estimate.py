"""Estimates the time of a planned kernel, together with every pass that XLA must make for it."""

import math

from jax_cutlass.backends import cost
from jax_cutlass.backends.backend import backend_of
from jax_cutlass.backends.kernel import Kernel
from jax_cutlass.backends.ports import Kind, Port
from jax_cutlass.epilogue.operations import COMPLEX

# Threads that access a matrix themselves take as long as if each element had so many more bytes: where they load its
# rows, and where its rows are not contiguous, so that each element has a sector of memory to itself.
_DIRECT_LOAD_BYTES, _STRIDED_BYTES = 10, 48
# If every other line of an operand starts halfway through a sector of 32 bytes, a box of it takes five and not four.
_STRADDLING = 1.25
# Where both operands do, a kernel takes so many times as long without a cluster, and with one.
_BOTH_STRADDLING = {False: 2.0, True: 1.5}
# A maximum of pairs, as for `argmax`, takes a dozen more comparisons and selections than the cost model counts, which
# issue at half rate. These are a multiprocessor's cycles for each element. Little of that hides behind a main loop.
_PAIR_CYCLES = 0.2
_LEAST_PAIR_CYCLES = 0.4  # Even with the shortest sums, such a kernel takes so many in all.
# Each total of a segment takes two shuffles. Those of segments narrower than a subtile do not hide behind a main loop,
# and take a multiprocessor so many cycles each.
_TOTAL_CYCLES, _SUBTILE_COLUMNS = 5, 32
_MANY_PARTS = 32  # XLA reduces so many partial results in a kernel that cannot go on to turn the pair into an index.


def cycles(kernel: Kernel) -> float:
    """Returns the cycles of the kernel, of the copies of its arrays, and of the passes that finish its reductions."""
    if (known := backend_of(kernel.config).cycles(kernel)) is not None:
        return known
    written = zip(kernel.graph.outputs, kernel.outputs)
    passes = [each.size_bytes for each in kernel.operand_placements if each.copied]
    passes += [each.placement.size_bytes for output, each in written if output.reduction or each.placement.copied]
    passes += [0 for port in _maxima_of_pairs(kernel) if _parts(kernel, port) >= _MANY_PARTS]
    wasted = sum(_wasted_bytes(kernel, port) for port in kernel.ports or kernel.finish_ports)
    own = cost.cycles(kernel.problem, kernel.config, kernel.gpu, kernel.resources)
    straddling = [len(each.shape) > 1 and each.shape[-1] * each.item_size % 32 == 16 for each in kernel.operands]
    if all(straddling) and kernel.config.family == "hopper" and not kernel.problem.demands.im2col:
        own *= _BOTH_STRADDLING[kernel.resources.shape.cluster > 1]
    elif any(straddling):
        own *= _STRADDLING
    own = backend_of(kernel.config).with_waits(kernel, own) + _TOTAL_CYCLES * _narrow_totals(kernel)
    pairs = _pairs_compared(kernel)
    own = max(own + pairs * _PAIR_CYCLES, pairs * _LEAST_PAIR_CYCLES)
    return own + cost.moving(wasted, kernel.gpu) + sum(cost.copying(size, kernel.gpu) for size in passes)


def _narrow_totals(kernel: Kernel) -> float:
    """Returns how many totals of segments narrower than a subtile each multiprocessor takes."""
    posed, segments = kernel.posed, kernel.posed.demands.segments
    if not segments or segments.width >= _SUBTILE_COLUMNS:
        return 0
    return segments.totals * posed.m * posed.n * posed.batch / segments.width / kernel.gpu.multiprocessors


def _maxima_of_pairs(kernel: Kernel) -> list[Port]:
    return [x for x in kernel.ports or kernel.finish_ports if x.reduction == "reduce_max" and x.dtype in COMPLEX]


def _parts(kernel: Kernel, port: Port) -> int:
    """Returns how many partial results the kernel writes for each element of a reduction."""
    return math.prod(kernel.parts.count(role, kernel.layout.extent(role)) for role in port.reduced)


def _pairs_compared(kernel: Kernel) -> float:
    """Returns how many pairs each multiprocessor takes maxima of. Those run over whole tiles, even beyond the edges."""
    problem, (rows, columns) = kernel.problem, kernel.resources.shape.cluster_tile
    elements = problem.tiles(kernel.config) * rows * columns / problem.demands.halves
    return len(_maxima_of_pairs(kernel)) * elements / kernel.gpu.multiprocessors


def _wasted_bytes(kernel: Kernel, port: Port) -> int:
    if port.kind not in (Kind.DIRECT_INPUT, Kind.DIRECT_OUTPUT, Kind.WIDE_OUTPUT):
        return 0
    if port.placement.stride("n") > 1:
        return _STRIDED_BYTES * math.prod(port.placement.shape)
    is_unaligned = port.kind is Kind.DIRECT_INPUT and not kernel.layout.mappable(port.placement, "n")
    return _DIRECT_LOAD_BYTES * math.prod(port.placement.shape) if is_unaligned else 0
