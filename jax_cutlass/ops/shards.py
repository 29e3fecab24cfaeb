"""Divides a kernel's work between devices, with the collectives that a dot would need."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, PartitionSpec

from jax_cutlass.epilogue.evaluate import evaluate
from jax_cutlass.epilogue.operations import REDUCTIONS
from jax_cutlass.ops.kernel_call import Call
from jax_cutlass.ops.product import product
from jax_cutlass.plan.layout import Labels

Axes = Mapping[int, tuple[Any, ...]]  # the mesh axes that divide each label
_COLLECTIVES = {"kSum": lax.psum, "kMax": lax.pmax, "kMin": lax.pmin}


def axes_of(labels: Iterable[int | None], spec: PartitionSpec) -> Axes:
    pairs = ((label, names) for label, names in zip(labels, spec) if label is not None and names)
    return {label: names if isinstance(names, tuple) else (names,) for label, names in pairs}


@dataclass(frozen=True)
class Division:
    call: Call
    mesh: AbstractMesh
    axes: Axes

    @classmethod
    def of(cls, call: Call, mesh: AbstractMesh, operands: Sequence[Axes], results: Sequence[Axes]) -> "Division":
        """Follows a sum that both operands have divided, then the results, and then either operand."""
        lhs, rhs = operands[:2]
        agreed = {
            label: names for label, names in lhs.items() if label not in call.spec.out and rhs.get(label) == names
        }
        chosen: dict[int, tuple[Any, ...]] = {}
        for wanted in (agreed, *sorted(results, key=len, reverse=True), lhs, rhs):
            for label, names in wanted.items():
                free = tuple(name for name in names if not any(name in taken for taken in chosen.values()))
                divides = call.shape((label,))[0] % math.prod(mesh.shape[name] for name in free) == 0
                if free and divides and label != call.traced.pair:
                    chosen.setdefault(label, free)
        return cls(call, mesh, chosen)

    def spec(self, labels: Labels) -> PartitionSpec:
        return PartitionSpec(*map(self.axes.get, labels))

    def run(self, *operands: jax.Array) -> list[jax.Array]:
        """One device's part. Each array has one axis for each of its labels."""
        call, count = self.call, len(self.call.kernel.operands)
        if summed := self._names(label for label in call.spec.lhs if label not in call.spec.out):
            # The parts travel in bfloat16 where a dot's would. They could be out of float16's range.
            dtype = call.spec.narrow_dtype if call.spec.narrow_dtype == jnp.bfloat16 else call.spec.dtype
            spec = replace(call.spec, dtype=dtype)
            sums = [lax.psum(product(operands[0], weight, spec), summed) for weight in operands[1:count]]
            results = evaluate(call.traced, sums, operands[count:])
        else:
            sizes = {x: size for each in zip(call.operand_labels, operands) for x, size in zip(each[0], each[1].shape)}
            results = call.resized(sizes).launch(operands)
        for index, output in enumerate(call.traced.outputs):
            if output.reduction and (names := self._names(x for x in call.spec.out if x not in output.labels)):
                results[index] = _COLLECTIVES[REDUCTIONS[output.reduction]](results[index], names)
        return results

    def _names(self, labels: Iterable[int]) -> tuple[Any, ...]:
        return tuple(name for label in labels for name in self.axes.get(label, ()) if self.mesh.shape[name] > 1)
