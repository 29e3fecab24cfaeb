"""Packs what a collective kernel's handler is told about a problem, which is Problem in handler.cuh."""

import functools
import math
from dataclasses import replace

import numpy as np

from jax_cutlass.backends.collective.planning import BATCH, padded_shape, transposes
from jax_cutlass.backends.collective.resources import clusters
from jax_cutlass.backends.kernel import Kernel
from jax_cutlass.backends.scale_factors import swizzled_shape
from jax_cutlass.backends.structs import INT, LONG, UINT, pack, struct
from jax_cutlass.epilogue.codegen import generate

# The struct is a HEAD, an ARRAY for each operand and for the result, and the epilogue's constants.
HEAD = struct(m=INT, n=INT, k=INT, batch=INT, multiprocessors=INT, swizzle=INT, along_m=INT, check=UINT)
ARRAY = struct(pitch=LONG, batch_pitch=LONG, bytes=LONG)


def problem_of(kernel: Kernel) -> bytes:
    """Returns the bytes of the handler's Problem, with a checksum in its head."""
    config, problem = kernel.config, kernel.problem
    if transposes(config, problem):
        problem = replace(problem, m=problem.n, n=problem.m)
    # CUTLASS would fill both counts up to a multiple of the band with tiles that lie outside.
    swizzle = math.gcd(config.band, *clusters(problem, config))
    head = {name: getattr(problem, name) for name in ("m", "n", "k", "batch")}
    head |= {"multiprocessors": kernel.gpu.multiprocessors, "swizzle": swizzle, "along_m": config.raster == "n"}
    matrices = []
    for placement in (*kernel.operands, *(x.placement for x in (*kernel.inputs, *kernel.outputs))):
        padded = replace(placement, shape=padded_shape(kernel, placement))
        pitch = next((padded.stride(role) for role in padded.roles[:-1] if role != BATCH), 0)
        matrices.append((pitch, padded.stride(BATCH), padded.size_bytes))
    scales = [(0, 0, math.prod(swizzled_shape(factors, problem.batch))) for factors in kernel.scale_factors]
    arrays = np.array([*matrices[:-1], *scales, matrices[-1]], ARRAY).tobytes()
    constants = generate(kernel.graph).constants
    rest = arrays + constants + bytes(-len(constants) % 8)
    return pack(HEAD, **head, check=_fnv(pack(HEAD, **head, check=0) + rest)) + rest


def _fnv(data: bytes) -> int:
    """Returns the 32-bit FNV-1a hash of the bytes."""
    return functools.reduce(lambda hash, byte: (hash ^ byte) * 16777619 % 2**32, data, 2166136261)
