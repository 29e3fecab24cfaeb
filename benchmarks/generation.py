"""Times greedy decoding by the zoo's models, in XLA and under `fuse`."""

import argparse
import functools
from typing import Any

import jax
import races
from zoo.catalog import DECODERS
from zoo.decoding import TOKENS, Decoder

import jax_cutlass as jc
from jax_cutlass.fusion import switch
from jax_cutlass.runtime import compiler
from jax_cutlass.tuning import timing

_TOLERANCE = 0.1  # Two bfloat16 runs of a deep model differ by a few percent. A wrong kernel differs by far more.
SIDES = ("xla", "ours")


def lowered(model: Decoder, side: str) -> Any:
    shapes = jax.eval_shape(model.start)
    with switch.off(side == "xla"):  # Then XLA also dequantizes the weights.
        return jax.jit(jc.fuse(model.generate), donate_argnums=1).lower(*shapes)


def report(title: str, model: Decoder, programs: dict[str, Any], rounds: int) -> None:
    """Prints a token's floor and its time on each side. Raises if the sides differ at the first token."""
    (params, cache), logits = model.start(), {}

    def run(side: str, repeats: int) -> None:
        nonlocal cache
        for _ in range(repeats):
            cache, _, logits[side] = programs[side](params, cache)
        jax.block_until_ready(cache)

    seconds = timing.medians({side: functools.partial(run, side) for side in SIDES}, rounds, burst_s=0.1)
    if not (error := float(races.relative_error(logits["ours"], logits["xla"]))) < _TOLERANCE:
        raise AssertionError(f"{title} is wrong: the logits differ from XLA's by {error:.3f}")
    floor = timing.floor_us(0, timing.size_of([params, cache]) - model.unread_bytes) / 1e3
    xla, ours = (seconds[side] / TOKENS * 1e3 for side in SIDES)
    memory = " / ".join(f"{timing.peak_bytes(programs[side]) / 2**30:.2f}" for side in SIDES)
    cells = f"{floor:.2f} | {xla:.2f} | {ours:.2f} | {xla / ours:.2f}× | {memory} | {error:.3f}"
    print(f"| {title} | {model.size.batch} | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--model", choices=DECODERS, action="append")
    options = parser.parse_args()
    print(races.setting(options.rounds))
    print("| Model | Sequences | Floor ms | XLA ms | Ours ms | Speed | Peak GiB, XLA / ours | Difference |")
    print("|---|" + "--:|" * 7)
    chosen = [(each.title, each.build(each.full)) for each in map(DECODERS.__getitem__, options.model or DECODERS)]
    with compiler.threads() as pool:
        compiling = [{side: pool.submit(lowered(model, side).compile) for side in SIDES} for _, model in chosen]
    for (title, model), futures in zip(chosen, compiling):
        report(title, model, {side: each.result() for side, each in futures.items()}, options.rounds)


if __name__ == "__main__":
    main()
