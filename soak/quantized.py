"""Problems of quantized operands. Values are whole and scales are powers of two, so every sum is exact."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_cutlass as jc
from soak.bounds import wide
from soak.draws import FLOAT8, HALVES, Draw, Problem
from soak.epilogues import FUNCTIONS, Epilogue
from soak.ragged import by_rows, group_count, group_sizes

E4M3, E5M2 = FLOAT8


class Format(NamedTuple):
    values: str
    block: tuple[int, int]
    scales: str | None = "float32"  # None for the activations' dtype
    zero_points: bool = False
    tensor_scale: float | None = None


# The left operand's, if it is quantized, and the weight's.
_FORMATS = {
    "int4": (None, Format("int4", (128, 1), None)),
    "int4 by 32": (None, Format("int4", (32, 1), None)),
    "int4 with wide scales": (None, Format("int4", (96, 1))),
    "uint4 with zeros": (None, Format("uint4", (64, 1), None, zero_points=True)),
    "int8": (None, Format("int8", (-1, 1))),
    "uint8 with zeros": (None, Format("uint8", (-1, 1), zero_points=True)),
    "mxfp4": (None, Format("float4_e2m1fn", (32, 1), "float8_e8m0fnu")),
    "nvfp4": (None, Format("float4_e2m1fn", (16, 1), E4M3, tensor_scale=0.5)),
    "fp8 weights": (None, Format(E4M3, (128, 128))),
    "fp8 tensors": (Format(E4M3, (-1, -1)), Format(E4M3, (-1, -1))),
    "fp8 rows": (Format(E5M2, (1, -1)), Format(E4M3, (-1, 1))),
    "fp8 blocks": (Format(E4M3, (1, 128)), Format(E4M3, (128, 128))),
    "fp8 lines": (Format(E4M3, (1, 128)), Format(E5M2, (128, 1))),
    "int8 pair": (Format("int8", (1, -1)), Format("int8", (-1, 1))),
}


def _quantized(draw: Draw, form: Format, dtype: str, *shape: int) -> tuple[jc.QuantizedArray, np.ndarray]:
    """With its meaning."""

    def codes(*shape: int) -> np.ndarray:
        if form.values in FLOAT8:  # whose tensor cores keep about 14 bits
            return draw.array(*shape, dtype=form.values, most=4)
        return draw.rng.integers(0, 2 ** jax.dtypes.itemsize_bits(form.values), shape, np.uint8).view(form.values)

    block = (*[1] * (len(shape) - 2), *form.block)
    places = [np.arange(extent) // (extent if size == -1 else size) for size, extent in zip(block, shape)]
    counts, spread = [int(x[-1]) + 1 for x in places], np.ix_(*places)
    values, zeros = codes(*shape), codes(*counts) if form.zero_points else None
    scales = 2.0 ** draw.rng.integers(-5, -2, counts)
    meaning = (wide(values) - (0 if zeros is None else wide(zeros)[spread])) * scales[spread] * (form.tensor_scale or 1)
    factor = None if form.tensor_scale is None else np.float32(form.tensor_scale)
    stored = scales.astype(np.float32).astype(form.scales or dtype)
    return jc.QuantizedArray(values, stored, zeros, block=block, dtype=dtype, tensor_scale=factor), meaning


def quantized(draw: Draw) -> Problem:
    left, right = _FORMATS[draw.choose("format", *_FORMATS)]
    draw.numbers(*([left.values] if left else HALVES))
    draw.precision = draw.chosen["precision"] = None
    dtype, draw.whole = "bfloat16" if left else draw.dtype, True
    draw.result = draw.choose("result", dtype, "float32")
    use = draw.choose("use", *["gemm"] * 4, "gated", "ragged", "gemm" if left else "gradient")
    form = draw.choose("form", "portable", "prepared", "prepared", "portable" if use == "ragged" else "transposed")
    halves, groups = 1 + (use == "gated"), [group_count(draw)] * (use == "ragged")
    draw.configure("ragged" if groups else "gemm", halves == 2, dequant=not left)
    m, n, k = draw.extents(halves, halves * max([1, *groups]), unit=16 if left else 32)
    x, exact_x = _quantized(draw, left, dtype, m, k) if left else (draw.array(m, k),) * 2
    # The gradient of the activations reads a weight whose blocks run along the result's columns.
    shape = (n, k) if use == "gradient" else (*groups, k, n)
    weights, exact = zip(*(_quantized(draw, right, dtype, *shape) for _ in range(halves)))
    exact, flips = [w.T if use == "gradient" else w for w in exact], (use == "gradient") != (form == "transposed")
    if form != "portable":
        weights = (
            jax.jit(jc.prepare)(weights) if form == "prepared" else jax.jit(lambda ws: [w.mT for w in ws])(weights)
        )
    sizes = group_sizes(draw, groups[0], m) if groups else None
    typical = k**0.5 * float(abs(wide(exact_x)).mean() * abs(exact[0]).mean()) + 2**-8
    draw.dtype = dtype  # as the epilogue sees it
    epilogue = Epilogue(
        draw, ["gated"] if halves == 2 else (None, None, *FUNCTIONS, *["bias"] * (not groups)), (m, n), typical
    )

    def function(x: Any, weights: Any, sizes: Any, *arrays: Any, **kernel: Any) -> Any:
        w, options = tuple(weights) if halves == 2 else weights[0], epilogue.keywords(arrays) | kernel
        options["preferred_element_type"] = jnp.dtype(draw.result)
        return jc.ragged_dot(x, w, sizes, **options) if groups else jc.gemm(x, w, trans_b=flips, **options)

    multiply = np.matmul if sizes is None else functools.partial(by_rows, sizes)
    reference = epilogue.reference(lambda: [draw.product(multiply, exact_x, w, k) for w in exact])
    return Problem(function, [x, weights, sizes, *epilogue.arrays], reference)
