"""Draws products of a matrix with its own transpose, whose epilogues are not symmetric."""

import math
from typing import Any

import numpy as np

import jax_cutlass as jc
from jax_cutlass.variants.symmetric.variant import Triangular
from soak.any_gain import any_triangle
from soak.configured import configured
from soak.draws import HALVES, Draw, Problem
from soak.epilogues import FUNCTIONS, KEYWORDS, REDUCTIONS, Epilogue


def gram(draw: Draw) -> Problem:
    draw.numbers(*HALVES, "bfloat16", "float32")
    draw.configure()
    batch, is_transposed = draw.choose("batch", (), (), (3,)), draw.choose("trans_a", False, True)
    _, side, k = (max(x, 2) for x in draw.extents(math.prod(batch)))
    side = min(side, 1500)
    x = draw.array(*batch, side, k)
    epilogue = Epilogue(draw, (None, *KEYWORDS, *FUNCTIONS, *REDUCTIONS), (*batch, side, side), 2 * k**0.5)

    def function(x: Any, *arrays: Any) -> Any:
        return jc.gemm(
            x, x, trans_a=is_transposed, trans_b=not is_transposed, **epilogue.keywords(arrays), **draw.options
        )

    return Problem(
        lambda *arrays, config, implementation: jc.fuse(function, implementation=implementation)(*arrays),
        [np.ascontiguousarray(x.mT) if is_transposed else x, *epilogue.arrays],
        epilogue.reference(lambda: [draw.product(np.matmul, x, x.mT, k)]),
        lowering=lambda: configured(draw, lambda problem: isinstance(problem, Triangular), any_triangle()),
    )
