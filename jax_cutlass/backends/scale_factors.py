"""Decides how scale factors and zero points lie in memory, and gives a kernel the constants that describe them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from jax_cutlass.backends import headers
from jax_cutlass.backends.structs import FACTOR_PITCHES, pack
from jax_cutlass.plan.geometry import Geometry
from jax_cutlass.plan.layout import OUTER, PAIR, TMA_ALIGNMENT, Labels, Layout, Placement
from jax_cutlass.plan.problem import Problem, ceil_div
from jax_cutlass.plan.quantization import BITS, BlockScales, Dequant, ScaleFactors
from jax_cutlass.runtime.recipe import Argument, Pointer

SCALE_ROWS, SCALE_TERMS = 128, 4  # Blackwell's tensor cores load the scales of so many lines and blocks together.
# This names the struct of common/codes.cuh for each quantized dtype.
_CODES = {
    **{f"{u}int{bits}": f"IntegerCode<Element, {bits}, {str(not u).lower()}>" for u in ("", "u") for bits in (4, 8)},
    "float4_e2m1fn": "FloatCode<Element, 2, 1, 0>",
    "float8_e4m3fn": "FloatCode<Element, 4, 3, 1>",
    "float8_e5m2": "FloatCode<Element, 5, 2, 4>",
}


@dataclass(frozen=True)
class StoredFactors:
    """Scale factors or zero points as the kernel reads them, with an item for each block of each role.

    Where the given blocks are coarser than the kernel's, XLA repeats their items.
    """

    factors: ScaleFactors
    dtype: str
    placement: Placement
    groups: Mapping[str, Labels]  # The labels of each of the placement's roles.
    blocks: Mapping[str, int]
    line: str  # The role that counts its lines. The placement's last role runs along them.

    def sources(self, role: str, sizes: Mapping[int, int]) -> np.ndarray:
        """Returns, for each stored item along the role, its index in the given array's merged axes of that role."""
        labels, blocks = self.groups[role], dict(self.factors.blocks)
        starts = np.arange(0, math.prod(sizes[x] for x in labels), self.blocks.get(role, 1))
        found = np.zeros_like(starts)
        for label, start in zip(labels, np.unravel_index(starts, [sizes[x] for x in labels]) if labels else ()):
            if label in blocks:
                found = found * ceil_div(sizes[label], blocks[label]) + start // blocks[label]
        return found


def place(factors: ScaleFactors, form: Dequant | BlockScales, dtype: str, layout: Layout) -> StoredFactors:
    """Returns how one of the package's own kernels, which multiplies in `dtype`, reads the factors."""
    if isinstance(form, Dequant):
        line, inner = ("n", "k") if form.by_terms else ("k", "n")
        blocks, dtype, unit = {line: form.block}, "float32" if form.wide else dtype, TMA_ALIGNMENT
    else:
        line, inner = (("m", "k"), ("k", "n"))[factors.side]
        blocks, dtype, unit = {"k": form[factors.side], "n": form.columns}, "float32", 4
    role_of = {label: role for role, labels in layout.groups.items() for label in labels}
    roles = dict.fromkeys([*(role_of[label] for label, _ in factors.blocks), line])
    return _arranged(factors, dtype, layout, (*(role for role in roles if role != inner), inner), blocks, line, unit)


def place_microscales(factors: ScaleFactors, block: int, layout: Layout) -> StoredFactors:
    """Returns how a collective kernel's scale factors lie before they are swizzled."""
    line, batched = "mn"[factors.side], any(label in layout.groups[OUTER[0]] for label, _ in factors.blocks)
    return _arranged(factors, factors.dtype, layout, (*OUTER[:batched], line, "k"), {"k": block}, line, 0)


def swizzled_shape(stored: StoredFactors, batch: int) -> tuple[int, ...]:
    lines, blocks = stored.placement.shape[-2:]
    return batch, ceil_div(lines, SCALE_ROWS), ceil_div(blocks, SCALE_TERMS), 32, SCALE_ROWS // 32, SCALE_TERMS


def _arranged(
    factors: ScaleFactors,
    dtype: str,
    layout: Layout,
    roles: tuple[str, ...],
    blocks: Mapping[str, int],
    line: str,
    unit: int,
) -> StoredFactors:
    """Stores the factors with these roles, and pads their lines to a multiple of `unit` bytes unless that is 0."""
    own = [label for label, _ in factors.blocks]
    *leading, width = (ceil_div(layout.extent(role), blocks.get(role, 1)) for role in roles)
    labels, size = tuple(x for role in roles for x in layout.groups[role] if x in own), jnp.dtype(dtype).itemsize
    padding = -width % max(1, unit // size)
    rearranged = list(labels) != own or math.prod(leading) * width != math.prod(factors.sizes(layout.sizes).values())
    placement = Placement(labels, (*leading, width + padding), roles, size, rearranged, padding)
    return StoredFactors(factors, dtype, placement, {role: layout.groups[role] for role in roles}, blocks, line)


def in_parts(
    scale_factors: Sequence[StoredFactors], first: int, parts: int
) -> Iterator[tuple[int, StoredFactors, int]]:
    """Yields the buffer, the factors and the offset in bytes for A, and then for each part of B.

    Their buffers start at `first`.
    """
    left, right = ([(first + i, x) for i, x in enumerate(scale_factors) if x.factors.side == side] for side in range(2))
    yield from ((buffer, stored, 0) for buffer, stored in left)
    # This is 2 where one weight holds both halves of a gate.
    repeats = parts // max(1, sum(x.factors == right[0][1].factors for _, x in right))
    for part in range(repeats):
        yield from ((buffer, stored, part * stored.placement.pitch(PAIR)) for buffer, stored in right)


def address(buffer: int, stored: StoredFactors, offset: int, alignment: int) -> list[Argument]:
    """Returns the arguments for a Table of table.cuh."""
    line, *outer = map(stored.placement.pitch, (stored.line, *OUTER))
    pitches = pack(FACTOR_PITCHES, line=line, outer=outer)
    return [Pointer(buffer, stored.placement.size_bytes - offset, alignment, offset), pitches]


def addressed(count: int) -> tuple[list[str], str]:
    """Returns the kernel's parameters for so many arrays of factors, and the expression that makes its Tables."""
    names = [f"table{index}" for index in range(count)]
    parameters = [each for name in names for each in (f"const char* {name}", f"TablePitches {name}_pitches")]
    return parameters, f"{{{', '.join(f'{{{name}, &{name}_pitches}}' for name in names)}}}"


def declarations(problem: Problem, shape: Geometry, count: int) -> tuple[dict[str, int], list[str]]:
    """Returns the constants and the aliases of decoder.cuh and promotion.cuh, for so many arrays of factors."""
    demands, dequant = problem.demands, problem.demands.dequant
    run = 16 // BITS[dequant.values] if dequant and not problem.k_major_b else 1
    constants = {"Tables": count, "Decodes": bool(dequant), "ColumnRun": run, "Promotes": problem.math.promotes}
    if problem.math.promotes:
        scales, width = demands.block_scales or BlockScales(), shape.warp_columns
        constants["ScaleRun"] = math.gcd(width if demands.interleaved else width // demands.halves, scales.columns)
        constants |= {
            "LeftSteps": scales.left // problem.math.tile_k,
            "RightSteps": scales.right // problem.math.tile_k,
        }
        constants["RightColumns"] = scales.columns
    if not dequant:
        return constants, []
    constants |= {"Scaled": dequant.scaled, "Shifted": dequant.shifted, "WideTables": dequant.wide}
    constants |= {"ByTerms": dequant.by_terms, "Block": dequant.block}
    return constants, [
        f"using Element = {headers.ELEMENTS[problem.math.dtype]};",
        f"using Code = {_CODES[dequant.values]};",
    ]
