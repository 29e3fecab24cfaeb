"""Names every problem. It imports no JAX, so the command starts its workers at once."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

SHAPES = 5  # problems in a row that are of one kind, and so share most of their kernels
PROGRAM_SHAPES = 5  # programs in a row that have one structure
ATTENTION_SHAPES = 6  # attentions in a row that share their kernels
_KINDS, _DIRECT_KINDS = 450, 40  # Of each so many kinds, the last so many are for the direct family.
_PROLOGUE_KINDS = 15  # So many before those have a prologue.
_FUSED_KINDS = 35  # So many before those take turns at these operations.
_FUSED = ("gathered", "symmetric", "gathered_sum", "symmetric", "gathered", "ragged_summed", "gathered_sum")
_SHARES = {
    "gemm": 14,
    "einsum": 3,
    "dot_general": 1,
    "gated": 3,
    "gradients": 1,
    "quantized": 9,
    "ragged_dot": 3,
    "ragged_sum": 2,
    "ragged_gradients": 1,
    "grouped_gemm": 2,
    "conv": 4,
    "conv_dgrad": 2,
    "conv_wgrad": 2,
}
_OPERATIONS = [name for turn in range(max(_SHARES.values())) for name, share in _SHARES.items() if turn < share]
# The first kinds. nvcc takes a minute for each.
COLLECTIVE = (
    "cutlass3x_sm90_tensorop_gemm_128x256x64_2x1x1_0_align8_warpspecialized_cooperative_epi_tma",
    "cutlass_tensorop_gemm_128x128_32x4_align8",
    "cutlass3x_sm90_tensorop_gemm_128x256x64_2x1x1_0_align8_stream_k_warpspecialized_cooperative_epi_tma",
)


@dataclass(frozen=True)
class Case:
    operation: str
    seed: int = 0
    kind: int = 0
    shape: int = 0
    fixed: Mapping[str, Any] = field(default_factory=dict)  # choices by name. If any is, the rest are the plainest.
    small: bool = False  # whether extents stay under about 150


def numbered(seed: int, number: int) -> Case:
    kind, shape = divmod(number, SHAPES)
    if kind < len(COLLECTIVE):
        return Case("gemm", seed, kind, shape, {"config": COLLECTIVE[kind]})
    if kind % _KINDS >= _KINDS - _DIRECT_KINDS:
        return Case("joint" if kind % 5 == 0 else "narrow_groups", seed, kind, shape)
    if kind % _KINDS >= _KINDS - _DIRECT_KINDS - _PROLOGUE_KINDS:
        return Case("prologue", seed, kind, shape)
    if kind % _KINDS >= _KINDS - _DIRECT_KINDS - _PROLOGUE_KINDS - _FUSED_KINDS:
        return Case(_FUSED[kind % len(_FUSED)], seed, kind, shape)
    return Case(_OPERATIONS[kind % len(_OPERATIONS)], seed, kind, shape)


def attention(seed: int, number: int) -> Case:
    """Returns the seed's attention case of this number. A third of the cases attend over a cache, as decoding does."""
    kind, shape = divmod(number, ATTENTION_SHAPES)
    return Case("decoding" if kind % 36 >= 24 else "attention", seed, kind, shape)


def _tiny(operation: str, config: str, m: int, n: int, k: int, **fixed: Any) -> Case:
    return Case(operation, fixed={"config": config, "extents": (m, n, k), **fixed})


_E4M3 = "float8_e4m3fn"
# For the sanitizers. Tiles overhang each edge, and rings of stages wrap. No two kernels have the same name.
TINY_PRODUCTS = {
    "cooperative": _tiny("gemm", "hopper_cooperative_128x128_c1x1_s3_m8", 260, 136, 264),
    "cooperative-residual": _tiny("gemm", "hopper_cooperative_192x64_c1x1_s2_m8", 200, 136, 136, epilogue="residual"),
    "cooperative-unaligned": _tiny("gemm", "hopper_cooperative_64x64_c1x1_s2_m8", 130, 67, 135, epilogue="vectors"),
    "cooperative-gated": _tiny("gated", "hopper_cooperative_64x128_c1x1_s2_m8", 130, 72, 136, split="interleaved"),
    "pingpong": _tiny("gemm", "hopper_pingpong_64x64_c1x1_s3_m8", 200, 136, 200, epilogue="outputs"),
    "pingpong-reductions": _tiny("gemm", "hopper_pingpong_64x32_c1x1_s2_m8", 130, 72, 136, epilogue="reductions"),
    "segments": _tiny("gemm", "hopper_cooperative_128x192_c1x1_s2_m8", 130, 320, 136, epilogue="heads", head=64),
    "states": _tiny("gemm", "hopper_cooperative_128x96_c1x1_s2_m8", 130, 296, 136, epilogue="states"),
    "summed": Case("summed", fixed={"extents": (260, 136, 200)}),
    "swapped": _tiny("gemm", "hopper_swapped_128x32_c1x1_s2_m8", 40, 264, 104, dtype="float32"),
    "swapped-complex": _tiny("gemm", "hopper_swapped_128x16_c1x1_s2_m8", 40, 136, 56, dtype="complex64"),
    "multicast": _tiny("gemm", "hopper_cooperative_64x32_c2x2_s2_m8", 260, 72, 200),
    "cluster_k": _tiny("gemm", "hopper_cooperative_128x64_c1x1_k3_m8", 130, 72, 456),
    "split_k": _tiny("gemm", "hopper_cooperative_128x32_c1x1_split3_s2_m8", 130, 40, 456, epilogue="bias"),
    "stream_k": _tiny("gemm", "hopper_cooperative_64x96_c1x1_stream_s3_m8", 130, 104, 584),
    "decoding": _tiny("quantized", "hopper_swapped_128x48_c1x1_s2_m8", 50, 288, 288, format="uint4 with zeros"),
    "crews": _tiny("quantized", "hopper_swapped_64x16_c1x1_k2_crews4_s4_m8", 11, 96, 1056, format="int4"),
    "promoted": _tiny("quantized", "hopper_cooperative_128x64_c1x1_s2_m8", 130, 160, 416, format="fp8 blocks"),
    "ragged-rows": _tiny("ragged_dot", "hopper_pingpong_64x64_c2x1_s2_m8", 200, 72, 136),
    "ragged-sums": _tiny("ragged_sum", "hopper_cooperative_64x64_c1x1_s2_m8", 72, 40, 330),
    "ragged-summed": _tiny("ragged_summed", "hopper_cooperative_64x128_c1x1_s2_m8", 200, 136, 72),
    "gathered-rows": _tiny("gathered", "hopper_pingpong_128x64_c1x1_s2_m8", 400, 72, 200, epilogue="vectors"),
    "gathered-sums": _tiny("gathered_sum", "hopper_cooperative_128x64_c2x1_s2_m8", 264, 72, 330, order=-1),
    "symmetric": _tiny("symmetric", "hopper_cooperative_128x128_c1x1_s2_m8", 0, 264, 200, epilogue="residual"),
    "grouped": _tiny("grouped_gemm", "hopper_cooperative_64x64_c1x1_s2_m8", 70, 72, 136),
    "im2col": _tiny("conv", "hopper_cooperative_64x64_c1x1_s3_m8", 200, 72, 648),
    "im2col-dgrad": _tiny("conv_dgrad", "hopper_pingpong_64x64_c1x1_s2_m8", 100, 72, 576, stride=2),
    "im2col-wgrad": _tiny("conv_wgrad", "hopper_cooperative_128x64_c1x1_s2_m8", 200, 40, 576),
    "prologue": _tiny("prologue", "hopper_pingpong_128x64_c1x1_s2_m8", 260, 72, 200),
    "prologue-wgrad": _tiny("prologue", "hopper_cooperative_64x64_c1x1_s2_m8", 72, 72, 331, direction="conv_wgrad"),
    "gather": _tiny("conv", "hopper_cooperative_128x32_c1x1_s2_m8", 400, 40, 144),
    "multistage": _tiny("gemm", "warp_multistage_64x64_w32x32_s3_m8", 70, 72, 264, epilogue="residual"),
    "multistage-unaligned": _tiny("gemm", "warp_multistage_32x64_w16x32_s3_m8", 33, 67, 199, trans_a=True),
    "skewed-gated": _tiny("gated", "warp_multistage_16x128_w16x64_s3_m8", 19, 67, 200, split="halves"),
    "skewed-ragged": _tiny("ragged_dot", "warp_multistage_16x64_w16x32_s2_m8", 60, 67, 136),
    "skewed-stream_k": _tiny("gemm", "warp_multistage_64x32_w16x32_stream_s4_m8", 70, 35, 584),
    "multistage-stream_k": _tiny("gemm", "warp_multistage_32x32_w16x32_stream_s3_m8", 70, 40, 584),
    "multistage-complex": _tiny("gemm", "warp_multistage_32x32_w16x32_s3_m8", 33, 35, 41, dtype="complex128"),
    "multistage-promoted": _tiny("gemm", "warp_multistage_32x64_w16x32_s3_m8", 33, 80, 528, dtype=_E4M3, trans_b=True),
    "multistage-decoding": _tiny("quantized", "warp_multistage_16x64_w16x32_s3_m8", 19, 96, 288, format="nvfp4"),
    "multistage-ragged-rows": _tiny("ragged_dot", "warp_multistage_32x64_w16x32_s3_m8", 100, 72, 264),
    "multistage-ragged-sums": _tiny("ragged_sum", "warp_multistage_32x64_w16x32_s3_m8", 40, 72, 330),
    "multistage-grouped": _tiny("grouped_gemm", "warp_multistage_32x64_w16x32_s3_m8", 40, 72, 264),
    "multistage-conv": _tiny("conv", "warp_multistage_64x64_w32x32_s3_m8", 100, 40, 216),
    "multistage-segments": _tiny("gemm", "warp_multistage_32x128_w16x64_s3_m8", 40, 160, 136, epilogue="heads"),
    "multistage-states": _tiny("gemm", "warp_multistage_64x128_w32x32_s3_m8", 70, 264, 136, epilogue="states"),
    "sliding": Case("narrow_groups", fixed={"epilogue": "reductions"}),
    "sliding-wgrad": Case("narrow_groups", fixed={"direction": "conv_wgrad", "window": (5, 5), "stride": 2}),
    "mma": Case(
        "narrow_groups", fixed={"schedule": "mma", "direction": "conv_dgrad", "stride": 2, "epilogue": "residual"}
    ),
    "mma-wgrad": Case("narrow_groups", fixed={"schedule": "mma", "direction": "conv_wgrad"}),
    "joint": Case("joint", fixed={"taps": 4}),
    "gemv": _tiny("gemm", "warp_gemv_4x64_m8", 3, 72, 1032, trans_b=True),
    "gemv-split_k": _tiny("gemm", "warp_gemv_2x32_split3_m8", 2, 67, 1031),
    "collective-sm90": _tiny("gemm", COLLECTIVE[0], 136, 264, 328),
    "collective-sm80": _tiny("gemm", COLLECTIVE[1], 136, 136, 200),
}


def _attention(widths: tuple[int, int], *extents: int, as_if_large: bool = False, **fixed: Any) -> Case:
    """The extents are the batch, the key heads, the groups, the queries and the keys."""
    return Case("attention", fixed={"widths": widths, "extents": extents, "as_if_large": as_if_large, **fixed})


def _decoding(widths: tuple[int, int], *extents: int, **fixed: Any) -> Case:
    return Case("decoding", fixed={"widths": widths, "extents": extents, **fixed})


# Each has its own width, which is in its kernels' names.
TINY_ATTENTION = {
    "attention": _attention((64, 64), 1, 1, 2, 130, 300, sinks=True),
    "attention-causal": _attention((128, 128), 1, 1, 2, 260, 260, mask="causal", as_if_large=True),
    "attention-arrays": _attention((40, 24), 2, 1, 2, 133, 139, mask="array", score="bias", dtype="float16"),
    "attention-wide": _attention((256, 200), 2, 1, 1, 133, 135, mask="lengths", score="slopes"),
    "attention-cache": _decoding((72, 136), 2, 2, 5, 2, 139, mask="lengths", score="bias"),
    "attention-splits": _decoding((128, 128), 2, 1, 3, 3, 1301, mask="array", sinks=True, dtype="float16"),
    "attention-merged": _decoding((104, 104), 1, 1, 2, 1, 16411, mask="lengths"),
}
TINY_CHAINS = {
    "chain": Case("chain", fixed={"rows": 11, "values": None}),
    "chain-uint4": Case("chain", fixed={"rows": 1, "values": "uint4"}),
}
TINY = TINY_PRODUCTS | TINY_ATTENTION | TINY_CHAINS
