"""Under `fuse`, a pointwise convolution applies the norm and the activation before it, where that gains."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from bottlenecks import LARGE, conv, group_norm, loss_of, shapes
from bounds import calls_within_bound
from jax import lax, nn
from support import BF16, normal

import jax_cutlass as jc
from jax_cutlass.fusion.pixel_sums import frames
from jax_cutlass.plan import Gpu
from jax_cutlass.tuning import discovery

thorough = functools.partial(pytest.param, marks=pytest.mark.thorough)


def drawn():
    rng = np.random.default_rng(0)
    return jax.tree.map(
        lambda x: normal(rng, *x.shape, dtype=BF16, scale=0.1 if x.shape[0] != 5 and x.ndim > 1 else 1),
        shapes((5, 13, 19), 72, 136),
    )


def prologues(kernels):
    return sum(bool(kernel.problem.demands.prologue) for kernel in kernels)


def planned(function, *arguments):
    return prologues(discovery.kernels_of(function, arguments, Gpu.typical(90)))


@pytest.mark.parametrize("inside", [True, thorough(False)])
@pytest.mark.parametrize("activation", [nn.relu, *map(thorough, (nn.silu, nn.relu6, lambda y: y))])
@pytest.mark.thorough
def test_both_products_of_the_image_compute_it(activation, inside, at_any_size, monkeypatch, on_kernels):
    monkeypatch.setattr(frames, "_MIN_ELEMENTS", 0)
    loss, fuse = loss_of(activation), functools.partial(jc.fuse, implementation="cutlass")
    fused = jax.grad(fuse(loss)) if inside else fuse(jax.grad(loss))
    assert prologues(call.kernel for call in calls_within_bound(jax.grad(loss), fused, *drawn())) == 2


LEFT_TO_XLA = {
    "a filter of several taps": (loss_of(), shapes(LARGE, 64, 256, taps=3)),
    "a stride": (loss_of(last=functools.partial(conv, strides=(2, 2))), shapes(LARGE, 64, 256)),
    "statistics of each image": (loss_of(norm=group_norm), shapes(LARGE, 64, 256)),
    "a jump": (loss_of(lambda y: y + lax.stop_gradient(jnp.round(y) - y)), shapes(LARGE, 64, 256)),
    "a rounding to 8 bits": (loss_of(lambda y: y.astype("float8_e4m3fn").astype(y.dtype)), shapes(LARGE, 64, 256)),
    "another reader": (loss_of(last=lambda y, w: conv(y, w) + y), shapes(LARGE, 64, 64)),
    "many features": (loss_of(), shapes((128, 28, 28), 512, 4096)),
    "a small image": (loss_of(), shapes((8, 28, 28), 64, 256)),
}


@pytest.mark.parametrize("name", LEFT_TO_XLA)
def test_xla_keeps_its_pass_where_a_prologue_cannot_gain(name):
    loss, arguments = LEFT_TO_XLA[name]
    assert planned(jax.grad(jc.fuse(loss)), *arguments) == 0


def test_explain_says_what_is_applied():
    text = str(jc.explain(jax.grad(jc.fuse(loss_of())), *shapes(LARGE, 64, 256), arch="sm90"))
    assert text.count("applied to the left operand as it is loaded: sub mul add max") == 2
