"""Makes quantized arrays, and lets operations take them."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jax_cutlass.api import arguments
from jax_cutlass.api.quantization.cast import cast
from jax_cutlass.api.quantization.quantized import (
    PreparedArray,
    Quantized,
    QuantizedArray,
    checked_block,
    is_prepared_transposed,
)
from jax_cutlass.api.quantization.weight_axes import Axes, Model, Shape
from jax_cutlass.plan.maths import FLOAT8
from jax_cutlass.plan.quantization import BITS
from jax_cutlass.primitives.region import region
from jax_cutlass.runtime import flax_internals
from jax_cutlass.variants.quantized.blocks import extents_of, table_shape
from jax_cutlass.variants.quantized.dequantize import repeat_blocks

P = ParamSpec("P")
T = TypeVar("T")
Operand = ArrayLike | Quantized
_SCALES = ("float32", "bfloat16", "float16", "float8_e8m0fnu", "float8_e4m3fn")


def quantize(
    x: ArrayLike, dtype: DTypeLike, *, block: Sequence[int], scale_dtype: DTypeLike | None = None
) -> QuantizedArray:
    """Scales each block of `x` to the range of `dtype`, and rounds to nearest. No gradient flows back.

    >>> q = quantize(jnp.ones((256, 8), jnp.bfloat16), jnp.int4, block=(128, 1))
    >>> q.values.dtype, q.scales.shape
    (dtype(int4), (2, 8))

    Args:
      x: Floats. A block that holds a NaN or an infinity dequantizes to NaN.
      dtype: int8, int4, float8_e4m3fn, float8_e5m2 or float4_e2m1fn; or uint8 or uint4, which get zero points. A scale
        of int4 is negative where that brings the block's largest entry nearer to -8, so all sixteen levels are used.
      block: As for `QuantizedArray`. For a weight `[k, n]`, `(-1, 1)` is per column and `(128, 1)` is groups of 128.
      scale_dtype: float32, bfloat16, float16, float8_e8m0fnu, or float8_e4m3fn, which comes with a `tensor_scale` for
        each matrix. By default float32, but 16 bits where kernels decode with them: for 4 bits, and for blocks of 8-bit
        integers. float4_e2m1fn in blocks of 32 gets MXFP4's float8_e8m0fnu, and of 16 NVFP4's float8_e4m3fn.
    """
    array = arguments.array("x", x)
    block = checked_block(block, array.shape)
    return _quantize(array, block, *_dtypes(array.dtype, dtype, block, scale_dtype), stacked=array.ndim - 2)


def _quantize_weight(
    weight: ArrayLike, axes: Axes, dtype: DTypeLike, pair: Sequence[int], scale_dtype: DTypeLike | None
) -> QuantizedArray:
    """Quantizes a weight in blocks of terms and columns, which lie along these axes."""
    array = jnp.asarray(weight)
    matrix = [math.prod(array.shape[axis] for axis in role) for role in (axes.terms, axes.columns or [-1])]
    pair = checked_block(pair, matrix)
    values, scales = _dtypes(array.dtype, dtype, pair, scale_dtype)
    if scales == jnp.float8_e4m3fn and not axes.stack_leads:  # A tensor scale has only leading axes.
        scales = jnp.dtype(jnp.float16 if array.dtype == jnp.float16 else jnp.bfloat16)
    return _quantize(array, axes.block(pair, array.shape), values, scales, stacked=min(array.ndim - 2, *axes.terms))


def _quantize(x: jax.Array, block: Shape, dtype: np.dtype, scale_dtype: np.dtype, stacked: int) -> QuantizedArray:
    """Quantizes an array whose first `stacked` axes index matrices. Each has its own tensor scale, if blocks allow."""
    shared = (axis for axis, size in enumerate(extents_of(block, x.shape)) if size > 1)
    *arrays, factor = _on_shards(lax.stop_gradient(x), dtype, block, scale_dtype, max(0, min([stacked, *shared])))
    return QuantizedArray(*arrays, block=block, dtype=x.dtype, tensor_scale=factor)


def _dtypes(source: np.dtype, dtype: DTypeLike, block: Shape, scales: DTypeLike | None) -> tuple[np.dtype, np.dtype]:
    """Returns the dtypes of the values and of the scales, once they and that of the source are checked."""
    if not jnp.issubdtype(source, jnp.floating) or source.itemsize < 2:
        raise TypeError(f"x has dtype {source}, and must hold floats of 16 bits or more")
    if (dtype := arguments.dtype("dtype", dtype)).name not in BITS:
        raise TypeError(f"dtype={dtype} is not allowed: use one of {', '.join(BITS)}")
    scales = arguments.dtype("scale_dtype", _default_scales(source, dtype, block) if scales is None else scales)
    if scales.name not in _SCALES:
        raise TypeError(f"scale_dtype={scales} is not allowed: use one of {', '.join(_SCALES)}")
    return dtype, scales


def through_fp8(array: jax.Array, block: tuple[int, ...]) -> jax.Array:
    """Quantizes to float8_e4m3fn and dequantizes again, so that a product of the result runs on the values."""
    return quantize(array, jnp.float8_e4m3fn, block=block).dequantize()


def _default_scales(source: np.dtype, dtype: np.dtype, block: Sequence[int]) -> Any:
    """Returns the dtype of the scale factors when `quantize` is given none."""
    sizes = [size for size in block if size != 1]
    if dtype == jnp.float4_e2m1fn and sizes in ([16], [32]):
        return jnp.float8_e4m3fn if sizes == [16] else jnp.float8_e8m0fnu
    if BITS[dtype.name] == 4 or (jnp.issubdtype(dtype, jnp.integer) and max(block, default=1) > 1):
        return jnp.float16 if source == jnp.float16 else jnp.bfloat16
    return jnp.float32


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _on_shards(x: jax.Array, *options: Any) -> tuple[Any, ...]:
    """Quantizes `x`. Under Explicit axes the values keep its sharding, as does each axis of the scales that can."""
    function, sharding = lambda x: _quantized(x, *options), jax.typeof(x).sharding
    if not any(sharding.spec):
        return function(x)

    def spec_of(array: Any) -> PartitionSpec:
        parts = (extent // own for extent, own in zip(x.shape, sharding.shard_shape(x.shape)))
        return PartitionSpec(*(None if a % b else axes for a, b, axes in zip(array.shape, parts, sharding.spec)))

    specs = jax.tree.map(spec_of, jax.eval_shape(function, jax.ShapeDtypeStruct(x.shape, x.dtype)))
    with jax.sharding.use_abstract_mesh(sharding.mesh):
        return jax.sharding.auto_axes(function, out_sharding=specs)(x)


def _quantized(
    x: jax.Array, dtype: np.dtype, block: tuple[int, ...], scale_dtype: np.dtype, stacked: int
) -> tuple[Any, ...]:
    """Returns the values, the scales, any zero points, and any tensor scale, which has the first `stacked` axes."""
    extents, wide, most = extents_of(block, x.shape), x.astype(jnp.float32), float(jnp.finfo(x.dtype).max)
    top = float((jnp.iinfo if jnp.issubdtype(dtype, jnp.integer) else jnp.finfo)(dtype).max)
    negated = None
    if shifts := jnp.issubdtype(dtype, jnp.unsignedinteger):
        below = _block_maxima(-wide, extents)
        wanted = below / top + _block_maxima(wide, extents) / top
    elif dtype == jnp.int4:
        wanted, negated = _int4_scales(wide, extents, most, may_negate=scale_dtype != jnp.float8_e8m0fnu)
    else:
        wanted = _block_maxima(abs(wide), extents) / top
    factor: Any = None
    if scale_dtype == jnp.float8_e4m3fn:
        factor = _nonzero(jnp.where(jnp.isfinite(wanted), wanted, 0).max(range(stacked, x.ndim)) / 448)
    outer = 1.0 if factor is None else jnp.expand_dims(factor, range(factor.ndim, x.ndim))
    scales = _rounded_scales(wanted / outer, scale_dtype, limit=None if shifts or factor is not None else most / top)
    if negated is not None:
        scales = (jnp.where(negated, -1, 1) * scales.astype(jnp.float32)).astype(scale_dtype)
    step = scales.astype(jnp.float32) * outer
    wide /= repeat_blocks(step, extents, x.shape)
    if not shifts:
        return cast(wide, dtype), scales, None, factor
    zero_points = cast(below / step, dtype)
    reach = repeat_blocks(jnp.floor(most / step), extents, x.shape)  # Beyond this, a dequantized value overflows.
    values = jnp.clip(jnp.rint(wide), -reach, reach) + repeat_blocks(zero_points.astype(jnp.float32), extents, x.shape)
    return cast(values, dtype), scales, zero_points, factor


def _int4_scales(x: jax.Array, extents: Sequence[int], most: float, may_negate: bool) -> tuple[jax.Array, jax.Array]:
    """Returns the least magnitude of a scale that brings each block into [-8, 7], and whether that scale is negative.

    A block near `most`, the largest finite number, stays within [-7, 7], since 8 times its scale could overflow.
    """
    above, below = _block_maxima(x, extents), _block_maxima(-x, extents)
    negated = (above > below) & may_negate
    to_seven, to_eight = jnp.where(negated, below, above), jnp.where(negated, above, below)
    return jnp.maximum(to_seven / 7, to_eight / jnp.where(to_eight > most / 2, 7, 8)), negated


def _block_maxima(x: jax.Array, extents: Sequence[int]) -> jax.Array:
    """Returns the maximum of each block, or 0 if that is larger.

    A block with a NaN or an infinity gets infinity, since not every back end's reduction passes a NaN on.
    """
    x = jnp.where(jnp.isfinite(x), x, jnp.inf)
    for axis, (size, count) in enumerate(zip(extents, table_shape(extents, x.shape))):
        if count > 1 and size > 1:
            padding = [(0, (count * size - x.shape[axis]) * (each == axis)) for each in range(x.ndim)]
            x = jnp.pad(x, padding) if any(after for _, after in padding) else x
            x = x.reshape(*x.shape[:axis], count, size, *x.shape[axis + 1 :]).max(axis + 1)
        elif count == 1:
            x = x.max(axis, keepdims=True, initial=0)
    return jnp.maximum(x, 0)


def _nonzero(scales: jax.Array) -> jax.Array:
    """Replaces by 1 each scale that is 0, as that of a block of zeros is, or subnormal."""
    return jnp.where(scales < jnp.finfo(jnp.float32).tiny, 1, scales)


def _rounded_scales(wanted: jax.Array, dtype: np.dtype, limit: float | None) -> jax.Array:
    """Rounds the scales up to `dtype`, so that no value is clipped.

    No scale goes beyond `limit`, past which the largest value would overflow when dequantized.
    """

    def rounded(scales: jax.Array, up: bool) -> jax.Array:
        if dtype != jnp.float8_e8m0fnu:
            return cast(scales, dtype, rounding="up" if up else "down").astype(jnp.float32)
        bits = lax.bitcast_convert_type(scales, jnp.int32)
        return lax.bitcast_convert_type((bits + up * 0x7FFFFF) & 0x7F800000, jnp.float32)

    scales = rounded(_nonzero(wanted), up=True)
    if limit is not None:
        scales = jnp.minimum(scales, rounded(jnp.float32(min(limit, 2.0**127) * (1 - 2.0**-22)), up=False))
    return jnp.where(jnp.isfinite(wanted), scales, jnp.nan).astype(dtype)


class Outcome(NamedTuple):
    """What `quantize_weights` did with one array of floats."""

    path: str
    shape: tuple[int, ...]
    block: tuple[int, ...] | None  # This is None if the array was left as it is.
    reason: str | None = None  # This says why it was left.

    def __str__(self) -> str:
        if self.block is None:
            return f"left {self.path} {list(self.shape)}, since {self.reason}"
        return f"took {self.path} {list(self.shape)}, in blocks of {self.block}"


def quantize_weights(
    model: T,
    dtype: DTypeLike,
    *,
    block: Sequence[int],
    scale_dtype: DTypeLike | None = None,
    where: Callable[[str, jax.Array], bool] | None = None,
    report: Callable[[Outcome], Any] | None = None,
) -> T:
    """Returns a copy of the model with a `QuantizedArray` for each weight. Layers take it, and so does `fuse`.

    >>> params = {"up": {"kernel": jnp.ones((64, 8)), "bias": jnp.ones(8)}}
    >>> quantize_weights(params, jnp.int4, block=(32, 1), report=print)["up"]["kernel"]
    left up/bias [8], since it is no matrix
    took up/kernel [64, 8], in blocks of (32, 1)
    QuantizedArray(int4[64, 8], block=(32, 1), dtype=float32)

    Args:
      model: An NNX or Equinox module, Linen's variables, or any other pytree.
      dtype, scale_dtype: As for `quantize`.
      block: How many terms and columns share a scale, on whichever axes a weight has those. A block `(1, n)`, one of
        another length, and that of an array which only `where` picks, describe the last axes as they lie.
      where: Picks the weights among the arrays of floats, given a path such as "blocks/0/up/kernel" and the array.
        By default those are the weights of dense layers, of attention's projections and of experts, stacked or not.
      report: Gets each array's `path`, `shape`, and its `block` or the `reason` why it was left, which print as a line.
    """
    picks = where if where is None else arguments.function("where", where, "path", "array")
    tell = report if report is None else arguments.function("report", report, "outcome")
    nodes, outcomes = dict[str, Any](), list[Outcome]()
    has_two = isinstance(block, tuple | list) and len(block) == 2
    is_along_last = has_two and block[0] == 1 and block[1] != 1

    def visit(keys: Any, node: Any) -> bool:
        nodes[jax.tree_util.keystr(keys, simple=True, separator="/")] = node
        return is_quantized(node)

    def converted(path: str, leaf: Any) -> Any:
        if not _holds_floats(leaf):
            return leaf
        axes = known.axes(path)
        if isinstance(axes, Axes) and is_along_last and leaf.ndim - 1 not in (*axes.terms, *axes.columns):
            axes = "its last axis may index layers, which a block must not span"
        if not (picks(path, leaf) if picks else isinstance(axes, Axes)):
            outcomes.append(Outcome(path, leaf.shape, None, "where= does not pick it" if picks else str(axes)))
            return leaf
        if has_two and not is_along_last and isinstance(axes, Axes):
            result = _quantize_weight(leaf, axes, dtype, block, scale_dtype)
            if axes.stack_trails and not picks and is_prepared_transposed(result):
                outcomes.append(
                    Outcome(path, leaf.shape, None, "its last axis may index layers, and `prepare` would move it")
                )
                return leaf
        else:
            padded = (*[1] * (leaf.ndim - len(block)), *block) if isinstance(block, tuple | list) else block
            result = quantize(leaf, dtype, block=padded, scale_dtype=scale_dtype)
        outcomes.append(Outcome(path, leaf.shape, result.block))
        return result

    keyed, structure = jax.tree.flatten_with_path(model, is_leaf=visit, is_leaf_takes_path=True)
    leaves = [(jax.tree_util.keystr(keys, simple=True, separator="/").removesuffix("/value"), x) for keys, x in keyed]
    known = Model(nodes, {path: x.shape for path, x in leaves if _holds_floats(x) or is_quantized(x)})
    result = jax.tree.unflatten(structure, [converted(*each) for each in leaves])
    if tell:
        for outcome in outcomes:
            tell(outcome)
    if all(outcome.block is None for outcome in outcomes):
        paths = arguments.shortened([outcome.path for outcome in outcomes])
        raise ValueError(
            f"where={where} picks none of the model's arrays of floats, which are {paths}: "
            "pass a function of (path, array) that is true for its weights"
        )
    return result


def _holds_floats(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray) and jnp.issubdtype(leaf.dtype, jnp.floating)


def prepare(q: T) -> T:
    """Reorders a weight `[..., k, n]` once, into the form that its kernels read.

    >>> prepare(quantize(jnp.ones((256, 8), jnp.bfloat16), jnp.int8, block=(-1, 1)))
    PreparedArray(int8[256, 8], block=(-1, 1), dtype=bfloat16)

    Args:
      q: A `QuantizedArray`, or a pytree such as a model, in which each of those is prepared. For a weight `[n, k]`
        pass `q.mT`.
    """
    if not any(map(is_quantized, jax.tree.leaves(q, is_leaf=is_quantized))):
        raise TypeError(f"q={arguments.shortened(q)} is not allowed: use a QuantizedArray, or a pytree that holds some")
    flax_internals.admit_parameters(PreparedArray)

    def prepared(leaf: Any) -> Any:
        if isinstance(leaf, QuantizedArray) and leaf.ndim < 2:
            raise ValueError(f"q has shape {leaf.shape}, and must be a weight [..., k, n]")
        return PreparedArray(leaf) if isinstance(leaf, QuantizedArray) else leaf

    return jax.tree.map(prepared, q, is_leaf=is_quantized)


def is_quantized(value: Any) -> bool:
    return isinstance(value, Quantized)


def takes_quantized(operation: Callable[P, T]) -> Callable[P, T]:
    """Wraps an operation so that its quantized arguments are dequantized in its region, where lowering sees both."""

    def opened(value: Any) -> Any:
        if _holds_quantized(value) and not is_quantized(value):
            return tuple(map(opened, value))
        return value.dequantize() if is_quantized(value) else value

    @functools.wraps(operation)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        if not any(map(_holds_quantized, (*args, *kwargs.values()))):
            return operation(*args, **kwargs)
        for each in args[:2]:
            if isinstance(each, jax.Array | np.ndarray) and each.dtype.name in FLOAT8:
                raise TypeError(
                    f"an operand is a plain array of {each.dtype}, beside a quantized one: pass "
                    f"QuantizedArray(x, 1.0, block={(-1,) * each.ndim}), or with its scales"
                )
        call: Callable[..., T] = operation
        return region(lambda: call(*map(opened, args), **{name: opened(x) for name, x in kwargs.items()}), [])

    return wrapped


def _holds_quantized(value: Any) -> bool:
    return is_quantized(value) or (isinstance(value, tuple | list) and any(map(is_quantized, value)))
