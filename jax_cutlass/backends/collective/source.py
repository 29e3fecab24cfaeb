"""Generates the whole source of a collective kernel's library. It holds no extents, so shapes share libraries."""

import functools
import re

from jax_cutlass.backends import headers
from jax_cutlass.backends.collective import names
from jax_cutlass.backends.collective.limits import tile_blocks
from jax_cutlass.backends.collective.planning import alignment, transposes
from jax_cutlass.backends.collective.resources import Operands
from jax_cutlass.backends.instance import declared
from jax_cutlass.backends.kernel import Kernel
from jax_cutlass.epilogue.codegen import generate
from jax_cutlass.plan.config import Config
from jax_cutlass.runtime.compiler import Source

# CUTLASS's type for each dtype, and its profiler's name.
_ELEMENTS = {
    "bfloat16": ("cutlass::bfloat16_t", "bf16"),
    "float16": ("cutlass::half_t", "f16"),
    "float32": ("float", "f32"),
    "float8_e4m3fn": ("cutlass::float_e4m3_t", "e4m3"),
    "float8_e5m2": ("cutlass::float_e5m2_t", "e5m2"),
    "float4_e2m1fn": ("cutlass::float_e2m1_t", "e2m1"),
    "void": ("void", "void"),
}
# The key is the size of a block.
_SCALED = {16: ("cutlass::nv_float4_t", "ue4m3x"), 32: ("cutlass::mx_float8_t", "ue8m0x")}
_VARIES = {(False, False): "kNot", (False, True): "kByColumn", (True, False): "kByRow", (True, True): "kByBoth"}
_LAYOUTS = {"t": "cutlass::layout::RowMajor", "n": "cutlass::layout::ColumnMajor"}
_HEADERS = {"sm80": "threadblock", "sm90": "builder", "sm100": "blackwell", "sm120": "blackwell"}
_OWN_INCLUDE = re.compile(r'^#include "((?:epilogue|backends)/.*)"\n|^#pragma once\n', re.MULTILINE)


def emit(kernel: Kernel) -> Source:
    config, problem = kernel.config, kernel.problem
    kinds, flipped = Operands.of(problem.math, problem.demands), transposes(config, problem)
    first = int(kernel.layout.swapped != flipped)  # This operand is CUTLASS's A.
    k_majors = (problem.k_major_a, problem.k_major_b)[:: -1 if flipped else 1]
    layouts = "nt"[k_majors[0]] + "tn"[k_majors[1]] + "tn"[flipped]
    inputs, matrix = [], 0
    for index, buffer in enumerate(kernel.inputs, 2):
        by_row, by_column = (role in buffer.placement.roles for role in ("nm" if flipped else "mn"))
        inputs.append(f"Input<Varies::{_VARIES[by_row, by_column]}, {_ELEMENTS[buffer.dtype][0]}, {index}>")
        matrix = index if by_row and by_column else matrix
    result, source = kernel.outputs[0], kernel.inputs[matrix - 2] if matrix else None
    a, b = (_element(kinds.dtypes[side], kinds.block) for side in (first, 1 - first))
    c, d = _ELEMENTS[source.dtype if source else "void"], _ELEMENTS[result.dtype]
    fast = problem.math.unit == "fp8" and not problem.math.promotes and config.collective in ("sm80", "sm90")
    name = names.name_of(config, f"{a[1]}_{b[1]}_f32_{c[1]}_{d[1]}", layouts, bool(kinds.block), fast)
    constants = {
        **{"TileM": config.tile_m, "TileN": config.tile_n, "TileK": config.tile_k or 0},
        **({"WarpM": config.warp_m, "WarpN": config.warp_n} if config.warp_m and config.warp_n else {}),
        **{"ClusterM": config.cluster_m, "ClusterN": config.cluster_n, "TileBlocks": tile_blocks(config)},
        "Stages": config.stages or 0,
        "StreamK": config.stream_k,
        "Alignment": config.alignment or 1,
        "AlignmentC": alignment(config, (source or result).placement.item_size),
        "AlignmentD": alignment(config, result.placement.item_size),
        "Visits": (config.collective, config.epilogue_schedule) != ("sm90", "nosmem"),
        "MaxSharedBytes": kernel.gpu.architecture.shared_bytes,
        "Operands": len(kernel.operand_placements),
        **{"A": first, "C": matrix, "Scales": 2 + len(kernel.inputs) if kernel.scale_factors else 0},
    }
    aliases = {
        **{f"Element{letter}": each[0] for letter, each in zip("ABCD", (a, b, c, d))},
        **{f"Layout{letter}": _LAYOUTS[each] for letter, each in zip("ABD", layouts)},
        "OpClass": f"cutlass::arch::OpClass{'BlockScaled' * bool(kinds.block)}TensorOp",
        **_tags(config, kinds, fast),
        "Inputs": f"jc::collective::Inputs<{', '.join(inputs)}>",
        "Function": "::Function",
    }
    members = [f"using {alias} = {x};" for alias, x in aliases.items()] + [f'static constexpr auto kName = "{name}";']
    lines = [
        _inlined(_HEADERS[str(config.collective)]),
        generate(kernel.graph).text,
        "\nusing namespace jc::collective;\n",
        *declared("C", constants, members),
        f"struct {name} : Kernel<C> {{}};",
        f"using Exported = Handler<C, Gemm<C, {name}>>;",
        "JC_EXPORT(Exported)\n",
    ]
    if config.collective == "sm120" and kinds.block:
        lines.insert(-1, f'static_assert(kAlignsScales<{name}>, "the scales are misaligned in shared memory");')
    target = f"{kernel.gpu.capability}{'a' * (config.collective != 'sm80')}"
    flags = f"-gencode=arch=compute_{target},code=sm_{target}", "-prec-div=false", "-prec-sqrt=false"
    return Source(name, "\n".join(lines), flags, None)


def _element(dtype: str, block: int) -> tuple[str, str]:
    kind, name = _ELEMENTS[dtype]
    return (f"{_SCALED[block][0]}<{kind}>", _SCALED[block][1] + name) if block else (kind, name)


def _tags(config: Config, kinds: Operands, fast: bool) -> dict[str, str]:
    """Returns CUTLASS's tags for the architecture, and those that choose the main loop and the epilogue."""
    if config.collective == "sm80":
        arch, operator = "Sm89" if kinds.bits == 8 else "Sm80", f"OpMultiplyAdd{'FastAccum' * fast}"
        return {"Arch": f"cutlass::arch::{arch}", "Operator": f"cutlass::arch::{operator}"}
    scaled = {0: "", 16: "Nvf4", 32: "Mxf8f6f4"}[kinds.block]
    epilogue = "TmaWarpSpecialized" if config.epilogue_schedule == "tma" else "NoSmemWarpSpecialized"
    turns = next((word for word in ("Pingpong", "Cooperative") if config.schedule.endswith(word.lower())), "")
    if config.collective == "sm100":
        blocks = f"{config.schedule[0]}Sm"
        loop, epilogue = f"KernelTmaWarpSpecialized{blocks}{scaled}Sm100", epilogue + blocks
    elif config.collective == "sm120":
        loop = f"KernelTmaWarpSpecialized{turns.replace('Cooperative', '')}{scaled}Sm120"
        loop, epilogue = loop if scaled else f"KernelTmaWarpSpecialized{turns}", "collective::EpilogueScheduleAuto"
    else:
        loads = "CpAsync" if config.schedule.startswith("cpasync") else "Tma"
        loop = f"Kernel{loads}WarpSpecialized{turns}{'FP8FastAccum' * fast}"
        epilogue += turns * (turns == "Cooperative" and config.epilogue_schedule == "tma")
    return {
        "Arch": f"cutlass::arch::{str(config.collective).capitalize()}",
        "Schedule": f"cutlass::gemm::{loop}",
        "EpilogueSchedule": f"cutlass::epilogue::{epilogue}",
        "Scheduler": _scheduler(config),
    }


def _scheduler(config: Config) -> str:
    """Returns the tag of a builder's tile scheduler, where void selects CUTLASS's default."""
    if config.stream_k:
        return "cutlass::gemm::StreamKScheduler"
    return "jc::collective::Fenced" if (config.collective, config.schedule) == ("sm120", "pingpong") else "void"


@functools.cache
def _inlined(interface: str) -> str:
    """Returns the text of the package's own headers, so that the source needs only CUTLASS's and XLA's."""
    seen: set[str] = set()

    def text_of(name: str | None) -> str:
        if name is None or name in seen:
            return ""
        seen.add(name)
        return _OWN_INCLUDE.sub(lambda match: text_of(match[1]), (headers.FOLDER / name).read_text())

    return text_of(f"backends/collective/{interface}.cuh") + "\n" + text_of("epilogue/math.cuh")
