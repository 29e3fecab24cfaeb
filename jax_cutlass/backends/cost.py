"""Estimates a product's time under a config, in cycles of the tensor cores at their full clock.

Each kernel family has its own model of its launch and its critical path. This module blends that with the time in
device memory, and adds XLA's copies of operands and the reduction kernel of split-K.
"""

from dataclasses import dataclass
from typing import Any

from jax_cutlass.backends.hopper import cost as hopper_cost
from jax_cutlass.backends.hopper import dequantization_cost
from jax_cutlass.backends.hopper.cost import blend
from jax_cutlass.backends.warp import cost as warp_cost
from jax_cutlass.plan.arch import Gpu
from jax_cutlass.plan.config import Config
from jax_cutlass.plan.family import family_of
from jax_cutlass.plan.geometry import Geometry
from jax_cutlass.plan.problem import Problem
from jax_cutlass.plan.rates import FITTED
from jax_cutlass.plan.resources import Resources
from jax_cutlass.plan.split_k import plan_split, workspace_bytes
from jax_cutlass.plan.stand_ins import stand_ins


@dataclass(frozen=True)
class Rates:
    """All the rates of the cost model: a set for each kind of kernel, and those that apply to every kernel.

    Times are in cycles. The values in plan/rates.json are fitted to timings on an H100, by the method in
    docs/performance.md.
    """

    hopper: hopper_cost.Rates  # Hopper kernels for dense and grouped products.
    m_grouped: hopper_cost.Rates  # Hopper kernels for M-grouped (ragged) products.
    k_grouped: hopper_cost.Rates  # Hopper kernels for K-grouped (ragged) products.
    fprop: hopper_cost.Rates  # Hopper kernels for a convolution's fprop and dgrad.
    wgrad: hopper_cost.Rates  # Hopper kernels for a convolution's wgrad.
    dequant: dequantization_cost.Rates  # Hopper kernels that dequantize B.
    warp: warp_cost.Rates  # All kernels of the warp family.

    bound_blend: float  # The sharpness of the blend of a Hopper kernel's critical path with its power bound.
    other_dtypes: float  # The factor on that blend unless operands have 16 bits. It is set by TF32's measured times.
    memory_blend: float  # The sharpness of the blend of a kernel's own time with its time in device memory.
    memory: float  # The time of a byte of device memory, as a multiple of that at the architecture's bandwidth.
    crowding: float  # What an operand's byte adds to `memory` when every multiprocessor reads.
    narrow: float  # What it adds when the contiguous lines of B's tile are shorter than 128 bytes.
    copy: float  # The time to start XLA's copy of an operand.
    copy_traffic: float  # The bytes of memory traffic that such a copy is charged for each byte of the operand.
    finish: float  # The time to start the reduction kernel of split-K or stream-K.
    partial_byte: float  # The time for one multiprocessor to write a byte of partial sums and to read it back.
    slot: float  # The time to add each partial sum of one tile.


RATES = Rates(
    hopper=hopper_cost.H100,
    m_grouped=hopper_cost.M_GROUPED,
    k_grouped=hopper_cost.K_GROUPED,
    fprop=hopper_cost.FPROP,
    wgrad=hopper_cost.WGRAD,
    dequant=dequantization_cost.RATES,
    warp=warp_cost.RATES,
    **FITTED["shared"],
)


def kind_of(problem: Problem) -> str:
    """Returns the name of the field of `Rates` that applies to this problem's Hopper kernels."""
    return "dequant" if problem.demands.dequant else problem.rates


def cycles(problem: Problem, config: Config, gpu: Gpu, resources: Resources, rates: Rates = RATES) -> float:
    """Returns the estimated time of the problem under the config, with any copies that its operands need first.

    A ragged or grouped problem is estimated as a weighted mean over dense problems of typical sizes.
    """
    copied = (items * problem.math.item_size for items in problem.copied_items(config))
    copies = sum(rates.copy + rates.copy_traffic * _moving(size, gpu) for size in copied)
    own = getattr(rates, kind_of(problem))
    return copies + sum(share * _kernel(each, config, gpu, resources, rates, own) for share, each in stand_ins(problem))


def _moving(size: float, gpu: Gpu) -> float:
    """Returns the cycles that the whole GPU takes to move `size` bytes of device memory at full bandwidth."""
    return size / (gpu.architecture.memory_rate * gpu.multiprocessors)


def _kernel(problem: Problem, config: Config, gpu: Gpu, resources: Resources, rates: Rates, own: Any) -> float:
    """Returns the cycles of a dense problem's launches. `own` holds the Hopper rates for its kind of problem."""
    split = plan_split(problem, config, resources.wave(gpu))
    busy = min(1, split.items * resources.shape.cluster / gpu.multiprocessors)
    memory = _moving(_traffic(problem, resources.shape, busy, rates), gpu)
    start, path = family_of(config).bounds(problem, config, gpu, resources, split, rates, own)
    total = start + blend(rates.memory_blend, path, memory)
    if split.spans:
        partials = workspace_bytes(problem, config, split) / gpu.multiprocessors
        total += rates.finish + partials * rates.partial_byte + split.span_parts / split.span_tiles * rates.slot
    return total


def _traffic(problem: Problem, shape: Geometry, busy: float, rates: Rates) -> float:
    """Returns the bytes of device memory that the kernel moves, weighted by how efficiently they are accessed.

    `busy` is the share of the multiprocessors that have work.
    """
    demands, size = problem.demands, problem.math.item_size
    weight = rates.memory + rates.crowding * busy
    weight += rates.narrow * (not problem.k_major_b and shape.columns * size < 128)
    results = problem.m * problem.n / demands.halves * sum(demands.loads + demands.stores)
    return (problem.operand_bytes * weight + results * rates.memory) * problem.batch
