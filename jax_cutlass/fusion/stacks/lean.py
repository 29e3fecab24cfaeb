"""Applies the rewrites that make a program's scans stack fewer bytes, before its final regions are formed."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
from jax.extend import core

from jax_cutlass.fusion import scope
from jax_cutlass.fusion.rewriter import Rewriter
from jax_cutlass.fusion.stacks.dead_code import without_dead_code
from jax_cutlass.fusion.stacks.narrowed import Narrower
from jax_cutlass.fusion.stacks.recomputed import with_fewer_residuals
from jax_cutlass.fusion.stacks.scans import Scan, is_plain_scan, size_in_bytes
from jax_cutlass.fusion.stacks.splicing import FIRST_JAX, rebuilt
from jax_cutlass.ir.program import equations
from jax_cutlass.lowering.target import Target


def with_lean_stacks(jaxpr: Any, opener: Rewriter, target: Callable[[], Target]) -> Any:
    """Returns the rewritten jaxpr if it runs on one GPU, and else the same one.

    `opener` inlines the provisional regions and the calls of a body.
    """
    if (
        jax.__version_info__ < FIRST_JAX
        or not _stacked_bytes(jaxpr)
        or not (gpu := target().gpu)
        or target().partitioned
    ):
        return jaxpr

    def opened(scan: core.JaxprEqn) -> Scan:
        body = opener.rewrite(scan.params["jaxpr"], scope.choice_of(scan))
        return Scan.of(scan.replace(params=scan.params | {"jaxpr": body}))

    jaxpr = without_dead_code(jaxpr)
    lean = _rewritten(jaxpr, functools.partial(with_fewer_residuals, opened=opened, gpu=gpu))
    return _rewritten(lean, Narrower(opened, _stacked_bytes(jaxpr) - _stacked_bytes(lean)).rewrite)


def _rewritten(jaxpr: Any, rewrite: Callable[[core.Jaxpr], Iterable[core.JaxprEqn]]) -> Any:
    """Returns the jaxpr with the rewrite applied at every depth, and without the code that this leaves dead."""
    new = rebuilt(jaxpr, rewrite)
    return jaxpr if new is jaxpr else without_dead_code(new)


def _stacked_bytes(jaxpr: core.Jaxpr) -> int:
    found = (Scan.of(each) for each in equations([jaxpr]) if is_plain_scan(each))
    return sum(size_in_bytes(link.outer) for scan in found for link in scan.stacked)
