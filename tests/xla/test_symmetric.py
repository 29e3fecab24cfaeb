"""XLA adds no pass and no copy to the three kernels of a Newton-Schulz step."""

import deviceless
import pytest
from jax import lax
from support import F32, spec

import jax_cutlass as jc

pytestmark = deviceless.passes_slices_in_place


def orthogonalized(x):
    def step(x, _):
        a = x @ x.T
        return 3.4 * x + (-4.8 * a + 2 * a @ a) @ x, None

    return lax.scan(step, x, length=4)[0]


@pytest.mark.thorough
def test_the_residual_is_scaled_in_a_kernel_and_the_carry_is_not_copied(sm90):
    program = deviceless.compiled(jc.fuse(orthogonalized), spec(2048, 8192, dtype=F32), donate_argnums=0)
    assert len(deviceless.kernels(program)) == 6 and not deviceless.copies(program, 2048**2)
    assert not [each for each in deviceless.instructions(program, "fusion") if "2048," in str(each)]
