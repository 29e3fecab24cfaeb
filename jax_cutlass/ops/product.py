"""The primitive for a plain product, with its reference and its rules.

Axes carry labels, as in einsum, so each derivative and each batched form is another such product, and
none needs a transpose.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching
from jax.sharding import NamedSharding, PartitionSpec

from jax_cutlass.epilogue.operations import NARROW_FLOATS
from jax_cutlass.plan.config import Config
from jax_cutlass.plan.layout import Labels
from jax_cutlass.plan.maths import DTYPES


@dataclass(frozen=True)
class Product:
    """Each label is in two or three of `lhs`, `rhs` and `out`, and no more than once in any."""

    lhs: Labels
    rhs: Labels
    out: Labels
    dtype: np.dtype
    precision: Any  # in the form that lax.dot_general's primitive holds
    implementation: str
    config: Config | None = None
    # Where the result is an accumulator that ends up narrower: the dtype that its derivatives may round to.
    narrow_dtype: np.dtype | None = None
    sharding: NamedSharding | None = None
    # The product stands for a dot in unchanged code. Its epilogue may keep more precision than its dtypes have.
    loose: bool = False
    for_gain: bool = False  # "auto" runs a kernel only where it expects one
    conjugates: tuple[bool, bool] = (False, False)  # of the operands. Only lowering sets it, so no rule knows it.


@dataclass(frozen=True)
class Choice:
    """The fields of Product that a dot does not settle."""

    implementation: str
    config: Config | None = None
    loose: bool = False
    for_gain: bool = False


def spec_of_dot(operands: Sequence[Any], dtype: np.dtype, params: Mapping[str, Any], choice: Choice) -> Product:
    sharding = params["out_sharding"]
    (summed_a, summed_b), (batch_a, batch_b) = params["dimension_numbers"]
    lhs = tuple(range(operands[0].ndim))
    shared = dict(zip((*summed_b, *batch_b), (*summed_a, *batch_a)))
    rhs = tuple(int(shared.get(axis, len(lhs) + axis)) for axis in range(operands[1].ndim))
    out = (*map(int, batch_a), *(x for x in lhs if x not in rhs), *(x for x in rhs if x not in lhs))
    sharding = sharding and padded(sharding, len(out))
    return Product(lhs, rhs, out, dtype, params["precision"], sharding=sharding, **vars(choice))


def padded(sharding: NamedSharding, rank: int) -> NamedSharding:
    """With an entry for each axis."""
    return sharding.update(spec=PartitionSpec(*sharding.spec, *[None] * (rank - len(sharding.spec))))


def dimension_numbers(spec: Product) -> Any:
    summed = [label for label in spec.lhs if label not in spec.out]
    batch = [label for label in spec.out if label in spec.lhs and label in spec.rhs]
    return tuple(
        tuple(tuple(map(operand.index, labels)) for operand in (spec.lhs, spec.rhs)) for labels in (summed, batch)
    )


product_p = core.Primitive("jax_cutlass_product")


def product(lhs: jax.Array, rhs: jax.Array, spec: Product) -> jax.Array:
    return product_p.bind(*vary_alike(lhs, rhs), spec=spec)


def vary_alike(*arrays: jax.Array) -> list[jax.Array]:
    """Inside shard_map, makes the arrays vary over the same mesh axes, as a primitive's operands must."""
    varying = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    missing = [tuple(sorted(frozenset().union(*varying) - axes)) for axes in varying]
    return [lax.pcast(array, axes, to="varying") if axes else array for array, axes in zip(arrays, missing)]


def reference(lhs: jax.Array, rhs: jax.Array, *, spec: Product) -> jax.Array:
    summed = [label for label in spec.lhs if label not in spec.out]
    batch = [label for label in spec.out if label in spec.lhs and label in spec.rhs]
    order = batch + [label for label in spec.lhs + spec.rhs if label not in summed + batch]
    lhs, rhs = (lax.conj(x) if conjugate else x for x, conjugate in zip((lhs, rhs), spec.conjugates))
    sharding = spec.sharding
    if sharding is not None:
        sharding = sharding.update(spec=PartitionSpec(*(sharding.spec[spec.out.index(x)] for x in order)))
    # lax.dot_general refuses a result narrower than its operands.
    widest = max((spec.dtype, lhs.dtype, rhs.dtype), key=lambda dtype: dtype.itemsize)
    if {spec.dtype.name, lhs.dtype.name, rhs.dtype.name} == {*NARROW_FLOATS}:  # neither holds the other's values
        widest = jnp.dtype(jnp.float32)
        lhs, rhs = (lhs, rhs) if lhs.dtype == rhs.dtype else (lhs.astype(widest), rhs.astype(widest))
    result = lax.dot_general(lhs, rhs, dimension_numbers(spec), spec.precision, widest, out_sharding=sharding)
    result = lax.transpose(result, [order.index(label) for label in spec.out])
    return (result if jnp.issubdtype(spec.dtype, jnp.complexfloating) else result.real).astype(spec.dtype)


@product_p.def_abstract_eval
def _abstract_eval(lhs: Any, rhs: Any, *, spec: Product) -> Any:
    return jax.make_jaxpr(lambda x, y: reference(x, y, spec=spec))(lhs, rhs).out_avals[0]


def _gradient(lhs: jax.Array, rhs: jax.Array, spec: Product, wanted: Any) -> jax.Array:
    # A cotangent in another dtype is not the caller's choice of operand, so it is no reason to raise.
    on_kernel = lhs.dtype == rhs.dtype and lhs.dtype.name in DTYPES
    implementation = "auto" if spec.implementation == "cutlass" and not on_kernel else spec.implementation
    sharding = wanted.sharding if wanted.sharding.mesh.explicit_axes else None
    spec = replace(
        spec, dtype=wanted.dtype, implementation=implementation, config=None, narrow_dtype=None, sharding=sharding
    )
    return product(lhs, rhs, spec)


def _narrowed(cotangent: jax.Array, spec: Product) -> jax.Array:
    return cotangent if spec.narrow_dtype is None else cotangent.astype(spec.narrow_dtype)


def _transpose_lhs(cotangent: jax.Array, lhs: Any, rhs: jax.Array, *, spec: Product) -> jax.Array:
    return _gradient(_narrowed(cotangent, spec), rhs, replace(spec, lhs=spec.out, out=spec.lhs), lhs.aval)


def _transpose_rhs(cotangent: jax.Array, lhs: jax.Array, rhs: Any, *, spec: Product) -> jax.Array:
    return _gradient(lhs, _narrowed(cotangent, spec), replace(spec, rhs=spec.out, out=spec.rhs), rhs.aval)


def _batch(operands: Any, axes: Any, *, spec: Product) -> tuple[jax.Array, int]:
    new = max(spec.lhs + spec.rhs, default=0) + 1
    lhs, rhs = (
        labels if axis is None else (*labels[:axis], new, *labels[axis:])
        for labels, axis in zip((spec.lhs, spec.rhs), axes)
    )
    sharding = spec.sharding
    if sharding is not None:
        mapped = next(jax.typeof(x).sharding.spec[axis] for x, axis in zip(operands, axes) if axis is not None)
        sharding = sharding.update(spec=PartitionSpec(mapped, *sharding.spec))
    spec = replace(spec, lhs=lhs, rhs=rhs, out=(new, *spec.out), sharding=sharding)
    return product_p.bind(*operands, spec=spec), 0


ad.defbilinear(product_p, _transpose_lhs, _transpose_rhs)
batching.primitive_batchers[product_p] = _batch
