"""Runs a head's product with an epilogue that exponentiates and sums the logits, so that nothing reads them again.

A softmax subtracts each row's maximum, which no tile knows. But any shift will do that keeps the exponentials in
float32's range, and bfloat16 has that range too. So the shift is the maximum of a small sample of the row. Where a
sum shows that this was too far off, the product runs again with the true maximum.

The label's own logit stays out of the shift and the sums. So it has no range to keep to, and a probability near 1 is
never subtracted from 1.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cutlass.loss.head import Arrays, Head, is_label
from jax_cutlass.primitives.region import region

_SAMPLE, _RUNS = 256, 16  # The sample has so many columns, in so many even runs, so that each shard holds its part.
_LEAST_SUM, _MOST_SUM = 2.0**-20, 2.0**112  # Logits of up to about 70 above the sample's stay within these.
STORED_SCALE = 2.0**-48  # This centres that range for the gradient products, which divide by the sum.
_LOG2_E = math.log2(math.e)


class Sums(NamedTuple):
    """What the softmax needs of the logits other than each token's label's."""

    shift: jax.Array
    rest: jax.Array  # The sum of their exponentials, after the shift.
    stored: jax.Array | None  # Those exponentials, each times its slope and STORED_SCALE. The label's entry is 0.
    stored_sum: jax.Array | None = None  # Their sum as they are rounded, where plain JAX would not round them.


class Statistics(NamedTuple):
    """The reductions of the logits that need no shift. Those that are not needed are None."""

    picked: jax.Array
    picked_slope: jax.Array | None
    total: jax.Array | None
    argmax: jax.Array | None


class Logits:
    """A head's logits on some columns, for use inside a region. `slope` is their derivative by the product."""

    def __init__(self, head: Head, arrays: Arrays, columns: jax.Array) -> None:
        product = head.product(arrays.x, arrays.w)
        self._head, self._columns, self.slope = head, jnp.expand_dims(columns, range(arrays.labels.ndim)), None
        if head.logit_map.has_slope:
            mapped = jax.jvp(lambda z: head.logit_map(z, arrays.operands), (product,), (jnp.ones_like(product),))
            self.narrow, self.slope = mapped[0], mapped[1].astype(jnp.float32)
        else:
            self.narrow = head.logit_map(product, arrays.operands)
        self.wide, self.hit = self.narrow.astype(jnp.float32), is_label(arrays.labels, columns)
        self._is_padded = arrays.w.shape[head.vocabulary_axis] != head.vocabulary

    def unpadded(self, values: jax.Array, fill: float) -> jax.Array:
        """Returns the values with `fill` in the columns beyond the vocabulary."""
        return jnp.where(self._columns < self._head.vocabulary, values, fill) if self._is_padded else values

    def others(self) -> jax.Array:
        """Returns the logits with -inf in place of the label's."""
        return self.unpadded(jnp.where(self.hit, -np.inf, self.wide), -np.inf)

    def exponentials(self, shift: jax.Array) -> jax.Array:
        return lax.exp2((self.others() - shift[..., None]) * _LOG2_E)

    def sloped(self, values: jax.Array) -> jax.Array:
        """Returns derivatives by the logits as derivatives by the product."""
        return values if self.slope is None else self.unpadded(values * self.slope, 0)

    def statistics(self) -> Statistics:
        options, axis = self._head.options, self.wide.ndim - 1
        return Statistics(
            jnp.where(self.hit, self.wide, 0).sum(-1),
            None if self.slope is None else jnp.where(self.hit, self.slope, 0).sum(-1),
            self.unpadded(self.wide, 0).sum(-1) if options.label_smoothing else None,
            lax.argmax(self.unpadded(self.narrow, -np.inf), axis, jnp.int32) if options.argmax else None,
        )


def all_columns(head: Head, arrays: Arrays) -> jax.Array:
    return jnp.arange(arrays.w.shape[head.vocabulary_axis], dtype=jnp.int32)


def forward(head: Head, arrays: Arrays, stores: bool) -> tuple[Sums, Statistics]:
    """Returns the reductions of the logits, and if it `stores`, the matrix that both gradient products read."""
    # The estimate of gain compares with the same steps in XLA, where the choice was against a softmax.
    head, columns = replace(head, spec=replace(head.spec, for_gain=False)), all_columns(head, arrays)

    def exponentiated(logits: Logits, shift: jax.Array) -> Sums:
        powers = logits.exponentials(shift)
        if not stores:
            return Sums(shift, powers.sum(-1), None)
        stored = logits.sloped(powers * STORED_SCALE).astype(arrays.w.dtype)
        is_summed = head.spec.loose and head.spec.dtype.itemsize > stored.dtype.itemsize
        return Sums(shift, powers.sum(-1), stored, jnp.sum(stored, -1, jnp.float32) if is_summed else None)

    def first(shift: jax.Array) -> tuple[Sums, Statistics]:
        logits = Logits(head, arrays, columns)
        return exponentiated(logits, shift), logits.statistics()

    def again(shift: jax.Array, old: jax.Array | None = None) -> Sums:
        new = exponentiated(Logits(head, arrays, columns), shift)
        if old is None or new.stored is None:
            return new
        # Unless both branches leave the matrix in its buffer, XLA copies it in the one that does nothing.
        return new._replace(stored=jnp.where(is_off[..., None], new.stored, old))

    @jax.named_scope("repair")
    def repaired(sums: Sums) -> Sums:
        # The other rows keep their shift, so that no row's bits depend on another row.
        shift = jnp.where(is_off, _maximum(head, arrays, columns), sums.shift)
        return region(again, [shift, sums.stored], reuse=[1]) if stores else region(again, [shift])

    sums, statistics = region(first, [_maximum(head, *sample(head, arrays, columns))])
    is_off = (sums.rest < _LEAST_SUM) | (sums.rest > _MOST_SUM)
    # XLA would move the matrix's reshape into one branch, and then copy the matrix for the other.
    sums = sums._replace(stored=lax.optimization_barrier(sums.stored))
    return lax.cond(_any(is_off), repaired, lambda sums: sums, sums), statistics


def _maximum(head: Head, arrays: Arrays, columns: jax.Array) -> jax.Array:
    """Returns each token's largest logit on the columns, other than its label's. It is never -inf."""
    arrays = lax.stop_gradient(arrays)
    largest = region(lambda: Logits(head, arrays, columns).others().max(-1), [])
    return jnp.maximum(largest, np.finfo(np.float32).min)


def sample(head: Head, arrays: Arrays, columns: jax.Array) -> tuple[Arrays, jax.Array]:
    """Returns the head's arrays for the sample of its columns, and those columns."""
    count, runs = len(columns), math.gcd(len(columns), _RUNS)

    def sampled(array: jax.Array, axis: int) -> jax.Array:
        if array.shape[axis] != count or count <= _SAMPLE:
            return array
        before, after = array.shape[:axis], array.shape[axis + 1 :]
        divided = array.reshape(*before, runs, count // runs, *after)
        return lax.slice_in_dim(divided, 0, _SAMPLE // runs, axis=axis + 1).reshape(*before, _SAMPLE, *after)

    operands = [sampled(each, each.ndim - 1) for each in arrays.operands]
    return arrays._replace(w=sampled(arrays.w, head.vocabulary_axis), operands=operands), sampled(columns, 0)


@jax.custom_batching.custom_vmap
def _any(flags: jax.Array) -> jax.Array:
    """Returns whether a flag is set, here or in another entry of a `vmap`, where `cond` would run both branches."""
    return flags.any()


_any.def_vmap(lambda size, batched, flags: (_any(flags), False))
