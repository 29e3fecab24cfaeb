"""Stands in for the GPU. It follows a kernel's recipe with NumPy, and runs its generated epilogue on the host.

So everything but the CUDA templates is tested without a GPU: fusion, layouts, padding, tensor maps and code.
"""

import functools
import struct

import jax
import numpy as np
from host import run_function

from jax_cutlass.kernels import hopper
from jax_cutlass.ops import lowering
from jax_cutlass.ops.target import Target
from jax_cutlass.plan.arch import Gpu
from jax_cutlass.runtime import ffi
from jax_cutlass.runtime.recipe import TensorMap


def install(monkeypatch):
    """Lowers for the CPU as for an H100. Returns a list that collects the kernels."""
    kernels, fuse, emit = [], lowering.fuse, hopper.emit

    def launch(source, recipe, operands, results, aliases):
        return jax.pure_callback(functools.partial(_run, kernels[-1], recipe, results), results, *operands)

    monkeypatch.setattr(lowering, "fuse", lambda program, _, reuse: fuse(program, Target(Gpu(90)), reuse))
    monkeypatch.setattr(hopper, "emit", lambda kernel: kernels.append(kernel) or emit(kernel))
    monkeypatch.setattr(ffi, "launch", launch)
    return kernels


def _strided(buffer, offset, shape, strides):
    """NumPy refuses a view that leaves the buffer."""
    return np.ndarray(shape, buffer.dtype, buffer.reshape(-1).view(np.uint8), offset, strides)


def _mapped(buffers, map):
    """As [z2, z1, z0, y, x], having checked what the driver would."""
    assert map.offset % 16 == 0 and all(stride % 16 == 0 for stride in map.strides[1:])
    assert max(map.box) <= 256 and map.box[0] * map.strides[0] == map.swizzle in (32, 64, 128)
    view = _strided(buffers[map.buffer], map.offset, map.extents[::-1], map.strides[::-1])
    return view[(None,) * (5 - view.ndim)]


def _port(buffers, arguments, shape):
    first = next(arguments)
    if isinstance(first, TensorMap):
        return _mapped(buffers, first)[:, :, : shape[2]]
    row, column, z0, z1, z2 = struct.unpack("<5q", next(arguments))
    buffer = buffers[first.buffer]
    return _strided(buffer, first.offset, shape, [stride * buffer.itemsize for stride in (z2, z1, z0, row, column)])


def _run(kernel, recipe, results, *operands):
    written = [np.full(result.shape, -77).astype(result.dtype) for result in results]
    buffers = [np.array(operand, order="C") for operand in operands] + written
    arguments = iter(recipe.arguments)
    m, n, _, k_repeats, z0, z1, z2 = struct.unpack_from("<7i", next(arguments))
    a, b = (_mapped(buffers, next(arguments)).astype(np.float32) for _ in "ab")
    next(arguments)  # the function's constants
    with np.errstate(all="ignore"):
        product = (a if kernel.problem.k_major_a else a.mT) @ (b.mT if kernel.problem.k_major_b else b)
        product = product.sum(2, keepdims=True) if k_repeats > 1 else product
        assert product.shape == (z2, z1, z0, m, n)
        inputs = [_port(buffers, arguments, product.shape) for _ in kernel.inputs]
        for values in run_function(kernel.graph, [product], inputs):
            _port(buffers, arguments, product.shape)[...] = values
    return written
