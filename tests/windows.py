"""Random convolutions, and what `jax.lax` makes of them."""

import functools
import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from support import on_cpu

import jax_cutlass as jc

DIRECTIONS = ("conv", "conv_dgrad", "conv_wgrad")


def channels_last(rank):
    space = "XYZW"[:rank]
    return f"N{space}C", f"{space}IO", f"N{space}C"


@dataclass(frozen=True)
class Case:
    x: tuple
    w: tuple
    strides: tuple | int = 1
    padding: tuple | str = "SAME"
    dilation: tuple | int = 1
    groups: int = 1

    def in_lax(self, x, w):
        rank = len(self.x) - 2
        strides, dilation = (np.broadcast_to(each, rank).tolist() for each in (self.strides, self.dilation))
        padding = self.padding
        if not isinstance(padding, str):  # XLA's CPU code reads garbage for some negative ones
            x, padding = lax.pad(x, x.dtype.type(0), [(*pair, 0) for pair in ((0, 0), *padding, (0, 0))]), "VALID"
        return lax.conv_general_dilated(x, w, strides, padding, None, dilation, channels_last(rank), self.groups)

    @property
    def y(self):
        return jax.eval_shape(self.in_lax, *(jax.ShapeDtypeStruct(x, jnp.float32) for x in (self.x, self.w))).shape

    def shapes(self, direction):
        """Of the operands and of the result."""
        x, w, y = self.x, self.w, self.y
        return dict(zip(DIRECTIONS, ((x, w, y), (y, w, x), (x, y, w))))[direction]

    def ours(self, direction, **options):
        options |= {name: getattr(self, name) for name in ("strides", "padding", "dilation", "groups")}
        options |= {"conv_dgrad": {"input_shape": self.x}, "conv_wgrad": {"filter_shape": self.w}}.get(direction, {})
        return functools.partial(getattr(jc, direction), **options)

    def plain(self, direction):
        def dgrad(dy, w):
            return jax.vjp(lambda x: self.in_lax(x, w), jnp.zeros(self.x, dy.dtype))[1](dy)[0]

        def wgrad(x, dy):
            return jax.vjp(lambda w: self.in_lax(x, w), jnp.zeros(self.w, dy.dtype))[1](dy)[0]

        return dict(zip(DIRECTIONS, (self.in_lax, dgrad, wgrad)))[direction]

    def exact(self, direction, lhs, rhs):
        """For small whole numbers."""
        return on_cpu(self.plain(direction), *(np.asarray(x).astype(np.float32) for x in (lhs, rhs)))


def random_case(rng, large=False, overlapping=False):
    """`overlapping` excludes those that are plain products."""
    pick = lambda *options: int(options[rng.integers(len(options))])
    while True:
        rank, groups = pick(1, 2, 2, 3), pick(1, 1, 1, 2, 3)
        longest = {1: 300, 2: 40, 3: 14}[rank] if large else {1: 30, 2: 10, 3: 6}[rank]
        widths = (1, 3, 5, 8, 16, 24, 64, 70, *(64, 128, 136, 320) * large)
        channels, features = pick(*widths), pick(*widths)
        pairs = tuple((pick(0, 0, 1, 1, 2, 4, -1, -2), pick(0, 0, 1, 1, 3, -1)) for _ in range(rank))
        case = Case(
            x=(pick(1, 2, 5), *(pick(*range(1, longest)) for _ in range(rank)), channels * groups),
            w=(*(pick(1, 2, 3, 3, 4, 5 if rank == 3 else 7) for _ in range(rank)), channels, features * groups),
            strides=tuple(pick(1, 1, 1, 2, 2, 3) for _ in range(rank)),
            padding=("SAME", "VALID", pairs, pairs)[rng.integers(4)],
            dilation=tuple(pick(1, 1, 1, 2, 3) for _ in range(rank)),
            groups=groups,
        )
        if any(extent + low + high < 1 for extent, (low, high) in zip(case.x[1:], pairs)):
            continue
        overlaps = any(
            1 < taps != stride and places > 1 for taps, stride, places in zip(case.w, case.strides, case.y[1:])
        )
        if 0 < math.prod(case.y) * math.prod(case.w[:-1]) < (1e9 if large else 2e7) and overlaps >= overlapping:
            return case
