"""Stand-ins for JAX's functions. Those are traced and their products replaced, so checks and dtypes are JAX's."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_cutlass.api import arguments
from jax_cutlass.api.arguments import Implementation
from jax_cutlass.api.quantization.quantize import takes_quantized
from jax_cutlass.api.results import Preference, finish
from jax_cutlass.fusion.dots import with_products
from jax_cutlass.ir.program import DOTS, Program, Step, trace
from jax_cutlass.plan.config import Config
from jax_cutlass.primitives import dtypes
from jax_cutlass.primitives.product import product_p
from jax_cutlass.primitives.region import region


@takes_quantized
def dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: Any = None,
    epilogue: Callable[..., Any] | None = None,
    config: Config | str | None = None,
    implementation: Implementation = "auto",
    **options: Any,
) -> Any:
    """`jax.lax.dot_general` on a kernel. It serves as Flax's `dot_general=`.

    >>> x = jnp.ones((2, 8, 4), jnp.bfloat16)
    >>> dot_general(x, x, (((1,), (1,)), ((0,), (0,))), epilogue=lambda acc: acc + 1).shape
    (2, 4, 4)

    `epilogue`, `config` and `implementation` are as for `gemm`. The other arguments are JAX's.
    """

    def plain() -> jax.Array:
        return lax.dot_general(
            lhs, rhs, dimension_numbers, precision, preferred_element_type, out_sharding=out_sharding, **options
        )

    return _on_kernels(plain, epilogue, config, implementation)


@takes_quantized
def einsum(
    subscripts: Any,
    /,
    *operands: Any,
    epilogue: Callable[..., Any] | None = None,
    config: Config | str | None = None,
    implementation: Implementation = "auto",
    **options: Any,
) -> Any:
    """`jax.numpy.einsum` with its products on kernels, and with all of its options.

    >>> x, w = jnp.ones((2, 16, 8), jnp.bfloat16), jnp.ones((8, 4, 32), jnp.bfloat16)
    >>> einsum("btd,dhk->bhtk", x, w).shape
    (2, 4, 16, 32)

    `epilogue`, `config` and `implementation` are as for `gemm`. The epilogue follows the last product.
    """
    return _on_kernels(lambda: jnp.einsum(subscripts, *operands, **options), epilogue, config, implementation)


def conv_general_dilated(
    lhs: jax.Array,
    rhs: jax.Array,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: lax.ConvGeneralDilatedDimensionNumbers = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
    *,
    epilogue: Callable[..., Any] | None = None,
    config: Config | str | None = None,
    implementation: Implementation = "auto",
) -> Any:
    """`jax.lax.conv_general_dilated` on a kernel. It serves as Flax's `conv_general_dilated=`.

    >>> x, w = jnp.ones((2, 8, 8, 4), jnp.bfloat16), jnp.ones((3, 3, 4, 16), jnp.bfloat16)
    >>> conv_general_dilated(x, w, (2, 2), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")).shape
    (2, 4, 4, 16)

    `epilogue`, `config` and `implementation` are as for `gemm`. The other arguments are JAX's.
    """
    geometry = window_strides, padding, lhs_dilation, rhs_dilation, dimension_numbers
    options = feature_group_count, batch_group_count, precision, preferred_element_type, out_sharding
    return _on_kernels(
        lambda: lax.conv_general_dilated(lhs, rhs, *geometry, *options), epilogue, config, implementation
    )


def conv_transpose(
    lhs: jax.Array,
    rhs: jax.Array,
    strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: lax.ConvGeneralDilatedDimensionNumbers = None,
    transpose_kernel: bool = False,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    use_consistent_padding: bool = False,
    *,
    epilogue: Callable[..., Any] | None = None,
    config: Config | str | None = None,
    implementation: Implementation = "auto",
) -> Any:
    """`jax.lax.conv_transpose` on a kernel, which multiplies none of the zeros that the strides insert.

    >>> x, w = jnp.ones((2, 8, 8, 4), jnp.bfloat16), jnp.ones((3, 3, 4, 16), jnp.bfloat16)
    >>> conv_transpose(x, w, (2, 2), "SAME").shape
    (2, 16, 16, 16)

    `epilogue`, `config` and `implementation` are as for `gemm`. The other arguments are JAX's.
    """
    geometry = strides, padding, rhs_dilation, dimension_numbers, transpose_kernel
    options = precision, preferred_element_type, use_consistent_padding
    return _on_kernels(lambda: lax.conv_transpose(lhs, rhs, *geometry, *options), epilogue, config, implementation)


def _on_kernels(plain: Callable[[], jax.Array], epilogue: Any, config: Any, implementation: Any) -> Any:
    """Traces `plain`, replaces its dots by products, and runs it with the epilogue fused into the last of them."""
    choice = arguments.kernel_choice(implementation, config)
    if epilogue is not None:
        arguments.function("epilogue", epilogue, "acc")
    program, arrays = trace(lambda: [plain()], [])
    program = with_products(program, lambda _: choice)
    if choice.implementation == "cutlass" and any(step.name in DOTS for step in program.steps):
        raise NotImplementedError('implementation="cutlass" has no kernel for a product with these options: use "auto"')
    if [step.primitive for step in program.steps] == [product_p] and epilogue is None:
        return program(*arrays)[0]
    if epilogue is None:
        return region(lambda: program(*arrays), [])[0]

    def fused() -> Any:
        dtype = program.outputs[0].aval.dtype
        (sums,) = _unrounded(program)(*arrays)
        return finish(epilogue, [sums.astype(dtypes.accumulator(sums.dtype, dtype))], dtype, Preference())

    return region(fused, [])


def _unrounded(program: Program) -> Callable[..., Sequence[jax.Array]]:
    """Returns the program with its last product's sums left in the accumulator's dtype.

    The program is returned unchanged if anything but casts and transposes follows that product.
    """
    steps = [step for step in program.steps if step.name != "convert_element_type"]
    tail: list[Step] = []
    while steps and steps[-1].name == "transpose":
        tail.insert(0, steps.pop())
    if not steps or steps[-1].primitive is not product_p:
        return program
    last, spec = steps[-1], steps[-1].params["spec"]
    narrow = dtypes.narrow(last.inputs[0].aval.dtype, spec.dtype)
    spec = replace(spec, dtype=dtypes.accumulator(spec.dtype, spec.dtype), narrow_dtype=narrow)
    head = replace(program, outputs=last.inputs).pruned()

    def run(*arrays: jax.Array) -> list[jax.Array]:
        sums = product_p.bind(*head(*arrays), spec=spec)
        for step in tail:
            sums = step.bind(sums)
        return [sums]

    return run
