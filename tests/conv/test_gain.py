"""The estimate of gain for convolutions. Each speed in a comment is the kernel's over XLA's, as timed on an H100."""

import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import BF16, F32, assert_close, lower_for_cuda, normal, on_cpu, plan_of, spec

import jax_cutlass as jc
from jax_cutlass.primitives import gain

EPILOGUES = {None: lambda y: y, "gelu": jax.nn.gelu, "relu": jax.nn.relu}


def written(direction, x, features, taps, stride=1, groups=1, dtype=BF16, epilogue=None):
    """Returns a function that is a convolution with SAME padding, or one of its gradients, and then its arguments."""
    rank, space = len(x) - 2, "XYZ"[: len(x) - 2]
    numbers = f"N{space}C", f"{space}IO", f"N{space}C"
    conv = lambda x, w: lax.conv_general_dilated(x, w, (stride,) * rank, "SAME", None, None, numbers, groups)
    x, w = spec(*x, dtype=dtype), spec(*[taps] * rank, x[-1] // groups, features, dtype=dtype)
    y = jax.eval_shape(conv, x, w)
    return {
        "fprop": (lambda x, w: EPILOGUES[epilogue](conv(x, w)), x, w),
        "dgrad": (lambda y, w: jax.linear_transpose(lambda x: conv(x, w), x)(y), y, w),
        "wgrad": (lambda x, y: jax.linear_transpose(lambda w: conv(x, w), w)(y), x, y),
    }[direction]


def planned(*problem, arch="sm90", **options):
    """Returns what `fuse` makes of such a function."""
    function, *args = written(*problem, **options)
    (operation,) = jc.explain(jc.fuse(function), *args, arch=arch).operations
    return operation


@pytest.mark.parametrize(
    "problem, options",
    [
        (("fprop", (16, 96, 96, 256), 64, 3), {}),  # 0.87
        (("fprop", (128, 16, 16, 768), 32, 3), {"dtype": F32, "epilogue": "gelu"}),  # 0.57
        (("fprop", (192, 32, 32, 128), 16, 3), {"epilogue": "gelu"}),  # 0.90
        (("fprop", (32, 96, 96, 31), 64, 3), {"dtype": jnp.float16}),  # 0.92
        (("fprop", (96, 3, 3, 1024), 384, 7), {}),  # 0.55
        (("dgrad", (6, 96, 96, 1024), 96, 1, 2), {}),  # 0.91
        (("wgrad", (48, 128, 128, 16), 12, 5), {"dtype": F32}),  # 0.66
        (("wgrad", (32, 16, 16, 16, 256), 64, 7, 2, 16), {}),  # 0.74
        (("fprop", (96, 128, 128, 64), 32, 1, 2), {}),  # 0.78
        (("fprop", (64, 32, 32, 32), 512, 3), {"epilogue": "relu"}),  # 0.89
        (("dgrad", (143, 24, 24, 128), 128, 1, 1, 8), {"dtype": F32}),  # 0.86, with a bias
    ],
)
def test_a_kernel_that_loses_is_declined(problem, options):
    operation = planned(*problem, **options)
    assert operation.path == "xla"
    assert "XLA is estimated to be" in operation.reason or "no gain over XLA is expected" in operation.reason


@pytest.mark.parametrize(
    "problem, options",
    [
        (("fprop", (2, 128, 128, 64), 256, 3, 1, 4), {}),  # 2.69
        (("wgrad", (6, 32, 32, 1024), 4096, 3, 1, 32), {}),  # 2.87
        (("wgrad", (24, 128, 128, 96), 64, 3, 2), {"dtype": F32}),  # 1.70
        (("dgrad", (256, 16, 16, 16, 16), 128, 1, 2), {"dtype": F32}),  # 1.72
        (("fprop", (128, 56, 56, 64), 64, 3), {}),  # 1.06
        (("wgrad", (128, 56, 56, 64), 64, 3), {}),  # 1.09
        (("dgrad", (128, 28, 28, 512), 1024, 1, 2), {}),  # 1.07
        (("fprop", (16, 32, 32, 640), 640, 3), {}),  # 1.25
        (("fprop", (2, 64, 64, 64, 32), 64, 3), {}),  # 1.38
        (("dgrad", (2, 64, 64, 64, 32), 64, 3), {}),  # 1.66
        (("fprop", (128, 48, 48, 128), 192, 1, 2), {"dtype": F32}),  # 1.13
        (("fprop", (2, 238, 238, 32), 768, 4, 2), {}),  # 1.14
    ],
)
def test_a_kernel_that_gains_is_taken(problem, options):
    assert planned(*problem, **options).path == "cutlass"


@pytest.mark.parametrize(
    "problem, options",
    [
        (("fprop", (32, 64, 64, 24), 192, 1), {}),  # 1.11
        (("fprop", (8, 64, 64, 64), 1024, 1), {"epilogue": "relu"}),  # 1.15
        (("wgrad", (64, 768, 16), 280, 1), {}),  # 2.01
        (("wgrad", (24, 64, 64, 512), 32, 1), {}),  # 1.08
        (("fprop", (24, 128, 128, 4), 192, 2, 2), {"dtype": jnp.float16}),  # 1.24
        (("fprop", (24, 64, 64, 512), 16, 7), {}),  # 2.35
    ],
)
@pytest.mark.thorough
def test_a_plain_product_that_beats_cudnn_is_taken(problem, options):
    operation = planned(*problem, **options)
    assert operation.path == "cutlass" and " @ " in operation.description


@pytest.mark.parametrize(
    "problem, options",
    [
        (("fprop", (96, 6144, 3), 32, 1), {"dtype": jnp.float16}),  # 0.50
        (("fprop", (64, 224, 224, 16), 16, 4, 4), {}),  # Its patches would be copied.
        (("dgrad", (64, 224, 224, 16), 16, 4, 4), {}),
        (("wgrad", (64, 96, 96, 12), 128, 1, 2), {"dtype": F32}),  # With a cut image, this ran at 0.80.
        (("wgrad", (64, 97, 96, 12), 12, 1, 3), {"dtype": F32}),
    ],
)
@pytest.mark.thorough
def test_xla_gets_a_declined_convolution_as_it_was_written(problem, options, sm90):
    function, *args = written(*problem, **options)
    operation = planned(*problem, **options)
    assert operation.path == "xla" and " conv" in operation.description
    ours, theirs = (lower_for_cuda(each, *args).as_text() for each in (jc.fuse(function), function))
    assert "dot_general" not in ours and "jax_cutlass_launch" not in ours
    convolutions = [re.findall(r"stablehlo.convolution\(.*?\)(.*)", text) for text in (ours, theirs)]
    assert convolutions[0] == convolutions[1] and len(convolutions[0]) == 1


@pytest.mark.thorough
def test_a_declined_convolution_is_right_beside_one_that_is_rewritten(emulated):
    def layers(x, first, second):
        conv = lambda x, w: lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
        return jax.nn.relu(conv(jax.nn.relu(conv(x, first)), second))

    rng = np.random.default_rng(0)
    args = [normal(rng, *shape) for shape in ((2, 8, 8, 16), (1, 1, 16, 32), (1, 1, 32, 24))]
    with mock.patch.object(gain, "judge", lambda spec, kernel, times: "slower" if kernel.posed.k == 16 else None):
        found = {(x.path, " conv " in x.description) for x in plan_of(jc.fuse(layers), *args)}
        assert found == {("xla", True), ("cutlass", False)}
        assert_close(jax.jit(jc.fuse(layers))(*args), on_cpu(layers, *args), 0.02)


def test_patches_stay_a_product_where_xlas_dot_beats_a_kernel_that_beats_cudnn():
    embed, *args = written("fprop", (128, 224, 224, 3), 768, 16, 16)
    with mock.patch.object(gain, "why_slower", return_value="the dot is faster"):
        (operation,) = plan_of(jc.fuse(embed), *args)
    assert operation.reason == "the dot is faster" and " @ " in operation.description


def test_a_demanded_kernel_keeps_the_plain_product_that_would_be_declined():
    function, *args = written("fprop", (64, 224, 224, 16), 16, 4, 4)
    (operation,) = plan_of(jc.fuse(function, implementation="cutlass"), *args)
    assert operation.path == "cutlass" and " @ " in operation.description


@pytest.mark.parametrize("direction", ["fprop", "dgrad", "wgrad"])
@pytest.mark.parametrize(
    "x, taps, width, schedule",
    [
        ((128, 56, 56, 96), 7, 1, "sliding"),
        ((8, 4096, 4096), 4, 1, "sliding"),
        ((128, 56, 56, 128), 3, 4, "sliding"),
        ((128, 14, 14, 512), 3, 16, "mma"),
    ],
)
@pytest.mark.thorough
def test_narrow_groups_get_a_direct_kernel(direction, x, taps, width, schedule):
    assert planned(direction, x, x[-1], taps, groups=x[-1] // width).config.schedule == schedule


@pytest.mark.parametrize("arch", ["sm80", "sm100"])
def test_the_gain_of_groups_is_not_assumed_for_other_gpus(arch):
    assert planned("fprop", (16, 32, 32, 1024), 4096, 3, groups=64, epilogue="gelu", arch=arch).path == "xla"


def test_transposes_that_cudnn_needs_too_do_not_count_against_a_kernel():
    channels_first = lambda x, w: lax.conv_general_dilated(x, w, (1, 1), "SAME")
    (operation,) = plan_of(jc.fuse(channels_first), spec(128, 128, 28, 28), spec(128, 128, 3, 3))
    assert operation.path == "cutlass" and operation.copies


def test_an_explicit_convolution_keeps_its_kernel_unless_it_clearly_loses():
    (close,) = plan_of(jc.conv, spec(16, 96, 96, 256), spec(3, 3, 256, 64))
    (clear,) = plan_of(jc.conv, spec(96, 3, 3, 1024), spec(7, 7, 1024, 384))
    assert (close.path, clear.path) == ("cutlass", "xla")
