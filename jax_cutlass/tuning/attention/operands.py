"""Makes up the arrays that a score function reads, whose real values the tuner never sees.

Random segment ids or lengths would leave many rows with no key, and kernels run such rows twice and skip no block for
them. So an array that the mask reads gets the value that masks the least: one document, of the full length.
"""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_cutlass.attention import reference, scalars
from jax_cutlass.attention.kernels.functions import INDICES, mask_of
from jax_cutlass.attention.spec import KEY, QUERY, Arrays, Attention
from jax_cutlass.tuning import inputs

_SAMPLED = 64  # The mask is judged on so many queries and so many keys.


def permissive(spec: Attention, types: Arrays) -> dict[int, Any]:
    """Returns a number for each operand that the mask reads, by its index, such that the mask keeps the most."""
    if spec.score.fill is None:
        return {}
    (program, read), extents = mask_of(spec.score), types.extents(spec)
    # An array along a sequence holds flags or ids, and any other a length or an offset. Those of a kind get one value.
    kinds = {
        index: (types.operands[index].dtype, bool({QUERY, KEY} & {*spec.score.operands[index]}))
        for index in (place - INDICES for place in read if place >= INDICES)
    }
    if not kinds:
        return {}
    indices = [np.linspace(0, extents[label] - 1, _SAMPLED).astype(np.int32) for label in (QUERY, KEY)]

    @jax.jit
    def share_kept(numbers: dict[int, Any]) -> jax.Array:
        arrays = [indices[place] if place < INDICES else numbers[place - INDICES] for place in read]
        labels = [((QUERY,), (KEY,))[place] if place < INDICES else () for place in read]
        return jnp.mean(reference.mapped(lambda *x: scalars.evaluate(program, x)[0], labels, arrays)[0])

    def tried(dtype: Any, is_sequence: bool) -> list[Any]:
        limit = jnp.iinfo(dtype).max if jnp.issubdtype(dtype, jnp.integer) else 1
        return [np.asarray(x, dtype) for x in (1 if is_sequence else min(max(extents[QUERY], extents[KEY]), limit), 0)]

    distinct = list(dict.fromkeys(kinds.values()))
    combinations = itertools.product(*(tried(*kind) for kind in distinct))
    fillings = ({index: values[distinct.index(kind)] for index, kind in kinds.items()} for values in combinations)
    return max(fillings, key=lambda numbers: float(share_kept(numbers)))


def drawn(spec: Attention, types: Arrays, numbers: dict[int, Any], seed: int, has_gaps: bool) -> list[jax.Array]:
    """Returns the operands: those in `numbers` filled with theirs, and the others random and not negative.

    With `has_gaps`, which is for checks, the former have the other of 0 and 1 at every seventh key.
    """
    found = []
    for index, (like, labels) in enumerate(zip(types.operands, spec.score.operands)):
        if index not in numbers:
            found.append(inputs.unsigned(inputs.moderate(like.shape, like.dtype, seed + index)))
            continue
        array = jnp.full(like.shape, numbers[index], like.dtype)
        if has_gaps and KEY in labels:
            is_gap = jax.lax.broadcasted_iota(jnp.int32, like.shape, labels.index(KEY)) % 7 == 6
            array = jnp.where(is_gap, np.asarray(numbers[index] == 0, like.dtype), array)
        found.append(array)
    return found
