"""Registers and emits the one XLA custom call that launches every kernel that NVRTC compiles."""

import base64
import functools
import zlib
from collections.abc import Mapping, Sequence

import _jax_cutlass_launcher
import jax

from jax_cutlass.runtime import staging
from jax_cutlass.runtime.compiler import Source, build
from jax_cutlass.runtime.recipe import Recipe

TARGET = "jax_cutlass_launch"

# Registering starts no back end. It happens on import so that an exported function finds its target.
jax.ffi.register_ffi_target(TARGET, _jax_cutlass_launcher.handlers(), platform="CUDA")


@functools.cache
def compressed(data: bytes) -> bytes:
    """Returns the attribute that holds a cubin or a recipe: `zlib:`, and then its zlib stream in base 64.

    XLA gives each call a copy of its attributes, as text in which most plain bytes take three characters. This form is
    under a sixth as long. Exported functions hold it, so every later launcher must read it.
    """
    stream = zlib.compressobj(memLevel=4)  # Short blocks suit a cubin, whose sections differ much.
    return b"zlib:" + base64.b64encode(stream.compress(data) + stream.flush())


def launch(
    source: Source,
    recipe: Recipe,
    operands: Sequence[jax.Array],
    results: Sequence[jax.ShapeDtypeStruct],
    aliases: Mapping[int, int],
    steady: bool = True,
) -> Sequence[jax.Array]:
    """Compiles the kernel and traces a call to it. `aliases` and `steady` are as for `staging.encode`."""
    cubin = build(source).cubin
    call = jax.ffi.ffi_call(TARGET, list(results), input_output_aliases=dict(aliases))
    encoded, hints = recipe.encode(cubin), staging.encode(len(operands), aliases, steady)
    if len(aliases) > 1:  # In a fusion of slices, XLA gives one buffer to all results that overwrite equal operands.
        distinct = jax.lax.optimization_barrier({index: operands[index] for index in aliases})
        operands = [distinct.get(index, operand) for index, operand in enumerate(operands)]
    return call(*operands, kernel=source.name, cubin=compressed(cubin), recipe=compressed(encoded), staging=hints)
