"""A mixture-of-experts layer, forward and backward: `MoE`, and layers that are written by hand, under `fuse`."""

import argparse
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import races
from jax import lax

import jax_cutlass as jc
from jax_cutlass.tuning import timing
from jax_cutlass.tuning.inputs import normal

Params = Mapping[str, jax.Array]
Layer = Callable[[Params, jax.Array], jax.Array]
ERROR = 0.012  # This much is allowed against float32. Rounding each intermediate value to bfloat16 gives half of it.


class Shape(NamedTuple):
    tokens: int
    width: int
    hidden: int
    experts: int = 128
    top_k: int = 8

    def __str__(self) -> str:
        return f"{self.tokens}×{self.width}→{self.hidden}, {self.top_k} of {self.experts}"


SHAPES = Shape(24576, 1536, 256), Shape(32768, 4096, 512), Shape(16384, 2048, 768)


def arguments(shape: Shape) -> tuple[Params, jax.Array, jax.Array]:
    """Returns the parameters, the tokens and the result's cotangent, all in bfloat16."""
    tokens, width, hidden, experts, _ = shape
    shapes = {"router": (width, experts), "gate": (experts, width, hidden), "up": (experts, width, hidden)}
    params = {
        name: normal(*own, scale=own[-2] ** -0.5) for name, own in (shapes | {"down": (experts, hidden, width)}).items()
    }
    return params, normal(tokens, width), normal(tokens, width)


def ours(shape: Shape, params: Params, x: jax.Array) -> jax.Array:
    result: Any = jc.linen.MoE(shape.hidden, shape.experts, shape.top_k).apply({"params": params}, x)
    return result


def routed(shape: Shape, params: Params, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns each token's shares and experts."""
    logits = jnp.matmul(x, params["router"], preferred_element_type=jnp.float32)
    shares, experts = lax.top_k(jax.nn.softmax(logits), shape.top_k)
    return shares / shares.sum(-1, keepdims=True), experts


def by_hand(scatters: bool, shape: Shape, params: Params, x: jax.Array) -> jax.Array:
    """The layer as people write it. It adds each row to its token, or puts the rows back in order and sums them."""
    shares, experts = routed(shape, params, x)
    order, sizes = jnp.argsort(experts.ravel()), jnp.bincount(experts.ravel(), length=shape.experts)
    rows, shares = x[order // shape.top_k], shares.astype(x.dtype)
    gate, up = (lax.ragged_dot(rows, params[name], sizes) for name in ("gate", "up"))
    rows = lax.ragged_dot(jax.nn.silu(gate) * up, params["down"], sizes)
    if scatters:
        return jnp.zeros_like(x).at[order // shape.top_k].add(rows * shares.ravel()[order, None])
    return jnp.einsum("tkd,tk->td", rows[jnp.argsort(order)].reshape(*experts.shape, -1), shares)


def exact(shape: Shape, params: Params, x: jax.Array) -> jax.Array:
    """The layer in float32, with one expert at a time for all tokens."""
    shares, experts = routed(shape, params, x)
    x = x.astype(jnp.float32)

    @jax.checkpoint
    def one(expert: jax.Array, *weights: jax.Array) -> jax.Array:
        gate, up, down = (each.astype(jnp.float32) for each in weights)
        return (
            jax.nn.silu(x @ gate) * (x @ up) * jnp.where(experts == expert, shares, 0).sum(-1, keepdims=True)
        ) @ down

    each = jnp.arange(shape.experts), params["gate"], params["up"], params["down"]
    return lax.scan(lambda total, own: (total + one(*own), None), jnp.zeros_like(x), each)[0]


def step(layer: Layer, params: Params, x: jax.Array, cotangent: jax.Array) -> Any:
    y, pull_back = jax.vjp(layer, params, x)
    return y, pull_back(cotangent.astype(y.dtype))


def contenders(shape: Shape) -> dict[str, Callable[..., Any]]:
    layers: dict[str, Layer] = {
        "`MoE`": functools.partial(ours, shape),
        "By hand, with a scatter": jc.fuse(functools.partial(by_hand, True, shape)),
        "By hand, with an einsum": jc.fuse(functools.partial(by_hand, False, shape)),
    }
    return {name: functools.partial(step, layer) for name, layer in layers.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--shape", type=int, nargs=5, action="append", metavar=tuple(map(str.upper, Shape._fields)))
    options = parser.parse_args()
    print(races.setting(options.rounds))
    shapes, entries = [Shape(*each) for each in options.shape or SHAPES], dict[tuple[Shape, str], timing.Contender]()
    for shape in shapes:
        types = jax.eval_shape(functools.partial(arguments, shape))
        entries |= {(shape, name): timing.Contender(each, types, 1) for name, each in contenders(shape).items()}
        reference = functools.partial(step, functools.partial(exact, shape))
        entries[shape, "exact"] = timing.Contender(reference, types, 1, options=timing.UNTUNED)
    compiled: dict[tuple[Shape, str], Any] = timing.compile_all(entries)
    for failure in (each for each in compiled.values() if isinstance(each, Exception)):
        raise failure
    names = list(contenders(shapes[0]))
    print("Each cell has the time and XLA's temporary memory. Those by hand end with their time over `MoE`'s.\n")
    print(f"| Tokens×width→hidden | {' | '.join(names)} |\n|---|{'--:|' * len(names)}")
    for shape in shapes:
        rig, programs = timing.Rig([arguments(shape)]), {name: compiled[shape, name] for name in names}
        wanted = rig.result(compiled[shape, "exact"], rig.sets[0])
        for name, program in programs.items():
            if not (error := races.relative_error(rig.result(program, rig.sets[0]), wanted)) < ERROR:
                raise AssertionError(f"{name} is wrong for {shape}: the relative error is {error}")
        times = rig.microseconds(programs, options.rounds)
        sizes = {name: x.compiled.memory_analysis().temp_size_in_bytes / 2**30 for name, x in programs.items()}
        cells = [f"{times[name] / 1000:.2f} ms, {sizes[name]:.2f} GiB" for name in names]
        cells[1:] = (f"{cell}, {times[name] / times[names[0]]:.2f}×" for cell, name in zip(cells[1:], names[1:]))
        print(f"| {shape} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
