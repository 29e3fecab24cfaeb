"""Bad input raises at trace time, naming the argument and its value."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cutlass as jc


def ones(*shape, dtype=jnp.bfloat16):
    return np.ones(shape, dtype)


@pytest.mark.parametrize(
    "changes, error, message",
    [
        ({"a": 2.0}, ValueError, "a has shape ()"),
        ({"b": [[1.0]]}, TypeError, "b must be an array or a pair of them, but it is a list of 1"),
        ({"a": None}, TypeError, "a must be an array"),
        ({"a": np.array(["x"])}, TypeError, "must be an array of numbers"),
        ({"b": ones(9, 2)}, ValueError, "a has shape (4, 8) and b has shape (9, 2), so the summed extents are 8 and 9"),
        ({"b": ones(1, 2)}, ValueError, "summed extents are 8 and 1"),
        ({"trans_a": True}, ValueError, "a has shape (4, 8) with trans_a"),
        ({"a": ones(2, 4, 8), "b": ones(3, 8, 2)}, ValueError, "batch extents 2 and 3 must be equal, or one must be 1"),
        ({"c": ones(4, 3)}, ValueError, "c has shape (4, 3), and must broadcast to the product's shape (4, 2)"),
        ({"c": ones(5, 4, 2)}, ValueError, "c has shape (5, 4, 2)"),
        ({"c": ones(4, 3), "beta": 0}, ValueError, "c has shape (4, 3)"),
        ({"alpha": ones(2)}, ValueError, "alpha must be a scalar, but it has shape (2,)"),
        ({"beta": "1"}, TypeError, "beta must be a scalar, but it is the str '1'"),
        ({"alpha": 1j}, TypeError, "alpha is complex and the result is bfloat16"),
        ({"trans_b": "yes"}, ValueError, "trans_b='yes' is not allowed: use False or True or 'conj'"),
        ({"precision": "exact"}, ValueError, "precision='exact' is not allowed"),
        ({"preferred_element_type": "wide"}, TypeError, "preferred_element_type='wide' is not a numeric dtype"),
        ({"implementation": "cuda"}, ValueError, "implementation='cuda' is not allowed: use 'auto' or"),
        ({"config": 3}, TypeError, "config=3 is not allowed"),
        ({"config": "fast"}, ValueError, "config='fast' is not a config's name"),
        ({"config": jc.Config(), "implementation": "xla"}, ValueError, 'names a kernel, and implementation="xla"'),
        ({"a": ones(4, 8, dtype=jnp.float8_e5m2)}, TypeError, "a is float8_e5m2 and b is bfloat16"),
    ],
)  # fmt: skip
def test_the_error_names_the_argument(changes, error, message):
    with pytest.raises(error, match=re.escape(message)):
        jax.eval_shape(lambda: jc.gemm(**{"a": ones(4, 8), "b": ones(8, 2)} | changes))
