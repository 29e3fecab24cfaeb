"""Keeps small test programs on kernels, where the estimate of gain would leave them to XLA."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

from jax_cutlass.backends.kernel import Kernel
from jax_cutlass.fusion import launches, prologues, sums
from jax_cutlass.fusion.chaining import rewrite
from jax_cutlass.fusion.idioms import norms
from jax_cutlass.fusion.symmetry import rewrite as symmetry
from jax_cutlass.primitives import gain, versus_xla
from jax_cutlass.primitives.product import Product
from jax_cutlass.variants.ragged import kinds
from jax_cutlass.variants.symmetric.variant import Symmetric


def any_gain() -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which each product with an epilogue gets a kernel, as it would if its arrays were large."""
    judge = gain.judge

    def lenient(spec: Product, kernel: Kernel, times: gain.Times) -> str | None:
        return judge(spec, kernel, times) if versus_xla.is_bare(spec, kernel) else None

    return mock.patch.object(gain, "judge", lenient)


@contextlib.contextmanager
def any_merge() -> Iterator[None]:
    """Within this, products are summed, share a launch and take a norm's sums, however small they are."""
    with (
        mock.patch.object(sums, "_gains", lambda merged, apart: True),
        mock.patch.multiple(launches, _gains=lambda merged, apart: True, MIN_EXTENT=8),
        mock.patch.multiple(norms, _MIN_ELEMENTS=0, _MIN_TERMS=0),
    ):
        yield


def any_prologue() -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which pointwise convolutions compute their image, whatever that gains."""
    return mock.patch.multiple(prologues, MIN_BYTES=0, _gains=lambda longer, passing: True)


@contextlib.contextmanager
def any_triangle() -> Iterator[None]:
    """Within this, each symmetric product computes one triangle, whatever that gains."""
    with (
        mock.patch.multiple(symmetry, MIN_SIDE=2, _gains=lambda symmetric, dense: True),
        mock.patch.object(Symmetric, "why_slower", lambda *_: None),
    ):
        yield


def any_group() -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which ragged products gather their rows and are summed, however few rows a group has."""
    return mock.patch.object(kinds, "MIN_GROUP_ROWS", 0)


def any_chain() -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which thin products form chains, however small their weights are."""
    return mock.patch.object(rewrite, "MIN_WEIGHTS", 0)
