"""Draws a step of decoding: an attention with few rows, of which only the result is computed."""

from typing import Any

from soak.attention.problem import AttentionProblem
from soak.bounds import Bounded
from soak.draws import Draw


class DecodingProblem(AttentionProblem):
    """A random attention for the decoding kernel."""

    calls = 1

    @staticmethod
    def drawn_extents(draw: Draw, has_arrays: bool) -> tuple[int, ...]:
        between, least = draw.between, 1 + has_arrays
        planes, few = (between(least, 2), between(least, 3)), (between(1, 4), least)
        shapes = (
            (*planes, *few, between(2, 300)),
            (*planes, between(2, 4), between(3, 8), 16 * between(1, 40) + between(-1, 1)),
            (*planes, 1, between(17, 32), between(2, 700)),  # A key head has several tiles.
            (least, 1, *few, between(4097, 9000)),  # Its keys have many splits.
            (*planes, between(5, 8), 2, between(1000, 2100)),
            (between(12, 14), between(11, 12), *few, between(2, 600)),  # Its tiles outnumber the multiprocessors.
        )
        return shapes[draw.case.shape]

    def function(self, _: Any, masks: Any, *primals: Any) -> Any:
        return self.attention(masks, *primals)

    def reference(self) -> list[tuple[Bounded, Any]]:
        return super().reference()[:1]
