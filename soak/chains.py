"""Runs a small layer of a decoder as a chain, for the sanitizers."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_cutlass as jc
from jax_cutlass.chains.kernels import tiling
from jax_cutlass.runtime import ffi
from soak.any_gain import any_chain
from soak.bounds import Wrong
from soak.problems import lowered

_WIDTH, _HIDDEN, _HEAD, _KEYS = 384, 4224, 64, 300
_TOLERANCE = 0.02


@contextlib.contextmanager
def cramped() -> Iterator[None]:
    """Within this, chains form at any size, and have the least of rings and chunks, which even small products reuse."""
    budgets = {count: budget._replace(most=0, chunk=8192) for count, budget in tiling._BUDGETS.items()}
    with any_chain(), mock.patch.dict(tiling._BUDGETS, budgets):
        yield


def _normed(x: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    return (wide * lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + 1e-6)).astype(x.dtype)


def layer(x: jax.Array, weights: dict[str, Any], cache: Any, place: jax.Array) -> tuple[jax.Array, Any]:
    """Runs a decoder's layer on one token of each sequence, and returns its result and the cache written at `place`.

    The keys are normed across all their heads, so that the chain also has a launch that multiplies nothing.
    """
    q, k, v = (_normed(x) @ weights[name] for name in "qkv")
    q, k, v = (each.reshape(len(x), 1, -1, _HEAD) for each in (q, _normed(k), v))
    keys, values = (lax.dynamic_update_slice_in_dim(*each, place, 1) for each in zip(cache, (k, v)))
    y = jax.nn.dot_product_attention(_normed(q), keys, values, mask=jnp.arange(_KEYS) <= place)
    x += y.reshape(x.shape) @ weights["out"]
    return x + jax.nn.silu(_normed(x) @ weights["up"]) @ weights["down"], (keys, values)


class ChainTrial:
    """One run of that layer on so many rows, checked against float32 on the CPU. `values` quantizes the weights."""

    def __init__(self, rows: int, values: str | None) -> None:
        rng = np.random.default_rng(0)

        def normal(*shape: int, scale: float = 1) -> np.ndarray:
            return (scale * rng.standard_normal(shape, np.float32)).astype(jnp.bfloat16)

        shapes = dict.fromkeys(("q", "k", "v", "out"), (_WIDTH, _WIDTH)) | {
            "up": (_WIDTH, _HIDDEN),
            "down": (_HIDDEN, _WIDTH),
        }
        weights: Any = {name: normal(*shape, scale=shape[0] ** -0.5) for name, shape in shapes.items()}
        with jax.default_device(jax.devices("cpu")[0]):
            weights = {name: jc.quantize(x, values, block=(64, 1)) if values else x for name, x in weights.items()}
        cache = tuple(normal(rows, _KEYS, _WIDTH // _HEAD, _HEAD) for _ in range(2))
        self.arguments = normal(rows, _WIDTH), jax.tree.map(np.asarray, weights), cache, np.int32(_KEYS - 9)
        self.facts: dict[str, Any] = {"about": f"a chain of {rows} rows by {values or 'bfloat16'}", "names": []}

    def run(self, launching: bool = True) -> None:
        with cramped(), mock.patch.object(ffi, "launch", wraps=ffi.launch) as launch:
            program = lowered(jax.jit(jc.fuse(layer, implementation="cutlass")).trace(*self.arguments), launching)
        if launch.call_count != 1:
            raise Wrong(f"it has {launch.call_count} calls of kernels, not one")
        source, recipe, *_ = launch.call_args.args
        self.facts["names"] = sorted({source.name + each.suffix for each in recipe.launches})
        if launching:
            self._check(program.compile()(*self.arguments)[0])

    def _check(self, result: jax.Array) -> None:
        x, weights, cache, place = self.arguments
        with jax.default_device(jax.devices("cpu")[0]):
            weights = {name: w if isinstance(w, np.ndarray) else w.dequantize() for name, w in weights.items()}
            x, weights, cache = jax.tree.map(np.float32, (x, weights, cache))
            exact = np.asarray(layer(x, weights, cache, jnp.asarray(place))[0])
        if not (error := np.linalg.norm(np.asarray(result, np.float32) - exact) / np.linalg.norm(exact)) < _TOLERANCE:
            raise Wrong(f"its result is {error:.3f} off")
