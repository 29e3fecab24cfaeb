"""Divides attention between the devices of a mesh, along the batch and the heads. Lengths and widths stay whole."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jax_cutlass.attention.passes import HEADS, Pass
from jax_cutlass.lowering.meshes.shards import Axes, axes_of, first_free
from jax_cutlass.plan.layout import Labels

OnDevice = Callable[..., list[jax.Array]]  # This runs a pass on one device's arrays.


@dataclass(frozen=True)
class Division:
    """The mesh axes that divide each label of a pass."""

    work: Pass
    mesh: AbstractMesh
    axes: Axes

    @classmethod
    def of(cls, work: Pass, mesh: AbstractMesh, query: Any, wishes: Iterable[Axes]) -> "Division":
        """Gives each label the first mesh axes that are wished for it, are free, and divide it evenly."""
        extents = dict(zip(work.spec.query, query.shape))

        def divides(label: int, names: Iterable[Any]) -> bool:
            return label in HEADS and extents[label] % math.prod(mesh.shape[name] for name in names) == 0

        return cls(work, mesh, first_free(wishes, divides))

    @classmethod
    def by_types(cls, work: Pass, mesh: AbstractMesh, arrays: Sequence[Any]) -> "Division":
        """Returns the division that the Explicit shardings of the inputs ask for."""
        wishes = (axes_of(labels, jax.typeof(x).sharding.spec) for labels, x in zip(work.array_labels, arrays))
        return cls.of(work, mesh, arrays[0], wishes)

    def spec(self, labels: Labels, rank: int) -> PartitionSpec:
        return PartitionSpec(*map(self.axes.get, labels), *[None] * (rank - len(labels)))

    def shards(self, inputs: Sequence[Any]) -> list[Any]:
        """Returns the types of one device's inputs."""
        shardings = (NamedSharding(self.mesh, self.spec(own, x.ndim)) for own, x in zip(self.work.input_labels, inputs))
        return [jax.core.ShapedArray(each.shard_shape(x.shape), x.dtype) for each, x in zip(shardings, inputs)]

    def run(self, on_device: OnDevice, *shards: jax.Array) -> list[jax.Array]:
        """Runs one device's part. A gradient is summed over the devices that share its array."""
        results = []
        for labels, result in zip(self.work.result_labels, on_device(*shards)):
            lacking = (name for label, names in self.axes.items() if label not in labels for name in names)
            names = tuple(name for name in lacking if self.mesh.shape[name] > 1)
            results.append(lax.psum(result, names) if names else result)
        return results


def explicit_mesh(arrays: Iterable[Any]) -> AbstractMesh | None:
    """Returns the mesh of the arrays' types, if that has Explicit axes."""
    return next((mesh for x in arrays if (mesh := jax.typeof(x).sharding.mesh).explicit_axes), None)


def mesh_axes(array: jax.Array) -> list[tuple[Any, ...]]:
    """Returns the Explicit mesh axes that divide each axis."""
    return [x if isinstance(x, tuple) else (x,) if x else () for x in jax.typeof(array).sharding.spec]


def resharded(array: jax.Array, mesh: AbstractMesh, spec: PartitionSpec) -> jax.Array:
    sharding = NamedSharding(mesh, spec)
    return array if jax.typeof(array).sharding == sharding else jax.sharding.reshard(array, sharding)


def aligned(work: Pass, mesh: AbstractMesh, arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Returns attention's arrays with Explicit shardings that agree on each label."""
    division = Division.by_types(work, mesh, arrays)
    return [resharded(x, mesh, division.spec(labels, x.ndim)) for labels, x in zip(work.array_labels, arrays)]


def on_explicit_axes(work: Pass, mesh: AbstractMesh, on_device: OnDevice, inputs: Sequence[Any]) -> list[jax.Array]:
    """Runs a pass in a `shard_map`, divided as the types of its inputs say."""
    division = Division.by_types(work, mesh, inputs)
    in_specs = tuple(division.spec(labels, x.ndim) for labels, x in zip(work.input_labels, inputs))
    results = work.result_types(*map(jax.typeof, inputs))
    out_specs = [division.spec(labels, x.ndim) for labels, x in zip(work.result_labels, results)]
    with jax.sharding.use_abstract_mesh(mesh):
        run = jax.shard_map(
            lambda *shards: division.run(on_device, *shards), in_specs=in_specs, out_specs=out_specs, check_vma=False
        )
        return run(*(resharded(x, mesh, spec) for x, spec in zip(inputs, in_specs)))
