"""Applies the rewrites that make a program's scans stack fewer bytes, before its final regions are formed."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import partial_eval

from jax_cutlass.fusion import scope
from jax_cutlass.fusion.rewriter import Rewriter
from jax_cutlass.fusion.stacks.narrowed import with_narrow_stacks
from jax_cutlass.fusion.stacks.recomputed import with_fewer_residuals
from jax_cutlass.fusion.stacks.scans import Scan, is_plain_scan
from jax_cutlass.fusion.stacks.splicing import FIRST_JAX, rebuilt
from jax_cutlass.ir.program import equations
from jax_cutlass.lowering.target import Target


def with_lean_stacks(jaxpr: Any, opener: Rewriter, target: Callable[[], Target]) -> Any:
    """Returns the rewritten jaxpr if it runs on one GPU, and else the same one.

    `opener` inlines the provisional regions and the calls of a body.
    """
    if jax.__version_info__ < FIRST_JAX or not any(is_plain_scan(x) and Scan.of(x).stacked for x in equations([jaxpr])):
        return jaxpr
    if not target().gpu or target().partitioned:
        return jaxpr

    def opened(scan: core.JaxprEqn) -> Scan:
        body = opener.rewrite(scan.params["jaxpr"], scope.choice_of(scan))
        return Scan.of(scan.replace(params=scan.params | {"jaxpr": body}))

    for rewrite in (with_fewer_residuals, with_narrow_stacks):
        if (new := rebuilt(jaxpr, functools.partial(rewrite, opened=opened))) is not jaxpr:
            jaxpr, _ = partial_eval.dce_jaxpr(new, [True] * len(new.outvars), instantiate=True)
    return jaxpr
