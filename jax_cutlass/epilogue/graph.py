"""An epilogue as a function of one element, and the arrays that feed it. It holds no extents."""

from collections.abc import Hashable
from dataclasses import dataclass

from jax_cutlass.plan.layout import Labels


@dataclass(frozen=True)
class Node:
    """`op` is a JAX primitive's name, or a leaf: "accumulator", "input" or "constant"."""

    op: str
    dtype: str
    args: tuple[int, ...] = ()  # earlier nodes
    attribute: Hashable = None  # a leaf's index, a constant's bytes, or the primitive's one parameter


@dataclass(frozen=True)
class Input:
    dtype: str
    labels: Labels


@dataclass(frozen=True)
class Output:
    node: int
    dtype: str
    labels: Labels


@dataclass(frozen=True)
class Graph:
    nodes: tuple[Node, ...]
    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]
