"""Makes each result of a kernel start out as NaN, or as the integer -77, so an element that is not written shows."""

from dataclasses import replace

import jax.numpy as jnp

from jax_cutlass.runtime import ffi


def install(monkeypatch):
    launch = ffi.launch

    def launch_on_poison(source, recipe, operands, results, aliases):
        fresh = [index for index in range(len(results)) if index not in aliases.values()]
        poison = [
            jnp.full(each.shape, jnp.nan if jnp.issubdtype(each.dtype, jnp.floating) else -77).astype(each.dtype)
            for each in map(results.__getitem__, fresh)
        ]
        arguments = tuple(
            replace(x, buffer=x.buffer + len(poison)) if getattr(x, "buffer", 0) >= len(operands) else x
            for x in recipe.arguments
        )
        aliases = aliases | dict(enumerate(fresh, start=len(operands)))
        return launch(source, replace(recipe, arguments=arguments), [*operands, *poison], results, aliases)

    monkeypatch.setattr(ffi, "launch", launch_on_poison)
