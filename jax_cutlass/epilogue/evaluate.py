"""Evaluates an epilogue graph in plain JAX, for sums that do not come from a kernel's own accumulators.

The graph must be as it was traced, or widened, since simplifying it adds operations that JAX lacks.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cutlass.epilogue.graph import Graph, Node
from jax_cutlass.epilogue.operations import NARROW_FLOATS
from jax_cutlass.plan.layout import Labels


def evaluate(graph: Graph, sums: Sequence[jax.Array], inputs: Sequence[jax.Array]) -> list[jax.Array]:
    """Returns the graph's outputs, given the one or two products in `sums` and the epilogue's `inputs`.

    Each array has one axis for each of its labels.
    """
    labels = tuple(label for label in graph.labels if label != graph.pair)
    shape = tuple(extent for label, extent in zip(graph.labels, sums[0].shape) if label != graph.pair)

    def spread(array: jax.Array, own: Labels, half: int) -> jax.Array:
        """Selects one gate half of an array whose labels are `own`, and broadcasts it to the product's shape."""
        if graph.pair in own:
            array = lax.index_in_dim(array, half, own.index(graph.pair), keepdims=False)
        own = tuple(label for label in own if label != graph.pair)
        order = [label for label in labels if label in own]
        return lax.broadcast_in_dim(array.transpose([own.index(x) for x in order]), shape, [*map(labels.index, order)])

    def compute(node: Node) -> jax.Array:
        attribute: Any = node.attribute
        if node.op == "accumulator":
            return spread(sums[attribute % len(sums)], graph.labels, attribute).astype(node.dtype)
        if node.op == "input":
            return spread(inputs[attribute[0]], graph.inputs[attribute[0]].labels, attribute[1])
        if node.op == "constant":
            return lax.full_like(sums[0], np.frombuffer(attribute, jnp.dtype(node.dtype))[0], node.dtype, shape)
        if node.op == "convert_element_type":
            return values[node.args[0]].astype(node.dtype)
        assert node.step
        args = [values[index] for index in node.args]
        if node.dtype == "float32":  # The node may have been widened, while its arguments were not.
            args = [x.astype(jnp.float32) if x.dtype.name in NARROW_FLOATS else x for x in args]
        return node.step.primitive.bind(*args, **node.step.params).astype(node.dtype)

    values: list[jax.Array] = []
    for node in graph.nodes:
        values.append(compute(node))

    results = []
    for output in graph.outputs:
        halves = [values[index] for index in output.nodes]
        array, own = (halves[0], labels) if len(halves) == 1 else (jnp.stack(halves), (graph.pair, *labels))
        if output.reduction:
            array = getattr(lax, output.reduction)(array, [i for i, x in enumerate(own) if x not in output.labels])
        kept = [label for label in own if label in output.labels]
        results.append(array.transpose([kept.index(label) for label in output.labels]).astype(output.dtype))
    return results
