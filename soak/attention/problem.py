"""Draws an attention, and gives its result and its gradients both from the kernels and in float64."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_cutlass as jc
from jax_cutlass.attention.hoisting import score_of
from jax_cutlass.attention.primitives import attend
from jax_cutlass.attention.spec import BATCH, GROUP, HEAD, KEY, QUERY, Arrays, Attention
from soak.attention.reference import Softmax, exact, product
from soak.attention.scoring import MASKS, SCORES, Mask, ScoreFunction
from soak.bounds import Bounded, wide
from soak.draws import HALVES, Draw

_WIDTHS = (*((x, x) for x in (64, 128, 8, 40, 72, 96, 192, 256)), (192, 128), (24, 136), (256, 56))
_QUERIES, _KEYS = (BATCH, QUERY, HEAD, GROUP), (BATCH, KEY, HEAD)  # These are the orders of `jax.nn`.
_JAX_FILL = float(np.float32(-0.7 * float(np.finfo(np.float32).max)))
# With the last two, masked scores count in all rows, or may count in only some.
_FILLS = (-np.inf, -np.inf, -1e9, -1e4, -3.0, -45.0)


class AttentionProblem:
    """A random attention with its inputs, which computes its result and its gradients on kernels and in NumPy.

    `arguments` holds the result's cotangent, the mask's arrays, and then the arrays that get gradients: the query,
    the key, the value, those of the score function, and the sinks.
    """

    calls = 2  # It has a custom call for each pass.

    def __init__(self, draw: Draw) -> None:
        rng, draw.whole = draw.rng, False
        draw.dtype = self._dtype = draw.deal("dtype", HALVES[0], *HALVES)
        widths, forms = draw.deal("widths", *_WIDTHS), (draw.deal("mask", *MASKS), draw.deal("score", *SCORES))
        has_sinks = draw.deal("sinks", False, False, True)
        self._is_labelled = forms[0] != "lengths" and draw.deal("labelled", False, True)
        has_arrays = forms[0] in ("lengths", "array") or forms[1] == "bias"
        draw.chosen["extents"] = self._extents = draw.case.fixed.get("extents") or self.drawn_extents(draw, has_arrays)
        batch, key_heads, groups, queries, keys = self._extents
        shape = batch, key_heads * groups, queries, keys
        self._mask, self._score = Mask(draw, forms[0], shape), ScoreFunction(draw, forms[1], shape)
        self._scale = float(np.float32(rng.uniform(1, 2.5) / widths[0] ** 0.5))  # A few keys outweigh the rest.
        query, d_out = (rng.normal(size=(batch, queries, shape[1], n)).astype(self._dtype) for n in widths)
        key, value = (rng.normal(size=(batch, keys, key_heads, n)).astype(self._dtype) for n in widths)
        sinks = rng.normal(2, 2, shape[1]).astype(np.float32) if has_sinks else None
        self.arguments: list[Any] = [d_out, self._mask.arrays, query, key, value, self._score.arrays, sinks]

        b, h, g, q, k = np.indices(self._extents, sparse=True)
        self._indices = b, h * groups + g, q, k
        self._kept = np.broadcast_to(self._mask.kept(self._mask.arrays, *self._indices), self._extents)
        self._fill = _JAX_FILL
        if self._is_labelled:
            orders = [tuple(map(int, rng.permutation(x))) for x in (_QUERIES, _KEYS, _KEYS, _QUERIES)]
            fills = _FILLS if has_sinks or self._kept.any(-1).all() else _FILLS[2:]  # Otherwise a row would be NaN.
            self._orders, self._fill = draw.chosen["orders"], draw.chosen["fill"] = orders, float(rng.choice(fills))

    @staticmethod
    def drawn_extents(draw: Draw, has_arrays: bool) -> tuple[int, ...]:
        """Returns the batch, the key heads, the groups, the queries and the keys. Each of the shapes has a purpose."""
        between, least = draw.between, 1 + has_arrays  # An array's axis of one entry would change the kernels' source.

        def length() -> int:
            return 64 * between(1, 7) + between(-1, 1) if between(0, 1) else between(2, 450)

        planes, few, long = (between(least, 2), between(least, 3), between(1, 3)), between(2, 70), between(4097, 4300)
        shapes = (
            (*planes, *[length()] * 2),
            (*planes, length(), length()),
            (*planes, *((least, length()) if between(0, 1) else (length(), least))),
            (least, 1, between(2, 3), few, long),  # The producer looks at 32 blocks at a time.
            (least, 1, between(2, 3), long, few),
            (between(7, 9), between(10, 11), 2, between(2, 40), between(2, 140)),  # Its tiles outnumber the blocks.
        )
        return shapes[draw.case.shape]

    def function(self, d_out: Any, masks: Any, *primals: Any) -> Any:
        """Returns the result and the gradients."""
        out, pull_back = jax.vjp(lambda *primals: self.attention(masks, *primals), *primals)
        return out, pull_back(d_out)

    def attention(self, masks: Any, *primals: Any) -> Any:
        return (self._by_labels if self._is_labelled else self._by_keywords)(masks, *primals)

    def _by_keywords(self, masks: Any, query: Any, key: Any, value: Any, operands: Any, sinks: Any) -> Any:
        options = self._mask.keywords(masks) | self._score.keywords(operands)
        return jc.dot_product_attention(
            query, key, value, scale=self._scale, sinks=sinks, implementation="cutlass", **options
        )

    def _by_labels(self, masks: Any, query: Any, key: Any, value: Any, operands: Any, sinks: Any) -> Any:
        """Runs the operation that `fuse` uses, which takes any order of axes and any fill."""

        def function(product: Any, *indices: Any) -> list[Any]:
            kept = [self._mask.kept(masks, *indices)] if self._mask.form else []
            return [self._score.changed(operands, product * self._scale, *indices), *kept]

        extents = dict(zip((BATCH, HEAD, GROUP, QUERY, KEY), self._extents))
        grouped = query.reshape(*map(extents.__getitem__, _QUERIES), -1)
        score, read = score_of(function, grouped, extents, [], self._fill if self._mask.form else None)
        first, second, third, last = self._orders
        spec = Attention(first, second, third, last, score, "cutlass")
        arrays = map(_ordered, (grouped, key, value), (_QUERIES, _KEYS, _KEYS), self._orders)
        sinks = None if sinks is None else jnp.broadcast_to(sinks.reshape(self._extents[1:3]), self._extents[:3])
        out = attend(spec, Arrays(next(arrays), next(arrays), next(arrays), read, sinks)).out
        return _ordered(out, last, _QUERIES).reshape(*query.shape[:3], -1)

    def reference(self) -> list[tuple[Bounded, Any]]:
        """Returns each result with its dtype."""
        d_out, masks, query, key, value, operands, sinks = self.arguments
        batch, key_heads, groups, queries, _ = self._extents

        def grouped(array: np.ndarray) -> np.ndarray:
            return np.moveaxis(wide(array).reshape(*array.shape[:2], key_heads, -1, array.shape[-1]), 1, 3)

        def merged(x: Bounded) -> Bounded:
            return x.moved(lambda x: np.moveaxis(x.reshape(batch, -1, *x.shape[-2:]), 2, 1))

        lengths = masks[0] if self._mask.form == "lengths" else np.full(batch, queries)
        is_used = np.arange(queries)[:, None] < lengths.reshape(-1, 1, 1, 1, 1)
        query, key, value, d_out = *map(grouped, (query, key, value)), grouped(d_out) * is_used
        scores, derivatives = self._score.reference(product(exact(query), key.mT) * self._scale, self._indices)
        logits = np.array(-np.inf) if sinks is None else wide(sinks).reshape(key_heads, groups, 1, 1)
        softmax = Softmax(scores, self._kept, self._fill, logits, self._dtype)
        cotangents, d_sinks = softmax.of_scores(value, d_out)
        gradients = softmax.of_queries_and_keys(cotangents * derivatives * self._scale, query, key)
        results = map(merged, (softmax.result(value) * is_used, *gradients, softmax.of_values(d_out)))
        return [
            *((x, jnp.dtype(self._dtype)) for x in results),
            *zip(self._score.gradients(cotangents, self._indices), (x.dtype for x in operands)),
            *([] if sinks is None else [(d_sinks.moved(np.ravel), sinks.dtype)]),
        ]


def _ordered(array: jax.Array, labels: Sequence[int], wanted: Sequence[int]) -> jax.Array:
    return array.transpose([*map(labels.index, wanted), len(labels)])
