"""Rewrites a graph into the one that is compiled: cheaper where no result can show it, and without dead nodes."""

from collections import Counter
from dataclasses import replace

from jax_cutlass.epilogue import gelu, operations, rounds
from jax_cutlass.epilogue.graph import Graph, Node
from jax_cutlass.epilogue.operations import COMPLEX, HIGHEST, NARROW_FLOATS, STATES, VALUE_TYPES

# An extreme is among these, since it must be one of the values that its readers see.
_STEPS = ("floor", "ceil", "round", "rem", "sign", "segment_max", "segment_min")
_SUMS = ("add", "add_any", "sub")
_MAX_FREE = 32
_MERGE_WORK = 10  # It takes about so many instructions to merge a value into a state.


def simplify(graph: Graph, loose: bool = False) -> Graph:
    """Returns the graph that is compiled, with equal nodes merged and fast forms where no result can show them.

    If `loose`, 16-bit arithmetic is done in float32, as XLA may do it. Explicit roundings stay.
    """
    graph = _rewritten(widened(graph) if loose else graph, {})  # Equal nodes must be merged before GELU can be found.
    return _rewritten(graph, gelu.find(graph.nodes, _precise(graph)))


def widened(graph: Graph) -> Graph:
    """Returns the graph with its 16-bit arithmetic done in float32.

    A test of a value still sees it rounded, or it would miss an overflow and disagree with what is stored. A value that
    is stored, or that a test depends on, is rounded for all its readers. Or else `sqrt(z - 1)` could be NaN
    where `z >= 1`.
    """
    rewriter, shared = _Rewriter(), _seen_exactly(graph)
    moved: list[int] = []

    def rounded(index: int) -> int:
        return rewriter.add(Node("convert_element_type", graph.nodes[index].dtype, (moved[index],)))

    for index, node in enumerate(graph.nodes):
        casts = node.op == "convert_element_type" and node.step and graph.nodes[node.args[0]].dtype != node.dtype
        widens = node.args and node.dtype in NARROW_FLOATS and not casts and node.op != "reduce_precision"
        args = tuple(map(rounded if _jumps(node) else moved.__getitem__, node.args))
        moved.append(rewriter.add(replace(node, args=args, dtype="float32" if widens else node.dtype)))
        if widens and index in shared:
            moved[index] = rounded(index)
    outputs = tuple(replace(output, nodes=tuple(moved[i] for i in output.nodes)) for output in graph.outputs)
    return replace(graph, nodes=tuple(rewriter.nodes), outputs=outputs)


def _seen_exactly(graph: Graph) -> set[int]:
    """Returns the nodes with several readers, of which one is memory or leads to a test."""
    stored = [index for output in graph.outputs for index in output.nodes]
    readers = Counter([*stored, *(arg for node in graph.nodes for arg in set(node.args))])
    tested: set[int] = set()
    for index, node in reversed(list(enumerate(graph.nodes))):
        tested.update(node.args if index in tested or _jumps(node) else ())
    return {index for index in tested.union(stored) if readers[index] > 1}


def _jumps(node: Node) -> bool:
    """Returns whether the least change of an argument can show: the node is discontinuous, or not held in a float."""
    return node.op in _STEPS or VALUE_TYPES[node.dtype] != "float"


def _is_wide(node: Node) -> bool:
    return node.dtype in ("float64", *COMPLEX)


def _rewritten(graph: Graph, matches: dict[int, gelu.Match]) -> Graph:
    """Returns the graph with the GELU matches and fast approximations applied, and without equal or dead nodes."""
    precise = _precise(graph)
    rewriter = _Rewriter()
    moved: list[int] = []
    for index, node in enumerate(graph.nodes):
        if index in matches:
            moved.append(matches[index].build(rewriter.add, moved))
        else:
            node = replace(node, args=tuple(moved[arg] for arg in node.args))
            moved.append(rewriter.rewrite(node, quick=index not in precise))

    live = {moved[index] for output in graph.outputs for index in output.nodes}
    for index in reversed(range(len(rewriter.nodes))):
        live.update(rewriter.nodes[index].args if index in live else ())
    kept = {old: new for new, old in enumerate(sorted(live))}
    nodes = tuple(
        replace(rewriter.nodes[old], args=tuple(map(kept.__getitem__, rewriter.nodes[old].args))) for old in kept
    )
    outputs = tuple(replace(output, nodes=tuple(kept[moved[i]] for i in output.nodes)) for output in graph.outputs)
    return replace(graph, nodes=nodes, outputs=outputs)


def work(graph: Graph) -> int:
    """Returns about how many instructions the epilogue takes for one element.

    A few casts and sign changes count as free, but a long chain of them does not.
    """
    nodes = (graph.nodes[index] for index in rounds.per_element(graph))
    costs = [operations.work(node.op, node.attribute) for node in nodes if node.args]
    costs += [_MERGE_WORK for output in graph.outputs if output.reduction in STATES]
    return sum(costs) + 2 * max(0, costs.count(0) - _MAX_FREE)


def _precise(graph: Graph) -> set[int]:
    """Returns the nodes that no fast approximation may replace.

    Those reach a result or a discontinuity without being rounded to 16 bits, or ask for precision. An erfc that is a
    term of a sum is among them too: the quick erfc is the one function whose error a cancelling sum would show beside a
    precise one's.
    """
    found = {index for output in graph.outputs if not output.coarse for index in output.nodes}
    for index, node in reversed(list(enumerate(graph.nodes))):
        if node.dtype in NARROW_FLOATS:
            found.discard(index)
        elif index in found or _jumps(node):
            found.update(node.args)
    terms = (arg for node in graph.nodes if node.op in _SUMS for arg in node.args)
    found.update(arg for arg in terms if graph.nodes[arg].op == "erfc")
    return found | {index for index, node in enumerate(graph.nodes) if node.attribute == HIGHEST or _is_wide(node)}


class _Rewriter:
    """Collects the nodes of a new graph, and merges equal ones."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.indices: dict[Node, int] = {}  # Equal nodes share one index.

    def add(self, node: Node) -> int:
        if self.indices.setdefault(node, len(self.nodes)) == len(self.nodes):
            self.nodes.append(node)
        return self.indices[node]

    def rewrite(self, node: Node, quick: bool) -> int:
        """Adds the node in its compiled form and returns its index. `quick` allows a fast approximation."""
        if node.op == "convert_element_type":
            source = self.nodes[node.args[0]].dtype
            if source == node.dtype:
                return node.args[0]
            if VALUE_TYPES[source] in ("float", "double") and "int" in node.dtype:
                return self.add(replace(node, op="truncate"))
        if quick and node.op in ("logistic", "erfc"):
            return self.add(replace(node, op=f"quick_{node.op}"))
        return self.add(node)
