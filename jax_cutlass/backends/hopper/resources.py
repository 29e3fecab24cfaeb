"""Divides a Hopper block's shared memory and registers between the pipeline and the epilogue."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from jax_cutlass.backends import refusals
from jax_cutlass.backends.hopper.limits import max_accumulators, min_stages, split_sum_bytes
from jax_cutlass.backends.ports import box_bytes
from jax_cutlass.plan import Architecture, Config, Demands, Geometry, Math, Resources, ceil_div
from jax_cutlass.plan.arch import ARCHITECTURES, HOPPER, RESERVED_BYTES
from jax_cutlass.plan.geometry import geometry
from jax_cutlass.plan.resources import Staging

_QUARTER_REGISTERS = 512  # A quarter of a multiprocessor has this many for each lane, which its warps share.
_ENOUGH_STAGES, _FEW_STAGES = 8, 4
_BARRIER_BYTES = 1024
# A sliced-K block keeps about this many bytes of a quantized weight in flight. With more, memory serves the blocks less
# evenly.
_BYTES_IN_FLIGHT = 72 * 1024


def registers(config: Config, shape: Geometry, plain: bool, demands: Demands) -> tuple[int, int]:
    """Returns the registers of a consumer thread and of a producer thread.

    Only the simplest producer can do with 24.
    """
    if demands.im2col and demands.im2col.packed:
        return (144, 80) if shape.groups == 3 else (216, 72)
    if demands.gathered:
        return (152, 56) if shape.groups == 3 else (224, 56)
    if shape.groups == 3:
        return 160, 32
    simple = config.cluster_k == config.split_k == 1 and plain and not config.stream_k
    return (240, 24) if shape.accumulators == 192 and simple else (232, 40)


def promoted_piece(shape: Geometry) -> int | None:
    """Returns the columns of the pieces that a promoting kernel sums in, if one fits beside the accumulators."""
    limit = 128 if shape.groups == 3 else max_accumulators(shape)
    return next((x for x in (shape.columns, shape.columns // 2) if shape.accumulators + x // 2 <= limit), None)


def _loop_registers(shape: Geometry, demands: Demands, promotes: bool) -> int:
    """Returns the registers that a main loop which promotes, or has a prologue, needs beyond the accumulators."""
    if not promotes:
        return 16 * shape.row_blocks + 32 if demands.prologue else 0
    scales = demands.block_scales
    return (promoted_piece(shape) or 0) // 2 + (20 + 24 * (scales.right > 0 and scales.columns == 1) if scales else 0)


def spare_registers(config: Config, demands: Demands, promotes: bool) -> int:
    """Estimates the registers that a thread has left in its main loop or as its epilogue starts. Below 0, it spills."""
    shape = _shape(config, demands)
    ending = 0 if config.split_k > 1 else demands.registers(shape)
    looping = _loop_registers(shape, demands, promotes) - 32 // demands.halves * (shape.groups == 3)
    if config.crews > 1:
        return _QUARTER_REGISTERS // ceil_div(shape.threads, 128) - _dequant_registers(config, shape, demands)
    return max_accumulators(shape) + 22 - shape.accumulators - max(ending, looping)


def _dequant_registers(config: Config, shape: Geometry, demands: Demands) -> int:
    """Estimates the registers that a thread takes in a kernel that dequantizes B."""
    dequant = demands.dequant
    assert dequant
    scale_factors = (dequant.scaled + dequant.shifted) * (2 if dequant.wide else 1)
    loop = (28 + 4 * max(scale_factors, 1)) * demands.halves
    ending = 24 + (0 if config.split_k > 1 else demands.registers(shape))
    return ceil_div(shape.accumulators + 32 + max(loop, ending), 8) * 8


def _most_resident(config: Config, shape: Geometry, demands: Demands) -> int:
    """Returns how many blocks may share a multiprocessor.

    One warpgroup cannot dequantize as fast as memory delivers, so it needs sliced-K crews or other blocks beside it.
    """
    if not demands.dequant or config.crews > 1:
        return 1
    return max(1, _QUARTER_REGISTERS // _dequant_registers(config, shape, demands) * 128 // shape.threads)


def _stage_counts(config: Config, shape: Geometry, resident: int) -> Sequence[int]:
    """Returns the counts of stages to try, the best first. Each crew has stages of its own."""
    if config.stages:
        return [config.stages]
    if config.crews > 1:
        rounds = min(max(_BYTES_IN_FLIGHT // (shape.encoded_bytes * config.crews), 3), 16 // config.crews)
        return range(rounds * config.crews, 0, -config.crews)
    fewest = max(min_stages(config, shape), _FEW_STAGES * (resident > 1))
    return range(max(_ENOUGH_STAGES, fewest), fewest - 1, -1)


def _divided(config: Config, demands: Demands, math: Math, resident: int) -> Resources | None:
    """Returns the best division of shared memory for `resident` blocks on a multiprocessor, or None if none fits."""
    shape = _shape(config, demands)
    budget = (ARCHITECTURES[HOPPER].shared_bytes + RESERVED_BYTES) // resident - RESERVED_BYTES
    spare = spare_registers(config, demands, math.promotes) - shape.accumulators * math.is_complex
    if config.split_k > 1:  # The reduction kernel runs the epilogue.
        demands = Demands(stores=(), halves=demands.halves)
    held = shape.accumulators // demands.halves * sum(max(size, 2) for size in demands.stores) // 4
    room = max_accumulators(shape) - shape.accumulators - _loop_registers(shape, demands, math.promotes)
    fits = 0 < held <= room - demands.segment_registers(shape) and (held <= spare or demands.unrolled(shape))
    defer = config.schedule == "cooperative" and config.cluster_k == 1 and fits
    # Given registers, ptxas computes all of a gated tile before it stores any, and spills if there are several results.
    clears = demands.work > 2 and (demands.halves == 1 or len(demands.stores) == 1)
    # A swizzled row has 128 bytes at most.
    can_widen = shape.warp_columns // demands.halves % 64 == 0 and max(demands.loads + demands.stores, default=2) <= 2
    split_sums = dict.fromkeys((split_sum_bytes(config, shape), 0))
    sliced = (config.crews - 1) * shape.warps * 32 * shape.accumulators * 4
    counts, fewest, stage_bytes = _stage_counts(config, shape, resident), min_stages(config, shape), shape.stage_bytes

    def fit(width: int, buffers: tuple[tuple[int, int], ...]) -> Resources | None:
        loaded, stored = (sum(box_bytes(width, size) for size in sizes) for sizes in (demands.loads, demands.stores))
        choices = []  # Each is a staging, with the bytes that it takes beside the stages.
        for sums, (load_buffers, store_buffers) in itertools.product(split_sums, buffers):
            staging = Staging(
                box_n=width,
                load_buffers=load_buffers,
                load_buffer_bytes=loaded,
                store_buffers=store_buffers,
                store_buffer_bytes=stored,
                defer_stores=defer,
                clears=clears,
                split_sum_bytes=sums,
                sliced_k_bytes=sliced,
            )
            choices.append((staging, shape.warps * staging.staging_bytes + sums + sliced + _BARRIER_BYTES))
        for stages, (staging, others) in itertools.product(counts, choices):
            if (shared := stages * stage_bytes + others) <= budget and stages >= fewest:
                return Resources(shape, stages, shared, spare, resident, staging)
        return None

    # Each pair is a count of load buffers and one of store buffers, and the best comes first.
    narrow = fit(32, ((4, 2), (3, 1), (2, 1)) if demands.loads else ((0, 4), (0, 2), (0, 1)))
    wide = fit(64, ((2, 1), (1, 1)) if demands.loads else ((0, 2), (0, 1))) if can_widen else None
    if narrow is None or wide is None:
        return narrow
    # Half as many requests for the inputs are worth a stage.
    return wide if wide.stages >= narrow.stages or (demands.loads and wide.stages >= 4) else narrow


def geometry_of(config: Config, halves: int) -> Geometry:
    m, n = config.tile_m, config.tile_n
    cluster = config.cluster_m * config.cluster_n * config.cluster_k
    if config.schedule == "swapped":
        warps = m // (32 * halves)
        return Geometry(
            n, m, warps, n // 16, 16, 32 * halves, 32 * warps + 128, config.cluster_n, config.cluster_m, cluster
        )
    groups = 2 if config.schedule == "pingpong" else {64: 1, 192: 3}.get(m, 2)
    blocks = m // 64 if config.schedule == "pingpong" else m // 64 // groups
    return Geometry(m, n, 4 * groups, blocks, 64, n, 128 * (groups + 1), config.cluster_m, config.cluster_n, cluster)


def is_warpwise(config: Config, demands: Demands) -> bool:
    """Returns whether each warp multiplies by its own mma.sync, which 16 rows by a quantized weight do."""
    return demands.dequant is not None and config.schedule == "swapped" and config.tile_n == 16


def _shape(config: Config, demands: Demands) -> Geometry:
    shape = demands.shape(config)
    if is_warpwise(config, demands):
        return replace(shape, warpwise=True, threads=32 * (shape.warps * config.crews + 1))
    return shape


def allocate(config: Config, math: Math, demands: Demands, architecture: Architecture) -> Resources | str:
    if reason := next(_refusals(config, math, demands, architecture), None):
        return reason
    shape = _shape(config, demands)
    if config.schedule == "swapped" and shape.accumulators > 128:
        return f"has tile_n={config.tile_n}, and a gated product leaves it registers for 64: use that or less"
    # The most blocks that fit are best, and then the deepest pipeline.
    for resident in range(_most_resident(config, shape, demands), 0, -1):
        if resources := _divided(config, demands, math, resident):
            return resources
    if (needed := min_stages(config, shape)) > (config.stages or needed):
        return f"sums the parts of K in the shared memory of {needed} stages: use more stages or fewer splits"
    return (
        f"leaves too little of the {architecture.shared_bytes // 1024} KiB of shared memory for an epilogue with "
        f"{len(demands.loads)} matrices in and {len(demands.stores)} out: use a smaller tile or fewer stages"
    )


def can_gather(config: Config, math: Math) -> bool:
    """Returns whether threads can copy A in place of TMA. They cannot multicast, and only TMA rounds to TF32."""
    alone = config.schedule != "swapped" and geometry(config).cluster == 1
    return alone and geometry(config).accumulators <= 160 and math.unit != "tf32"


def _refusals(config: Config, math: Math, demands: Demands, architecture: Architecture) -> Iterator[str]:
    """Yields each reason why the config lacks something that the problem demands. Users see the first."""
    swapped, im2col = config.schedule == "swapped", demands.im2col
    if not architecture.has_wgmma:
        yield "is of the Hopper family, which runs only on sm90: use one of jax_cutlass.configs(arch)"
    if demands.dequant and not swapped:
        yield refusals.CANNOT_DEQUANTIZE.format(demands.dequant.values)
    if not demands.dequant and swapped and (config.crews > 1 or config.tile_m == 64):
        yield "is only for quantized weights beside 16-bit activations: use crews=1, and tile_m=128 or 256"
    if demands.dequant and config.cluster_n > 1:
        yield "has cluster_n=2, and blocks do not share quantized weights: use cluster_n=1"
    if demands.prologue and swapped:
        yield "cannot apply a function to its left operand: use one with schedule='cooperative' or 'pingpong'"
    if math.promotes and config.schedule != "cooperative":
        yield refusals.CANNOT_PROMOTE.format(math.dtype)
    if math.promotes and not promoted_piece(geometry(config)):
        yield f"leaves no registers to promote sums of {math.dtype} in: use a smaller tile"
    if math.parts_on_wgmma:
        yield from _complex_refusals(config, math, demands)
    elif not math.on_wgmma:
        yield refusals.cannot_multiply(math)
    yield from refusals.of_split(config, demands)
    if im2col and not im2col.fits_tma:
        yield "reads the image by TMA, whose limits its stride, padding or filter exceeds: use schedule='multistage'"
    if im2col and im2col.packed and not can_gather(config, math):
        yield "cannot pack the taps of an image with few channels: use a smaller tile with no cluster"
    # These two read both operands with K outside, and wgmma transposes only 16-bit items from shared memory.
    if (demands.group_mode == "k_grouped" or (im2col and im2col.is_wgrad)) and (math.item_size != 2 or swapped):
        work = "compute a filter's gradient in" if im2col else "run a ragged sum of"
        others = "'cooperative', 'pingpong' or " if math.item_size == 2 else ""
        yield f"does not {work} {math.dtype}: use one with schedule={others}'multistage'"
    field, unit = ("tile_m", 64 if is_warpwise(config, demands) else 128) if swapped else ("tile_n", 32)
    yield from refusals.of_gate(config, demands, field, unit)
    yield from refusals.of_segments(config, demands)


def _complex_refusals(config: Config, math: Math, demands: Demands) -> Iterator[str]:
    if demands.halves > 1 or demands.group_mode or demands.im2col:
        yield (
            f"does not multiply {math.dtype} in a gated, ragged or grouped product, or in a convolution: use one with "
            "schedule='multistage'"
        )
    if config.schedule != "swapped":
        yield f"does not multiply {math.dtype}: use one with schedule='swapped' or 'multistage'"
    if config.tile_n > 64:
        yield f"has tile_n={config.tile_n}, and {math.dtype} leaves it registers for 64: use that or less"
    if config.cluster_k > 1:
        yield f"has cluster_k={config.cluster_k}, and clusters do not sum {math.dtype}: use split_k or stream_k"
