"""Fuses a function with every kernel forced, and compares it with plain JAX in float32."""

import functools

import jax
from support import BF16, F32, assert_close, on_cpu

import jax_cutlass as jc

forced = functools.partial(jc.fuse, implementation="cutlass")
SIDES = {
    "outside": lambda loss, count: forced(jax.value_and_grad(loss, range(count))),
    "inside": lambda loss, count: jax.value_and_grad(forced(loss), range(count)),
}


def assert_right(fused, plain, *args, tolerance=2e-2):
    assert_close(jax.jit(fused)(*args), on_cpu(plain, *jax.tree.map(widened, args)), tolerance)


def widened(array):
    return array.astype(F32) if array.dtype == BF16 else array
