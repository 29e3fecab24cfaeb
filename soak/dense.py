"""Problems of plain products: `gemm`, the drop-ins, gated products, gradients, sums and `grouped_gemm`."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_cutlass as jc
from soak.any_gain import any_merge
from soak.bounds import Bounded, wide
from soak.draws import DTYPES, FLOAT8, FLOATS, HALVES, INTEGERS, NUMBERS, Draw, Problem
from soak.epilogues import FUNCTIONS, KEYWORDS, REDUCTIONS, ROWS, Epilogue, columns_for

# The batch axes of each operand. Each letter has 2 or 3 entries.
_BATCHES = (*[("", "")] * 6, ("b", "b"), ("b", "b"), ("b", ""), ("", "b"), ("b1", "1h"), ("bh", "h"))
_FORMULAS = (
    "bmk,kn->bmn",
    "bmk,hnk->bhmn",
    "bmhk,bnhk->bhmn",
    "bhmk,bkhn->bmhn",
    "bmhk,hkn->bmn",
    "bkm,bkn->mn",
    "mk,kn->nm",
    "hkm,nkh->mn",
    "gbhmk,gbhkn->gbhmn",
    "bgmk,hkn->hbmgn",
)


def _stored(array: np.ndarray, transpose: Any) -> np.ndarray:
    array = array.conj() if transpose == "conj" else array
    return np.ascontiguousarray(array.mT) if transpose else array


def _transposes(draw: Draw, conjugates: bool = False) -> dict[str, Any]:
    options = (False, True, "conj") if conjugates and draw.dtype.startswith("complex") else (False, True)
    return {name: draw.choose(name, *options) for name in ("trans_a", "trans_b")}


def gemm(draw: Draw) -> Problem:
    draw.numbers(*DTYPES)
    draw.configure()
    flips, sizes = _transposes(draw, conjugates=True), {"b": draw.between(2, 3), "h": draw.between(2, 3), "1": 1}
    left, right = (tuple(map(sizes.__getitem__, axes)) for axes in draw.choose("batch", *_BATCHES))
    batch = np.broadcast_shapes(left, right)
    m, n, k = draw.extents(math.prod(batch), math.prod(right), flips["trans_a"])
    forms = (None, None, *KEYWORDS, *FUNCTIONS, *REDUCTIONS, *ROWS)
    n = columns_for(draw, forms, n)
    a, b = draw.array(*left, m, k), draw.array(*right, k, n)
    epilogue = Epilogue(draw, forms, (*batch, m, n), 2 * k**0.5)
    return Problem(
        lambda a, b, *arrays, **kernel: jc.gemm(a, b, **flips, **epilogue.keywords(arrays), **draw.options, **kernel),
        [_stored(a, flips["trans_a"]), _stored(b, flips["trans_b"]), *epilogue.arrays],
        epilogue.reference(lambda: [draw.product(np.matmul, a, b, k)]),
    )


def einsum(draw: Draw) -> Problem:
    """Or `dot_general`, with the operands of a formula."""
    draw.numbers(*NUMBERS)
    draw.configure()
    left, right, out = draw.choose("formula", *_FORMULAS).replace("->", ",").split(",")
    shared, summed = ([x for x in left if x in right and (x in out) == kept] for kept in (True, False))
    sizes = {x: draw.between(2, 3) for x in "gbh" if x in left + right}
    copies = math.prod(sizes.values())
    sizes |= zip("mnk", draw.extents(copies, copies, "m" in (left[-1], out[-1])))
    multiply = functools.partial(jc.einsum, f"{left},{right}->{out}")
    if draw.case.operation == "dot_general":
        out = "".join([*shared, *(x for x in left + right if x not in shared + summed)])
        numbers: Any = tuple(tuple(tuple(map(x.index, axes)) for x in (left, right)) for axes in (summed, shared))
        multiply = functools.partial(jc.dot_general, dimension_numbers=numbers)
    a, b = (draw.array(*map(sizes.__getitem__, own)) for own in (left, right))
    terms, options = math.prod(map(sizes.__getitem__, summed)), draw.options  # int32 for integers, whatever follows
    epilogue = Epilogue(draw, (None, None, *FUNCTIONS, *REDUCTIONS, *ROWS), [sizes[x] for x in out], 2 * terms**0.5)
    reference = functools.partial(np.einsum, f"{left},{right}->{out}", optimize=True)
    return Problem(
        lambda a, b, *arrays, **kernel: multiply(a, b, **epilogue.keywords(arrays), **options, **kernel),
        [a, b, *epilogue.arrays],
        epilogue.reference(lambda: [draw.product(reference, a, b, terms)]),
    )


def gated(draw: Draw) -> Problem:
    draw.numbers(*FLOATS, INTEGERS[0], FLOAT8[0])
    draw.configure(gated=True)
    flips = _transposes(draw)
    split: Any = draw.choose("split", None, "halves", "interleaved")
    m, n, k = draw.extents(2, 2, flips["trans_a"])
    a, pair = draw.array(m, k), [draw.array(k, n) for _ in range(2)]
    weights = [np.stack(pair, 1 if split == "halves" else 2).reshape(k, 2 * n)] if split else pair
    epilogue = Epilogue(draw, ["gated"], (m, n), 2 * k**0.5)
    options = flips | epilogue.keywords([]) | draw.options
    return Problem(
        lambda a, *b, **kernel: jc.gemm(a, b[0] if split else b, split=split, **options, **kernel),
        [_stored(a, flips["trans_a"]), *(_stored(x, flips["trans_b"]) for x in weights)],
        epilogue.reference(lambda: [draw.product(np.matmul, a, b, k) for b in pair]),
    )


def gradients(draw: Draw) -> Problem:
    """Of `relu(x @ w + bias)`, or of an `mlp` that starts so. Entries are ±1, so nothing between products rounds."""
    draw.numbers(*HALVES, "float32")
    draw.whole, draw.result, deep = True, draw.dtype, draw.choose("mlp", False, False, True)
    m, n, k = draw.extents(inner_rows=True)
    k, width = (draw.aligned("k", min(k, 512)), 8 * draw.between(2, 24)) if deep else (k, n)
    x, w, bias = draw.array(m, k, most=1), draw.array(k, n, most=1), draw.array(n, dtype="float32")
    last, dy = [draw.array(n, width, most=1)] if deep else [], draw.array(m, width, most=1)

    def function(dy: Any, *primals: Any, **kernel: Any) -> Any:
        def forward(x: Any, w: Any, bias: Any, *last: Any) -> Any:
            options = {"activation": "relu", "precision": draw.precision, **kernel}
            return jc.mlp(x, w, *last, bias_in=bias, **options) if deep else jc.gemm(x, w, bias=bias, **options)

        y, backward = jax.vjp(forward, *primals)
        return y, backward(dy)

    def reference() -> list[tuple[Bounded, Any]]:
        hidden = np.maximum(wide(x) @ wide(w) + wide(bias), 0)
        inner = (hidden > 0) * (wide(dy) @ wide(last[0]).T if deep else wide(dy))
        results = [hidden @ wide(last[0]) if deep else hidden, inner @ wide(w).T, wide(x).T @ inner, inner.sum(0)]
        results += [hidden.T @ wide(dy)] if deep else []
        return [(Bounded(value, 0, 0), like.dtype) for value, like in zip(results, (dy, x, w, bias, *last))]

    return Problem(function, [dy, x, w, bias, *last], reference, kernels=6 if deep else 3)


def summed(draw: Draw) -> Problem:
    """Returns a sum of three products, which `fuse` makes one. Only the last K is a whole number of steps."""
    draw.numbers(*HALVES)
    m, n, k = draw.extents()
    pairs = [(draw.array(m, each), draw.array(each, n)) for each in (k, k + 72, 128)]

    def total(*pairs: Any) -> Any:
        first, second, third = (jnp.dot(a, b, preferred_element_type=jnp.float32) for a, b in pairs)
        return (first + second + third).astype(draw.result)

    def reference() -> list[tuple[Bounded, Any]]:
        a, b = (np.concatenate(side, axis) for side, axis in zip(zip(*pairs), (1, 0)))
        return [(draw.product(np.matmul, a, b, len(b)), jnp.dtype(draw.result))]

    return Problem(
        lambda *pairs, config, implementation: jc.fuse(total, implementation=implementation)(*pairs),
        pairs,
        reference,
        lowering=any_merge,
    )


def grouped_gemm(draw: Draw) -> Problem:
    draw.numbers(*DTYPES)
    draw.configure("grouped")
    flips, count = _transposes(draw), draw.choose("members", 3, 4, 7, 13)
    shapes = draw.chosen["extents"] = [draw.extents(count, count, flips["trans_a"]) for _ in range(count)]
    pairs = [(draw.array(m, k), draw.array(k, n)) for m, n, k in shapes]
    return Problem(
        lambda *pairs, **kernel: jc.grouped_gemm(pairs, **flips, **draw.options, **kernel),
        [(_stored(a, flips["trans_a"]), _stored(b, flips["trans_b"])) for a, b in pairs],
        lambda: [(draw.product(np.matmul, a, b, len(b)), jnp.dtype(draw.result)) for a, b in pairs],
    )
