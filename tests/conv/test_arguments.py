"""Impossible geometry raises at trace time, and names the argument, its value and what is allowed."""

import re
import warnings

import jax
import numpy as np
import pytest
from support import plan_of, spec

import jax_cutlass as jc

X, W, Y = spec(2, 8, 8, 4), spec(3, 3, 4, 6), spec(2, 8, 8, 6)


@pytest.mark.parametrize(
    "function, arrays, options, message",
    [
        (jc.conv, (spec(8, 4), W), {}, "x has shape (8, 4), and must be [batch, *space, channels] with 1 to 3"),
        (jc.conv, (X, spec(3, 4, 6)), {}, "w has shape (3, 4, 6), and must be [*window, channels, features] with 2"),
        (jc.conv, (X, spec(3, 3, 5, 6)), {}, "the input's channels must be the filter's times the groups"),
        (jc.conv, (X, spec(3, 3, 1, 6)), {"groups": 4}, "the groups must divide the filter's features"),
        (jc.conv, (X, spec(0, 3, 4, 6)), {}, "its window must have an extent of 1 or more"),
        (jc.conv, (X, W), {"groups": 0}, "groups=0 is not allowed: use a positive integer"),
        (jc.conv, (X, W), {"strides": 0}, "strides=0 is not allowed: use a positive integer, or 2 of them"),
        (jc.conv, (X, W), {"strides": (1, 1, 1)}, "strides=(1, 1, 1) is not allowed"),
        (jc.conv, (X, W), {"dilation": 1.5}, "dilation=1.5 is not allowed"),
        (jc.conv, (X, W), {"padding": "full"}, "padding='full' is not allowed: use 'SAME'"),
        (jc.conv, (X, W), {"padding": [(1, 1)]}, "padding=[(1, 1)] is not allowed"),
        (jc.conv, (X, W), {"padding": -5}, "padding=-5 cuts more than the 8 entries"),
        (jc.conv, (X, W, X), {}, "c has shape (2, 8, 8, 4)"),
        (
            jc.conv_dgrad,
            (Y, W),
            {"input_shape": (9, 8)},
            "dy has shape (2, 8, 8, 6), and must have that of the forward",
        ),
        (jc.conv_dgrad, (Y, W), {"input_shape": (3, 8, 8, 4)}, "use 2 spatial extents, or the shape (2, …, …, 4)"),
        (jc.conv_wgrad, (X, Y), {"filter_shape": 3}, "filter_shape=3 is not allowed"),
        (jc.conv_wgrad, (X, Y), {"filter_shape": (3, 3), "strides": 2}, "is (2, 4, 4, 6)"),
    ],
)
def test_bad_arguments(function, arrays, options, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        jax.eval_shape(lambda *arrays: function(*arrays, **options), *arrays)


def test_a_config_that_cannot_run_it_says_why():
    with pytest.raises(ValueError, match="does not run convolutions"):
        plan_of(lambda x, w: jc.conv(x, w, config=jc.Config(schedule="gemv", tile_m=1, tile_n=32)), X, W)


@pytest.mark.parametrize(
    "x, w, options, reason",
    [
        ((96, 3, 3, 1024), (7, 7, 1024, 384), {}, "times as fast, since a kernel suits its shape"),
        ((2, 4, 4, 4, 4, 8), (3, 3, 3, 3, 8, 8), {}, "it has 4 spatial axes"),
        ((2**11, 2**10, 2**10, 8), (3, 3, 8, 8), {}, "over the limit"),
    ],
)
def test_explain_says_why_one_stays_with_xla(x, w, options, reason):
    space = "XYZW"[: len(x) - 2]
    options = {"dimension_numbers": (f"N{space}C", f"{space}IO", f"N{space}C"), **options}
    layer = lambda x, w: jc.conv_general_dilated(x, w, (1,) * len(space), "SAME", **options)
    (operation,) = plan_of(layer, spec(*x), spec(*w))
    assert operation.path == "xla" and reason in operation.reason


@pytest.mark.parametrize("step", [0, -1])
def test_strides_and_dilations_must_be_positive(step):
    """JAX checks a stride only when it lowers a convolution, which an empty or a tiled one never is here."""
    x, w, numbers = np.ones((1, 4, 8), np.float32), np.ones((1, 8, 8), np.float32), ("NWC", "WIO", "NWC")
    plain = lambda x, w: jax.lax.conv_general_dilated(x, w, (step,), "VALID", dimension_numbers=numbers)
    params = {"params": {"kernel": w, "bias": w[0, 0]}}
    calls = [
        lambda: jc.conv_general_dilated(x, w, (step,), "VALID", dimension_numbers=numbers),
        lambda: jc.conv_general_dilated(x, w, (1,), "VALID", rhs_dilation=(step,), dimension_numbers=numbers),
        lambda: jc.conv_transpose(x, w, (step,), "VALID"),
        lambda: jc.fuse(plain)(x, w),
        lambda: jc.linen.Conv(8, (1,), strides=(step,), padding="VALID").apply(params, x),
        lambda: jc.conv(x, w, strides=step),
        lambda: jc.conv_dgrad(x, w, input_shape=(4,), strides=step),
        lambda: jc.conv_wgrad(x, x, filter_shape=(1,), dilation=step),
    ]
    for call in calls:
        with warnings.catch_warnings(action="ignore"), pytest.raises((TypeError, ValueError), match="positive"):
            jax.eval_shape(call)
