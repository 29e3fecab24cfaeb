"""Names the choices that attention's kernels offer. Tuning files hold these names, so each must keep its meaning."""

from dataclasses import dataclass

from jax_cutlass.attention.kernels import tiling
from jax_cutlass.attention.kernels.tiling import COLUMNS, TILE_ROWS, Pass
from jax_cutlass.runtime import environment

PREFIX = "hopper_attention"


@dataclass(frozen=True)
class AttentionConfig:
    """The blocks of the forward kernel, or of the backward pass's kernel for dQ. A name gives queries by keys.

    >>> AttentionConfig(Pass.QUERIES, 64).name
    'hopper_attention_dq_128x64'
    """

    kind: Pass
    columns: int

    @property
    def name(self) -> str:
        return f"{PREFIX}{self.kind.value}_{TILE_ROWS}x{self.columns}"

    def __str__(self) -> str:
        return self.name

    @classmethod
    def parse(cls, name: str) -> "AttentionConfig":
        known = {str(x): x for x in (cls(kind, n) for kind in (Pass.FORWARD, Pass.QUERIES) for n in COLUMNS)}
        if name not in known:
            raise ValueError(f"config={name!r} is not one of attention's: use one of {', '.join(known)}")
        return known[name]


def offered(kind: Pass, width: int, value_width: int, is_crowded: bool) -> list[AttentionConfig]:
    """Returns the configs that have room for these widths, the untuned one first.

    Blocks decide the order of summation, so batch invariance allows only the untuned one.
    """
    untuned = tiling.tiling(kind, width, value_width, is_crowded).columns
    tried = (x for x in tiling.worthwhile(kind, width) if x != untuned)
    others = [x for x in tried if tiling.with_columns(kind, width, value_width, x)]
    return [AttentionConfig(kind, x) for x in (untuned, *(() if environment.batch_invariant() else others))]
