"""Decides how scale factors and zero points lie in memory, and gives a kernel the constants that describe them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from jax_cutlass.backends import headers
from jax_cutlass.backends.instance import Binding, braced
from jax_cutlass.backends.structs import FACTOR_PITCHES, pack
from jax_cutlass.plan import Geometry, Labels, Layout, Placement, Problem, ceil_div
from jax_cutlass.plan.layout import OUTER, TMA_ALIGNMENT, ending_in
from jax_cutlass.plan.quantization import BITS, BlockScales, Dequant, ScaleFactors
from jax_cutlass.runtime.recipe import Argument, Pointer

SCALE_ROWS, SCALE_TERMS = 128, 4  # Blackwell's tensor cores load the scales of so many lines and blocks together.
# This names the struct of common/dequantize.cuh for each quantized dtype.
FORMATS = {
    **{f"{u}int{bits}": f"IntegerFormat<Element, {bits}, {str(not u).lower()}>" for u in ("", "u") for bits in (4, 8)},
    "float4_e2m1fn": "FloatFormat<Element, 2, 1, 0>",
    "float8_e4m3fn": "FloatFormat<Element, 4, 3, 1>",
    "float8_e5m2": "FloatFormat<Element, 5, 2, 4>",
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
    roles = dict.fromkeys([*layout.roles_of(label for label, _ in factors.blocks), line])
    return _arranged(factors, dtype, layout, ending_in(roles, inner), blocks, line, unit)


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


def addressed(parts: Sequence[tuple[int, StoredFactors, int]], alignment: int) -> Binding:
    """Binds a ScaleFactors of view.cuh for each of a kernel's `factor_parts`."""
    parameters: dict[str, Argument] = {}
    for index, (buffer, stored, offset) in enumerate(parts):
        size, (line, *outer) = stored.placement.size_bytes, map(stored.placement.pitch, (stored.line, *OUTER))
        parameters[f"const char* factors{index}"] = Pointer(buffer, size - offset, alignment, offset)
        parameters[f"FactorPitches factors{index}_pitches"] = pack(FACTOR_PITCHES, line=line, outer=outer)
    return Binding(braced(f"{{factors{index}, &factors{index}_pitches}}" for index in range(len(parts))), parameters)


def declarations(problem: Problem, shape: Geometry, count: int) -> tuple[dict[str, int], list[str]]:
    """Returns the constants and the aliases of dequantize.cuh and promotion.cuh, for so many arrays of factors."""
    demands, dequant = problem.demands, problem.demands.dequant
    run = 16 // BITS[dequant.values] if dequant and not problem.k_major_b else 1
    constants = {"FactorArrays": count, "Dequantizes": bool(dequant), "ColumnRun": run}
    if problem.math.promotes:
        scales, width, depth = demands.block_scales or BlockScales(), shape.warp_columns, problem.math.tile_k
        constants["ScaleRun"] = math.gcd(width if demands.interleaved else width // demands.halves, scales.columns)
        constants |= {"LeftSteps": scales.left // depth, "RightSteps": scales.right // depth}
        constants["RightColumns"] = scales.columns
    if not dequant:
        return constants, []
    constants |= {"HasScales": dequant.scaled, "HasZeroPoints": dequant.shifted, "WideFactors": dequant.wide}
    constants |= {"ByTerms": dequant.by_terms, "ScaleBlock": dequant.block}
    return constants, [
        f"using Element = {headers.ELEMENTS[problem.math.dtype]};",
        f"using Format = {FORMATS[dequant.values]};",
    ]
