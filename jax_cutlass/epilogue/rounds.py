"""Orders the totals of an epilogue's segments into rounds, each of which is one more pass over the accumulators."""

from collections.abc import Iterable

from jax_cutlass.epilogue.graph import Graph
from jax_cutlass.epilogue.operations import TOTALS


def totals(graph: Graph) -> dict[int, int]:
    """Maps the node of each total to its round, which follows those of all the totals that its terms need."""
    found: dict[int, int] = {}
    waits: list[int] = []  # How many rounds each node waits for.
    for index, node in enumerate(graph.nodes if graph.segment else ()):
        waits.append(max((waits[arg] for arg in node.args), default=0))
        if node.op in TOTALS:
            found[index] = waits[index]
            waits[index] += 1
    return found


def nodes_by_round(graph: Graph) -> list[set[int]]:
    """Returns the nodes that each round computes."""
    found = totals(graph)
    rounds = ([index for index in found if found[index] == each] for each in sorted({*found.values()}))
    return [{*own, *needed(graph, (graph.nodes[index].args[0] for index in own))} for own in rounds]


def early_inputs(graph: Graph) -> set[int]:
    """Returns the indices of the inputs that the rounds read."""
    nodes = (graph.nodes[index] for own in nodes_by_round(graph) for index in own)
    return {node.attribute[0] for node in nodes if node.op == "input" and isinstance(node.attribute, tuple)}


def per_element(graph: Graph) -> list[int]:
    """Returns the nodes that a kernel computes for each element, as often as it does. The others follow from totals."""
    if not graph.segment:
        return list(range(len(graph.nodes)))
    varying: set[int] = set()
    for index, node in enumerate(graph.nodes):
        labels = graph.inputs[node.attribute[0]].labels if isinstance(node.attribute, tuple) else ()
        is_leaf = node.op in ("accumulator", "partner") or not {*labels}.isdisjoint(graph.segment.labels)
        if is_leaf or (node.op not in TOTALS and not varying.isdisjoint(node.args)):
            varying.add(index)
    passes = [*nodes_by_round(graph), needed(graph, (index for output in graph.outputs for index in output.nodes))]
    return [*totals(graph), *(index for own in passes for index in sorted(own & varying))]


def needed(graph: Graph, roots: Iterable[int]) -> set[int]:
    """Returns the roots and the nodes that they are computed from, back to the totals."""
    found = set(roots)
    for index, node in reversed(list(enumerate(graph.nodes))):
        found.update(node.args if index in found and node.op not in TOTALS else ())
    return found
