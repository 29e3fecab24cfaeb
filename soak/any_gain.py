"""Keeps small test programs on kernels, where the estimate of gain would leave them to XLA."""

import contextlib
from typing import Any
from unittest import mock

from jax_cutlass.backends.kernel import Kernel
from jax_cutlass.primitives import gain, versus_xla
from jax_cutlass.primitives.product import Product


def any_gain() -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which each product with an epilogue gets a kernel, as it would if its arrays were large."""
    judge = gain.judge

    def lenient(spec: Product, kernel: Kernel, times: gain.Times) -> str | None:
        return judge(spec, kernel, times) if versus_xla.is_bare(spec, kernel) else None

    return mock.patch.object(gain, "judge", lenient)
