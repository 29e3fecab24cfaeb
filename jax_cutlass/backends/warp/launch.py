"""Computes the grid of a kernel of the warp family, and the arguments that address its operands."""

from jax_cutlass.backends import scale_factors
from jax_cutlass.backends.instance import Grid
from jax_cutlass.backends.kernel import Kernel
from jax_cutlass.backends.structs import PITCHES, pack
from jax_cutlass.plan.layout import OUTER
from jax_cutlass.runtime.recipe import Argument, Pointer


def grid(kernel: Kernel) -> Grid:
    problem = kernel.problem
    lines = ["m" if problem.k_major_a else "k", *["n" if problem.k_major_b else "k"] * 2]
    arguments: list[Argument] = []
    for (buffer, placement, offset), line in zip(kernel.operand_parts, lines):
        pitch, *outer = map(placement.pitch, (line, *OUTER))
        pitches = pack(PITCHES, line=pitch, outer=outer, offset=offset, size=placement.size_bytes)
        arguments += [Pointer(buffer, placement.size_bytes, 16), pitches]
    alignment = 16 if problem.demands.dequant else 4
    arguments += [argument for each in kernel.factor_parts for argument in scale_factors.address(*each, alignment)]
    return Grid(kernel.split.items, False, arguments)
