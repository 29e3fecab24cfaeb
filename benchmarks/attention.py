"""Times attention, forward and backward: in plain JAX, by cuDNN, by PyTorch's FlexAttention, and on our kernels."""

import argparse
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import graphs
import jax
import jax.numpy as jnp
import races
import torch
from torch.nn.attention import flex_attention

import jax_cutlass as jc
from jax_cutlass.runtime import compiler
from jax_cutlass.tuning import timing
from jax_cutlass.tuning.inputs import normal

_PEERS = "xla", "cudnn", "flex"
_BURST_S = 0.05


class Case(NamedTuple):
    title: str
    batch: int
    length: int
    heads: int
    key_heads: int
    width: int
    is_causal: bool = True
    document: int | None = None  # The length of the documents that are packed into each sequence.
    cap: float | None = None

    def inputs(self) -> tuple[jax.Array, ...]:
        """Returns the query, the key, the value, the result's cotangent, and each token's document."""
        tokens = self.batch, self.length
        arrays = [normal(*tokens, n, self.width) for n in (self.heads, self.key_heads, self.key_heads, self.heads)]
        return *arrays, jnp.broadcast_to(jnp.arange(self.length) // (self.document or self.length), tokens)


CASES = (
    Case("causal", 2, 4096, 32, 8, 128),
    Case("packed documents of 500", 2, 4096, 32, 8, 128, document=500),
    Case("causal, with a soft cap", 4, 2048, 8, 4, 256, cap=50.0),
    Case("no mask", 128, 197, 12, 12, 64, is_causal=False),
    Case("causal", 4, 2048, 32, 8, 64),
)


def contenders(case: Case) -> dict[str, Callable[..., Any]]:
    """Returns the functions in JAX that give the result and the gradients. cuDNN has no cap, and no odd lengths."""

    def capped(score: jax.Array, *_: jax.Array) -> jax.Array:
        return case.cap * jnp.tanh(score / case.cap) if case.cap else score

    def same_document(documents: jax.Array) -> jax.Array | None:
        return (documents[:, :, None] == documents[:, None])[:, None] if case.document else None

    def by_hand(q: jax.Array, k: jax.Array, v: jax.Array, documents: jax.Array) -> jax.Array:
        grouped = q.reshape(*k.shape[:3], -1, case.width)
        scores = capped(jnp.einsum("btkgh,bskh->bkgts", grouped, k) * case.width**-0.5)
        kept = jnp.tri(case.length, dtype=bool) if case.is_causal else True
        kept = kept if (same := same_document(documents)) is None else kept & same[:, None]
        weights = jax.nn.softmax(jnp.where(kept, scores, -1e30).astype(jnp.float32)).astype(v.dtype)
        return jnp.einsum("bkgts,bskh->btkgh", weights, v).reshape(q.shape)

    def cudnn(q: jax.Array, k: jax.Array, v: jax.Array, documents: jax.Array) -> jax.Array:
        mask = same_document(documents)
        return jax.nn.dot_product_attention(q, k, v, mask=mask, is_causal=case.is_causal, implementation="cudnn")

    def ours(q: jax.Array, k: jax.Array, v: jax.Array, documents: jax.Array) -> jax.Array:
        mask_mod = (lambda b, h, i, j: documents[b, i] == documents[b, j]) if case.document else None
        return jc.dot_product_attention(
            q, k, v, is_causal=case.is_causal, score_mod=capped, mask_mod=mask_mod, implementation="cutlass"
        )

    def step(attention: Callable[..., jax.Array], *arrays: jax.Array) -> tuple[jax.Array, ...]:
        *operands, cotangent, documents = arrays
        out, pull_back = jax.vjp(lambda *own: attention(*own, documents), *operands)
        return out, *pull_back(cotangent)

    found = {"xla": by_hand, "ours": ours} | ({} if case.cap or case.length % 2 else {"cudnn": cudnn})
    return {name: functools.partial(step, attention) for name, attention in found.items()}


def flex_step(case: Case, inputs: tuple[jax.Array, ...]) -> Callable[[], list[Any]]:
    """Returns FlexAttention's step on the same arrays. Its table of blocks is made beforehand, and is not timed."""
    *arrays, documents = map(torch.from_dlpack, jax.block_until_ready(inputs))
    *operands, cotangent = (each.transpose(1, 2) for each in arrays)

    def kept(b: Any, h: Any, i: Any, j: Any) -> Any:
        return (i >= j) & (documents[b, i] == documents[b, j]) if case.document else i >= j

    cap, length = case.cap, case.length
    blocks = (
        flex_attention.create_block_mask(kept, case.batch, None, length, length, "cuda") if case.is_causal else None
    )
    score_mod = (lambda score, b, h, i, j: cap * torch.tanh(score / cap)) if cap else None
    compiled = torch.compile(flex_attention.flex_attention, dynamic=False)

    def step() -> list[Any]:
        leaves = [each.detach().requires_grad_() for each in operands]
        out = compiled(*leaves, score_mod=score_mod, block_mask=blocks, enable_gqa=True)
        return [each.detach().transpose(1, 2) for each in (out, *torch.autograd.grad(out, leaves, cotangent))]

    return step


def compiled(case: Case) -> dict[str, Any]:
    """Returns the contenders' programs, and as "exact" the one in float32."""
    shapes, functions = jax.eval_shape(case.inputs), contenders(case)
    with jax.default_matmul_precision("highest"):
        exact = jax.jit(lambda *x: functions["xla"](*(y.astype(jnp.float32) for y in x[:-1]), x[-1])).lower(*shapes)
    programs = {name: jax.jit(function).lower(*shapes).compile() for name, function in functions.items()}
    return programs | {"exact": exact.compile(timing.UNTUNED)}


def milliseconds(case: Case, programs: dict[str, Any], rounds: int) -> dict[str, float]:
    """Returns each contender's time. Raises if one has over twice the error of plain JAX."""
    inputs = case.inputs()
    flex, exact = flex_step(case, inputs), programs.pop("exact")(*inputs)
    results = {name: program(*inputs) for name, program in programs.items()}
    results["flex"] = tuple(jnp.asarray(each.float().cpu().numpy()) for each in flex())
    errors = {name: float(races.relative_error(each, exact)) for name, each in results.items()}
    if wrong := [name for name, error in errors.items() if not error <= 2 * errors["xla"]]:
        raise AssertionError(f"{wrong[0]} is wrong. The relative errors are {errors}")

    def run(program: Any, repeats: int) -> None:
        for _ in range(repeats):
            results = program(*inputs)
        jax.block_until_ready(results)

    runs = {name: functools.partial(run, program) for name, program in programs.items()}
    times = timing.medians({**runs, "flex": graphs.replay_of([flex])}, rounds, _BURST_S)
    return {name: 1e3 * seconds for name, seconds in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    print(races.setting(options.rounds, f"PyTorch {torch.__version__}"))
    print("| Attention | Shape | Ours ms | XLA | cuDNN | FlexAttention |\n|---|---|--:|--:|--:|--:|")
    with compiler.threads() as pool:
        everything = list(pool.map(compiled, CASES))
    for case, programs in zip(CASES, everything):
        times = milliseconds(case, programs, options.rounds)
        cells = (f"{times[x]:.2f}, {times[x] / times['ours']:.2f}×" if x in times else "" for x in _PEERS)
        shape = f"{case.batch}×{case.length}, {case.heads}/{case.key_heads}×{case.width}"
        print(f"| {case.title} | {shape} | {times['ours']:.3f} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
