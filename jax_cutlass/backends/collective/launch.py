"""Calls a collective kernel's library: it gives the handler its arrays as CUTLASS reads them, and its Problem."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cutlass.backends.collective.planning import BATCH, padded_shape, transposes
from jax_cutlass.backends.kernel import Kernel
from jax_cutlass.backends.scale_factors import SCALE_ROWS, SCALE_TERMS, StoredFactors, swizzled_shape
from jax_cutlass.backends.structs import INT, LONG, UINT, pack, struct
from jax_cutlass.epilogue.codegen import generate
from jax_cutlass.plan.quantization import MICROSCALED
from jax_cutlass.runtime import libraries
from jax_cutlass.runtime.compiler import Source

# Problem in handler.cuh is a HEAD, an ARRAY for each operand and for the result, and the epilogue's constants.
HEAD = struct(m=INT, n=INT, k=INT, batch=INT, multiprocessors=INT, swizzle=INT, along_m=INT, check=UINT)
ARRAY = struct(pitch=LONG, batch_pitch=LONG, bytes=LONG)


def launch(
    kernel: Kernel, source: Source, arrays: Sequence[jax.Array], aliases: Mapping[int, int], steady: bool
) -> list[jax.Array]:
    """Calls the library on arrays that have the shapes of their placements, and returns its result likewise."""
    (result,), count = kernel.outputs, len(arrays) - len(kernel.scale_factors)
    operands = [_padded(x, padded_shape(kernel, each)) for x, each in zip(arrays[:count], kernel.operand_placements)]
    operands += [swizzled(x, factors, kernel.problem.batch) for x, factors in zip(arrays[count:], kernel.scale_factors)]
    problem = problem_of(kernel)
    results = [jax.ShapeDtypeStruct(padded_shape(kernel, result.placement), jnp.dtype(result.dtype))]
    if size := libraries.workspace_bytes(source, problem):
        results.append(jax.ShapeDtypeStruct((size,), jnp.uint8))
    written, *_ = libraries.launch(source, problem, operands, results, aliases, steady)
    return [lax.slice(written, [0] * written.ndim, result.placement.shape)]


def copies(kernel: Kernel, types: Sequence[str]) -> Iterator[str]:
    """Yields a remark for each array that XLA rearranges or pads for the library."""
    kernel = kernel.summing or kernel
    names = ["the left operand", "the right operand", *["an input"] * len(kernel.inputs), "the result"]
    for name, placement in zip(names, (*kernel.operands, *(x.placement for x in (*kernel.inputs, *kernel.outputs)))):
        if placement.rearranged:
            yield f"{name} is rearranged to {list(placement.shape)}, since the kernel does not take its layout"
        if (shape := padded_shape(kernel, placement)) != placement.shape:
            yield f"{name} is padded to {list(shape)}, since CUTLASS takes only extents that its alignment divides"
    if kernel.scale_factors:
        yield "the scales are reordered into the tiles that the tensor cores read"


def problem_of(kernel: Kernel) -> bytes:
    """Returns the bytes of the handler's Problem, with a checksum in its head."""
    config, problem = kernel.config, kernel.problem
    if transposes(config, problem):
        problem = replace(problem, m=problem.n, n=problem.m)
    # CUTLASS would fill both counts up to a multiple of the band with tiles that lie outside.
    swizzle = math.gcd(config.band, *problem.tile_grid(config))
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


def swizzled(scales: jax.Array, factors: StoredFactors, batch: int) -> jax.Array:
    """Returns the bytes of scales [batch, lines, blocks], in the order of CUTLASS's Sm1xxBlockScaledConfig."""
    bits, (_, bands, steps, *_) = _bytes(scales, factors.blocks["k"]), swizzled_shape(factors, batch)
    bits = _padded(jnp.broadcast_to(bits, (batch, *bits.shape[-2:])), (batch, bands * SCALE_ROWS, steps * SCALE_TERMS))
    return bits.reshape(batch, bands, SCALE_ROWS // 32, 32, steps, SCALE_TERMS).transpose(0, 1, 4, 3, 2, 5)


def _bytes(scales: jax.Array, block: int) -> jax.Array:
    """Returns the bytes of the scales in their format's own dtype, from which `prepare` may have widened them."""
    if block == MICROSCALED["float4_e2m1fn"].block:
        bits = lax.bitcast_convert_type(scales.astype(jnp.float8_e4m3fn), jnp.uint8)
        # Tensor cores ignore the sign, so a negative scale becomes NaN.
        return jnp.where(bits > 0x80, 0x7F, bits & 0x7F)
    if scales.dtype == jnp.bfloat16:  # The least scale is subnormal in bfloat16, and might not convert.
        return (lax.bitcast_convert_type(scales, jnp.uint16) >> 7).astype(jnp.uint8)
    return lax.bitcast_convert_type(scales, jnp.uint8)


def _padded(array: jax.Array, shape: Sequence[int]) -> jax.Array:
    if array.shape == tuple(shape):
        return array
    return lax.pad(array, jnp.zeros((), array.dtype), [(0, new - old, 0) for old, new in zip(array.shape, shape)])
