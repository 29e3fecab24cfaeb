"""The primitive for one planned kernel, on one device or on a mesh. It exists only while a program is lowered."""

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jax_cutlass.lowering.kernel_call import Call
from jax_cutlass.lowering.meshes.partitioner import on_auto_axes
from jax_cutlass.lowering.meshes.shards import Axes, Division, axes_of
from jax_cutlass.plan.layout import Labels
from jax_cutlass.primitives import rules


def _run(*operands: jax.Array, call: Call, mesh: AbstractMesh | None, results: Sequence[Any]) -> list[jax.Array]:
    """Runs the call on one device or on the mesh's shards. `results` are the types that the outputs are to have."""
    if mesh is not None and mesh.explicit_axes:
        with jax.sharding.use_abstract_mesh(mesh):
            return _on_explicit_axes(operands, call, mesh, results)
    shaped = [array.reshape(call.shape(labels)) for array, labels in zip(operands, call.operand_labels)]
    written = call.run(shaped) if mesh is None else on_auto_axes(shaped, call, mesh)
    return [array.reshape(result.shape) for array, result in zip(written, results)]


def _on_explicit_axes(
    operands: Sequence[jax.Array], call: Call, mesh: AbstractMesh, results: Sequence[Any]
) -> list[jax.Array]:
    """Runs the call in a `shard_map`, divided as the types of its operands and results say."""

    def axes(labels: Labels, aval: Any) -> Axes:
        """Returns the mesh axes of each label. Where one axis has two labels, its mesh axes go to the first."""
        before = [math.prod(call.shape(labels[:index])) for index in range(len(labels))]
        names = {math.prod(aval.shape[:axis]): x for axis, x in enumerate(aval.sharding.spec) if aval.shape[axis] != 1}
        return axes_of(labels, PartitionSpec(*map(names.get, before)))

    def placed(array: jax.Array, shape: Sequence[int], spec: PartitionSpec) -> jax.Array:
        """Returns the array with this shape and this sharding."""
        if [x for x in array.shape if x != 1] != [x for x in shape if x != 1]:
            return jax.lax.reshape(array, shape, out_sharding=NamedSharding(mesh, spec))
        array = jax.lax.squeeze(array, [axis for axis, size in enumerate(array.shape) if size == 1])
        array = jax.lax.expand_dims(array, [axis for axis, size in enumerate(shape) if size == 1])
        return jax.sharding.reshard(array, NamedSharding(mesh, spec))

    given = list(map(axes, call.operand_labels, map(jax.typeof, operands)))
    division = Division.of(call, mesh, given, list(map(axes, call.result_labels, results)))
    in_specs = tuple(division.operand_specs)
    run = jax.shard_map(division.run, mesh=mesh, in_specs=in_specs, out_specs=division.result_specs, check_vma=False)
    written = run(*map(placed, operands, map(call.shape, call.operand_labels), in_specs))
    return [placed(array, result.shape, result.sharding.spec) for array, result in zip(written, results)]


kernel_p = rules.composite("jax_cutlass_kernel", _run, multiple_results=True)
kernel_p.def_abstract_eval(lambda *_, call, mesh, results: results)  # Tracing the call would compile its kernel.
