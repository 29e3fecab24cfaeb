"""The generated function of the scores."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from host import run_function
from support import BF16

from jax_cutlass.attention import scalars
from jax_cutlass.attention.kernels.functions import graph_of
from jax_cutlass.attention.spec import HEAD, Score


@pytest.mark.parametrize("wanted", [(), (0,)])
def test_both_passes_round_a_score_alike(wanted):
    """A derivative's comparisons see rounded values. Weights would not sum to 1 unless the forward pass rounds them."""
    types = [jax.core.ShapedArray((), jnp.dtype(x)) for x in (BF16, jnp.int32, jnp.int32, BF16)]
    program = scalars.traced(lambda product, q, k, x: [jnp.clip(product * 0.3, -50, 50) + jnp.abs(x * 0.7)], types)
    score = Score(program, ((HEAD,),), loose=True)
    values = {"acc0": np.linspace(-200, 200, 1001, dtype="float32"), "acc1": 1, "in0_0": 0, "in1_0": 0, "in2_0": 13}
    forward, backward = (run_function(graph_of(score, each), values)["out0_0"] for each in (None, wanted))
    np.testing.assert_array_equal(forward, backward)
