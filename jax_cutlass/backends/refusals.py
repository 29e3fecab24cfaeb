"""Words the reasons, shared by the families, why a config cannot run a problem. Each follows the config's name."""

from collections.abc import Iterator

from jax_cutlass.plan import Architecture, Config, Demands, Math

CANNOT_DEQUANTIZE = "does not decode {} weights: use one with schedule='swapped' or 'multistage'"
CANNOT_PROMOTE = "does not promote sums of {}: use one with schedule='cooperative' or 'multistage'"


def of_unit(math: Math, architecture: Architecture) -> Iterator[str]:
    """Refuses a dtype for which the GPU has no tensor cores."""
    if math.unit not in architecture.units:
        yield f"does not multiply {math.dtype} on this GPU: that needs sm89 or later"


def cannot_multiply(math: Math) -> str:
    precision = " at full precision" * (math.dtype in ("float32", "complex64") and math.unit != "tf32")
    return f"does not multiply {math.dtype}{precision}: use one with schedule='multistage'"


def of_split(config: Config, demands: Demands) -> Iterator[str]:
    """Refuses split-K where the work tiles differ in their count of steps."""
    if config.divides_k and demands.group_mode:
        yield "divides K, which ragged and grouped products do not: drop cluster_k, crews, split_k and stream_k"
    if config.divides_k and demands.im2col and demands.im2col.phased:
        yield "divides K, which a convolution of a spread image does not: drop cluster_k, split_k and stream_k"


def of_segments(config: Config, demands: Demands) -> Iterator[str]:
    """Refuses an epilogue that works along segments unless each warp that runs it holds whole ones."""
    if not (segments := demands.segments):
        return
    work = f"the epilogue works along {segments.width} columns"
    if not segments.width_in(columns := demands.shape(config).warp_columns):
        yield f"gives each warp {columns} columns, and {work}: use one that gives it a multiple of that"
    if (config.split_k > 1 or config.stream_k) and not segments.width_in(32):
        yield f"finishes its tiles 32 columns at a time, and {work}: drop split_k and stream_k"


def of_gate(config: Config, demands: Demands, field: str, unit: int) -> Iterator[str]:
    """Refuses a gated product unless each half gets a multiple of `unit` columns of the config's `field`."""
    if getattr(config, field) % (unit * demands.halves):
        yield (
            f"has {field}={getattr(config, field)}, and a gated product gives half of that to each side: "
            f"use a multiple of {2 * unit}"
        )
