"""Runs a function with its fusion on and off."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jax_cutlass.api import arguments
from jax_cutlass.api.fuse import exposing_objects, fuse
from jax_cutlass.api.reports.comparison import Comparison, Measurement
from jax_cutlass.fusion import scope, switch
from jax_cutlass.fusion.decisions import OPERATIONS
from jax_cutlass.ir.program import equations
from jax_cutlass.tuning import checking, profiles, timing
from jax_cutlass.tuning.calls import Arrays, FlatCall
from jax_cutlass.tuning.loop import Loop

_ROUNDS, _PROFILED_CALLS = 9, 3


def compare(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Comparison:
    """Runs `fn(*args, **kwargs)` with the library and in plain JAX, and compares their time, memory and results.

    Both are compiled under `jit`, and called a few dozen times or more. The arguments stay as they are, even those that
    `fn` donates or updates.

    >>> def layer(x, w):
    ...     return jax.nn.gelu(x @ w)
    >>> x = jnp.ones((256, 256), jnp.bfloat16)
    >>> comparison = jc.compare(layer, x, x)
    >>> comparison.difference < 0.01
    True

    Args:
      fn: Any function that JAX can trace. If it holds no `fuse`, layer or operation of the library's, then `fuse(fn)`
        is compared with it.
      args, kwargs: Its arguments. What is not an array is static.
    """
    if not callable(fn):
        raise TypeError(f"fn={arguments.shortened(fn)} is not callable: pass the function, and then its arguments")
    with jax.disable_jit(False), jax.transfer_guard("allow"):
        return _compare(fn, FlatCall(exposing_objects(fn) or fn, args, kwargs))


def _compare(fn: Callable[..., Any], call: FlatCall) -> Comparison:
    def plain(arrays: Arrays) -> Arrays:
        with switch.off(True):
            return call(arrays)

    loop, wrapped = Loop(plain, call.arrays), not _uses_library(call)
    programs = {"xla": loop.compile(plain), "fused": loop.compile(fuse(call) if wrapped else call)}
    # The host holds one side's results, so that the GPU needs room for only one copy of a model's state.
    wanted = jax.device_get(_numbers(loop.first(programs["xla"])))
    if not wanted:
        raise ValueError(f"fn={arguments.shortened(fn)} returns and updates no array, so there is nothing to compare")
    differences = _differences(_numbers(loop.first(programs["fused"])), wanted)
    runs: dict[str, Callable[..., Any]] = {name: functools.partial(loop.run, each) for name, each in programs.items()}
    measured = {
        name: Measurement(
            seconds=seconds,
            memory=timing.peak_bytes(programs[name]),
            kernels=profiles.kernel_seconds(functools.partial(runs[name], 1), _PROFILED_CALLS),
        )
        for name, seconds in timing.medians(runs, _ROUNDS).items()
    }
    (device, *_) = jax.tree.leaves(programs["fused"].output_shardings)[0].device_set
    return Comparison(device=device.device_kind, differences=differences, wrapped=wrapped, **measured)


def _uses_library(call: FlatCall) -> bool:
    traced = jax.make_jaxpr(call)(call.arrays).jaxpr
    return any(each.primitive in OPERATIONS or scope.choice_of(each) for each in equations([traced]))


def _numbers(results: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
    """Returns the results that have elements, with each random key as its bits."""
    filled = {name: x for name, x in results.items() if x.size}
    return {
        name: jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x
        for name, x in filled.items()
    }


def _differences(results: Mapping[str, jax.Array], wanted: Mapping[str, Any]) -> dict[str, float]:
    def difference(x: jax.Array, other: Any) -> float:
        sharding = x.sharding.with_memory_kind("device")  # Offloaded results are compared on the device too.
        own = x if x.sharding.memory_kind == "device" else jax.device_get(x)
        return checking.difference(*jax.device_put((own, other), sharding)).overall

    return {name: difference(x, wanted[name]) for name, x in results.items()}
