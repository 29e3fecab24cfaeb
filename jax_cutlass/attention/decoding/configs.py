"""Names the choices that the decoding kernel offers. Tuning files hold these names, so each must keep its meaning."""

from dataclasses import dataclass

from jax_cutlass.attention.decoding import cost
from jax_cutlass.attention.decoding.tiles import Tiles
from jax_cutlass.plan import Gpu

PREFIX = "warp_attention"
_SPLITS = (1, 2, 4, 8, 16, 32, 64)
_WAVES = 4  # Splitting into more waves of blocks than this only adds parts to merge.


@dataclass(frozen=True)
class DecodingConfig:
    """How many blocks share the keys of a tile.

    >>> DecodingConfig(8).name
    'warp_attention_split8'
    """

    splits: int

    @property
    def name(self) -> str:
        return f"{PREFIX}_split{self.splits}"

    def __str__(self) -> str:
        return self.name

    @classmethod
    def parse(cls, name: str) -> "DecodingConfig":
        known = {str(each): each for each in map(cls, _SPLITS)}
        if name not in known:
            raise ValueError(f"config={name!r} is not one of decoding's: use one of {', '.join(known)}")
        return known[name]


def offered(tiles: Tiles, gpu: Gpu) -> list[DecodingConfig]:
    """Returns the configs that shorten a warp's work, with the fastest by the estimate first."""
    most = _WAVES * gpu.multiprocessors // tiles.count
    useful = [x for x in _SPLITS if x == 1 or (x <= most and tiles.rounds(x) < tiles.rounds(x // 2))]
    return [DecodingConfig(x) for x in sorted(useful, key=lambda splits: cost.cycles(tiles, splits, gpu))]
