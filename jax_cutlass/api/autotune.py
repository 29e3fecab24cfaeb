"""Tunes the operations of a function."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

import jax

from jax_cutlass.api import arguments
from jax_cutlass.api.fuse import traceable
from jax_cutlass.tuning import bench, discovery, search, tuner


@dataclass(frozen=True, kw_only=True, repr=False)
class Tuning:
    """The distinct problems of a function, the largest first. Print it to read them."""

    gpu: str
    file: Path
    operations: tuple[search.Outcome, ...]

    def __repr__(self) -> str:
        head = f"GPU: {self.gpu}. File: {self.file}. Problems: {len(self.operations)}."
        hint = "" if self.operations else " `explain` lists the function's operations, and why they run where they do."
        return "\n".join([head + hint, *(f"{i}. {outcome}" for i, outcome in enumerate(self.operations, 1))])


def autotune(
    fn: Callable[..., Any],
    *args: Any,
    budget: float | None = None,
    file: str | os.PathLike[str] | None = None,
    retune: bool = False,
    progress: bool = True,
    collective: bool = False,
) -> Tuning:
    """Finds the fastest kernel for each of the library's operations in `fn(*args)`, or finds that XLA is faster.

    Each candidate is checked against the reference, and timed on random inputs: `fn` itself is only traced. Results
    go to the tuning file as they are found, so an interruption loses little. JAX's caches are cleared at the end, so
    that each later call uses them.

    >>> x = jax.ShapeDtypeStruct((4096, 4096), jnp.bfloat16)
    >>> report = autotune(jc.gemm, x, x, budget=60)  # doctest: +SKIP

    Args:
      fn, args: As for `explain`.
      budget: The seconds after which no new work begins. A later call goes on from there.
      file: The tuning file, which this process then uses too. By default JAX_CUTLASS_TUNING_FILE, or else
        `tuning.json` in the cache's folder.
      retune: Also tune the problems that the file has entries for.
      progress: Whether to show a progress bar on the standard error.
      collective: Also try CUTLASS's own kernels, for problems that were tuned without them too. They need nvcc, and
        about a minute each to compile. On Blackwell only they use its own matrix instructions.
    """
    function = traceable(fn, args, {})
    if any(isinstance(array, jax.core.Tracer) for array in function.arrays.values()):
        raise TypeError("args holds a traced array: call autotune outside jit, grad and vmap, on the whole function")
    if budget is not None and (isinstance(budget, bool) or not isinstance(budget, Real) or not budget >= 0):
        raise ValueError(f"budget={arguments.shortened(budget)} is not allowed: use a number of seconds, or None")
    if not isinstance(file, str | os.PathLike | None) or file == "":
        raise TypeError(f"file={arguments.shortened(file)} is not allowed: use a path, or None")
    for name, value in (("retune", retune), ("progress", progress), ("collective", collective)):
        arguments.choice(name, value, (False, True))
    with bench.where_placed(function):
        gpu, path = bench.require_gpu(), tuner.file_of(file)
        outcomes = tuner.tune(lambda: discovery.tasks(function, gpu), gpu, path, budget, retune, progress, collective)
    return Tuning(gpu=gpu.model, file=path, operations=tuple(outcomes))
