"""Products with epilogues, and whole MLP layers forward and backward, against XLA. An MLP has a residual."""

import argparse
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import races
from jax import nn

import jax_cutlass as jc
from jax_cutlass.tuning.inputs import normal
from jax_cutlass.tuning.timing import floor_us

gemm, mlp = (functools.partial(function, implementation="cutlass") for function in (jc.gemm, jc.mlp))
ACTIVATIONS: dict[str, Callable[..., Any]] = {
    "gelu": nn.gelu,
    "gelu_exact": functools.partial(nn.gelu, approximate=False),
    "silu": nn.silu,
}
FORMS = {None: "a pair", "halves": "halves", "interleaved": "interleaved"}


class Case(NamedTuple):
    title: str
    flops: int
    inputs: Callable[[], Any]
    xla: Callable[..., Any]
    ours: Callable[..., Any]
    has_memory: bool = False


def weight(k: int, n: int) -> jax.Array:
    return normal(k, n, scale=k**-0.5)


def gated_weight(k: int, n: int, split: str | None) -> Any:
    return weight(k, 2 * n) if split else (weight(k, n), weight(k, n))


def swiglu(gate: jax.Array, up: jax.Array) -> jax.Array:
    return nn.silu(gate) * up


def plain_swiglu(x: jax.Array, w: Any, split: str | None) -> jax.Array:
    if split is None:
        return swiglu(x @ w[0], x @ w[1])
    both = x @ w
    return swiglu(*jnp.split(both, 2, -1)) if split == "halves" else swiglu(both[:, ::2], both[:, 1::2])


def activated(rows: int, k: int, n: int, name: str) -> Case:
    return Case(
        f"{rows}×{k}→{n}, bias, {name}",
        2 * rows * k * n,
        lambda: (normal(rows, k), weight(k, n), normal(n)),
        lambda x, w, bias: ACTIVATIONS[name](x @ w + bias),
        lambda x, w, bias: gemm(x, w, bias=bias, activation=name),
    )


def gated(rows: int, k: int, n: int, split: str | None = None) -> Case:
    return Case(
        f"{rows}×{k}→2·{n}, SwiGLU, {FORMS[split]}",
        4 * rows * k * n,
        lambda: (normal(rows, k), gated_weight(k, n, split)),
        functools.partial(plain_swiglu, split=split),
        functools.partial(gemm, epilogue=swiglu, split=split),
    )


def low_rank(rows: int, k: int, n: int, rank: int = 16) -> Case:
    def layer(x: jax.Array, w: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
        return x @ w + 2.0 * (x @ a @ b)

    return Case(
        f"{rows}×{k}→{n}, LoRA of rank {rank}, by `fuse`",
        2 * rows * (k * n + rank * (k + n)),
        lambda: (normal(rows, k), weight(k, n), weight(k, rank), weight(rank, n)),
        layer,
        jc.fuse(layer),
        has_memory=True,
    )


def with_gradients(layer: Callable[..., jax.Array]) -> Callable[..., Any]:
    def step(cotangent: jax.Array, *args: Any) -> Any:
        result, pull_back = jax.vjp(layer, *args)
        return result, pull_back(cotangent)

    return step


def residual_mlp(x: jax.Array, *weights: Any, inside: bool, **options: Any) -> jax.Array:
    return mlp(x, *weights, epilogue=lambda y: x + y, **options) if inside else x + mlp(x, *weights, **options)


def gelu_layer(rows: int, k: int, n: int, inside: bool = True) -> Case:
    def ours(x: jax.Array, w_in: jax.Array, w_out: jax.Array, b_in: jax.Array, b_out: jax.Array) -> jax.Array:
        return residual_mlp(x, w_in, w_out, inside=inside, bias_in=b_in, bias_out=b_out)

    return Case(
        f"MLP {k}/{n}, biases, GELU{', the residual outside' * (not inside)}",
        12 * rows * k * n,
        lambda: (normal(rows, k), normal(rows, k), weight(k, n), weight(n, k), normal(n), normal(k)),
        with_gradients(lambda x, w_in, w_out, b_in, b_out: x + (nn.gelu(x @ w_in + b_in) @ w_out + b_out)),
        with_gradients(ours),
        has_memory=True,
    )


def swiglu_layer(rows: int, k: int, n: int, split: str | None = None, inside: bool = True) -> Case:
    return Case(
        f"MLP {k}/{n}, SwiGLU, {FORMS[split]}{', the residual outside' * (not inside)}",
        18 * rows * k * n,
        lambda: (normal(rows, k), normal(rows, k), gated_weight(k, n, split), weight(n, k)),
        with_gradients(lambda x, w_in, w_out: x + plain_swiglu(x, w_in, split) @ w_out),
        with_gradients(functools.partial(residual_mlp, inside=inside, activation="silu", split=split)),
        has_memory=True,
    )


def cases(rows: int) -> Iterator[Case]:
    yield from (activated(rows, 768, 3072, name) for name in ("gelu", "gelu_exact"))
    yield from (gated(rows, 1024, 3072, split) for split in FORMS)
    yield gated(rows, 4096, 14336)
    yield from (low_rank(rows, k, n) for k, n in ((1024, 3072), (4096, 4096)))
    yield from (gelu_layer(rows, 768, 3072, inside) for inside in (True, False))
    yield from (swiglu_layer(rows, 1024, 3072, inside=inside) for inside in (True, False))
    yield swiglu_layer(rows, 1024, 3072, "halves")
    yield swiglu_layer(rows, 4096, 14336)


def report(case: Case, results: dict[str, races.Result]) -> None:
    xla, ours = (result.microseconds for result in results.values())
    memory = ""
    if case.has_memory:
        inputs = jax.eval_shape(case.inputs)
        memory = " / ".join(f"{races.temporary_bytes(each, inputs) / 2**20:.0f}" for each in (case.xla, case.ours))
    share = floor_us(case.flops, 0) / ours
    print(f"| {case.title} | {xla:.1f} | {ours:.1f} | {xla / ours:.2f}× | {share:.0%} | {memory} |", flush=True)


def report_residual(rows: int, k: int, n: int, rounds: int) -> None:
    contenders = {
        "xla": lambda x, w, r: x @ w + r,
        "fused": lambda x, w, r: gemm(x, w, epilogue=lambda acc: acc + r),
        "plain": lambda x, w, r: gemm(x, w),
    }
    race = races.Race(contenders, lambda: (normal(rows, k), weight(k, n), normal(rows, n)), 2 * rows * k * n, ["plain"])
    xla, fused, plain = (x.microseconds for x in next(races.run([race], rounds)).values())
    print(
        f"\nA residual matrix adds {fused / plain - 1:.0%} to the plain product at {rows}×{k}→{n}: "
        f"{fused:.1f} against {plain:.1f}, where XLA takes {xla:.1f}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--rows", type=int, default=8192)
    options = parser.parse_args()
    print(races.setting(options.rounds))
    print("| Case | XLA µs | Ours µs | Speed | Floor's share | Temporary MiB, XLA / ours |\n|---|--:|--:|--:|--:|--:|")
    suite = list(cases(options.rows))
    entries = [races.Race({"xla": case.xla, "ours": case.ours}, case.inputs, case.flops) for case in suite]
    for case, results in zip(suite, races.run(entries, options.rounds)):
        report(case, results)
    report_residual(options.rows, 4096, 4096, options.rounds)


if __name__ == "__main__":
    main()
