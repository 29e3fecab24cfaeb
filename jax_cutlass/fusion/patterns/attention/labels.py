"""Gives attention's five labels to the factors of its arrays, so that each is read and written where it lies."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jax_cutlass.attention.spec import BATCH, GROUP, HEAD, KEY, QUERY
from jax_cutlass.fusion.axis_factors import Factor, Factors, flat, leaves
from jax_cutlass.fusion.patterns.attention.factors import Placed
from jax_cutlass.plan.layout import Labels

_USUAL_ORDER = BATCH, QUERY, KEY, HEAD, GROUP


@dataclass(frozen=True)
class Labelling:
    """The factors of each label."""

    factors: Mapping[int, Factors]

    @classmethod
    def of(cls, arrays: Sequence[Placed], keys: Factors, width: Factors, written: Iterable[Factors]) -> "Labelling":
        """Labels the query, the key, the value and the result. `written` has the axes of the scores' product."""
        orders = [array.factors for array in arrays]
        _, key, value, out = orders
        origins = {factor: index for index, axis in enumerate(written) for factor in leaves(axis)}
        rows = [factor for factor in out if factor not in leaves(width)]
        shared = _runs([factor for factor in rows if factor in key + value], orders, origins)
        own = _runs([factor for factor in rows if factor not in key + value], orders, origins)
        is_batch = len(shared) == 1 and shared[0][0] is rows[0]
        batch, head = (shared[0], ()) if is_batch else ((), (), *shared)[-2:]
        group, query = sorted(((), (), *own)[-2:], key=extent)
        along = tuple(factor for factor in leaves(keys) if factor not in key)
        along += tuple(factor for factor in key if factor in leaves(keys))
        return cls({BATCH: batch, HEAD: head, GROUP: group, QUERY: query, KEY: along})

    def labels_in(self, array: Placed) -> Labels:
        """Returns the labels along which an array varies, in its own order."""
        label_of = {factor: label for label, factors in self.factors.items() for factor in leaves(factors)}
        return tuple(dict.fromkeys(label_of[factor] for factor in array.factors if factor in label_of))

    def ordered(self, array: Placed, wanted: Sequence[int]) -> Labels:
        """Returns these labels in the array's order. Those that it lacks go where they usually are."""
        found, place = list(self.labels_in(array)), 0
        for label in (label for label in _USUAL_ORDER if label in wanted):
            if label not in found:
                found.insert(place, label)
            place = found.index(label) + 1
        return tuple(found)

    def axes(self, labels: Labels, *last: Factors) -> list[Factors]:
        return [*(self.factors[label] for label in labels), *last]


def with_width_last(array: Placed, width: Factors) -> Placed:
    """Returns the order in which the kernels are to have an array's factors.

    Those after its width go to the front. For a projection that `einsum` has transposed, that is the product with its
    operands in each other's places, which costs no pass.
    """
    own = array.factors
    end = max((index + 1 for index, factor in enumerate(own) if factor in leaves(width)), default=0)
    return array._replace(axes=(own[end:], own[:end]))


def extent(factors: Factors) -> int:
    return math.prod(factor.extent for factor in factors)


def arranged(array: jax.Array, given: Sequence[Factors], axes: Sequence[Factors]) -> jax.Array:
    """Returns an array that has the `given` axes with others. It is repeated along any factor that it lacks.

    Where it can, it transposes before it reshapes. Only then can the product that made the array take in the transpose.
    """
    own, wanted = flat(given), flat(axes)
    if own != wanted and (order := order_within(given, wanted)):
        array = array.transpose(order)
    elif own != wanted:
        array = array.reshape([factor.extent for factor in own])
        array = array.transpose([own.index(factor) for factor in wanted if factor in own])
        array = jnp.expand_dims(array, [axis for axis, factor in enumerate(wanted) if factor not in own])
        array = jnp.broadcast_to(array, [factor.extent for factor in wanted])
    return array.reshape(list(map(extent, axes)))


def order_within(axes: Sequence[Factors], factors: Factors) -> list[int] | None:
    """Returns the order in which the axes give just these factors, or None if there is none."""
    order = sorted(range(len(axes)), key=lambda axis: [factors.index(factor) for factor in leaves(axes[axis])])
    return order if flat(axes[axis] for axis in order) == factors else None


def _runs(factors: Sequence[Factor], orders: Sequence[Factors], origins: Mapping[Factor, int]) -> list[Factors]:
    """Divides factors into at most two runs, each of which lies together in every array if that can be done.

    Axes that the program keeps apart stay apart where possible, since each may have a sharding of its own.
    """

    def distance(first: Factor, second: Factor) -> int:
        present = (order for order in orders if first in order or second in order)
        apart = sum((first, second) not in itertools.pairwise(order) for order in present)
        return 2 * apart + (origins[first] != origins[second])

    cuts = [(distance(*pair), index + 1) for index, pair in enumerate(itertools.pairwise(factors))]
    gap, cut = max(cuts, default=(0, 0))
    return [run for run in ((*factors[:cut],), (*factors[cut:],)) if run] if gap else [(*factors,)][: len(factors)]
