"""Divides a kernel's work between devices, with the collectives that a dot would need."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jax_cutlass.epilogue import states
from jax_cutlass.epilogue.operations import REDUCTIONS, STATES
from jax_cutlass.lowering.kernel_call import Call
from jax_cutlass.plan.layout import Labels
from jax_cutlass.plan.operand import NEITHER
from jax_cutlass.primitives.product import product

Axes = Mapping[int, tuple[Any, ...]]  # This gives the mesh axes that divide each label.


def _pmax(array: jax.Array, names: tuple[Any, ...]) -> jax.Array:
    """Returns the maximum over devices. XLA's collective lacks JAX's order of complex numbers."""
    if not jnp.iscomplexobj(array):
        return lax.pmax(array, names)
    real = lax.pmax(array.real, names)
    return lax.complex(real, lax.pmax(jnp.where(array.real == real, array.imag, -jnp.inf), names))


_COLLECTIVES = {"kSum": lax.psum, "kMax": _pmax, "kMin": lax.pmin}


def axes_of(labels: Iterable[int | None], spec: PartitionSpec) -> Axes:
    """Returns the mesh axes that the partition spec assigns to each label, leaving out undivided labels."""
    pairs = ((label, names) for label, names in zip(labels, spec) if label is not None and names)
    return {label: names if isinstance(names, tuple) else (names,) for label, names in pairs}


def first_free(wishes: Iterable[Axes], divides: Callable[[int, tuple[Any, ...]], bool]) -> Axes:
    """Gives each label the first mesh axes that are wished for it, that no other has, and that can divide it."""
    chosen: dict[int, tuple[Any, ...]] = {}
    for label, names in (each for wish in wishes for each in wish.items()):
        free = tuple(name for name in names if not any(name in taken for taken in chosen.values()))
        if free and divides(label, free):
            chosen.setdefault(label, free)
    return chosen


@dataclass(frozen=True)
class Division:
    """Describes how one call is divided between the devices of a mesh, and runs one device's part."""

    call: Call
    mesh: AbstractMesh
    axes: Axes  # The mesh axes that divide the product.
    scattered: Axes  # Those of `axes` that divide the sum, by the label along which they go on to divide the epilogue.

    @classmethod
    def of(cls, call: Call, mesh: AbstractMesh, operands: Sequence[Axes], results: Sequence[Axes]) -> "Division":
        """Chooses the mesh axes that divide each label, given those of the operands and the results.

        A summed label that both operands divide alike comes first, then the results, and then either operand.
        """
        lhs, rhs = operands[:2]
        agreed = {
            label: names for label, names in lhs.items() if label not in call.spec.out and rhs.get(label) == names
        }
        results = sorted(results, key=len, reverse=True)
        undivided = {
            call.traced.pair,
            call.traced.segment and call.traced.segment.pair,
            *call.spec.variant.whole_labels(),
        }

        def divides(label: int, names: Iterable[Any]) -> bool:
            extent, rest = divmod(call.shape((label,))[0], math.prod(mesh.shape[x] for x in names))
            return label not in undivided and rest == 0 and call.spec.variant.can_divide(call.kernel, label, extent)

        chosen = first_free((agreed, *results, lhs, rhs), divides)
        summed = {name for label, names in chosen.items() if label not in call.spec.out for name in names}
        scattered: dict[int, tuple[Any, ...]] = {}
        # The product and the epilogue read the same array for an operand that belongs to neither side.
        whole = [label for operand in call.extras.values() if operand.side == NEITHER for label in operand.labels]
        for label, names in (each for wanted in results for each in wanted.items() if each[0] not in whole):
            own = chosen.get(label, ())
            rest = names[len(own) :]
            if rest and own + rest == names and summed >= {*rest} and label not in scattered and divides(label, names):
                scattered[label] = rest
                summed -= {*rest}
        return cls(call, mesh, chosen, scattered)

    @property
    def operand_specs(self) -> list[PartitionSpec]:
        labels, count = self.call.operand_labels, len(self.call.kernel.operands)
        specs = [*(PartitionSpec(*map(self.axes.get, x)) for x in labels[:count]), *map(self._spec, labels[count:])]
        for index, operand in self.call.extras.items():
            specs[index] = PartitionSpec(*(self.axes.get(label) for label, _ in operand.blocks))
        return specs

    @property
    def result_specs(self) -> list[PartitionSpec]:
        return list(map(self._spec, self.call.result_labels))

    @property
    def operand_types(self) -> list[ShapedArray]:
        call = self.call
        shardings = (NamedSharding(self.mesh, spec) for spec in self.operand_specs)
        shapes = (each.shard_shape(call.shape(labels)) for each, labels in zip(shardings, call.operand_labels))
        return [ShapedArray(shape, jnp.dtype(dtype)) for shape, dtype in zip(shapes, call.operand_dtypes)]

    def run(self, *operands: jax.Array) -> list[jax.Array]:
        """Runs one device's part. Each array has one axis for each of its labels."""
        call, variant = self.call, self.call.spec.variant
        own = variant.on_shard(call.kernel, operands, functools.partial(self._share, self.axes))
        along = call.traced.segment.labels if call.traced.segment else ()
        if self._summed_names or self._names(along):
            sums = [self._summed(*each) for each in call.products(own)]
            after = functools.partial(self._share, {label: self._names([label]) for label in call.spec.out})
            completing = functools.partial(self._reduced, along)
            results = call.finish(call.traced, sums, variant.on_shard(call.kernel, operands, after), completing)
        else:
            extents = {x: n for labels, array in zip(call.operand_labels, own) for x, n in zip(labels, array.shape)}
            results = call.resized(self._extents | extents).run(own)
        for index, output in enumerate(call.traced.outputs):
            if output.reduction:
                lacking = tuple(label for label in call.spec.out if label not in output.labels)
                results[index] = self._reduced(lacking, output.reduction, results[index])
        return results

    def _reduced(self, labels: Labels, reduction: str, array: jax.Array) -> jax.Array:
        """Returns a reduction over these labels, given that of this device's part of them."""
        if not (names := self._names(labels)):
            return array
        if reduction not in STATES:
            return _COLLECTIVES[REDUCTIONS[reduction]](array, names)
        count, devices = math.prod(self.call.shape(labels)), math.prod(self.mesh.shape[name] for name in names)
        total, greatest = (functools.partial(each, axis_name=names) for each in (lax.psum, lax.pmax))
        return states.merged(reduction, array, float(count // devices), count, total, greatest)

    @property
    def _summed_names(self) -> tuple[Any, ...]:
        """The mesh axes that divide the sum."""
        spec = self.call.spec
        return self._names(label for label in dict.fromkeys(spec.lhs + spec.rhs) if label not in spec.out)

    @property
    def _extents(self) -> dict[int, int]:
        """The extent that each divided label has on one device."""
        return {label: self._extent(label, names) for label, names in self.axes.items()}

    def _extent(self, label: int, names: Iterable[Any]) -> int:
        return self.call.shape((label,))[0] // math.prod(self.mesh.shape[name] for name in names)

    def _share(self, axes: Axes, label: int) -> tuple[Any, int]:
        """Returns where this device's part of a label starts, and its extent."""
        extent = self._extent(label, names := axes.get(label, ()))
        return lax.axis_index(names) * extent if names else 0, extent

    def _summed(self, lhs: jax.Array, rhs: jax.Array, *others: jax.Array) -> jax.Array:
        """Computes a product whose sum is divided between devices, and adds the parts.

        The parts travel in bfloat16 where a dot's would. They could be out of float16's range.
        """
        spec = self.call.spec
        spec = replace(spec, dtype=spec.narrow_dtype) if spec.narrow_dtype == jnp.bfloat16 else spec
        spec = replace(spec, variant=spec.variant.resized(self._extents))
        sums, remaining = product(lhs, rhs, spec, *others), self._summed_names
        for label, names in self.scattered.items():
            sums = lax.psum_scatter(sums, names, scatter_dimension=spec.out.index(label), tiled=True)
            remaining = tuple(name for name in remaining if name not in names)
        return lax.psum(sums, remaining)

    def _spec(self, labels: Labels) -> PartitionSpec:
        """Returns the partition spec of one of the epilogue's arrays."""
        names = (self.axes.get(x, ()) + self.scattered.get(x, ()) for x in labels)
        whole = self.call.spec.variant.whole_in_epilogue()
        return PartitionSpec(*(None if label in whole else each or None for label, each in zip(labels, names)))

    def _names(self, labels: Iterable[int]) -> tuple[Any, ...]:
        """Returns the mesh axes of more than one device that divide these labels."""
        names = (name for x in labels for name in self.axes.get(x, ()) + self.scattered.get(x, ()))
        return tuple(name for name in names if self.mesh.shape[name] > 1)
