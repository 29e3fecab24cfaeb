"""Times attention from a few queries to a cache, against `jax.nn.dot_product_attention` in XLA."""

import argparse
from typing import NamedTuple

import jax
import jax.numpy as jnp
import races

import jax_cutlass as jc
from jax_cutlass.tuning import timing
from jax_cutlass.tuning.inputs import normal


class Case(NamedTuple):
    batch: int
    keys: int
    heads: int
    key_heads: int
    width: int
    queries: int = 1
    used: int | None = None  # So many of the keys are not masked, where that is not all.

    @property
    def size(self) -> int:
        """The bytes of the keys and values that are in use."""
        return 4 * self.batch * (self.used or self.keys) * self.key_heads * self.width

    def inputs(self) -> tuple[jax.Array, ...]:
        caches = (normal(self.batch, self.keys, self.key_heads, self.width) for _ in range(2))
        return normal(self.batch, self.queries, self.heads, self.width), *caches, jnp.int32(self.used or self.keys)

    def race(self) -> races.Race:
        def xla(q: jax.Array, k: jax.Array, v: jax.Array, used: jax.Array) -> jax.Array:
            return jax.nn.dot_product_attention(q, k, v, mask=jnp.arange(self.keys) < used)

        def ours(q: jax.Array, k: jax.Array, v: jax.Array, used: jax.Array) -> jax.Array:
            return jc.dot_product_attention(q, k, v, mask_mod=lambda b, h, i, j: j < used, implementation="cutlass")

        return races.Race({"xla": xla, "ours": ours}, self.inputs, 0)


CASES = (
    Case(1, 1024, 32, 8, 64),
    Case(1, 32768, 32, 8, 128),
    Case(1, 32768, 32, 8, 128, used=2000),
    Case(1, 8192, 4, 1, 256),
    Case(8, 1024, 12, 12, 64),
    Case(16, 1024, 32, 8, 128),
    Case(16, 4096, 32, 8, 128, queries=4),
    Case(16, 4096, 64, 8, 128, queries=4),
    Case(256, 128, 32, 8, 128),
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    print(races.setting(options.rounds))
    print("| Shape | Queries | Keys in use | XLA µs | Ours µs | Speed | Floor's share |\n|---|" + "--:|" * 6)
    for case, results in zip(CASES, races.run([case.race() for case in CASES], options.rounds)):
        xla, ours = (each.microseconds for each in results.values())
        shape = f"{case.batch}×{case.keys}, {case.heads}/{case.key_heads}×{case.width}"
        cells = f"{xla:.1f} | {ours:.1f} | {xla / ours:.2f}× | {timing.floor_us(0, case.size) / ours:.0%}"
        print(f"| {shape} | {case.queries} | {case.used or case.keys} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
