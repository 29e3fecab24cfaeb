"""Computes the values that a program reads of a loss, from the vectors that `CrossEntropy` gives."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jax_cutlass.fusion.patterns.graph import typed
from jax_cutlass.fusion.patterns.loss.bounds import after_gather
from jax_cutlass.fusion.patterns.loss.formulas import Formula, Kind, Linear, Operand, arranged, evaluate, parts
from jax_cutlass.fusion.patterns.loss.layout import without
from jax_cutlass.fusion.patterns.loss.match import Match
from jax_cutlass.fusion.patterns.loss.picks import Miss
from jax_cutlass.fusion.patterns.loss.reading import AtLabel, Largest
from jax_cutlass.ir.program import Value
from jax_cutlass.loss.cross_entropy import CrossEntropy, Losses, Options, widened_labels
from jax_cutlass.primitives.product import Product, padded, product


def _operands_of(match: Match) -> list[Operand]:
    formulas = [state.content.formula for state in match.results.values() if isinstance(state.content, AtLabel)]
    every = (part for formula in (match.logits, match.pick.labels, *formulas) for part in parts(formula))
    return [part for part in dict.fromkeys(every) if isinstance(part, Operand)]


def inputs_of(match: Match) -> list[Value]:
    """Returns the arrays that the replacement reads."""
    indices = match.pick.gather.inputs[1:] if match.pick.gather else ()
    values = match.head.x, match.head.w, *indices, *(operand.value for operand in _operands_of(match))
    return [value for value in dict.fromkeys(values) if value.constant is None]


class Replacement:
    """A recognised loss on the arrays of `inputs_of`, while those are traced."""

    def __init__(self, match: Match, arrays: Sequence[jax.Array]) -> None:
        self._match, self._arrays = match, dict(zip(inputs_of(match), arrays, strict=True))
        self._x, self._w, self._spec = self._head()
        self._contents = [state.content for state in match.results.values()]
        self._operands = {
            each: arranged(each, self._array(each.value), match.moves, jax.typeof(self._x))
            for each in _operands_of(match)
        }
        labels = jnp.broadcast_to(self._operands[match.pick.labels], (*self._x.shape[:-1], 1)).squeeze(-1)
        if gather := match.pick.gather:
            labels = after_gather(labels, gather, self._array(gather.inputs[1]))
        self._labels = widened_labels(labels)
        self._nearest = jnp.clip(self._labels, 0, match.head.vocabulary - 1)
        self._hit = self._labels == self._nearest
        argmax = any(isinstance(each, Largest) for each in self._contents)
        options = Options(match.smoothing, argmax=argmax, separate=match.reads_terms)
        self.loss = CrossEntropy(self._x, self._w, self._spec, self._logits, options)

    def results(self) -> list[jax.Array]:
        """Returns the values of the match's results."""
        return [typed(self._result(state.content), value.aval) for value, state in self._match.results.items()]

    @functools.cached_property
    def _losses(self) -> Losses:
        # Where a missing label's derivative is dropped from its logit alone, the loss must not pick that logit.
        is_whole, miss = any(isinstance(each, AtLabel) for each in self._contents), self._match.pick.miss
        labels = self._nearest if miss is Miss.CLAMP or (miss is Miss.CLAMP_VALUE and is_whole) else self._labels
        return self.loss(labels)

    def _array(self, value: Value) -> Any:
        return self._arrays.get(value, value.constant)

    def _head(self) -> tuple[jax.Array, jax.Array, Product]:
        """Returns the head's operands and its spec, with the tokens moved as the logits were.

        A constraint on the logits becomes one on the tokens and one on the vocabulary's weights.
        """
        head, moves = self._match.head, self._match.moves
        spec, x, w = head.spec, jnp.asarray(self._array(head.x)), jnp.asarray(self._array(head.w))
        (width,), axis = set(spec.lhs) - set(spec.out), spec.rhs.index(spec.out[head.axis])
        x = x.transpose([spec.lhs.index(label) for label in (*without(spec.out, head.axis), width)])
        for count in range(len(moves) + 1):
            for layout, sharding in self._match.constraints:
                if len(layout.moves) == count:
                    assert layout.axis is not None
                    entries = tuple(padded(sharding, len(layout.shape)).spec)
                    rows = x.reshape(*layout.tokens, x.shape[-1])
                    x = _constrained(rows, sharding, without(entries, layout.axis), len(layout.tokens)).reshape(x.shape)
                    w = _constrained(w, sharding, (entries[layout.axis],), 1 - axis)
            x = moves[count].apply(x) if count < len(moves) else x
        if (sharding := spec.sharding) is not None:
            entries = jax.typeof(x).sharding.spec[:-1] if moves else without(tuple(sharding.spec), head.axis)
            sharding = sharding.update(spec=PartitionSpec(*entries, sharding.spec[head.axis]))
        *tokens, width, column = range(x.ndim + 1)
        rhs = (width, column) if axis else (column, width)
        return x, w, replace(spec, lhs=(*tokens, width), rhs=rhs, out=(*tokens, column), sharding=sharding)

    def _logits(self, sums: jax.Array) -> jax.Array:
        def array_of(part: Formula) -> Any:
            array = self._operands[part] if isinstance(part, Operand) else sums
            return jnp.broadcast_to(array, sums.shape) if array.ndim else array

        return evaluate(self._match.logits, array_of)

    def _by_token(self, formula: Formula, column: Callable[[Any], Any], other: Callable[[Any], Any]) -> jax.Array:
        """Computes a formula once for each token. `column` stands for an operand's column, and `other` for the rest."""

        def array_of(part: Formula) -> Any:
            if not isinstance(part, Operand):
                return other(part)[..., None]
            return column(self._operands[part].reshape(-1))[..., None] if part.has_columns else self._operands[part]

        return evaluate(formula, array_of).squeeze(-1)

    def _at_nearest(self, column: Any) -> jax.Array:
        return jnp.asarray(column).at[self._nearest].get(mode="clip")

    def _result(self, content: Any) -> jax.Array:
        if isinstance(content, Largest):
            assert self._losses.argmax is not None
            return self._losses.argmax
        if isinstance(content, Linear):
            return self._sum(content)
        found = -content.scale * self._losses.loss if content.smoothing else self._at_label(content.formula)
        return found.reshape(content.tokens).sum(content.summed) if content.summed else found

    def _sum(self, linear: Linear) -> jax.Array:
        """Returns a sum of terms at the label, in float32. The loss on its own has the quickest derivative."""
        losses, log_sums, picks = self._losses, linear.count(Kind.LOG_SUM), linear.count(Kind.LOGIT, Kind.PICKED)
        terms: list[tuple[int, Callable[[], Any]]] = [(log_sums, lambda: losses.loss)]
        if log_sums + picks:
            terms = [(log_sums, lambda: losses.logsumexp), (picks, lambda: losses.picked)]
        terms.append((linear.count(Kind.PICKED) if self._match.pick.miss is not Miss.CLAMP else 0, self._missed))
        found = [term() if count == 1 else count * term() for count, term in terms if count]
        total = functools.reduce(jnp.add, found) if found else jnp.zeros_like(losses.loss)
        return jnp.exp(total) if linear.is_exponential else total

    def _missed(self) -> jax.Array:
        """Returns what the program reads for a label outside the vocabulary, and 0 for the others."""
        if self._match.pick.miss is Miss.FILL:
            return jnp.where(self._hit, 0, jnp.float32(self._match.pick.fill))
        axis = self._spec.rhs.index(self._spec.out[-1])
        edges = jnp.concatenate([lax.index_in_dim(self._w, index, axis) for index in (0, -1)], axis)
        sums = self._small_product(*lax.stop_gradient((self._x, edges)), self._spec.dtype)
        nearest = jnp.where(self._nearest == 0, sums[..., 0], sums[..., 1])
        logits = self._by_token(self._match.logits, self._at_nearest, lambda _: nearest)
        return lax.stop_gradient(jnp.where(self._hit, 0, logits.astype(jnp.float32)))

    def _small_product(self, x: jax.Array, columns: jax.Array, dtype: Any) -> jax.Array:
        """Returns the tokens' product with a few columns, which is one pass of XLA's."""
        sharding = self._spec.sharding and self._spec.sharding.update(
            spec=PartitionSpec(*self._spec.sharding.spec[:-1], None)
        )
        return product(
            x, columns, replace(self._spec, implementation="xla", config=None, dtype=dtype, sharding=sharding)
        )

    def _at_label(self, formula: Formula) -> jax.Array:
        pick = self._match.pick

        def guarded(linear: Linear) -> jax.Array:
            found = self._sum(linear)  # For a missing label it is not used, and must not make a derivative NaN.
            return (jnp.where(self._hit, found, 0) if pick.miss is Miss.FILL else found).astype(linear.dtype)

        found = self._by_token(formula, self._at_nearest, guarded)
        if pick.miss is Miss.CLAMP:
            return found
        other = jnp.asarray(pick.fill, found.dtype) if pick.miss is Miss.FILL else lax.stop_gradient(found)
        return jnp.where(self._hit, found, other)


def _constrained(array: jax.Array, sharding: NamedSharding, entries: tuple[Any, ...], free: int) -> jax.Array:
    """Constrains the array's axes to these entries, but for the `free` one, which XLA chooses."""
    spec = PartitionSpec(*entries[:free], PartitionSpec.UNCONSTRAINED, *entries[free:])
    return lax.with_sharding_constraint(array, sharding.update(spec=spec))
