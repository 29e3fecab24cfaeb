"""Times greedy decoding by whole models, in XLA and under `fuse`."""

import argparse
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import races
from architectures import GatedBlock, Normal, Params, ones, rms_norm, rotated
from jax import lax, nn

import jax_cutlass as jc
from jax_cutlass.fusion import switch
from jax_cutlass.runtime import compiler
from jax_cutlass.tuning import timing
from jax_cutlass.tuning.inputs import normal

_TOKENS, _CACHE = 16, 1024
_START = _CACHE - _TOKENS
_TOLERANCE = 0.1  # Two bfloat16 runs of a deep model differ by a few percent. A wrong kernel differs by far more.
SIDES = ("xla", "ours")


@jax.jit
def _quantized(weight: jax.Array) -> Any:
    """Returns a matrix in int4, or a stack of them."""
    return lax.map(_quantized, weight) if weight.ndim > 2 else jc.quantize(weight, jnp.int4, block=(128, 1))


@dataclass(frozen=True)
class Decoder:
    """A Llama whose head is its embedding table. With `stacked`, its layers run under `scan`.

    With `int4`, their matrices and a head of its own are quantized in blocks of 128 terms.
    """

    block: GatedBlock
    layers: int
    sequences: int
    stacked: bool = False
    int4: bool = False
    vocabulary: int = 128256

    def params(self, normal: Normal) -> Params:
        block, table = self.block, normal(self.vocabulary, self.block.width, scale=0.02)
        layers = self._for_layers(functools.partial(self._layer_params, normal))
        head = {"head": _quantized(table.T)} if self.int4 else {}
        return {"table": table, "layers": layers, "norm": ones(block.width), **head}

    def _layer_params(self, normal: Normal, *stack: int) -> Params:
        params = self.block.params(normal, *stack)
        if not self.int4:
            return params
        return {name: _quantized(x) if x.ndim == len(stack) + 2 else x for name, x in params.items()}

    def caches(self, normal: Normal) -> Any:
        shape = self.sequences, _CACHE, self.block.kv_heads, self.block.head
        return self._for_layers(lambda *stack: (normal(*stack, *shape), normal(*stack, *shape)))

    def _for_layers(self, make: Callable[..., Any]) -> Any:
        return make(self.layers) if self.stacked else [make() for _ in range(self.layers)]

    def generate(self, params: Params, caches: Any) -> tuple[Any, jax.Array, jax.Array]:
        """Returns the caches with their last places filled, the new tokens, and the head's input for the first."""

        def step(carry: Any, place: jax.Array) -> Any:
            tokens, caches = carry
            x, layer = params["table"][tokens], functools.partial(self._layer, place)
            if self.stacked:
                x, caches = lax.scan(layer, x, (params["layers"], caches))
            else:
                for index, each in enumerate(zip(params["layers"], caches)):
                    x, caches[index] = layer(x, each)
            x = rms_norm(x, params["norm"])
            tokens = (x @ (params["head"] if self.int4 else params["table"].T)).argmax(-1)
            return (tokens, caches), (tokens, x)

        first = jnp.arange(self.sequences)[:, None]
        (_, caches), (tokens, states) = lax.scan(step, (first, caches), jnp.arange(_START, _CACHE))
        return caches, tokens, states[0]

    def _layer(self, place: jax.Array, x: jax.Array, layer: tuple[Params, Any]) -> tuple[jax.Array, Any]:
        p, cache = layer
        h = rms_norm(x, p["norm1"])
        q, k, v = ((h @ p[name]).reshape(*x.shape[:2], -1, self.block.head) for name in "qkv")
        keys, values = (
            lax.dynamic_update_slice_in_dim(old, new, place, 1) for old, new in zip(cache, (rotated(k, place), v))
        )
        y = nn.dot_product_attention(rotated(q, place), keys, values, mask=jnp.arange(_CACHE) <= place)
        x += y.reshape(*x.shape[:2], -1) @ p["out"]
        h = rms_norm(x, p["norm2"])
        return x + (nn.silu(h @ p["gate"]) * (h @ p["up"])) @ p["down"], (keys, values)


_1B, _8B = GatedBlock(2048, 8192, 32, 8, head=64), GatedBlock(4096, 14336, 32, 8)
MODELS = {
    "1b": ("Llama-3.2 1B, one sequence", Decoder(_1B, 16, 1)),
    "8b": ("Llama-3 8B, 16 sequences", Decoder(_8B, 32, 16)),
    "8b-one": ("Llama-3 8B, one sequence", Decoder(_8B, 32, 1)),
    "8b-scan": ("Llama-3 8B under `scan`, one sequence", Decoder(_8B, 32, 1, stacked=True)),
    "8b-int4": ("Llama-3 8B in int4, one sequence", Decoder(_8B, 32, 1, int4=True)),
    "8b-int4-scan": ("Llama-3 8B in int4 under `scan`, one sequence", Decoder(_8B, 32, 1, stacked=True, int4=True)),
}


def lowered(model: Decoder, side: str) -> Any:
    shapes = jax.eval_shape(lambda: (model.params(normal), model.caches(normal)))
    with switch.off(side == "xla"):  # Then XLA also dequantizes the weights.
        return jax.jit(jc.fuse(model.generate), donate_argnums=1).lower(*shapes)


def milliseconds(model: Decoder, programs: dict[str, Any], rounds: int) -> tuple[float, dict[str, float]]:
    """Returns a token's floor and its time on each side. Raises if a side differs from XLA at the first token."""
    params, caches, states = model.params(normal), model.caches(normal), {}

    def run(side: str, repeats: int) -> None:
        nonlocal caches
        for _ in range(repeats):
            caches, _, states[side] = programs[side](params, caches)
        jax.block_until_ready(caches)

    seconds = timing.medians({side: functools.partial(run, side) for side in programs}, rounds, burst_s=0.1)
    for side, state in states.items():
        if not (error := float(races.relative_error(state, states["xla"]))) < _TOLERANCE:
            raise AssertionError(f"{side} is wrong: the head's input differs from XLA's by {error:.3f}")
    floor = timing.floor_us(0, timing.size_of([{**params, "table": None} if model.int4 else params, caches])) / 1e3
    return floor, {side: each / _TOKENS * 1e3 for side, each in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--model", choices=MODELS, action="append")
    options = parser.parse_args()
    print(races.setting(options.rounds))
    print("| Model | Floor ms | XLA ms | Ours ms | Speed |\n|---|--:|--:|--:|--:|")
    chosen = [MODELS[name] for name in options.model or MODELS]
    with compiler.threads() as pool:
        compiling = [{side: pool.submit(lowered(model, side).compile) for side in SIDES} for _, model in chosen]
    for (title, model), futures in zip(chosen, compiling):
        floor, times = milliseconds(model, {side: each.result() for side, each in futures.items()}, options.rounds)
        xla, ours = times.values()
        print(f"| {title} | {floor:.2f} | {xla:.2f} | {ours:.2f} | {xla / ours:.3f}× |", flush=True)


if __name__ == "__main__":
    main()
