"""Lets a repeated eager call of an operation skip its checks and its tracing, as one of `jax.numpy` does.

JAX's own calls take the host only microseconds. So a warm call here runs no loop in Python: it looks up its arguments'
types, and then its options.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from operator import itemgetter, methodcaller
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cutlass.api.arguments import ACTIVATIONS
from jax_cutlass.plan.config import Config
from jax_cutlass.primitives.region import region
from jax_cutlass.runtime import environment, jax_internals

P = ParamSpec("P")
T = TypeVar("T")
Values = tuple[Any, ...]
_OPTIONS = (type(None), str, bool, int, Config, lax.Precision, np.dtype, type(jnp.float32))
_FUNCTIONS = frozenset(map(type, ACTIVATIONS.values()))
_is_deleted = methodcaller("is_deleted")
_to_arrays = jax.jit(lambda *numbers: numbers)  # This takes a fraction of the time of `device_put`.


@dataclass(frozen=True, eq=False, slots=True)
class _Form:
    """The keywords of a call, and which of its arguments are arrays or tuples of them, and which are options."""

    names: tuple[str, ...]
    are_arrays: tuple[bool, ...]
    arrays: Callable[[Values], Values]
    options: Callable[[Values], Values]
    has_tuples: bool


@dataclass(slots=True)
class _Call:
    """A jitted function that takes a call's arrays and then its numbers."""

    function: Callable[..., Any]
    numbers: Sequence[float]
    needs_check: bool  # Whether a call with equal types and options may still differ, by a tuple or a zero's sign.
    placed: Values = ()  # These are the numbers on a device, which spare a warm call their transfer.
    sharding: Any = None  # They suit a call whose first array has this.
    transfers: int = 0

    def with_numbers(self, *arrays: Any) -> Any:
        """Runs the call. The second, fourth and so on try to leave the numbers on the device, since those recur."""
        if self.sharding is not None and arrays[0].sharding == self.sharding:
            self.sharding = arrays[0].sharding
            return self.function(*arrays, *self.placed)
        self.transfers += 1
        is_due, guard = self.transfers > 1 and self.transfers.bit_count() == 1, jax.transfer_guard_host_to_device
        with guard("allow") if guard.value else contextlib.nullcontext():
            if is_due and (placed := _placed(self.numbers, arrays[0].sharding)):
                self.placed, self.sharding = placed, arrays[0].sharding
            return self.function(*arrays, *self.numbers)


def jitted_when_eager(operation: Callable[P, T]) -> Callable[P, T]:
    """Wraps an operation so that a call with only concrete arrays and plain options is one call of a jitted function.

    A user's function is traced on each call, since what it closes over may have changed.
    """
    plain: Callable[..., T] = operation

    @functools.lru_cache(maxsize=256)
    def jitted(form: _Form, disabled: bytes | None, *options: Any) -> Callable[..., T]:
        """Returns the function of the arrays and numbers. `options` has an ellipsis for each number."""

        @functools.wraps(operation, assigned=["__name__"])
        def of_arrays(*operands: Any) -> T:
            arrays, numbers = iter(operands), iter(operands[sum(form.are_arrays) :])
            filled = (next(numbers) if each is ... else each for each in options)
            values = [next(arrays) if is_array else next(filled) for is_array in form.are_arrays]
            count = len(values) - len(form.names)
            # The caller still holds the arrays, so this outer region offers none for a result to overwrite.
            return region(lambda: plain(*values[:count], **dict(zip(form.names, values[count:]))), [])

        del of_arrays.__wrapped__  # JAX would bind the arguments by the operation's signature.
        return jax.jit(of_arrays, inline=True)

    @functools.lru_cache(maxsize=256)
    def prepared(form: _Form, disabled: bytes | None, x64: bool, options: Values) -> _Call:
        """Returns the call with these options. `disabled` and `x64` only key the caches."""
        if not all(map(_is_plain, options)):
            raise TypeError("The cache must not keep a user's function.")
        function = jitted(form, disabled, *(... if _is_number(each) else each for each in options))
        needs_check = form.has_tuples or any(type(each) is float and each == 0 for each in options)
        return _Call(function, list(filter(_is_number, options)), needs_check)

    @functools.wraps(operation)
    def wrapped(*args: Any, **kwargs: Any) -> T:
        values = args + tuple(kwargs.values())
        if (form := _form_of(*kwargs, *map(type, values))) is None:
            return operation(*args, **kwargs)
        try:
            call = prepared(form, environment.disabled_key(), jax.enable_x64.value, form.options(values))
            if call.placed and any(map(_is_deleted, call.placed)):
                prepared.cache_clear()  # Some programs free memory by deleting all of `jax.live_arrays()`.
            elif not call.needs_check or all(map(_is_plain, values)):
                if not call.numbers or values[0].sharding is call.sharding:
                    return call.function(*form.arrays(values) + call.placed)
                return call.with_numbers(*form.arrays(values))
        except (TypeError, ValueError, OverflowError):  # The plain call reports the values, and not their tracers.
            pass
        return operation(*args, **kwargs)

    return wrapped


@functools.lru_cache(maxsize=256)
def _form_of(*key: Hashable) -> _Form | None:
    """Returns the form of a call from its keywords and its arguments' types, or None if it is to be traced anew."""
    names, types = tuple(x for x in key if isinstance(x, str)), [x for x in key if isinstance(x, type)]
    arrays = tuple(kind is tuple or _is_array(kind) for kind in types)
    options = tuple(kind is float or kind in _FUNCTIONS or issubclass(kind, _OPTIONS) for kind in types)
    if not (types and _is_array(types[0]) and all(map(max, arrays, options))):
        return None
    return _Form(names, arrays, _picking(arrays), _picking(options), has_tuples=tuple in types)


def _picking(mask: Sequence[bool]) -> Callable[[Values], Values]:
    """Returns a function that picks the chosen items of a tuple. For one index, `itemgetter` would give no tuple."""
    indices = [index for index, is_chosen in enumerate(mask) if is_chosen]
    if len(indices) > 1:
        return itemgetter(*indices)
    return itemgetter(slice(indices[0], indices[0] + 1) if indices else slice(0))


def _is_array(kind: type) -> bool:
    return issubclass(kind, jax.Array) and not issubclass(kind, jax.core.Tracer)


def _is_number(value: Any) -> bool:
    """Returns whether the value is a float that is passed as an operand. A scale of 0 or 1 removes a step instead."""
    return type(value) is float and value not in (0, 1)


def _is_plain(value: Any) -> bool:
    """Returns whether an argument, whose type a form allows, has a value that a jitted call allows too."""
    if type(value) is tuple:
        return bool(value) and all(_is_array(type(each)) for each in value)
    if type(value) is float:  # As a key of a cache, -0.0 equals the other zero.
        return value != 0 or math.copysign(1, value) > 0
    return type(value) not in _FUNCTIONS or any(value is function for function in ACTIVATIONS.values())


def _placed(numbers: Sequence[float], sharding: Any) -> Values | None:
    """Returns the numbers as weakly typed arrays that have this sharding but no commitment to it, or else None.

    A number that could be infinite in float32 stays on the host, since `debug_infs` would stop at it.
    """
    if not (jax_internals.is_eager() and all(abs(number) < 2.0**127 for number in numbers)):
        return None
    arrays = _to_arrays(*numbers)
    return arrays if all(_is_array(type(x)) and not x.committed and x.sharding == sharding for x in arrays) else None
