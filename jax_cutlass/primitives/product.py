"""The primitive for a plain product, with its rules.

Axes carry labels, as in einsum, so each derivative and each batched form is another such product, and
none needs a transpose.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching
from jax.sharding import NamedSharding, PartitionSpec

from jax_cutlass.backends.backend import backend_of
from jax_cutlass.ir.program import Program, Step
from jax_cutlass.plan.config import Config
from jax_cutlass.plan.layout import Labels
from jax_cutlass.plan.maths import DTYPES
from jax_cutlass.primitives import precisions
from jax_cutlass.primitives.references import reference
from jax_cutlass.primitives.variant import DENSE, Variant

# This quantizes an array in blocks of the given shape, and dequantizes it again.
Quantizer = Callable[[jax.Array, tuple[int, ...]], jax.Array]


@dataclass(frozen=True)
class Product:
    """The parameters of the product's primitive.

    Each label is in two or three of `lhs`, `rhs` and `out`, and no more than once in any. Only a label that the variant
    relates to others, such as that of a ragged product's groups, is in just one.
    """

    lhs: Labels
    rhs: Labels
    out: Labels
    dtype: np.dtype
    precision: Any  # This has the form that the primitive of lax.dot_general holds.
    implementation: str
    config: Config | None = None
    # Where the result is an accumulator that ends up narrower: the dtype that its derivatives may round to.
    narrow_dtype: np.dtype | None = None
    sharding: NamedSharding | None = None
    # The product stands for a dot in unchanged code. Its epilogue may keep more precision than its dtypes have.
    loose: bool = False
    for_gain: bool = False  # Whether "auto" runs a kernel only where it expects a gain.
    # Whether each operand is conjugated. Only lowering sets it, so no rule knows it.
    conjugates: tuple[bool, bool] = (False, False)
    widened: tuple[str, ...] = ()  # The operands that lowering has converted to a common dtype, for `explain`.
    # The dtype of the array that each operand is converted from, if it is. Only lowering sets it.
    sources: tuple[str | None, ...] = (None, None)
    precedes_pass: bool = False  # Whether only passes of XLA's read its epilogue's result. Only lowering sets it.
    saves_memory: bool = False  # Whether XLA would hold its result inside a larger one. Only lowering sets it.
    share: float = 1  # Its part of the product that XLA would make of it and its siblings. Only lowering sets it.
    variant: Variant = DENSE
    rounds: bool = False  # Whether XLA may round a convolution's sums to `narrow_dtype`, which is far faster.
    quantizer: Quantizer | None = None  # Lowering applies it to both operands, here and in each derivative.
    derived: bool = False  # Whether it is part of a gradient.
    scales_cotangent: bool = False  # Whether lowering scales its float32 operand into float16's range, and rounds it.
    steady: bool = True  # Lowering clears it where a loop may pass the kernel other kinds of slices on other steps.
    untouched: bool = True  # Lowering clears it where the program may update a result in part.
    dequantized: tuple[str, ...] = ()  # Why lowering has left quantized operands to XLA, for `explain`.
    by_hand: bool = False  # Whether it reads values that the user's own steps dequantize. Only lowering sets it.
    commuted: bool = False  # Whether plain JAX has its operands in each other's places, which is how XLA gets them.

    def commute(self) -> "Product":
        """Returns the same product with its operands in each other's places."""
        return replace(self.permuted(1, 0, 2), conjugates=self.conjugates[::-1], commuted=not self.commuted)

    def permuted(self, lhs: int, rhs: int, out: int) -> "Product":
        """Returns the product whose arrays are those at these positions."""
        labels, variant = (self.lhs, self.rhs, self.out), self.variant.permuted(lhs, rhs, out)
        return replace(self, lhs=labels[lhs], rhs=labels[rhs], out=labels[out], variant=variant)

    def extents(self, sizes: Mapping[int, int]) -> tuple[int, ...]:
        """Returns how many rows, columns, summed terms and batch entries there are."""
        lhs, rhs, out = {*self.lhs}, {*self.rhs}, {*self.out}
        return tuple(math.prod(sizes[x] for x in each) for each in (lhs - rhs, rhs - lhs, lhs - out, lhs & rhs & out))


@dataclass(frozen=True)
class Choice:
    """The fields of Product that a dot does not settle."""

    implementation: str
    config: Config | None = None
    loose: bool = False
    for_gain: bool = False
    quantizer: Quantizer | None = None


def spec_of_dot(operands: Sequence[Any], dtype: np.dtype, params: Mapping[str, Any], choice: Choice) -> Product:
    """Returns the spec of the product that stands for a `dot_general` with these operand types and parameters."""
    sharding = params["out_sharding"]
    (summed_a, summed_b), (batch_a, batch_b) = params["dimension_numbers"]
    lhs = tuple(range(operands[0].ndim))
    shared = dict(zip((*summed_b, *batch_b), (*summed_a, *batch_a)))
    rhs = tuple(int(shared.get(axis, len(lhs) + axis)) for axis in range(operands[1].ndim))
    out = (*map(int, batch_a), *(x for x in lhs if x not in rhs), *(x for x in rhs if x not in lhs))
    sharding = sharding and padded(sharding, len(out))
    return Product(lhs, rhs, out, dtype, params["precision"], sharding=sharding, **vars(choice))


def padded(sharding: NamedSharding, rank: int) -> NamedSharding:
    """Returns the sharding with an entry for each axis."""
    return sharding.update(spec=PartitionSpec(*sharding.spec, *[None] * (rank - len(sharding.spec))))


product_p = core.Primitive("jax_cutlass_product")


def product(lhs: jax.Array, rhs: jax.Array, spec: Product, *others: jax.Array) -> jax.Array:
    """Binds the primitive. `others` are the named operands of the spec's variant."""
    return product_p.bind(*vary_alike(lhs, rhs, *others), spec=spec)


def with_spec(step: Step, **changes: Any) -> Step:
    """Returns the product's step with these fields of its spec changed."""
    return replace(step, params={"spec": replace(step.params["spec"], **changes)})


def rewrite_products(program: Program, rewrite: Callable[[Step, Product, list[Step]], Step]) -> Program:
    """Returns the program with `rewrite(step, spec, steps)` in place of each product's step.

    The rewrite appends to `steps` whatever must run before the step that it returns.
    """
    steps: list[Step] = []
    for step in program.steps:
        steps.append(rewrite(step, step.params["spec"], steps) if step.primitive is product_p else step)
    return replace(program, steps=steps)


def vary_alike(*arrays: jax.Array) -> list[jax.Array]:
    """Makes the arrays vary over the same mesh axes inside `shard_map`, as a primitive's operands must."""
    varying = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    missing = [tuple(sorted(frozenset().union(*varying) - axes)) for axes in varying]
    return [lax.pcast(array, axes, to="varying") if axes else array for array, axes in zip(arrays, missing)]


@product_p.def_abstract_eval
def _abstract_eval(*operands: Any, spec: Product) -> Any:
    return jax.make_jaxpr(lambda *arrays: reference(*arrays, spec=spec))(*operands).out_avals[0]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, spec: Product) -> tuple[jax.Array, Any]:
    result = product_p.bind(*primals, spec=spec)
    if not jnp.issubdtype(spec.dtype, jnp.inexact):
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())
    terms = [
        product_p.bind(*primals[:side], tangent, *primals[side + 1 :], spec=spec)
        for side, tangent in enumerate(tangents[:2])
        if not isinstance(tangent, ad.Zero)
    ]
    return result, functools.reduce(ad.add_jaxvals, terms)


def for_gradient(spec: Product, lhs: jax.Array, rhs: jax.Array, wanted: Any) -> Product:
    """Returns the spec of a gradient product, which keeps the axis labels that `spec` has."""
    # A cotangent in another dtype is not the caller's choice of operand, so it is no reason to raise.
    scaled = spec.scales_cotangent and {lhs.dtype.name, rhs.dtype.name} == {"float16", "float32"}
    left, right = spec.variant.converted_dtypes(lhs.dtype, rhs.dtype)
    is_rounded = any(precisions.rounds_to(each.dtype.name, spec.precision) for each in (lhs, rhs))
    converts = left == right and (
        lhs.dtype == rhs.dtype or is_rounded or not precisions.refusal(left.name, spec.precision)
    )
    on_kernel = (converts or scaled) and lhs.dtype.name in DTYPES
    implementation = "auto" if spec.implementation == "cutlass" and not on_kernel else spec.implementation
    # An argument may have no mesh.
    meshes = (each.sharding.mesh for each in (wanted, jax.typeof(lhs), jax.typeof(rhs)))
    sharding = next((wanted.sharding.update(mesh=mesh) for mesh in meshes if mesh.explicit_axes), None)
    inherits = on_kernel and spec.config and backend_of(spec.config).suits_gradients
    spec = replace(spec, derived=True, config=spec.config if inherits else None)
    return replace(spec, dtype=wanted.dtype, implementation=implementation, narrow_dtype=None, sharding=sharding)


def _transpose(cotangent: Any, lhs: Any, rhs: Any, *others: Any, spec: Product) -> list[jax.Array | None]:
    """Returns the cotangent of the linear operand, computed by another product with the same axis labels."""
    found: list[jax.Array | None] = [None] * (2 + len(others))
    if isinstance(cotangent, ad.Zero):
        return found
    side = int(ad.is_undefined_primal(rhs))
    if spec.narrow_dtype == np.float16:  # A cotangent can leave float16's range although the gradient does not.
        spec = replace(spec, scales_cotangent=True)
    elif spec.narrow_dtype is not None:
        cotangent = cotangent.astype(spec.narrow_dtype)
    order, arrays = spec.variant.gradient_order(side), (lhs, rhs, cotangent)
    operands, spec = (arrays[order[0]], arrays[order[1]]), spec.permuted(*order)
    spec = replace(spec, commuted=order[0] != 2)  # JAX's own rule has the cotangent on the left.
    found[side] = product(*operands, for_gradient(spec, *operands, (lhs, rhs)[side].aval), *others)
    return found


def _batch(operands: Any, axes: Any, *, spec: Product) -> tuple[jax.Array, int]:
    """Batches a product by giving the mapped axis a new label, which comes first in the result."""
    new = max(spec.lhs + spec.rhs + spec.out, default=0) + 1
    sharding = spec.sharding
    if sharding is not None:
        mapped = next(jax.typeof(x).sharding.spec[axis] for x, axis in zip(operands, axes) if axis is not None)
        sharding = sharding.update(spec=PartitionSpec(mapped, *sharding.spec))
    variant, operands, axes = spec.variant.batched(operands, axes, new)
    lhs, rhs = (
        labels if axis is None else (*labels[:axis], new, *labels[axis:])
        for labels, axis in zip((spec.lhs, spec.rhs), axes)
    )
    spec = replace(spec, lhs=lhs, rhs=rhs, out=(new, *spec.out), sharding=sharding, variant=variant)
    return product_p.bind(*operands, spec=spec), 0


ad.primitive_jvps[product_p] = _jvp
ad.primitive_transposes[product_p] = _transpose
batching.primitive_batchers[product_p] = _batch
