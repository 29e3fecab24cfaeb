"""Rewrites a graph into the one that is compiled: cheaper where no result can show it, and without dead nodes."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from jax_cutlass.epilogue.graph import Graph, Node
from jax_cutlass.epilogue.operations import NARROW_FLOATS, OPERATIONS, VALUE_TYPES

_ADDS = ("add", "add_any")


def simplify(graph: Graph) -> Graph:
    precise = _precise(graph)
    rewriter = _Rewriter()
    moved: list[int] = []
    for index, node in enumerate(graph.nodes):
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
    """About how many instructions the function takes."""
    return sum(OPERATIONS[node.op].work for node in graph.nodes if node.args)


def constant_of(node: Node) -> float:
    assert isinstance(node.attribute, bytes)
    return np.frombuffer(node.attribute, jnp.dtype(node.dtype))[0].item()


def _precise(graph: Graph) -> set[int]:
    """The nodes that reach some result without being rounded to 16 bits on the way."""
    found = {index for output in graph.outputs if not output.coarse for index in output.nodes}
    for index, node in reversed(list(enumerate(graph.nodes))):
        if node.dtype in NARROW_FLOATS:
            found.discard(index)
        elif index in found:
            found.update(node.args)
    return found


class _Rewriter:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.indices: dict[Node, int] = {}  # equal nodes are one

    def add(self, node: Node) -> int:
        if self.indices.setdefault(node, len(self.nodes)) == len(self.nodes):
            self.nodes.append(node)
        return self.indices[node]

    def rewrite(self, node: Node, quick: bool) -> int:
        if node.op == "convert_element_type":
            source = self.nodes[node.args[0]].dtype
            if source == node.dtype:
                return node.args[0]
            if VALUE_TYPES[source] == "float" and "int" in node.dtype:
                return self.add(replace(node, op="truncate"))
        if quick and node.op in ("logistic", "erfc"):
            return self.add(replace(node, op=f"quick_{node.op}"))
        if quick and node.dtype == "float32":
            node = self._without_tanh(node)
        return self.add(node)

    def _without_tanh(self, node: Node) -> Node:
        """GELU and its derivative need tanh only as a part of 1 + tanh and 1 - tanh, which are cheaper."""
        if node.op == "sub" and self._is_one(node.args[0]) and self._is_tanh(node.args[1]):
            return self.nodes[self._one_minus(node.args[1])]
        if node.op == "one_minus_square" and self._is_tanh(node.args[0]):
            return Node("mul", "float32", (self._plus_one(node.args[0]), self._one_minus(node.args[0])))
        for x, y in (node.args, node.args[::-1]) if node.op in _ADDS else ():
            if self._is_one(x) and self._is_tanh(y):
                return self.nodes[self._plus_one(y)]
            factors = self.nodes[y].args
            for same, tanh in (factors, factors[::-1]) if self.nodes[y].op == "mul" else ():
                if same == x and self._is_tanh(tanh):
                    return Node("mul", "float32", (x, self._plus_one(tanh)))
        return node

    def _is_one(self, index: int) -> bool:
        return self.nodes[index].op == "constant" and constant_of(self.nodes[index]) == 1

    def _is_tanh(self, index: int) -> bool:
        return self.nodes[index].op == "tanh"

    def _one_minus(self, tanh: int) -> int:
        two = self.add(Node("constant", "float32", attribute=np.float32(2).tobytes()))
        return self.add(Node("sub", "float32", (two, self._plus_one(tanh))))

    def _plus_one(self, tanh: int) -> int:
        return self.add(replace(self.nodes[tanh], op="quick_one_plus_tanh"))
