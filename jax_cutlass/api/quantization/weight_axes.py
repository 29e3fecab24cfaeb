"""Finds a model's weights and the axes that their products sum over, so that blocks can lie along those.

An NNX or Equinox layer says what its weight is. In a tree of plain arrays, as Linen's is, the evidence is a weight's
name, its shape, its bias and the weights beside it. A block must not span the axis of a stack, which `scan` divides,
so a weight is left if its summed axis could be that one, and columns that could be share no scales.
"""

import functools
import itertools
import math
import re
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jax_cutlass.api.quantization.stacks import Shape, Stacks
from jax_cutlass.plan.quantization import BLOCK_UNIT

_EXPERTS = ("gate", "up", "down")  # These are the weights of `MoE`.
_GENERAL = re.compile(r"(general|einsum)[^/]*$", re.IGNORECASE)
_PROJECTION = re.compile(r"general|einsum|att(n|ention)|(^|/)(query|key|value|out|w?[qkvo]|qkv)(_proj)?$", re.I)
_MIXTURE = re.compile("expert|moe", re.IGNORECASE)
_FILTER = "it is a convolution's filter, or has the shape of one"
_UNKNOWN = "its shape does not tell which axis is summed"
_MOST_LAYERS = 255  # A longer axis is a model's width, if the axes after it are shorter.
_MOST_EXPERTS = 512  # A longer first axis is a model's width, if the last one could index layers.


class Axes(NamedTuple):
    """The roles of a weight's axes. Any others index layers or experts."""

    terms: Sequence[int]
    columns: Sequence[int]  # These are only the columns that may share a scale.
    stack_leads: bool = True  # Whether any stack is known to lie on the first axes.
    stack_trails: bool = False  # Whether there is reason to think that one lies on the last axis.

    @classmethod
    def of(cls, rank: int, first: int, count: int = 1) -> "Axes":
        """Returns the axes of a weight that has `count` summed axes from `first` on, and then its columns."""
        return cls(range(rank)[first:][:count], range(rank)[first:][count:])

    def block(self, pair: Shape, shape: Shape) -> Shape:
        """Returns the weight's own block, for one that is given as a pair of terms and columns."""
        sizes = _spread(pair[0], self.terms, shape) | _spread(pair[1], self.columns[-1:], shape)
        return tuple(sizes.get(axis, 1) for axis in range(len(shape)))


def _spread(size: int, axes: Sequence[int], shape: Shape) -> dict[int, int]:
    """Divides a block among axes that a product merges, such as heads and their width. It never becomes larger."""
    if len(axes) < 2 or size == 1:
        return dict.fromkeys(axes, size)
    if size == -1 or size >= math.prod(shape[axis] for axis in axes):
        return dict.fromkeys(axes, -1)
    width = shape[axes[-1]]
    if (common := math.gcd(size, width)) % BLOCK_UNIT == 0:
        return {axes[-1]: width if width <= size else common}
    fewest = BLOCK_UNIT // math.gcd(BLOCK_UNIT, width)  # This many heads make a block that kernels read.
    if (heads := size // (width * fewest) * fewest) and axes[-2] + 1 == axes[-1] < len(shape) - 1:
        return {axes[-2]: heads, axes[-1]: -1}
    return {axes[-1]: size}


class Model:
    """A model's nodes and the shapes of its arrays, each by its path."""

    def __init__(self, nodes: Mapping[str, Any], shapes: Mapping[str, Shape]) -> None:
        self._nodes, self._shapes, self._stacks = nodes, shapes, Stacks(shapes)
        self._kernels = defaultdict[str, set[Shape]](set)  # These are the kernels of each module's own layers.
        for path, shape in shapes.items():
            if path.endswith("/kernel"):
                self._kernels[_parent(_parent(path))].add(shape)
        # Linen's `WeightNorm` and `SpectralNorm` name their state after the kernel, with or without their own name.
        owners = (found[1].split("/") for path in shapes if (found := re.fullmatch(r"(.*/kernel)/(scale|u)", path)))
        self._normed = {
            (*x[:index], *x[index + 1 :]) for x in map(_in_collection, owners) for index in range(len(x) + 1)
        }

    def axes(self, path: str) -> Axes | str:
        """Returns the axes of the array at this path, or else why it is not taken for a weight."""
        shape, name, layer = self._shapes[path], path.rpartition("/")[2], self._nodes.get(_parent(path))
        rank, equinox = len(shape), sys.modules.get("equinox")
        if rank < 2:
            return "it is no matrix"
        if name == "weight" and equinox and isinstance(layer, equinox.nn.Linear):
            extents = _extents(layer, "out_features") + _extents(layer, "in_features")
            return _stacked(Axes([1], [0]), extents, shape, set()) or Axes([rank - 1], [rank - 2])
        if name in _EXPERTS and rank == 3:
            return Axes.of(rank, -2)
        if name in _EXPERTS and rank > 3 and all(experts := {self._beside(path, x) for x in _EXPERTS}):
            if _may_be_stack(rank - 2, shape, (), "", experts):
                return _UNKNOWN
            return self._checked(_guarded(Axes.of(rank, -2), shape), path)
        if name.startswith("shared_") and name.removeprefix("shared_") in _EXPERTS:
            return Axes.of(rank, 0) if rank == 2 else self._checked(_guarded(Axes.of(rank, -2), shape), path)
        if name != "kernel":
            return "it is not the weight of a known kind of layer"
        if _in_collection(path.split("/")) in self._normed:
            return "a norm of Linen's wraps its layer, and takes only plain arrays"
        kernels = {shape, *(each for each in self._kernels[_parent(_parent(path))] if len(each) > 2)}
        if declared := _declared(layer, shape, kernels):
            return declared
        if rank == 2:
            return Axes.of(rank, 0)
        if hasattr(layer, "kernel_size") or "conv" in _parent(path).rpartition("/")[2].lower():
            return _FILTER
        return self._checked(_inferred(shape, self._beside(path, "bias"), _parent(path), kernels), path)

    def _checked(self, axes: Axes | str, path: str) -> Axes | str:
        """Checks inferred axes against the other arrays of the model, which may show a stack on one of them."""
        if isinstance(axes, str):
            return axes
        shape, layer = self._shapes[path], _parent(path)
        # By its name, such a kernel needs no stack to explain its three axes.
        has_heads = _PROJECTION.search(layer) and max(shape[1:]) <= _MOST_LAYERS + 1
        is_explained = len(shape) == 3 and (_MIXTURE.search(layer) or (has_heads and 0 in axes.terms))
        is_stack = functools.partial(self._stacks.is_evident if is_explained else self._stacks.is_plausible, path)
        # The inference has already weighed the short axes.
        if any(is_stack(x) if shape[x] > _MOST_LAYERS else self._stacks.is_evident(path, x) for x in axes.terms):
            return _UNKNOWN
        if any(map(is_stack, axes.columns)) or is_stack(len(shape) - 1):
            return Axes(axes.terms, (), stack_leads=False, stack_trails=is_stack(len(shape) - 1))
        return axes

    def _beside(self, path: str, name: str) -> Shape:
        return self._shapes.get(f"{_parent(path)}/{name}".removeprefix("/"), ())


def _parent(path: str) -> str:
    return path.rpartition("/")[0]


def _in_collection(names: Sequence[str]) -> tuple[str, ...]:
    return tuple(name for name in names if name not in ("params", "batch_stats"))


def _declared(layer: Any, shape: Shape, kernels: set[Shape]) -> Axes | str | None:
    """Returns the axes that an NNX `Linear`, `LinearGeneral` or `Einsum` declares."""
    equation = getattr(layer, "einsum_str", None)
    if isinstance(equation, str) and (match := re.fullmatch(r"(.*),(\w+)->(.*)", equation.replace(" ", ""))):
        terms = [axis for axis, letter in enumerate(match[2]) if letter not in match[3]]
        columns = [axis for axis, letter in enumerate(match[2]) if letter in match[3] and letter not in match[1]]
        return _stacked(Axes(terms, columns), _extents(layer, "kernel_shape"), shape, kernels) if terms else None
    inputs, outputs = _extents(layer, "in_features"), _extents(layer, "out_features")
    own = Axes.of(len(inputs + outputs), 0, len(inputs))
    return None if hasattr(layer, "kernel_size") else _stacked(own, inputs + outputs, shape, kernels)


def _extents(layer: Any, name: str) -> tuple[Any, ...]:
    found: Any = getattr(layer, name, None)
    return tuple(found) if isinstance(found, tuple | list) else (1 if found == "scalar" else found,)


def _stacked(axes: Axes, extents: Shape, shape: Shape, kernels: set[Shape]) -> Axes | str | None:
    """Finds the axes of a layer's own weight, which has these extents, in a stack of such weights."""
    places = [
        x for x in itertools.combinations(range(len(shape)), len(extents)) if tuple(shape[i] for i in x) == extents
    ]
    if not places:
        return None
    if len(extents) > 2:  # Attention may have as many heads as layers, but its projections share only the stack's axis.
        unshared = set(range(len(shape))) - _shared_axes(shape, kernels)
        places = [x for x in places if unshared.issubset(x)] or places
    own = max(places, key=lambda x: (x[0] - x[-1], x))  # A stack most often comes first, and otherwise last.
    sure = set(own).intersection(*places)
    terms, columns = ([own[x] for x in role if own[x] in sure] for role in (axes.terms, axes.columns))
    leads = len(places) == 1 and own[0] + len(own) == len(shape)
    return Axes(terms, columns, leads, stack_trails=len(shape) - 1 not in sure) if terms else _UNKNOWN


def _shared_axes(shape: Shape, kernels: set[Shape]) -> set[int]:
    """Returns the axes on which a module's kernels of this rank all have one extent, as they have on a stack's."""
    alike = [each for each in kernels if len(each) == len(shape)]
    return {axis for axis, extent in enumerate(shape) if all(each[axis] == extent for each in alike)}


def _inferred(shape: Shape, bias: Shape, layer: str, kernels: set[Shape]) -> Axes | str:
    """Returns the axes of a kernel of rank 3 or more whose layer does not declare them."""
    found: Axes | str | None = _of_attention(shape, kernels)
    if found and _PROJECTION.search(layer):
        return found
    if not found and shape[0] > _MOST_EXPERTS and shape[-1] <= _MOST_LAYERS and bias in ((), shape[1:]):
        found = Axes.of(len(shape), 0)
    found = found or _by_bias(shape, bias, layer) or _by_shape(shape, layer, kernels)
    if isinstance(found, Axes) and any(_may_be_stack(axis, shape, bias, layer, kernels) for axis in found.terms):
        return _UNKNOWN
    return _guarded(found, shape)


def _may_be_stack(axis: int, shape: Shape, bias: Shape, layer: str, kernels: set[Shape]) -> bool:
    """Returns whether the axis that seems to be summed could index layers."""
    extent, after, shared = shape[axis], shape[axis + 1 :], _shared_axes(shape, kernels)
    own_bias = bias[:axis] + bias[axis + 1 :]
    if axis not in shared or (bias and (bias[axis:][:1], own_bias[-1:]) != ((extent,), shape[-1:])):
        return False
    has_heads = _PROJECTION.search(layer) and len(after) > 1
    is_width = extent > _MOST_LAYERS and 4 * extent >= math.prod(after)
    if has_heads and (is_width or (len(kernels) == 1 and after[-2] < BLOCK_UNIT)):
        return False
    if extent <= _MOST_LAYERS:
        return not (len(shape) == 3 and _MIXTURE.search(layer))
    # A long stack comes first and holds small weights, or is all that the kernels have in common.
    return (axis == 0 and max(after) <= _MOST_LAYERS) or (shared == {axis} and not _PROJECTION.search(layer))


def _guarded(axes: Axes | str, shape: Shape) -> Axes | str:
    """Notes of inferred axes that a stack may be among the columns, if any of those is short enough."""
    if isinstance(axes, str) or min(shape[axis] for axis in axes.columns) > _MOST_LAYERS:
        return axes
    return Axes(axes.terms, (), stack_leads=False)


def _of_attention(shape: Shape, kernels: set[Shape]) -> Axes | None:
    """Recognises projections by a pair of kernels [..., width, heads, depth] and [..., heads, depth, width]."""
    for *stack, width, heads, depth in sorted(each for each in kernels if len(each) > 2):
        if heads < width and (output := (*stack, heads, depth, width)) in kernels:
            if shape == output:
                return Axes.of(len(shape), len(stack), 2)
            if shape[: len(stack) + 1] == (*stack, width) and shape[-1] == depth and len(shape) > len(stack) + 2:
                return Axes.of(len(shape), len(stack))  # Keys and values may have fewer heads.
    return None


def _by_bias(shape: Shape, bias: Shape, layer: str) -> Axes | str | None:
    """Finds the summed axes as those that the bias lacks. A filter has several, and so has an output projection."""
    count = len(shape) - len(bias)
    for first in reversed(range(len(bias) * (count > 0))):
        if shape[:first] + shape[first + count :] == bias:
            is_dense = count == 1 or _GENERAL.search(layer) or (count == 2 and _PROJECTION.search(layer))
            return Axes.of(len(shape), first, count) if is_dense else _FILTER
    return None


def _by_shape(shape: Shape, layer: str, kernels: set[Shape]) -> Axes | str:
    """Finds the summed axis by its extent, since a model is wider than it has layers, experts or heads."""
    rank, window = len(shape), shape[-4:-2]
    longest = max(reversed(range(rank - 1)), key=shape.__getitem__)
    has_experts, is_projection = _MIXTURE.search(layer), _PROJECTION.search(layer)
    is_small = len(window) == 2 and max(window) <= (32 if shape[-2] == 3 else 16) and not has_experts
    if is_small and (window[0] == window[1] or window[0] * window[1] % 2 or shape[-2] <= 4):
        return _FILTER
    if shape[longest] > (_MOST_EXPERTS if has_experts else _MOST_LAYERS):
        return Axes.of(rank, longest)
    if 4 * shape[longest] >= math.prod(shape[longest + 1 :]):
        # A long stack of small weights has such a shape too, but all of its kernels have that extent.
        differs = any(each[longest] != shape[longest] for each in kernels if len(each) > longest + 2)
        return Axes.of(rank, longest) if longest == rank - 2 or is_projection or differs else _UNKNOWN
    if shape[-2] >= BLOCK_UNIT or (longest == rank - 2 and shape[-2] > 4):
        return Axes.of(rank, -2)
    if is_projection and shape[longest] >= BLOCK_UNIT and shape[-1] <= _MOST_LAYERS + 1:
        return Axes.of(rank, longest)  # Its last axis is a head's depth. That of a stack of low-rank weights is longer.
    return _UNKNOWN
