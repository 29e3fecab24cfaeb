"""Convolutions with channels last, and their two gradients."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jax_cutlass.api import arguments, conv_geometry
from jax_cutlass.api.arguments import Activation, Implementation
from jax_cutlass.api.conv_geometry import Geometry, Padding, Shape, Steps
from jax_cutlass.api.epilogue_arguments import Terms, function_of, scale
from jax_cutlass.api.quantization.quantize import takes_quantized
from jax_cutlass.api.results import Preference
from jax_cutlass.lowering.meshes.shards import axes_of
from jax_cutlass.plan.config import Config
from jax_cutlass.plan.layout import Labels
from jax_cutlass.primitives.product import Product
from jax_cutlass.variants.conv.implicit_gemm import MAX_AXES
from jax_cutlass.variants.conv.variant import Conv
from jax_cutlass.variants.conv.windows import FILTER, IMAGE, RESULT

_IMAGE_FORM, _FILTER_FORM = "[batch, *space, channels]", "[*window, channels, features]"


@takes_quantized
def conv(
    x: ArrayLike,
    w: ArrayLike,
    c: ArrayLike | None = None,
    *,
    strides: Steps = 1,
    padding: Padding = "SAME",
    dilation: Steps = 1,
    groups: int = 1,
    alpha: ArrayLike = 1,
    beta: ArrayLike = 1,
    bias: ArrayLike | None = None,
    activation: Activation | None = None,
    epilogue: Callable[..., Any] | None = None,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | Sequence[DTypeLike | None] | None = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
    config: Config | str | None = None,
    implementation: Implementation = "auto",
) -> Any:
    """Computes `epilogue(activation(alpha * convolution(x, w) + beta * c + bias))` in one kernel.

    As in `jax.lax` and Flax, the filter is not reversed.

    >>> x, w = jnp.ones((2, 8, 8, 4), jnp.bfloat16), jnp.ones((3, 3, 4, 16), jnp.bfloat16)
    >>> conv(x, w, strides=2, bias=-20, activation="relu")[0, :, -1, 0]
    Array([4, 4, 4, 0], dtype=bfloat16)

    Args:
      x: The input, `[batch, *space, channels]`, with 1 to 3 spatial axes.
      w: The filter, `[*window, channels // groups, features]`.
      strides, dilation: Of the window: one for all axes, or one for each.
      padding: "SAME", "SAME_LOWER", "VALID", a count for both ends of all axes, or for each axis a count or a
        `(before, after)` pair. A negative count cuts the input.
      groups: Each group of features sees one group of the channels.

    The other arguments, and the dtypes, are as for `gemm`.
    """
    x = _operand("x", x, _IMAGE_FORM)
    w = _operand("w", w, _FILTER_FORM, x.ndim)
    geometry = conv_geometry.geometry(x.shape, w.shape, strides, padding, dilation, conv_geometry.group_count(groups))
    shape = geometry.shapes[RESULT]
    terms = _terms({"x": x, "w": w}, shape, c, alpha, beta, bias, activation, epilogue, preferred_element_type)
    return _convolved(terms, geometry, (IMAGE, FILTER, RESULT), precision, out_sharding, config, implementation)


def conv_dgrad(
    dy: ArrayLike,
    w: ArrayLike,
    c: ArrayLike | None = None,
    *,
    input_shape: Sequence[int],
    strides: Steps = 1,
    padding: Padding = "SAME",
    dilation: Steps = 1,
    groups: int = 1,
    alpha: ArrayLike = 1,
    beta: ArrayLike = 1,
    bias: ArrayLike | None = None,
    activation: Activation | None = None,
    epilogue: Callable[..., Any] | None = None,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | Sequence[DTypeLike | None] | None = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
    config: Config | str | None = None,
    implementation: Implementation = "auto",
) -> Any:
    """The gradient of `conv(x, w)` with respect to `x`, given that of its result, with an epilogue.

    >>> dy, w = jnp.ones((2, 4, 16), jnp.bfloat16), jnp.ones((3, 4, 16), jnp.bfloat16)
    >>> conv_dgrad(dy, w, input_shape=(8,), strides=2)[0, :4, 0]
    Array([16, 16, 32, 16], dtype=bfloat16)

    `input_shape` is that of `x`, or its spatial extents. The geometry is the forward convolution's, and the other
    arguments apply to this result as they do in `conv`.
    """
    dy = _operand("dy", dy, _IMAGE_FORM)
    w = _operand("w", w, _FILTER_FORM, dy.ndim)
    groups = conv_geometry.group_count(groups)
    shape = conv_geometry.completed(
        "input_shape", input_shape, (dy.shape[0], *[None] * (w.ndim - 2), w.shape[-2] * groups)
    )
    geometry = conv_geometry.geometry(shape, w.shape, strides, padding, dilation, groups)
    terms = _terms({"dy": dy, "w": w}, shape, c, alpha, beta, bias, activation, epilogue, preferred_element_type)
    return _convolved(terms, geometry, (RESULT, FILTER, IMAGE), precision, out_sharding, config, implementation)


def conv_wgrad(
    x: ArrayLike,
    dy: ArrayLike,
    c: ArrayLike | None = None,
    *,
    filter_shape: Sequence[int],
    strides: Steps = 1,
    padding: Padding = "SAME",
    dilation: Steps = 1,
    groups: int = 1,
    alpha: ArrayLike = 1,
    beta: ArrayLike = 1,
    bias: ArrayLike | None = None,
    activation: Activation | None = None,
    epilogue: Callable[..., Any] | None = None,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | Sequence[DTypeLike | None] | None = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
    config: Config | str | None = None,
    implementation: Implementation = "auto",
) -> Any:
    """The gradient of `conv(x, w)` with respect to `w`, given that of its result, with an epilogue.

    >>> x, dy = jnp.ones((2, 8, 4), jnp.bfloat16), jnp.ones((2, 8, 16), jnp.bfloat16)
    >>> conv_wgrad(x, dy, filter_shape=(3,))[:, 0, 0]
    Array([14, 16, 14], dtype=bfloat16)

    `filter_shape` is that of `w`, or its window's extents. The geometry is the forward convolution's, and the other
    arguments apply to this result as they do in `conv`.
    """
    x = _operand("x", x, _IMAGE_FORM)
    dy = _operand("dy", dy, _IMAGE_FORM, x.ndim)
    groups = conv_geometry.group_count(groups)
    shape = conv_geometry.completed(
        "filter_shape", filter_shape, (*[None] * (x.ndim - 2), x.shape[-1] // groups, dy.shape[-1])
    )
    geometry = conv_geometry.geometry(x.shape, shape, strides, padding, dilation, groups)
    terms = _terms({"x": x, "dy": dy}, shape, c, alpha, beta, bias, activation, epilogue, preferred_element_type)
    return _convolved(terms, geometry, (IMAGE, RESULT, FILTER), precision, out_sharding, config, implementation)


def _operand(name: str, value: Any, form: str, rank: int | None = None) -> jax.Array:
    """Returns the value as an array with an allowed count of spatial axes. `rank` is the other operand's, if known."""
    array = arguments.array(name, value)
    if not 3 <= array.ndim <= MAX_AXES + 2 or rank not in (None, array.ndim):
        axes = f"1 to {MAX_AXES}" if rank is None else rank - 2
        raise ValueError(f"{name} has shape {array.shape}, and must be {form} with {axes} spatial axes")
    return array


def _terms(
    operands: Mapping[str, jax.Array],
    shape: Shape,
    c: Any,
    alpha: Any,
    beta: Any,
    bias: Any,
    activation: Any,
    epilogue: Any,
    dtype: Any,
) -> Terms:
    """Checks the arguments of the epilogue, for a result of this shape. `operands` maps names to arrays."""
    lhs, _ = operands.values()
    alpha, beta = scale("alpha", alpha, lhs), scale("beta", beta, lhs)
    c, bias = (
        None if value is None else arguments.broadcastable(name, value, shape, "the result's shape")
        for name, value in (("c", c), ("bias", bias))
    )
    function = function_of(activation, epilogue, c, gated=False)
    return Terms(operands, alpha, beta, c, [bias], function, Preference.of(dtype))


def _convolved(
    terms: Terms,
    geometry: Geometry,
    parts: Sequence[int],
    precision: Any,
    sharding: Any,
    config: Any,
    implementation: Any,
) -> Any:
    """Computes a convolution's fprop, dgrad or wgrad with its epilogue.

    `parts` says which of the image, the filter and the forward result the two operands and the output are.
    """
    choice, operands = arguments.kernel_choice(implementation, config), terms.operands
    if "dy" in operands and operands["dy"].shape != geometry.shapes[RESULT]:
        image, filter, result = geometry.shapes
        raise ValueError(
            f"dy has shape {operands['dy'].shape}, and must have that of the forward result, which for the input "
            f"{image} and the filter {filter} is {result}"
        )
    labels = [geometry.labels[part] for part in parts]
    sharding = arguments.sharding("out_sharding", sharding, len(labels[2])) or _inherited(operands.values(), labels)
    spec = Product(labels[0], labels[1], labels[2], terms.dtype, arguments.precision(precision), **vars(choice))
    spec = replace(spec, sharding=sharding, variant=Conv(geometry.convolution.permuted(*parts)))
    return terms.apply(spec, *(jnp.asarray(x, terms.operand_dtype) for x in operands.values()))


def _inherited(operands: Iterable[jax.Array], labels: Sequence[Labels]) -> NamedSharding | None:
    """Returns the result's sharding over Explicit mesh axes, or None if there are no such axes.

    The result is divided as the operands are. Where both use a mesh axis, the first operand wins.
    """
    shardings = [jax.typeof(x).sharding for x in operands]
    meshes = (jax.sharding.get_abstract_mesh(), *(each.mesh for each in shardings))
    if (mesh := next((each for each in meshes if each.explicit_axes), None)) is None:
        return None
    divided: dict[int, tuple[Any, ...]] = {}
    for own, sharding in zip(labels, shardings):
        for label, names in axes_of(own, sharding.spec).items():
            if label in labels[2] and not any(name in taken for taken in divided.values() for name in names):
                divided.setdefault(label, names)
    return NamedSharding(mesh, PartitionSpec(*map(divided.get, labels[2])))
