"""Times a language model's head and its loss, forward and backward: in plain JAX, under `fuse`, and as one call."""

import argparse
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
import races

import jax_cutlass as jc
from jax_cutlass.tuning.inputs import normal

_TOKENS = 8192
_SIDES = "xla", "fuse", "operation"


class Case(NamedTuple):
    title: str
    width: int
    vocabulary: int
    tied: bool = True
    cap: float | None = None
    gain: float = 1.0  # The deviation of the logits.


CASES = (
    Case("Qwen3 0.6B", 1024, 151936),
    Case("Llama-3 8B", 4096, 128256, tied=False),
    Case("GPT-2", 768, 50257),
    Case("Gemma-2 2B, with a soft cap", 2304, 65536, cap=30.0),
    Case("GPT-2, with logits that need the repair", 768, 50257, gain=64.0),
)


def race(case: Case) -> races.Race:
    def capped(logits: jax.Array) -> jax.Array:
        return case.cap * jnp.tanh(logits / case.cap) if case.cap else logits

    def plain(x: jax.Array, w: jax.Array, labels: jax.Array) -> jax.Array:
        logits = capped((x @ (w.T if case.tied else w)).astype(jnp.float32))
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def operation(x: jax.Array, w: jax.Array, labels: jax.Array) -> jax.Array:
        return jc.linear_cross_entropy(x, w, labels, trans_w=case.tied, epilogue=capped).mean()

    def step(loss: Callable[..., jax.Array]) -> Callable[..., Any]:
        # The reference widens every input, the labels too.
        return lambda x, w, labels: jax.value_and_grad(loss, (0, 1))(x, w, labels.astype(jnp.int32))

    def inputs() -> tuple[jax.Array, ...]:
        shape = (case.vocabulary, case.width) if case.tied else (case.width, case.vocabulary)
        labels = jax.random.randint(jax.random.key(0), (_TOKENS,), 0, case.vocabulary)
        return normal(_TOKENS, case.width), normal(*shape, scale=case.gain * case.width**-0.5), labels

    contenders = dict(zip(_SIDES, map(step, (plain, jc.fuse(plain), operation))))
    return races.Race(contenders, inputs, 6 * _TOKENS * case.width * case.vocabulary, sets=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    print(races.setting(options.rounds))
    print("| Head | Shape | XLA ms | `fuse` | `linear_cross_entropy` | XLA GiB | `fuse` GiB |\n|---|---|" + "--:|" * 5)
    entries = [race(case) for case in CASES]
    for case, entry, results in zip(CASES, entries, races.run(entries, options.rounds)):
        xla, *ours = (results[side].microseconds / 1e3 for side in _SIDES)
        sizes = [races.temporary_bytes(entry.contenders[side], jax.eval_shape(entry.inputs)) for side in _SIDES[:2]]
        cells = [f"{xla:.2f}", *(f"{xla / each:.2f}×" for each in ours), *(f"{size / 2**30:.2f}" for size in sizes)]
        print(f"| {case.title} | {_TOKENS}×{case.width}→{case.vocabulary} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
