"""Draws ragged products that gather their rows, and sums of two ragged products, as a layer of experts has them."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np

import jax_cutlass as jc
from soak import ragged
from soak.any_gain import any_group
from soak.configured import configured
from soak.draws import HALVES, Draw, Problem
from soak.epilogues import FUNCTIONS, Epilogue


def _fused(draw: Draw, function: Any, arguments: list[Any], reference: Any) -> Problem:
    return Problem(
        lambda *arrays, config, implementation: jc.fuse(function, implementation=implementation)(*arrays),
        arguments,
        reference,
        lowering=lambda: configured(draw, lambda problem: problem.demands.group_mode, any_group()),
    )


def _tokens(draw: Draw, rows: int, width: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns tokens, indices that repeat and of which some are out of range, and the rows that those give."""
    tokens = draw.array(draw.between(2, rows // 2), width)
    indices = draw.rng.integers(0, len(tokens) + 2, rows, np.int32)
    return tokens, indices, tokens.take(indices, 0, mode="clip")


def gathered(draw: Draw) -> Problem:
    """Returns a forward product of gathered rows, which may be gated."""
    draw.numbers(*HALVES)
    halves = draw.choose("sides", 1, 2)
    draw.configure("ragged", gated=halves == 2)
    groups = ragged.group_count(draw)
    m, n, k = (max(x, 4) for x in draw.extents(halves, groups * halves))
    (tokens, indices, rows), weights = _tokens(draw, m, k), tuple(draw.array(groups, k, n) for _ in range(halves))
    sizes = ragged.group_sizes(draw, groups, m)
    epilogue = Epilogue(draw, ["gated"] if halves == 2 else (None, *FUNCTIONS), (m, n), 2 * k**0.5)

    def function(tokens: Any, indices: Any, weights: Any, sizes: Any, *arrays: Any) -> Any:
        w = weights if halves == 2 else weights[0]
        return jc.ragged_dot(tokens[indices], w, sizes, **epilogue.keywords(arrays), **draw.options)

    by_rows = functools.partial(ragged.by_rows, sizes)
    reference = epilogue.reference(lambda: [draw.product(by_rows, rows, w, k) for w in weights])
    return _fused(draw, function, [tokens, indices, weights, sizes, *epilogue.arrays], reference)


def gathered_sum(draw: Draw) -> Problem:
    """Returns a weight's gradient, with the gathered rows on either side."""
    draw.numbers(*HALVES)
    draw.configure("ragged_sum")
    groups, step = ragged.group_count(draw), draw.choose("order", 1, -1)
    m, n, k = (max(x, 4) for x in draw.extents(groups, inner_rows=True))
    (width, other), k = (m, n)[::step], k + draw.between(0, 7)
    (tokens, indices, rows), y = _tokens(draw, k, width), draw.array(k, other)
    sizes = ragged.group_sizes(draw, groups, k)

    def function(tokens: Any, indices: Any, y: Any, sizes: Any) -> Any:
        left, right = (tokens[indices], y)[::step]
        return jc.ragged_dot_general(left, right, sizes, ragged.SUMMED, **draw.options)

    def reference() -> Any:
        left, right = (rows, y)[::step]
        return [(draw.product(functools.partial(ragged.by_terms, sizes), left, right, k), jnp.dtype(draw.result))]

    return _fused(draw, function, [tokens, indices, y, sizes], reference)


def summed(draw: Draw) -> Problem:
    """Returns the sum of two ragged products with the same groups."""
    draw.numbers(*HALVES)
    draw.configure("ragged")
    groups = ragged.group_count(draw)
    m, n, k = (max(x, 4) for x in draw.extents(1, 2 * groups))
    pairs, sizes = [(draw.array(m, k), draw.array(groups, k, n)) for _ in range(2)], ragged.group_sizes(draw, groups, m)

    def function(pairs: Any, sizes: Any) -> Any:
        first, second = (jc.ragged_dot(x, w, sizes, preferred_element_type=jnp.float32) for x, w in pairs)
        return (first + second).astype(draw.result)

    def reference() -> Any:
        x, w = (np.concatenate(side, 1) for side in zip(*pairs))
        return [(draw.product(functools.partial(ragged.by_rows, sizes), x, w, 2 * k), jnp.dtype(draw.result))]

    return _fused(draw, function, [pairs, sizes], reference)
