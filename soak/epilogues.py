"""What follows a product, for the kernel and for its reference."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from soak import rows
from soak.bounds import ACTIVATIONS, Bounded, wide
from soak.draws import INTEGERS, Draw

FUNCTIONS = ("vectors", "outputs")  # those that `epilogue=` takes
REDUCTIONS = ("reductions", "amax")
ROWS = ("heads", "states")  # those of rows.py
KEYWORDS = ("bias", "residual")  # those that `gemm` and the convolutions have arguments for
_BETA = -0.5


def _activated(x: Any, name: str) -> Any:
    if isinstance(x, Bounded):
        return x.activated(name)
    return jax.nn.gelu(x, approximate=name == "gelu") if name.startswith("gelu") else getattr(jax.nn, name)(x)


def _form(draw: Draw, forms: Sequence[str | None]) -> str | None:
    if draw.dtype.startswith("complex"):
        forms = [x for x in forms if x in (None, "vectors", "residual")]
    return draw.choose("epilogue", *forms)


def columns_for(draw: Draw, forms: Sequence[str | None], columns: int) -> int:
    """The next count of columns that holds whole heads, if the epilogue will work on those."""
    return -(-columns // rows.width(draw)) * rows.width(draw) if _form(draw, forms) == "heads" else columns


class Epilogue:
    def __init__(self, draw: Draw, forms: Sequence[str | None], shape: Sequence[int], typical: float) -> None:
        """`typical` is about the size of a sum. It is scaled to about 1, where no activation is flat."""
        self.form = form = _form(draw, forms)
        activates = form in ("bias", "outputs", "gated") and not draw.dtype.startswith("complex")
        self.activation = draw.choose("activation", *ACTIVATIONS) if activates else ""
        if draw.dtype in INTEGERS:
            typical *= 3000
            draw.result = "float32" if form else draw.result
        self.alpha, self.draw, self.rank = 0.75 / 2 ** round(math.log2(typical)), draw, len(shape)
        columns, lines = shape[-1:], (*shape[:-1], 1)
        shapes = {"bias": [columns], "residual": [shape], "vectors": [lines, columns, shape]}.get(form or "", [])
        if form == "heads":
            self.heads = rows.Heads(draw, shape)
            shapes = self.heads.shapes
        self.arrays = [draw.array(*each, dtype=draw.result) for each in shapes]

    def _function(self, arrays: Sequence[Any], *sums: Any) -> tuple[Any, ...]:
        """Of JAX's arrays, or of bounded ones."""
        y = sums[0] * self.alpha
        match self.form:
            case "bias":
                return (_activated(y + arrays[0], self.activation),)
            case "residual":
                return (y + wide(arrays[0]) * _BETA,)
            case "vectors":
                return (y * arrays[0] + arrays[1] + arrays[2],)
            case "outputs":
                return y, _activated(y, self.activation)
            case "reductions":
                return y, y.sum(tuple(range(self.rank - 1))), y.max(-1)
            case "amax":
                return y, abs(y).max()
            case "heads":
                return (self.heads(y, *arrays),)
            case "states":
                return y, *rows.states(y)
            case "gated":
                return (_activated(y, self.activation) * (sums[1] * self.alpha),)
        return sums

    def keywords(self, arrays: Sequence[Any]) -> dict[str, Any]:
        if self.form == "bias":
            return {"alpha": self.alpha, "bias": arrays[0], "activation": self.activation}
        if self.form == "residual":
            return {"alpha": self.alpha, "beta": _BETA, "c": arrays[0]}
        return {"epilogue": functools.partial(self._function, arrays)} if self.form else {}

    def reference(self, sums: Callable[[], Sequence[Bounded]]) -> Callable[[], list[tuple[Bounded, Any]]]:
        def results() -> list[tuple[Bounded, Any]]:
            first, *others = self._function(self.arrays, *sums())
            result = jnp.dtype(self.draw.result)
            rest = jnp.promote_types(result, jnp.float32) if self.form in (*REDUCTIONS, "states") else result
            return [(first, result), *((x, rest) for x in others)]

        return results
