"""Estimates a product's time under a config, in cycles of the tensor cores at their full clock.

Each kernel family has its own model of its launch and its critical path. This module blends that with the time in
device memory, and adds XLA's copies of operands and the reduction kernel of split-K.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from jax_cutlass.backends.backend import templates_of
from jax_cutlass.backends.hopper import cost as hopper_cost
from jax_cutlass.backends.hopper import dequantization_cost
from jax_cutlass.backends.hopper.cost import blend
from jax_cutlass.backends.warp import cost as warp_cost
from jax_cutlass.plan import Config, Geometry, Gpu, Problem, Resources
from jax_cutlass.plan.rates import FITTED
from jax_cutlass.plan.split_k import plan_split, workspace_bytes


@dataclass(frozen=True)
class Rates:
    """All the rates of the cost model: a set for each kind of kernel, and those that apply to every kernel.

    Times are in cycles. The values in plan/rates.json are fitted to timings on an H100, by the method in
    docs/performance.md.
    """

    hopper: hopper_cost.Rates  # Hopper kernels for dense and grouped products.
    m_grouped: hopper_cost.Rates  # Hopper kernels for M-grouped products, whose tiles come from a queue.
    k_grouped: hopper_cost.Rates  # Hopper kernels for K-grouped products, likewise.
    fprop: hopper_cost.Rates  # Hopper kernels for a convolution's fprop and dgrad, whose tiles share many lines.
    wgrad: hopper_cost.Rates  # Hopper kernels for a convolution's wgrad.
    dequant: dequantization_cost.Rates  # Hopper kernels that dequantize B.
    warp: warp_cost.Rates  # All kernels of the warp family.

    memory_blend: float  # The sharpness of the blend of a kernel's own time with its time in device memory.
    memory: float  # The time of a byte of device memory, as a multiple of that at the architecture's bandwidth.
    crowding: float  # What an operand's byte adds to `memory` when every multiprocessor reads.
    narrow: float  # What it adds when the contiguous lines of B's tile are shorter than 128 bytes.
    copy: float  # The time to start XLA's copy of an operand.
    copy_traffic: float  # The bytes of memory traffic that such a copy is charged for each byte of the operand.
    finish: float  # The time to start the reduction kernel of split-K or stream-K.
    partial_byte: float  # The time for one multiprocessor to write a byte of partial sums and to read it back.
    slot: float  # The time to add each partial sum of one tile.


def loaded(sections: Mapping[str, Mapping[str, Any]]) -> Rates:
    """Returns the rates of a file. Ragged products and convolutions list only those that differ from the dense ones."""
    dense = hopper_cost.Rates(**sections["hopper"])
    kinds: dict[str, Any] = {x: replace(dense, **sections[x]) for x in ("m_grouped", "k_grouped", "fprop", "wgrad")}
    dequant, warp = dequantization_cost.Rates(**sections["dequant"]), warp_cost.Rates(**sections["warp"])
    return Rates(hopper=dense, dequant=dequant, warp=warp, **kinds, **sections["shared"])


RATES = loaded(FITTED)
# A warp's load from a table touches eight lines, each for a cycle of the memory that the MMAs read. This is not fitted,
# and benchmarks/row_epilogues.py shows whether the choices that follow from it gain.
_TABLE_LOAD = 8
# After a sum of so few steps, an epilogue with a norm's column sums takes most of the time. It then takes so many times
# longer in threads that have more accumulators than these, and in blocks that wait for a cluster.
_SHORT_SUM, _CROWDED, _FEW_ACCUMULATORS = 4, 1.15, 64
# Where a cluster has more than so many ragged rows, the fit misses this much of what the groups' last tiles waste.
_TALL, _TALL_WASTE = 128, 1.05


def cycles(problem: Problem, config: Config, gpu: Gpu, resources: Resources, rates: Rates = RATES) -> float:
    """Returns the estimated time of the problem under the config, with any copies that its operands need first.

    A ragged or grouped problem is estimated as a weighted mean over dense problems of typical sizes.
    """
    copies = sum(copying(items * problem.math.item_size, gpu, rates) for items in problem.copied_items(config))
    bounds, kind = templates_of(config).cost_model(problem)

    def launches(dense: Problem) -> float:
        split = plan_split(dense, config, resources.wave(gpu))
        busy = min(1, split.items * resources.shape.cluster / gpu.multiprocessors)
        memory = moving(
            _traffic(dense, resources.shape, busy, rates) + _parts_bytes(dense, config, resources.shape), gpu
        )
        start, path = bounds(dense, config, gpu, resources, split, getattr(rates, kind))
        path += _TABLE_LOAD * _table_loads(dense, config, resources.shape) / gpu.multiprocessors
        total = start + blend(rates.memory_blend, path, memory)
        if dense.demands.column_sums and dense.steps <= _SHORT_SUM:
            total *= _CROWDED if resources.shape.accumulators > _FEW_ACCUMULATORS or resources.shape.cluster > 1 else 1
        if split.spans:
            partials = workspace_bytes(dense, config, split) / gpu.multiprocessors
            total += rates.finish + partials * rates.partial_byte + split.span_parts / split.span_tiles * rates.slot
        return total

    is_tall = problem.demands.group_mode == "m_grouped" and resources.shape.cluster_tile[0] > _TALL
    return copies + (_TALL_WASTE if is_tall else 1) * sum(share * launches(each) for share, each in problem.stand_ins)


def copying(size: float, gpu: Gpu, rates: Rates = RATES) -> float:
    """Returns the cycles that XLA takes to copy an array of `size` bytes."""
    return rates.copy + rates.copy_traffic * moving(size, gpu)


def moving(size: float, gpu: Gpu) -> float:
    """Returns the cycles that the whole GPU takes to move `size` bytes of device memory at full bandwidth."""
    return size / (gpu.architecture.memory_rate * gpu.multiprocessors)


def _table_loads(problem: Problem, config: Config, shape: Geometry) -> float:
    """Returns how many loads from the epilogue's tables all the warps make."""
    if not problem.demands.segments:
        return 0
    warps = problem.tiles(config) * math.prod(shape.cluster_tile) / (32 * shape.accumulators)
    return warps * sum(table.loads(shape) for table in problem.demands.segments.tables)


def _parts_bytes(problem: Problem, config: Config, shape: Geometry) -> float:
    """Returns the bytes in which the parts of a norm's column sums are written and read back.

    Where a warp has only 16 rows of a tile, those of two sums are half as many as a 16-bit result's.
    """
    demands = problem.demands
    if not demands.column_sums:
        return 0
    parts = templates_of(config).parts(config, shape, demands.halves).count("m", problem.m)
    return 2 * 4 * demands.column_sums * parts * problem.n / demands.halves * problem.batch


def _traffic(problem: Problem, shape: Geometry, busy: float, rates: Rates) -> float:
    """Returns the bytes of device memory that the kernel moves, weighted by how efficiently they are accessed.

    `busy` is the share of the multiprocessors that have work.
    """
    demands, size = problem.demands, problem.math.item_size
    weight = rates.memory + rates.crowding * busy
    weight += rates.narrow * (not problem.k_major_b and shape.columns * size < 128)
    results = problem.m * problem.n / demands.halves * sum(demands.loads + demands.stores)
    return (problem.operand_bytes * weight + results * rates.memory) * problem.batch
