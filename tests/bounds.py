"""Checks the error that `fuse` promises, and records the kernels that it took."""

import jax
import jax.numpy as jnp
import numpy as np
from support import on_cpu

from jax_cutlass.lowering import kernel_call


def calls_within_bound(function, fused, *args):
    """Checks each result against float64, and returns the calls of kernels that were lowered.

    An error may be twice plain JAX's, plus one rounding. Plain JAX is compiled to round at every cast, as `fuse` does.
    The function must follow the dtypes of its arguments.
    """
    with kernel_call.watching() as calls:
        results = jax.tree.leaves(jax.jit(fused)(*args))
    with jax.enable_x64(True):
        exact = jax.tree.leaves(on_cpu(function, *jax.tree.map(lambda x: np.asarray(x, np.float64), args)))
    with jax.default_device(jax.devices("cpu")[0]):
        plain = jax.tree.leaves(jax.jit(function, compiler_options={"xla_allow_excess_precision": False})(*args))
    for ours, theirs, wanted in zip(results, plain, exact, strict=True):
        own, other = (np.linalg.norm(np.asarray(x, np.float64) - wanted) for x in (ours, theirs))
        rounding = float(jnp.finfo(ours.dtype).eps) / 2 * np.linalg.norm(wanted)
        assert ours.dtype == theirs.dtype and own <= 2 * other + rounding
    return calls
