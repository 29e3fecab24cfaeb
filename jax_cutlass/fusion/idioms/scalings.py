"""Turns a dot that sums over nothing, such as `einsum("btd,d->btd")`, into the multiplication that it is."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jax_cutlass.fusion.idioms.steps import emitted, is_product, is_typed_whole
from jax_cutlass.ir.program import Program, Step, Value
from jax_cutlass.plan import Labels
from jax_cutlass.primitives.product import Product
from jax_cutlass.primitives.variant import DENSE


def as_multiplications(program: Program) -> Program:
    """Returns the program with a multiplication in place of each such product."""

    def is_chosen(step: Step) -> bool:
        return is_product(step) and _is_scaling(step)

    def multiplied(step: Step, steps: list[Step]) -> Sequence[Value] | None:
        if is_chosen(step):
            return emitted(functools.partial(_multiply, step.params["spec"]), step.inputs, step, steps)
        return None

    return program.substituted(multiplied) if any(map(is_chosen, program.steps)) else program


def _is_scaling(step: Step) -> bool:
    spec: Product = step.params["spec"]
    is_plain = spec.variant == DENSE and spec.implementation == "auto" and spec.loose and not spec.quantizer
    rounds = isinstance(spec.precision, lax.DotAlgorithm | lax.DotAlgorithmPreset)
    dtypes = {value.aval.dtype for value in step.inputs}
    holds = dtypes == {spec.dtype} or (
        dtypes <= {jnp.dtype("bfloat16"), jnp.dtype("float16")} and spec.dtype == "float32"
    )
    is_float = jnp.issubdtype(spec.dtype, jnp.floating) and spec.dtype.itemsize > 1
    return is_plain and not rounds and holds and is_float and {*spec.lhs} <= {*spec.out} and is_typed_whole(step)


def _multiply(spec: Product, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    """Multiplies in the order of the larger operand's axes.

    A dot puts its batch axes first, and einsum transposes them back. A kernel must not make XLA write that order.
    """
    out = next((labels for labels in (spec.lhs, spec.rhs) if len(labels) == len(spec.out)), spec.out)
    sizes = dict(zip(spec.lhs + spec.rhs, lhs.shape + rhs.shape))

    def spread(array: jax.Array, labels: Labels) -> jax.Array:
        order = [label for label in out if label in labels]
        array = lax.transpose(lax.convert_element_type(array, spec.dtype), [labels.index(x) for x in order])
        return lax.broadcast_in_dim(array, [sizes[x] for x in out], [out.index(x) for x in order])

    return lax.transpose(spread(lhs, spec.lhs) * spread(rhs, spec.rhs), [out.index(x) for x in spec.out])
