"""Evaluates an epilogue graph in plain JAX, for sums that do not come from a kernel's own accumulators.

The graph must be as it was traced, or widened, since simplifying it adds operations that JAX lacks.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cutlass.epilogue import states
from jax_cutlass.epilogue.graph import Graph, Node
from jax_cutlass.epilogue.operations import NARROW_FLOATS, STATES, TOTALS
from jax_cutlass.plan.layout import Labels

# Given a reduction's name and one device's totals of segments, this returns those of the whole segments.
Completing = Callable[[str, jax.Array], jax.Array]


def evaluate(
    graph: Graph, sums: Sequence[jax.Array], inputs: Sequence[jax.Array], completing: Completing | None = None
) -> list[jax.Array]:
    """Returns the graph's outputs, given the one or two products in `sums` and the epilogue's `inputs`.

    Each array has one axis for each of its labels. `completing` is needed if the arrays hold parts of segments.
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

    def along_segment(node: Node) -> jax.Array:
        assert graph.segment
        args = [values[index] for index in node.args]
        if node.op in TOTALS:
            axes = [labels.index(label) for label in graph.segment.labels]
            total = getattr(lax, TOTALS[node.op])(args[0].astype(jnp.float32), axes)
            total = completing(TOTALS[node.op], total) if completing else total
            return jnp.broadcast_to(lax.expand_dims(total, axes), shape).astype(node.dtype)
        if node.op == "by_side":
            return jnp.where(args[0], args[2], args[1]).astype(node.dtype)
        assert graph.segment.pair is not None
        if node.op == "side":
            return spread(jnp.arange(2) == 1, (graph.segment.pair,), 0)
        return lax.rev(sums[0], [labels.index(graph.segment.pair)]).astype(node.dtype)

    def compute(node: Node) -> jax.Array:
        attribute: Any = node.attribute
        if node.op in ("partner", "side", "by_side", *TOTALS):
            return along_segment(node)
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

    inputs, values = as_read(graph, inputs), list[jax.Array]()
    for node in graph.nodes:
        values.append(compute(node))

    results = []
    for output in graph.outputs:
        halves = [values[index] for index in output.nodes]
        array, own = (halves[0], labels) if len(halves) == 1 else (jnp.stack(halves), (graph.pair, *labels))
        lacking = [axis for axis, label in enumerate(own) if label not in output.labels]
        if output.reduction in STATES:
            array = states.of_values(output.reduction, array, axes=lacking)
        elif output.reduction:
            array = getattr(lax, output.reduction)(array, lacking)
        elif graph.is_per_segment(output):
            array = array[tuple(0 if axis in lacking else slice(None) for axis in range(array.ndim))]
        kept = [label for label in own if label in output.labels]
        results.append(array.transpose([kept.index(label) for label in output.labels]).astype(output.dtype))
    return results


def as_read(graph: Graph, inputs: Sequence[jax.Array]) -> list[jax.Array]:
    """Returns the inputs, with the two halves of a segment exchanged in those that are read at a partner's column."""
    pair = graph.segment and graph.segment.pair
    return [lax.rev(x, [own.labels.index(pair)]) if own.flipped else x for x, own in zip(inputs, graph.inputs)]
