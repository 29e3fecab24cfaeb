"""A kernel that computes its left operand is exact under each schedule, cluster and division of K."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import BF16, F16, F32, assert_same, integers, spec, wide

import jax_cutlass as jc
from jax_cutlass.backends import heuristic, kernels
from jax_cutlass.lowering import kernel_call
from jax_cutlass.plan import Gpu
from jax_cutlass.runtime import compiler
from jax_cutlass.tuning import discovery
from jax_cutlass.variants.prologue.variant import Prologue

pytestmark = pytest.mark.usefixtures("at_any_size")


class Case(NamedTuple):
    config: str
    channels: int
    is_wgrad: bool = False
    dtype: type = BF16
    features_first: bool = False  # Whether the result or the cotangent has its features before its pixels.


CASES = {
    "pingpong": Case("pingpong_128x128_c1x1_m4", 200),
    "cooperative": Case("cooperative_256x96_c1x2_m8", 72, dtype=F16),
    "three_warpgroups": Case("cooperative_192x64_c2x1_m8", 8),
    "cluster_k": Case("cooperative_64x64_c1x1_k4_m8", 264),
    "stream_k": Case("cooperative_128x128_c1x1_stream_m8", 1032),
    "features_first": Case("pingpong_64x128_c1x1_m4", 136, features_first=True),
    "wgrad": Case("cooperative_64x128_c1x1_split5_m1", 56, is_wgrad=True),
    "wgrad_of_many_rows": Case("pingpong_128x64_c1x2_m1", 328, is_wgrad=True, dtype=F16),
    "wgrad_of_each_image": Case("cooperative_256x64_c1x1_split3_m1", 264, is_wgrad=True, features_first=True),
}
FEATURES = 136


def image_of(x, scale, shift, numpy=jnp):
    """The function is infinite where `x` is 0, as it is only in the zeros beyond the arrays' edges."""
    return numpy.maximum(x * scale + shift, 0) + 2 / x


def layer(case):
    numbers = "NWC", "WIO", "NCW" if case.features_first else "NWC"

    def function(x, scale, shift, other):
        def convolved(w):
            return lax.conv_general_dilated(image, w, (1,), "VALID", dimension_numbers=numbers)

        image = image_of(x.astype(F32), scale, shift.astype(F32)).astype(x.dtype)
        if case.is_wgrad:
            return jax.linear_transpose(convolved, spec(1, case.channels, FEATURES, dtype=x.dtype))(other)[0]
        return convolved(other)

    return function


def shapes(case, pixels):
    cotangent = (3, FEATURES, pixels) if case.features_first else (3, pixels, FEATURES)
    other = cotangent if case.is_wgrad else (1, case.channels, FEATURES)
    vectors = spec(case.channels, dtype=F32), spec(case.channels, dtype=case.dtype)
    return spec(3, pixels, case.channels, dtype=case.dtype), *vectors, spec(*other, dtype=case.dtype)


@pytest.fixture(params=CASES)
def case(request, monkeypatch):
    """Each case in turn, whose config the heuristic chooses for a product with a prologue."""
    case, choose = CASES[request.param], heuristic.choose
    config = jc.Config.parse(f"hopper_{case.config}")
    monkeypatch.setattr(heuristic, "choose", lambda x, gpu: config if x.demands.prologue else choose(x, gpu))
    return case


def test_one_kernel_is_exact(case, on_kernels):
    # On the GPU, each block of a forward product has several tiles.
    pixels, rng = (
        30001 if on_kernels and not case.is_wgrad else 200 if case.features_first else 201,
        np.random.default_rng(0),
    )
    x, scale, shift, other = (integers(rng, *each.shape, dtype=each.dtype) for each in shapes(case, pixels))
    x = rng.choice([-2, -1, 1, 2], x.shape).astype(x.dtype)
    with kernel_call.watching() as calls:
        result = jax.jit(jc.fuse(layer(case), implementation="cutlass"))(x, scale, shift, other)
    (kernel,) = (call.kernel for call in calls)
    assert isinstance(kernel.fused.variant, Prologue) and kernel.config.name == f"hopper_{case.config}"
    assert kernel.layout.sums_outer == (case.is_wgrad and case.features_first)
    image, other = image_of(wide(x), wide(scale), wide(shift), np), wide(other)
    if case.is_wgrad:
        wanted = (image.mT @ (other.mT if case.features_first else other)).sum(0, keepdims=True)
    else:
        wanted = (image @ other).mT if case.features_first else image @ other
    assert_same(result, wanted)


@pytest.mark.thorough
def test_its_main_loop_needs_no_local_memory_and_overlaps_its_multiplications(case):
    function = jc.fuse(layer(case), implementation="cutlass")
    (kernel,) = discovery.kernels_of(function, shapes(case, 2000), Gpu.typical(90))
    binary = compiler.build(kernels.emit(kernel))
    assert not binary.spilled_bytes and " STL" not in compiler.sass(binary) and "serialized" not in binary.report
