"""Computes a Hopper kernel's grid and tensor maps."""

from dataclasses import replace

from jax_cutlass.backends import scale_factors
from jax_cutlass.backends.instance import Binding, braced
from jax_cutlass.backends.kernel import Kernel
from jax_cutlass.backends.ports import Port
from jax_cutlass.backends.scale_factors import StoredFactors
from jax_cutlass.plan import Layout, Placement, Problem, ceil_div
from jax_cutlass.plan.layout import OUTER, TMA_ALIGNMENT
from jax_cutlass.plan.quantization import Dequant
from jax_cutlass.runtime.recipe import Pointer, TensorMap


def operands(kernel: Kernel) -> Binding:
    problem, shape = kernel.problem, kernel.resources.shape
    (a, *bs), additions = kernel.operand_parts, kernel.fused.variant.additions(kernel)
    if not (of_a := additions.tma_a):
        # This is kTrimsRows: the box leaves out rows that the problem lacks.
        trims = shape.warpwise and not problem.demands.group_mode and shape.cluster == kernel.config.cluster_k
        rows = min(shape.rows, problem.m) if trims else shape.rows
        of_a = _operand_map(kernel, a, "m", rows, sharers=shape.cluster_columns)
    columns, entry = shape.columns // len(bs), ".items[0]" if kernel.members else ""
    if dequant := problem.demands.dequant:
        of_b = _named("b", [_encoded_map(kernel, b, columns) for b in bs], entry)
        factors = _named("factors", [_factor_map(kernel, dequant, x, columns) for x in kernel.factor_parts], entry)
    else:
        if additions.tma_b:
            of_b = Binding("b", {"const char* b": additions.tma_b})
        else:
            of_b = _named("b", [_operand_map(kernel, b, "n", columns, sharers=shape.cluster_rows) for b in bs], entry)
        factors = additions.scales or scale_factors.addressed(kernel.factor_parts, alignment=4)
    declaration = "const char* a" if isinstance(of_a, Pointer) else "TensorMap a"
    parameters = {declaration: of_a, **of_b.parameters, **factors.parameters}
    return Binding(f"a{entry}, {of_b.arguments}, {factors.arguments}", parameters)


def _named(stem: str, maps: list[TensorMap], entry: str) -> Binding:
    """Binds an array of pointers to these tensor maps, whose names are numbered."""
    parameters = {f"TensorMap {stem}{index}": each for index, each in enumerate(maps)}
    return Binding(braced(f"&{stem}{index}{entry}" for index in range(len(maps))), parameters)


def grid(kernel: Kernel) -> tuple[int, bool]:
    if kernel.config.cluster_k > 1 or kernel.config.crews > 1:
        return kernel.split.items, False
    blocks = kernel.gpu.multiprocessors * kernel.resources.resident
    most = kernel.resources.wave(kernel.gpu) if kernel.finish_ports else blocks // kernel.resources.shape.cluster
    return min(kernel.split.items, max(1, most)), True


def port_map(kernel: Kernel, buffer: int, port: Port) -> TensorMap:
    """Returns the tensor map by which the epilogue loads or stores one of its matrices."""
    assert kernel.resources.staging
    box = (kernel.resources.staging.box_n, 16)
    found = replace(_map(kernel.layout, buffer, port.placement, ("n", "m"), box), offset=port.offset)
    # Ragged rows that are in no group have the one after the last.
    return _along_groups(found, kernel.problem.groups + 1, 0) if kernel.layout.group_mode == "m_grouped" else found


def window_width(problem: Problem) -> int:
    """Returns the terms in one window of a K-grouped operand's tensor map, as k_window.cuh reads it."""
    return min((problem.k + 1) // 2, problem.math.tile_k)


def _along_groups(found: TensorMap, extent: int, stride: int) -> TensorMap:
    """Returns the tensor map with this extent and stride for its first outer dimension."""
    extents, strides = ((*old[:2], new, *old[3:]) for old, new in ((found.extents, extent), (found.strides, stride)))
    return replace(found, extents=extents, strides=strides)


def _of_parts(found: TensorMap) -> TensorMap:
    """Returns the tensor map that reads each complex number as two real ones."""
    extents, box = ((2 * old[0], *old[1:]) for old in (found.extents, found.box))
    return replace(found, extents=extents, box=box, strides=(found.strides[0] // 2, *found.strides[1:]))


def _operand_map(kernel: Kernel, part: tuple[int, Placement, int], free: str, extent: int, sharers: int) -> TensorMap:
    """Returns the tensor map of A or of a part of B, with the boxes that Operand in operand.cuh loads."""
    (buffer, placement, offset), problem, tile_k = part, kernel.problem, kernel.problem.math.tile_k
    layout, _ = kernel.operand(free)
    if problem.k_major_a if free == "m" else problem.k_major_b:
        roles, box = ("k", free), (tile_k, extent // sharers)
    else:
        roles, box = (free, "k"), (tile_k // 2 if extent % tile_k else tile_k, tile_k // sharers)
    found = replace(_map(layout, buffer, placement, roles, box), offset=offset, tf32=problem.math.unit == "tf32")
    if problem.math.is_complex:
        return _of_parts(found)
    if layout.group_mode != "k_grouped":
        return found
    found = replace(found, extents=(found.extents[0], window_width(problem), *found.extents[2:]))
    return _along_groups(found, problem.k - window_width(problem) + 1, found.strides[1])


def _encoded_map(kernel: Kernel, part: tuple[int, Placement, int], columns: int) -> TensorMap:
    """Returns the tensor map of a quantized B, with the boxes that QuantizedLoaderB in quantized.cuh loads."""
    (buffer, placement, offset), tile = part, {"k": kernel.problem.math.tile_k, "n": columns}
    roles = ("k", "n") if kernel.problem.k_major_b else ("n", "k")
    box = min(tile[roles[0]] // placement.packing, 128), tile[roles[1]]
    found = _map(kernel.layout_b, buffer, placement, roles, box)
    return replace(found, offset=offset, extents=(ceil_div(found.extents[0], placement.packing), *found.extents[1:]))


def _factor_map(kernel: Kernel, dequant: Dequant, part: tuple[int, StoredFactors, int], columns: int) -> TensorMap:
    """Returns the tensor map of a quantized B's scale factors or zero points."""
    (buffer, stored, offset), tile = part, {"k": kernel.problem.math.tile_k, "n": columns}
    inner, line = roles = stored.placement.roles[-1], stored.line
    found = _map(kernel.layout_b, buffer, stored.placement, roles, (tile[inner], ceil_div(tile[line], dequant.block)))
    extents = (found.extents[0], ceil_div(found.extents[1], dequant.block), *found.extents[2:])
    return replace(found, offset=offset, extents=extents, swizzle=0)


def _map(layout: Layout, buffer: int, placement: Placement, roles: tuple[str, str], box: tuple[int, int]) -> TensorMap:
    outer = OUTER if layout.batched else ()
    extents = tuple(map(layout.extent, roles + outer))
    # A stride of 0 broadcasts. That of an axis with one entry is never used, but must look aligned.
    pitches = (
        placement.pitch(role) if extent > 1 else TMA_ALIGNMENT for role, extent in zip(roles[1:] + outer, extents[1:])
    )
    strides = (placement.item_size, *pitches)
    return TensorMap(buffer, extents, strides, box + (1,) * len(outer), swizzle=box[0] * placement.item_size)
