"""Turns the derivative of a max pool into elementwise work, which XLA fuses into the passes of the norm before it.

XLA's own derivative keeps the pool's input, writes an int32 for each axis of each maximum's position, and scatters into
zeros by atomics. Here the forward pass keeps one byte for each window, which numbers the tap that holds its maximum.
Each element then takes the cotangents of the few windows that chose it.
"""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cutlass.epilogue.operations import NARROW_FLOATS
from jax_cutlass.fusion.idioms.steps import emitted, is_local
from jax_cutlass.ir.program import Program, Step, Value
from jax_cutlass.lowering.target import Target
from jax_cutlass.plan import ceil_div

_MIN_ELEMENTS = 2**20  # With fewer, the time is that of the launches.
# The work for each element grows with the taps of a window, and with the windows that hold one element.
_MAX_TAPS, _MAX_OVERLAP = 9, 4


class _Axis(NamedTuple):
    """The windows along one axis of the pool's input."""

    extent: int
    taps: int
    stride: int
    low: int
    high: int

    @property
    def windows(self) -> int:
        return (self.low + self.extent + self.high - self.taps) // self.stride + 1

    @property
    def overlap(self) -> int:
        """How many windows can hold one element."""
        return ceil_div(self.taps, self.stride)

    @property
    def periods(self) -> int:
        """How many strides reach the input's last element from the start of the padding."""
        return ceil_div(self.low + self.extent, self.stride)


def with_indexed_pools(program: Program, target: Callable[[], Target]) -> Program:
    """Returns the program with each large max pool that has a derivative keeping the taps of its maxima."""
    derivatives = {_key(step) for step in program.steps if step.name == "select_and_scatter_add" and _suits(step)}
    # On a mesh, slices and padding along a sharded axis could need more collectives than windows do.
    if not derivatives or not target().allows_rewrites:
        return program
    keys = {step.outputs[0]: _key(step) for step in program.steps if _is_pool(step) and _key(step) in derivatives}
    chosen: dict[Hashable, Value] = {}

    def rewritten(step: Step, steps: list[Step]) -> Sequence[Value] | None:
        if not (key := keys.get(step.outputs[0]) if step.outputs else None):
            return None
        if step.name == "reduce_window_max":
            maxima, chosen[key] = emitted(functools.partial(_pooled, _axes(step)), step.inputs, step, steps)
            return [maxima]
        if key not in chosen:
            return None
        return emitted(functools.partial(_unpooled, _axes(step)), [step.inputs[0], chosen[key]], step, steps)

    return program.substituted(rewritten)


def _is_pool(step: Step) -> bool:
    """Returns whether the step is a max pool without dilation, or the derivative of one."""
    if step.name == "reduce_window_max":
        return {*step.params["base_dilation"], *step.params["window_dilation"]} == {1} and is_local(step)
    return step.name == "select_and_scatter_add" and step.params["select_prim"] is lax.ge_p and is_local(step)


def _suits(step: Step) -> bool:
    operand = step.inputs[-1].aval
    if not _is_pool(step) or operand.dtype.name not in NARROW_FLOATS or operand.size < _MIN_ELEMENTS:
        return False
    axes = _axes(step)
    is_light = math.prod(x.taps for x in axes) <= _MAX_TAPS and math.prod(x.overlap for x in axes) <= _MAX_OVERLAP
    return is_light and all(min(x.low, x.high) >= 0 for x in axes)


def _axes(step: Step) -> tuple[_Axis, ...]:
    windows = (step.params[name] for name in ("window_dimensions", "window_strides", "padding"))
    return tuple(_Axis(n, taps, stride, *pads) for n, taps, stride, pads in zip(step.inputs[-1].aval.shape, *windows))


def _key(step: Step) -> Hashable:
    """Returns a key that a pool shares with its derivative."""
    return step.inputs[-1], _axes(step)


def _pooled(axes: Sequence[_Axis], array: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns each window's maximum, and the tap that JAX's derivative selects, which among equals is the first."""
    padded = lax.pad(array, np.array(-np.inf, array.dtype), [(x.low, x.high, 0) for x in axes])

    def tap(start: Sequence[int]) -> jax.Array:
        ends = [first + (x.windows - 1) * x.stride + 1 for first, x in zip(start, axes)]
        return lax.slice(padded, start, ends, [x.stride for x in axes])

    maxima, *others = map(tap, itertools.product(*(range(x.taps) for x in axes)))
    selected, chosen = maxima, jnp.zeros(maxima.shape, jnp.uint8)
    for index, other in enumerate(others, 1):
        stays = selected >= other
        selected, chosen = jnp.where(stays, selected, other), jnp.where(stays, chosen, np.uint8(index))
        maxima = lax.max(maxima, other)
    # Without the barrier, XLA could keep the input, and find the taps again for each element of the derivative.
    return lax.optimization_barrier((maxima, chosen))


def _unpooled(axes: Sequence[_Axis], cotangent: jax.Array, chosen: jax.Array) -> jax.Array:
    """Returns the cotangent of the pool's input. Each axis is split into periods of the stride, and places in those."""
    shape, terms = [extent for x in axes for extent in (x.periods, x.stride)], []
    for shifts in itertools.product(*(range(x.overlap) for x in axes)):
        pads = [(shift, x.periods - x.windows - shift, 0) for shift, x in zip(shifts, axes)]
        values, taps = (
            lax.broadcast_in_dim(lax.pad(x, np.zeros((), x.dtype), pads), shape, range(0, len(shape), 2))
            for x in (cotangent, chosen)
        )
        terms.append(jnp.where(taps == _taps_at(axes, shifts, shape), values.astype(jnp.float32), np.float32(0)))
    total = functools.reduce(lax.add, terms).astype(cotangent.dtype).reshape([x.periods * x.stride for x in axes])
    return lax.slice(total, [x.low for x in axes], [x.low + x.extent for x in axes])


def _taps_at(axes: Sequence[_Axis], shifts: Sequence[int], shape: Sequence[int]) -> jax.Array:
    """Returns each element's tap in the window that starts so many periods earlier, or none's if that ends before."""
    taps, is_inside = jnp.zeros(shape, jnp.int32), jnp.ones(shape, bool)
    for index, (axis, shift) in enumerate(zip(axes, shifts)):
        own = lax.broadcasted_iota(jnp.int32, shape, 2 * index + 1) + shift * axis.stride
        taps, is_inside = taps * axis.taps + own, is_inside & (own < axis.taps)
    return jnp.where(is_inside, taps, _MAX_TAPS).astype(jnp.uint8)
