"""The estimate of gain for convolutions. Each speed in a comment is the kernel's over XLA's, as timed on an H100."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from support import BF16, F32, plan_of, spec

import jax_cutlass as jc

EPILOGUES = {None: lambda y: y, "gelu": jax.nn.gelu}


def planned(direction, x, features, taps, stride=1, groups=1, dtype=BF16, epilogue=None, arch="sm90"):
    """Returns what `fuse` makes of a convolution with SAME padding, or of one of its gradients."""
    rank, space = len(x) - 2, "XYZ"[: len(x) - 2]
    numbers = f"N{space}C", f"{space}IO", f"N{space}C"
    conv = lambda x, w: lax.conv_general_dilated(x, w, (stride,) * rank, "SAME", None, None, numbers, groups)
    x, w = spec(*x, dtype=dtype), spec(*[taps] * rank, x[-1] // groups, features, dtype=dtype)
    y = jax.eval_shape(conv, x, w)
    function, *args = {
        "fprop": (lambda x, w: EPILOGUES[epilogue](conv(x, w)), x, w),
        "dgrad": (lambda y, w: jax.linear_transpose(lambda x: conv(x, w), x)(y), y, w),
        "wgrad": (lambda x, y: jax.linear_transpose(lambda w: conv(x, w), w)(y), x, y),
    }[direction]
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
    ],
)
def test_a_kernel_that_gains_is_taken(problem, options):
    assert planned(*problem, **options).path == "cutlass"


@pytest.mark.parametrize("direction", ["fprop", "dgrad", "wgrad"])
@pytest.mark.parametrize("x, taps", [((128, 56, 56, 96), 7), ((8, 4096, 4096), 4), ((1, 8, 8, 8), 3)])
def test_depthwise_layers_stay_with_xla(direction, x, taps):
    assert "depthwise" in planned(direction, x, x[-1], taps, groups=x[-1]).reason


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
