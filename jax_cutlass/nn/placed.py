"""Divides a layer's experts between the devices of a mesh.

Each device routes its own tokens through its share of the experts and of their hidden width, and an all-reduce adds the
partial results.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jax_cutlass.ir import scopes
from jax_cutlass.nn import activations
from jax_cutlass.nn.experts import Experts
from jax_cutlass.primitives.separable import Separable
from jax_cutlass.runtime import jax_internals

_HELD, _HIDDEN = 1, 2  # These label the experts and their hidden width under Auto axes. The tokens' axes follow.


def routed(experts: Experts, *arrays: jax.Array) -> jax.Array:
    """Returns `experts.routed(*arrays)`, on whatever mesh the arrays have."""
    is_explicit = _is_sharded(arrays)
    if (is_explicit or _has_auto_axes(arrays)) and activations.can_divide_rows(experts.gated, arrays[3].shape[2]):
        return _on_explicit_axes(experts, *arrays) if is_explicit else _on_auto_axes(experts, *arrays)
    return _whole(experts.routed, arrays) if is_explicit else experts.routed(*arrays)


def shared(experts: Experts, *arrays: jax.Array) -> jax.Array:
    """Returns `experts.shared(*arrays)`, likewise."""
    if not _is_sharded(arrays):
        return experts.shared(*arrays)
    if not activations.can_divide_rows(experts.gated, arrays[1].shape[1]):
        return _whole(experts.shared, arrays)
    x, gate, *_ = arrays = tuple(map(jnp.asarray, arrays))
    hidden = _mesh_axes(gate, 1, x) if activations.can_divide_width(experts.gated, gate.shape[1]) else ()
    specs = _token_spec(x), *[PartitionSpec(None, hidden)] * 2, PartitionSpec(hidden, None)
    return _mapped(lambda *own: lax.psum(experts.shared(*own), hidden), arrays, specs)


def _is_sharded(arrays: Sequence[jax.Array]) -> bool:
    return any(any(jax.typeof(each).sharding.spec) for each in jax.tree.leaves(arrays))


def _has_auto_axes(arrays: Sequence[jax.Array]) -> bool:
    """Returns whether XLA's partitioner is to divide these arrays in a compiled program."""
    meshes = jax.sharding.get_abstract_mesh(), *(jax.typeof(each).sharding.mesh for each in jax.tree.leaves(arrays))
    mesh = next((each for each in meshes if not each.empty), None)
    return bool(mesh and mesh.size > 1 and mesh.are_all_axes_auto and arrays[0].size and not jax_internals.is_eager())


def _mesh_axes(weight: jax.Array, axis: int, x: jax.Array) -> tuple[Any, ...]:
    """Returns the mesh axes that divide an axis of a weight, and not the tokens."""
    of_tokens = jax.tree.leaves(tuple(jax.typeof(x).sharding.spec[:-1]))
    return tuple(name for name in jax.tree.leaves(jax.typeof(weight).sharding.spec[axis]) if name not in of_tokens)


def _token_spec(x: jax.Array) -> PartitionSpec:
    return PartitionSpec(*jax.typeof(x).sharding.spec[:-1], None)


def _mapped(
    function: Callable[..., jax.Array], arrays: Sequence[jax.Array], specs: Sequence[PartitionSpec]
) -> jax.Array:
    """Runs the function on the shards that the specs give. Its result is divided as the first array is."""
    mesh = next(jax.typeof(each).sharding.mesh for each in arrays if _is_sharded([each]))
    placed = (jax.sharding.reshard(x, NamedSharding(mesh, spec)) for x, spec in zip(arrays, specs))
    return jax.shard_map(function, mesh=mesh, in_specs=tuple(specs[: len(arrays)]), out_specs=specs[0])(*placed)


def _whole(function: Callable[..., jax.Array], arrays: Sequence[jax.Array]) -> jax.Array:
    """Runs all of the function on each device, and divides its result as the tokens are."""
    result = _mapped(function, tuple(map(jnp.asarray, arrays)), [PartitionSpec()] * len(arrays))
    return jax.sharding.reshard(result, NamedSharding(jax.typeof(result).sharding.mesh, _token_spec(arrays[0])))


def _on_explicit_axes(experts: Experts, *arrays: jax.Array) -> jax.Array:
    # Quantized experts are dequantized first, since a shard need not hold whole blocks.
    x, _, _, gate, *_ = arrays = tuple(map(jnp.asarray, arrays))
    held = _mesh_axes(gate, 0, x)
    hidden = _mesh_axes(gate, 2, x) if activations.can_divide_width(experts.gated, gate.shape[2]) else ()
    weights = *[PartitionSpec(held, None, hidden)] * 2, PartitionSpec(held, hidden, None)

    def run(*own: jax.Array) -> jax.Array:
        first = lax.axis_index(held) * len(own[-1]) if held else None
        return lax.psum(experts.routed(*own, first=first), held + hidden)

    return _mapped(run, arrays, (*[_token_spec(x)] * 3, *weights, *[PartitionSpec(held, hidden)] * 2))


def _on_auto_axes(experts: Experts, *arrays: jax.Array) -> jax.Array:
    x, _, _, gate, *_ = arrays
    is_alike = activations.can_divide_width(experts.gated, gate.shape[2])
    # The shards are traced later, when what the activation closes over may have changed.
    experts = replace(experts, gated=activations.frozen(experts.gated, 1 if is_alike else gate.shape[2], x.dtype))
    (leaves, tree), tokens = jax.tree.flatten(arrays), (*range(_HIDDEN + 1, _HIDDEN + x.ndim), None)
    hidden = _HIDDEN if len(leaves) == len(arrays) and is_alike else None
    held = _HELD if all(len(each) in (1, experts.count) for each in leaves[3:] if each.ndim) else None
    whole = *[(held, None, hidden)] * 2, (held, hidden, None), *[(held, hidden)] * 2
    # A quantized weight keeps its hidden width whole. Its scales may be shared by all experts.
    weights = [
        own
        if each.shape == weight.shape
        else tuple(held if x == (0, experts.count) else None for x in enumerate(each.shape))
        for own, weight in zip(whole, arrays[3:])
        for each in jax.tree.leaves(weight)
    ]

    def run(*own: jax.Array) -> list[jax.Array]:
        numbers = own[-1]  # These are the indices of the device's experts.
        first = numbers[0] if len(numbers) < experts.count else None
        return [experts.routed(*jax.tree.unflatten(tree, own[:-1]), first=first)]

    work = Separable(scopes.in_current_scope(run), (*[tokens] * 3, *weights, (held,)), (tokens,))
    return work(*leaves, jnp.arange(experts.count, dtype=jnp.int32))[0]
