"""Training under `scan` on the GPU, where the stacks really start unfilled and kernels use their layers in place."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scans
from support import F32, assert_close, normal

import jax_cutlass as jc

pytestmark = pytest.mark.gpu
rng = np.random.default_rng(0)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("side", ["inside", "outside"])
def test_each_step_gives_plain_jaxs_gradients(side, reverse):
    shapes, rows = scans.shapes(3, 2048, 1024)
    model = functools.partial(scans.scanned, reverse=reverse)
    fused, plain = (jax.jit(scans.step(side, fuse, model)) for fuse in (jc.fuse, lambda f: f))
    for _ in range(3):  # From the second step on, the stacks' memory holds the values of other inputs.
        weights = {x: normal(rng, *shapes[x], dtype=F32, scale=1.0 if x == "scale" else 0.02) for x in shapes}
        args = jax.tree.map(jnp.asarray, (weights, normal(rng, *rows)))
        assert_close(fused(*args), plain(*args), 0.03)
