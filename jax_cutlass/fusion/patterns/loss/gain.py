"""Estimates whether a recognised loss is large enough to gain from its replacement."""

import math

import jax.numpy as jnp

from jax_cutlass.fusion.patterns.loss.formulas import Operand, parts
from jax_cutlass.fusion.patterns.loss.match import Match
from jax_cutlass.fusion.patterns.target import expected_gpu
from jax_cutlass.runtime import environment

_SAVED_BYTES = 10  # For each logit, a training step moves about so many bytes less.
_PASSES = 6  # The replacement reads or writes an array like the tokens about so many more times.
# For each of the head's weights, a step moves about so many bytes more if the labels' rows are scattered into its
# gradient in float32, or if that gradient is copied. Where those are repaid, so is the memory that they take.
_SCATTER_BYTES, _COPY_BYTES = 20, 5
_OVERHEAD_CYCLES = 140_000  # Its small launches and its branch take about 80 microseconds.
_INVARIANT_TOKENS = 4096  # Under batch invariance, the estimate is for so many tokens, whatever their count is.


def why_no_gain(match: Match) -> str | None:
    """Returns why the replacement is not expected to be faster, or None if it is."""
    x, head = match.head.x.aval, match.head
    meshes = [x.sharding.mesh, head.w.aval.sharding.mesh, *(sharding.mesh for _, sharding in match.constraints)]
    mesh = max((mesh.abstract_mesh for mesh in meshes), key=lambda mesh: mesh.size)
    if (gpu := expected_gpu(mesh)) is None:
        return "it was traced with no GPU that has kernels, and JAX_CUTLASS_ARCH names none"
    shards = math.prod(size for name, size in mesh.shape.items() if name not in mesh.manual_axes)
    tokens = _INVARIANT_TOKENS if environment.batch_invariant() else match.tokens
    width = head.w.aval.size // head.vocabulary
    saved = tokens * (_SAVED_BYTES * head.vocabulary - _PASSES * width * x.dtype.itemsize) / shards
    overhead = _OVERHEAD_CYCLES * gpu.architecture.memory_rate * gpu.multiprocessors
    if saved <= overhead:
        return "its logits are too few for a gain"
    if saved <= overhead + _bytes_per_weight(match) * head.w.aval.size:  # Each device may hold the whole weight.
        return "its tokens are too few to repay a pass over the weight's gradient, for its bias or its other terms"
    return None


def _bytes_per_weight(match: Match) -> int:
    """Returns the traffic that the replacement adds to the weight's gradient, whatever the count of the tokens is."""
    columns = (part for part in parts(match.logits) if isinstance(part, Operand) and part.has_columns)
    has_bias = any(jnp.issubdtype(part.value.aval.dtype, jnp.floating) for part in columns)
    return (_SCATTER_BYTES if match.reads_terms else 0) + (_COPY_BYTES if has_bias or match.smoothing else 0)
