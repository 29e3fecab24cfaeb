"""Symmetric products and optax's Muon update under `fuse`, against XLA. It needs optax."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
import races

import jax_cutlass as jc
from jax_cutlass.tuning import timing
from jax_cutlass.tuning.inputs import normal

BF16, F32 = jnp.bfloat16, jnp.float32
# These are the matrices of one block of Llama-3 8B.
BLOCK = (4096, 4096), (4096, 1024), (4096, 1024), (4096, 4096), (4096, 14336), (4096, 14336), (14336, 4096)
ERRORS = {F32: 0.01, BF16: 0.1}  # Muon's updates may differ so much from XLA's, since its five steps magnify roundings.


def race(function: Callable[..., Any], *shapes: tuple[int, ...], dtype: Any = BF16) -> races.Race:
    def inputs() -> list[jax.Array]:
        return [normal(*shape, scale=max(shapes[0]) ** -0.25, dtype=dtype) for shape in shapes]

    side, terms = sorted(shapes[0][-2:])
    return races.Race({"xla": function, "ours": jc.fuse(function)}, inputs, 2.0 * side * side * terms)


def of_rows(x: jax.Array) -> jax.Array:
    return x @ x.mT


def of_columns(x: jax.Array) -> jax.Array:
    return x.mT @ x


def averaged(x: jax.Array, statistics: jax.Array) -> jax.Array:
    return 0.99 * statistics + 0.01 * (x @ x.T)


CASES = {
    "`x @ x.T`, 4096×14336": race(of_rows, (4096, 14336)),
    "`x.T @ x`, 14336×4096": race(of_columns, (14336, 4096)),
    "`x @ x.T`, 8192×8192": race(of_rows, (8192, 8192)),
    "`x @ x.T`, 5000×1000": race(of_rows, (5000, 1000)),
    "`x @ x.mT`, 32×1024×4096": race(of_rows, (32, 1024, 4096)),
    "`x.T @ x`, 65536×1024": race(of_columns, (65536, 1024)),
    "`x @ x.T`, 4096×14336, TF32": race(of_rows, (4096, 14336), dtype=F32),
    "`0.99 * s + 0.01 * (x @ x.T)`, 4096×4096, TF32": race(averaged, (4096, 4096), (4096, 4096), dtype=F32),
}


def muon(dtype: Any, blocks: int) -> tuple[dict[str, Callable[..., Any]], Callable[[], Any]]:
    """Returns the update in plain JAX and under `fuse`, and the function that makes its arguments."""
    optimizer = optax.contrib.muon(1e-3)

    def inputs() -> tuple[Any, ...]:
        gradients, params = ([normal(*shape, dtype=dtype) for shape in BLOCK * blocks] for _ in range(2))
        return gradients, optimizer.init(params), params

    def update(gradients: Any, state: Any, params: Any) -> Any:
        return optimizer.update(gradients, state, params)

    return {"xla": update, "ours": jc.fuse(update)}, inputs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--blocks", type=int, default=4, help="of Llama-3 8B, for Muon")
    options = parser.parse_args()
    print(races.setting(options.rounds, f"optax {optax.__version__}"))
    updates = {dtype: muon(dtype, options.blocks) for dtype in ERRORS}
    compiled: dict[Any, Any] = timing.compile_all(
        {
            (dtype, name): timing.Contender(function, jax.eval_shape(inputs), 1)
            for dtype, (functions, inputs) in updates.items()
            for name, function in functions.items()
        }
    )
    for failure in (each for each in compiled.values() if isinstance(each, Exception)):
        raise failure
    print("| Case | XLA µs | `fuse` µs | Speed |\n|---|--:|--:|--:|")
    show = functools.partial(print, flush=True)
    for name, found in zip(CASES, races.run(list(CASES.values()), options.rounds)):
        xla, ours = (each.microseconds for each in found.values())
        show(f"| {name} | {xla:.0f} | {ours:.0f} | {xla / ours:.2f}× |")
    for dtype, (functions, inputs) in updates.items():
        rig, programs = timing.Rig([inputs()]), {name: compiled[dtype, name] for name in functions}
        wanted, found = (rig.result(each, rig.sets[0])[0] for each in programs.values())
        if not (error := races.relative_error(found, wanted)) < ERRORS[dtype]:
            raise AssertionError(f"Muon's update is wrong: it differs from XLA's by {error}")
        del wanted, found
        xla, ours = rig.microseconds(programs, options.rounds).values()
        title = f"Muon, {options.blocks} blocks of Llama-3 8B, {jnp.dtype(dtype).name}"
        show(f"| {title} | {xla:.0f} | {ours:.0f} | {xla / ours:.2f}× |")
        del rig


if __name__ == "__main__":
    main()
