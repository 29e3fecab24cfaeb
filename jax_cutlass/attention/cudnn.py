"""Runs a standard attention by cuDNN, through `jax.nn`, on GPUs that have no kernels of ours for it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jax_cutlass.attention.passes import FIRST_OPERAND, Backward, Forward, Pass
from jax_cutlass.attention.spec import KEY, QUERY, Arrays, Attention, Results, Standard
from jax_cutlass.plan.arch import HOPPER, Gpu

_AMPERE = 80
_MAX_WIDTH = 128  # cuDNN takes wider heads only on some GPUs.


def is_suitable(spec: Attention, arrays: Arrays, gpu: Gpu) -> bool:
    """Returns whether cuDNN is sure to compute this attention and its gradients. Both passes get the same answer.

    Its backward pass gives other bits on each run, so it is not used on Hopper, where our own is always repeatable.
    """
    if spec.standard is None or gpu.capability < _AMPERE or gpu.capability == HOPPER:
        return False
    shapes = tuple(x.shape for x in (arrays.query, arrays.key, arrays.value))
    if not all(isinstance(extent, int) and extent > 0 for shape in shapes for extent in shape):
        return False
    extents, width = arrays.extents(spec), arrays.query.shape[-1]
    if width % 8 or width > _MAX_WIDTH or arrays.value.shape[-1] != width or extents[QUERY] % 2 or extents[KEY] % 2:
        return False
    is_square = extents[QUERY] == extents[KEY]
    return (is_square or not spec.standard.is_causal) and _is_installed(arrays.query.dtype)


def _is_installed(dtype: Any) -> bool:
    array = jax.ShapeDtypeStruct((1, 64, 1, 64), dtype)
    try:
        jax.eval_shape(lambda x: jax.nn.dot_product_attention(x, x, x, implementation="cudnn"), array)
    except (RuntimeError, NotImplementedError):
        return False
    return True


def _attend(standard: Standard, query: jax.Array, key: jax.Array, value: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the result and its 16-bit log-sum-exp. The arrays have `jax.nn`'s order of axes."""
    heads = query.reshape(*query.shape[:2], -1, query.shape[-1])
    out, residual = jax.nn.dot_product_attention(
        heads, key, value, **standard._asdict(), implementation="cudnn", return_residual=True
    )
    return out.reshape(query.shape), jnp.moveaxis(residual.reshape(query.shape[:-1]), 1, -1)


def run(work: Pass, *inputs: jax.Array) -> list[jax.Array]:
    """Runs a pass on one device. The backward one repeats the forward call, and XLA merges the two where it can."""
    assert work.spec.standard
    function, arrays = functools.partial(_attend, work.spec.standard), inputs[:FIRST_OPERAND]
    if isinstance(work, Backward):
        gradients = jax.vjp(function, *arrays, has_aux=True)[1](inputs[work.fixed])
        return [gradients[index] for index in work.moving]
    assert isinstance(work, Forward)
    out, residual = function(*arrays)
    return work.listed(Results(out, residual.astype(jnp.float32), jnp.zeros(residual.shape, jnp.float32)))
