"""Work along the rows of a product, on JAX's arrays for the kernel and on bounded ones for its reference."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from soak.bounds import Bounded
from soak.draws import Draw

_FLOOR = 0.25  # This keeps a divisor far from 0, whatever the errors.


def width(draw: Draw) -> int:
    return draw.choose("head", 32, 8, 16, 32, 64, 64, 96, 128)


def _moved(x: Any, move: Callable[[Any], Any]) -> Any:
    return x.moved(move) if isinstance(x, Bounded) else move(x)


def states(y: Any) -> tuple[Any, Any]:
    return (y.logsumexp(), y.var()) if isinstance(y, Bounded) else (jax.nn.logsumexp(y, -1), y.var(-1))


class Heads:
    """A norm of each head or a division by its maximum, then RoPE, or one of the two."""

    def __init__(self, draw: Draw, shape: Sequence[int]) -> None:
        self.width = math.gcd(width(draw), shape[-1])
        self.total = draw.choose("total", "norm", "maximum", None)
        self.rope = draw.choose("rope", "halves", "pairs", None if self.total else "halves")
        self.rope = None if self.width % 2 else self.rope
        self.shapes: list[Sequence[int]] = [(self.width,), *[(shape[-2], 1, self.width)] * 2]  # a scale and two tables

    def __call__(self, y: Any, scale: Any, cos: Any, sin: Any) -> Any:
        x = _moved(y, lambda y: y.reshape(*y.shape[:-1], -1, self.width))
        if self.total:
            total = (x * x).sum(-1) * (1 / self.width) if self.total == "norm" else abs(x).max(-1)
            total = _moved(total, lambda x: x[..., None]) + _FLOOR
            if isinstance(x, Bounded):
                x = x * total.power(-0.5 if self.total == "norm" else -1)
            else:
                x = x * jax.lax.rsqrt(total) if self.total == "norm" else x / total
        x = x * scale
        x = x * cos + _moved(x, self._partners) * sin if self.rope else x
        return _moved(x, lambda x: x.reshape(*x.shape[:-2], -1))

    def _partners(self, x: Any) -> Any:
        numpy: Any = np if isinstance(x, np.ndarray) else jnp
        if self.rope == "halves":
            return numpy.concatenate(numpy.split(x, 2, -1)[::-1], -1)
        return numpy.stack([x[..., 1::2], x[..., ::2]], -1).reshape(x.shape)
