"""The general matrix product."""

from dataclasses import replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike, DTypeLike

from jax_cutlass.epilogue.views import labels_of
from jax_cutlass.ops import arguments, dtypes, lowering, shapes  # noqa: F401  (lowering registers rules)
from jax_cutlass.ops.product import Product, product
from jax_cutlass.ops.region import region
from jax_cutlass.plan.config import Config

Transpose = bool | Literal["conj"]
Implementation = Literal["auto", "cutlass", "xla"]


def gemm(
    a: ArrayLike,
    b: ArrayLike,
    c: ArrayLike | None = None,
    *,
    alpha: ArrayLike = 1,
    beta: ArrayLike = 1,
    trans_a: Transpose = False,
    trans_b: Transpose = False,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    config: Config | str | None = None,
    implementation: Implementation = "auto",
) -> jax.Array:
    """Computes `alpha * (a @ b) + beta * c`, with the shapes and dtype promotion of `jnp.matmul`.

    >>> x, w = jnp.ones((4, 8), jnp.bfloat16), jnp.ones((2, 8), jnp.bfloat16)
    >>> gemm(x, w, alpha=0.5, trans_b=True)[0]
    Array([4, 4], dtype=bfloat16)

    Args:
      a, b: Vectors, matrices or batches of matrices.
      c: Broadcasts to the product's shape, and never changes its dtype. Inside `jit` the result takes
        its buffer, so XLA copies `c` first if it is still needed or is an argument that was not donated.
      alpha, beta: Scalars, which may be traced. Where `beta` is 0, no NaN in `c` reaches the result.
      trans_a, trans_b: Whether to swap the operand's last two axes, which moves nothing in memory.
        "conj" also conjugates it.
      precision: As for `jnp.matmul`.
      preferred_element_type: The result's dtype. By default that of the promoted operands, except that
        8-bit integers give int32, 8-bit floats bfloat16, and integers with a float scale float32.
      config: The kernel to run, or its name. It implies `implementation="cutlass"`.
      implementation: "auto" runs a kernel unless there is none or XLA is known to be faster. "cutlass" runs
        a kernel or raises when the function is lowered. "xla" runs plain JAX. Derivatives inherit it.
    """
    implementation_, config = arguments.kernel_choice(implementation, config)
    a, b = _operand("a", a, trans_a), _operand("b", b, trans_b)
    matmul = shapes.matmul(a.shape, b.shape, bool(trans_a), bool(trans_b))
    alpha, beta = arguments.scalar("alpha", alpha), arguments.scalar("beta", beta)
    c = None if c is None else arguments.broadcastable("c", c, matmul.shape)

    operand_dtype = dtypes.promoted(a=a, b=b)
    if preferred_element_type is None:
        dtype = dtypes.default_output(operand_dtype, dtypes.is_inexact(alpha) or dtypes.is_inexact(beta))
    else:
        dtype = arguments.dtype("preferred_element_type", preferred_element_type)
    for name, value in (("the product", operand_dtype), ("alpha", alpha), ("beta", beta), ("c", c)):
        complex_ = value is not None and jnp.issubdtype(jnp.result_type(value), jnp.complexfloating)
        if complex_ and not jnp.issubdtype(dtype, jnp.complexfloating):
            raise TypeError(f"{name} is complex and the result is {dtype}: pass a complex preferred_element_type")
    weak = (
        preferred_element_type is None
        and dtype == operand_dtype
        and jax.typeof(a).weak_type
        and jax.typeof(b).weak_type
    )
    a, b = (shapes.squeezed(x, axes).astype(operand_dtype) for x, axes in ((a, matmul.lhs), (b, matmul.rhs)))
    spec = Product(
        labels_of(matmul.lhs),
        labels_of(matmul.rhs),
        matmul.out,
        dtype,
        arguments.precision(precision),
        implementation_,
        config,
    )

    if _is(beta, 0):
        c = None
    same_kind = dtypes.is_inexact(dtype) == dtypes.is_inexact(operand_dtype) and dtype.itemsize > 1
    if c is None and _is(alpha, 1) and (same_kind or dtype == operand_dtype):
        result = product(a, b, spec)
    else:
        narrow = dtype if dtype == operand_dtype and dtype.itemsize == 2 and dtypes.is_inexact(dtype) else None
        spec = replace(spec, dtype=dtypes.accumulator(operand_dtype, dtype), narrow_dtype=narrow)

        def scaled(*addend: jax.Array) -> list[jax.Array]:
            return [_scale_and_add(product(a, b, spec), alpha, beta, *addend).astype(dtype)]

        (result,) = region(scaled, []) if c is None else region(scaled, [c], reuse=0)
    return dtypes.weakened(result) if weak else result


def _operand(name: str, value: Any, transpose: Any) -> jax.Array:
    arguments.choice(f"trans_{name}", transpose, (False, True, "conj"))
    array = arguments.array(name, value)
    return jnp.conj(array) if transpose == "conj" else array


def _is(scalar: Any, number: int) -> bool:
    return not isinstance(scalar, jax.Array) and scalar == number


def _scale_and_add(total: jax.Array, alpha: Any, beta: Any, c: jax.Array | None = None) -> jax.Array:
    if not _is(alpha, 1):
        total, alpha = dtypes.widened(total, alpha)
        total = total * alpha
    if c is None:
        return total
    total, c = dtypes.widened(total, c)
    c = jnp.expand_dims(c, range(total.ndim - c.ndim))
    if _is(beta, 1):
        return total + c
    total, scale = dtypes.widened(total, beta)
    c = c.astype(total.dtype)
    return total + (_scale_unless_zero(scale, c) if isinstance(beta, jax.Array) else scale * c)


@jax.custom_jvp
def _scale_unless_zero(beta: jax.Array, c: jax.Array) -> jax.Array:
    return jnp.where(beta == 0, 0, beta * c)


def _scale_unless_zero_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """The plain product's derivative. That of `where` would be 0 for beta at 0."""
    (beta, c), (beta_dot, c_dot) = primals, tangents
    terms = [x * dot for x, dot in ((c, beta_dot), (beta, c_dot)) if not isinstance(dot, SymbolicZero)]
    return _scale_unless_zero(beta, c), sum(terms[1:], terms[0])


_scale_unless_zero.defjvp(_scale_unless_zero_jvp, symbolic_zeros=True)
