"""Helpers that tests in several folders share."""

import contextlib
import os
import shlex
import subprocess
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from typer.testing import CliRunner

from jax_cutlass import Config, explain
from jax_cutlass.cli import app
from jax_cutlass.lowering.kernel_call import watching
from jax_cutlass.runtime import ffi
from jax_cutlass.runtime.compiler import build

BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32


def spec(*shape, dtype=BF16):
    return jax.ShapeDtypeStruct(shape, dtype)


def integers(rng, *shape, dtype=BF16):
    """Small whole numbers. Their products sum exactly in float32, so results compare bit for bit."""
    return rng.integers(-3, 4, shape, np.int8).astype(dtype)


def normal(rng, *shape, dtype=BF16, scale=1.0):
    return (rng.standard_normal(shape, np.float32) * np.float32(scale)).astype(dtype)


def wide(array):
    array = np.asarray(array)
    return array if array.dtype.itemsize > 4 else array.astype(np.float32)


def assert_same(result, exact):
    """The result is the exact values, rounded once to its dtype."""
    assert result.shape == np.shape(exact)
    np.testing.assert_array_equal(wide(result), wide(np.asarray(exact).astype(result.dtype)))


def relative_error(result, exact):
    return np.linalg.norm((wide(result) - wide(exact)).ravel()) / np.linalg.norm(wide(exact).ravel())


def assert_close(results, exact, tolerance):
    for result, wanted in zip(jax.tree.leaves(results), jax.tree.leaves(exact), strict=True):
        assert result.shape == wanted.shape
        assert relative_error(result, wanted) <= tolerance if np.any(wide(wanted)) else not np.any(wide(result))


def on_cpu(function, *args):
    """The function's results in plain JAX, as NumPy arrays. It compiles faster there than for a GPU."""
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.tree.map(np.asarray, jax.jit(function)(*jax.tree.map(np.asarray, args)))


def plan_of(function, *args):
    """The operations on an H100."""
    return explain(function, *args, arch="sm90").operations


def with_kernels(function, *args):
    """The results of the jitted function, and the kernels that gave them."""
    with watching() as calls:
        return jax.jit(lambda *args: function(*args))(*args), [call.kernel for call in calls]


def lower_for_cuda(function, *args, **options):
    return jax.jit(function, **options).trace(*args).lower(lowering_platforms=("cuda",))


def compiled_kernels(function, *args, arch="sm90"):
    """The source and the binary of each kernel that the function has."""
    with (
        mock.patch.dict(os.environ, JAX_CUTLASS_ARCH=arch),
        mock.patch.object(ffi, "build", wraps=build) as spy,
    ):
        lower_for_cuda(lambda *args: function(*args), *args)
    return [(call.args[0], build(call.args[0])) for call in spy.call_args_list]


def random_config(rng, width=32, schedules=("cooperative", "pingpong")):
    """`width` is 64 for one that a gated product can have."""
    schedule = str(rng.choice(schedules))
    while True:
        pick = lambda *options: options[rng.integers(len(options))]
        fields = {"tile_m": pick(64, 128, 192, 256), "tile_n": width * int(rng.integers(1, 256 // width + 1))}
        if schedule == "swapped":
            fields = {"tile_m": pick(4 * width, 256), "tile_n": 16 * int(rng.integers(1, 256 // width + 1))}
        elif schedule == "gemv":
            fields["tile_m"] = pick(1, 2, 4)
        elif schedule == "multistage":
            fields |= {"tile_m": pick(16, 32, 64, 128, 256), "warp_m": pick(16, 32, 64), "warp_n": pick(width, 64, 128)}
        if schedule not in ("multistage", "gemv"):
            fields |= {"cluster_m": pick(1, 2), "cluster_n": pick(1, 2)}
        fields |= pick({}, {}, {"cluster_k": rng.integers(2, 9)}, {"split_k": pick(2, 3, 7, 40)}, {"stream_k": True})
        order = {"raster": pick("m", "n"), "band": rng.integers(1, 6)}
        with contextlib.suppress(ValueError):
            return Config(schedule=schedule, stages=pick(None, None, 2, 3), **fields, **order)


def start_python(code, *args, **environment):
    """A new interpreter that can import this module."""
    path = os.pathsep.join(filter(None, [os.path.dirname(__file__), os.environ.get("PYTHONPATH")]))
    env = os.environ | {"PYTHONPATH": path} | {name: str(value) for name, value in environment.items()}
    command = [sys.executable, "-c", code, *map(str, args)]
    return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def output_of(process):
    out, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors
    return out


def run_python(code, *args, **environment):
    return output_of(start_python(code, *args, **environment))


def command(line, code=0):
    """Runs the command line in this process."""
    result = CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result
