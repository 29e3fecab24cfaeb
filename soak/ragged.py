"""Problems of ragged rows, ragged sums, and the gradients that are one of each."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_cutlass as jc
from soak.bounds import Bounded
from soak.draws import FLOATS, HALVES, INTEGERS, Draw, Problem
from soak.epilogues import FUNCTIONS, Epilogue

_BY_TRANSPOSED = lax.RaggedDotDimensionNumbers((((1,), (2,)), ((), ())), [0], [0])
SUMMED = lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), [0], [])


def group_count(draw: Draw) -> int:
    return draw.between(3, 9 if draw.case.small or draw.case.fixed or draw.between(0, 5) else 70)


def group_sizes(draw: Draw, groups: int, rows: int) -> np.ndarray:
    """Uneven, with one that is empty. They may leave rows over, or claim more than there are."""
    shares = np.insert(draw.rng.dirichlet([0.7] * (groups - 1)), draw.between(0, groups - 1), 0)
    sizes = draw.chosen["sizes"] = draw.rng.multinomial(int(rows * draw.rng.choice([1, 1, 0.8, 1.2])), shares).tolist()
    return np.array(sizes, np.int32)


def _groups(sizes: np.ndarray) -> list[slice]:
    return [slice(end - size, end) for size, end in zip(sizes, sizes.cumsum())]


def by_rows(sizes: np.ndarray, x: np.ndarray, w: np.ndarray) -> np.ndarray:
    y = np.zeros((len(x), w.shape[-1]), x.dtype)
    for rows, weight in zip(_groups(sizes), w):
        y[rows] = x[rows] @ weight
    return y


def by_terms(sizes: np.ndarray, x: np.ndarray, dy: np.ndarray) -> np.ndarray:
    return np.stack([x[rows].T @ dy[rows] for rows in _groups(sizes)])


def ragged_dot(draw: Draw) -> Problem:
    """Or with transposed weights, as the gradient of the rows has them."""
    draw.numbers(*FLOATS, INTEGERS[0])
    halves, transposed = draw.choose("sides", 1, 1, 1, 2), draw.choose("transposed", False, False, True)
    draw.configure("ragged", gated=halves == 2)
    groups = group_count(draw)
    m, n, k = draw.extents(halves, groups * halves)
    x, weights, sizes = (
        draw.array(m, k),
        [draw.array(groups, k, n) for _ in range(halves)],
        group_sizes(draw, groups, m),
    )
    epilogue = Epilogue(draw, ["gated"] if halves == 2 else (None, *FUNCTIONS), (m, n), 2 * k**0.5)
    biased = draw.choose("bias", False, not (transposed or halves == 2 or draw.dtype in INTEGERS))
    bias = draw.array(groups, n) if biased else None

    def function(x: Any, weights: Any, sizes: Any, bias: Any, *arrays: Any, **kernel: Any) -> Any:
        w, options = weights if halves == 2 else weights[0], epilogue.keywords(arrays) | draw.options | kernel
        if transposed:
            return jc.ragged_dot_general(x, w, sizes, _BY_TRANSPOSED, **options)
        return jc.ragged_dot(x, w, sizes, bias=bias, **options)

    def sums() -> list[Bounded]:
        found = [draw.product(functools.partial(by_rows, sizes), x, w, k) for w in weights]
        return found if bias is None else [found[0] + by_rows(sizes, np.ones((m, 1)), bias[:, None].astype(float))]

    stored = tuple(np.ascontiguousarray(w.mT) if transposed else w for w in weights)
    return Problem(function, [x, stored, sizes, bias, *epilogue.arrays], epilogue.reference(sums))


def ragged_sum(draw: Draw) -> Problem:
    draw.numbers(*FLOATS, INTEGERS[0])
    draw.configure("ragged_sum")
    groups = group_count(draw)
    m, n, k = draw.extents(groups, inner_rows=True)
    k += draw.between(0, 7)
    x, dy, sizes = draw.array(k, m), draw.array(k, n), group_sizes(draw, groups, k)
    epilogue = Epilogue(draw, (None, None, *FUNCTIONS), (groups, m, n), 2 * k**0.5)

    def function(x: Any, dy: Any, sizes: Any, *arrays: Any, **kernel: Any) -> Any:
        return jc.ragged_dot_general(x, dy, sizes, SUMMED, **epilogue.keywords(arrays), **draw.options, **kernel)

    reference = epilogue.reference(lambda: [draw.product(functools.partial(by_terms, sizes), x, dy, k)])
    return Problem(function, [x, dy, sizes, *epilogue.arrays], reference)


def ragged_gradients(draw: Draw) -> Problem:
    draw.numbers(*HALVES, "float32")
    groups = group_count(draw)
    m, n, k = draw.extents(weights=groups)
    x, w, dy, sizes = draw.array(m, k), draw.array(groups, k, n), draw.array(m, n), group_sizes(draw, groups, m)

    def function(x: Any, w: Any, dy: Any, sizes: Any, **kernel: Any) -> Any:
        return jax.vjp(lambda x, w: jc.ragged_dot(x, w, sizes, draw.precision, **kernel), x, w)[1](dy)

    def reference() -> list[tuple[Bounded, Any]]:
        products = (by_rows, dy, w.mT, n), (by_terms, x, dy, m)
        return [(draw.product(functools.partial(f, sizes), a, b, k), jnp.dtype(draw.dtype)) for f, a, b, k in products]

    return Problem(function, [x, w, dy, sizes], reference, kernels=2)
