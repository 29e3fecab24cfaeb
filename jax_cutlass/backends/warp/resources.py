"""Works out what a warp kernel asks of its operands and takes of a multiprocessor, or why it cannot run."""

from collections.abc import Iterator
from dataclasses import replace

from jax_cutlass.backends import refusals
from jax_cutlass.backends.warp.limits import MAX_WARP_REGISTERS
from jax_cutlass.plan import Architecture, Config, Demands, Geometry, Math, Problem, Resources
from jax_cutlass.plan.arch import RESERVED_BYTES

_GEMV_THREADS = 512
_DIRECT_STAGING_BYTES = 2048  # Each warp's epilogue has this much, as in backends/common/epilogue.cuh.
_SKEW_BYTES = 64 * 16  # A skewed stage has one more chunk for each line of 16-bit items.
_REGISTERS = 65536  # A multiprocessor has this many.


def geometry_of(config: Config, halves: int) -> Geometry:
    m, n = config.tile_m, config.tile_n
    if config.schedule == "gemv":
        return Geometry(m, n, n // (32 * halves), 1, 16, 32 * halves, _GEMV_THREADS)
    assert config.warp_m and config.warp_n
    warps = m // config.warp_m * (n // config.warp_n)
    return Geometry(m, n, warps, config.warp_m // 16, 16, config.warp_n, 32 * warps)


def allocate(config: Config, math: Math, demands: Demands, architecture: Architecture) -> Resources | str:
    if reason := next(_refusals(config, math, demands, architecture), None):
        return reason
    shape = demands.shape(config)
    if config.schedule == "multistage":
        return _multistage(config, shape, math, demands, architecture)
    sums = (shape.threads // 32 + 1) * shape.rows * shape.columns * 4
    return Resources(shape, 0, sums + shape.warps * _DIRECT_STAGING_BYTES, 0)


def _refusals(config: Config, math: Math, demands: Demands, architecture: Architecture) -> Iterator[str]:
    """Yields each reason why the config lacks something that the problem demands. Users see the first."""
    yield from refusals.of_unit(math, architecture)
    if config.schedule == "gemv":
        if demands.dequant:
            yield refusals.CANNOT_DEQUANTIZE.format(demands.dequant.values)
        if not math.on_gemv:
            yield refusals.CANNOT_PROMOTE.format(math.dtype) if math.promotes else refusals.cannot_multiply(math)
        if demands.group_mode or demands.policies:
            work = demands.policies.work if demands.policies else "ragged or grouped products"
            yield f"does not run {work}: use another schedule"
    yield from refusals.of_split(config, demands)
    yield from refusals.of_gate(config, demands, "tile_n" if config.schedule == "gemv" else "warp_n", 32)
    yield from refusals.of_segments(config, demands)


def _multistage(
    config: Config, shape: Geometry, math: Math, demands: Demands, architecture: Architecture
) -> Resources | str:
    registers = shape.accumulators * math.sum_registers
    if registers > MAX_WARP_REGISTERS:
        return (
            f"needs {registers} registers a thread for the accumulators of {math.dtype}, and the limit is "
            f"{MAX_WARP_REGISTERS}: use a smaller warp_m or warp_n"
        )
    most = architecture.shared_bytes // shape.stage_bytes
    stages = config.stages or max(2, min(most, max(3, min(8, 96 * 1024 // shape.stage_bytes))))
    if stages > most:
        return (
            f"needs {stages} stages of {shape.stage_bytes // 1024} KiB, and the GPU has "
            f"{architecture.shared_bytes // 1024} KiB of shared memory: use {most} or fewer"
        )
    shared = max(stages * shape.stage_bytes, shape.warps * _DIRECT_STAGING_BYTES)
    by_registers = _REGISTERS // (shape.threads * min(256, registers * 3 // 2 + 80))
    resident = min(by_registers, (architecture.shared_bytes + RESERVED_BYTES) // (shared + RESERVED_BYTES))
    # ptxas lets the terms of a promotion pile up.
    quantized = (
        160 if demands.block_scales else 96 if math.promotes or (demands.dequant and demands.dequant.wide) else 0
    )
    spare = 210 - registers - max(quantized, 0 if config.split_k > 1 else demands.registers(shape))
    return Resources(shape, stages, shared, spare, resident)


def has_skewed_weight(problem: Problem, config: Config) -> bool:
    """Returns whether the kernel would get a 16-bit B whose lines run along N, and start between two words."""
    if not problem.alignment_b == problem.math.item_size == 2:
        return False
    needs = problem.needs(config)[1]
    simple = problem.k_repeats == 1 and not problem.demands.im2col and problem.demands.group_mode != "grouped"
    return simple and not (problem.k_major_b or needs.k_major or needs.aligned)


def is_skewed(problem: Problem, config: Config) -> bool:
    """Returns whether the pipeline fetches such a B in aligned chunks, and shifts it in shared memory."""
    return config.schedule == "multistage" and has_skewed_weight(problem, config)


def with_skew(resources: Resources, problem: Problem, config: Config, architecture: Architecture) -> Resources:
    """Adds the shared memory of loaders/skewed.cuh, if the problem calls for it and two stages are left."""
    if not is_skewed(problem, config):
        return resources
    demands = problem.demands
    stage = resources.shape.stage_bytes + _SKEW_BYTES * (1 if demands.interleaved else demands.halves)
    room = architecture.shared_bytes + RESERVED_BYTES
    alike = (room // resources.resident - RESERVED_BYTES) // stage  # With these stages, as many blocks fit as before.
    if (stages := min(resources.stages, max(alike, 3), architecture.shared_bytes // stage)) < 2:
        return resources
    shared = max(stages * stage, resources.shape.warps * _DIRECT_STAGING_BYTES)
    resident = min(resources.resident, room // (shared + RESERVED_BYTES))
    return replace(resources, stages=stages, shared_bytes=shared, resident=resident, skewed=True)
