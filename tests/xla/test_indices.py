"""XLA launches no needless kernel for an `argmax` of a product, whether the product gets a kernel or not."""

import deviceless
import jax.numpy as jnp
import pytest
from support import spec

import jax_cutlass as jc


def launches(function, *args):
    found = deviceless.instructions(deviceless.compiled(function, *args))
    return [x.shape for x in found if x.computation == found[-1].computation and x.opcode in ("fusion", "custom-call")]


def test_one_pass_follows_the_kernel():
    best = jc.fuse(lambda x, w: (x @ w).argmax(1), implementation="cutlass")
    assert len(launches(best, spec(4096, 256), spec(256, 512))) == 2


@pytest.mark.parametrize("reduce", [jnp.argmin, jnp.argmax])
def test_a_product_that_stays_with_xla_has_the_plain_launches(reduce, monkeypatch):
    monkeypatch.setattr("jax_cutlass.lowering.dispatch.why_slower", lambda *_, **__: "it is slower")
    best, args = lambda x, w: reduce(x @ w, 1), (spec(4096, 256), spec(256, 4096))
    assert launches(jc.fuse(best), *args) == launches(best, *args)
