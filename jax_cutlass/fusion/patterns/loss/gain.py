"""Estimates whether a recognised loss is large enough to gain from its replacement."""

import math

from jax_cutlass.fusion.patterns.loss.match import Match
from jax_cutlass.fusion.patterns.target import expected_gpu
from jax_cutlass.runtime import environment

_SAVED_BYTES = 10  # For each logit, a training step moves about so many bytes less.
_PASSES = 6  # The replacement reads or writes an array like the tokens about so many more times.
_OVERHEAD_CYCLES = 140_000  # Its small launches and its check on the host take about 80 microseconds.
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
    if saved <= _OVERHEAD_CYCLES * gpu.architecture.memory_rate * gpu.multiprocessors:
        return "its logits are too few for a gain"
    return None
