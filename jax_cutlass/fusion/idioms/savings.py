"""Estimates whether a slice or a concatenation is better done to a product's operands than to its result.

That saves XLA's pass over the result, if XLA makes one for nothing else. It costs a copy of an operand, and a product
in parts may fill the GPU worse. The times are those of the cost model, which is fitted to Hopper.
"""

import functools
from collections.abc import Callable, Iterable, Sequence

import jax.numpy as jnp

from jax_cutlass.attention.primitives import forward_p
from jax_cutlass.backends import cost, heuristic
from jax_cutlass.epilogue import operations
from jax_cutlass.fusion.idioms.steps import is_product, keeps_order
from jax_cutlass.fusion.sources import stored_dtype
from jax_cutlass.ir import views
from jax_cutlass.ir.program import Program, Step, Value
from jax_cutlass.lowering import outdated_entries
from jax_cutlass.lowering.dispatch import math_of, sizes_of
from jax_cutlass.lowering.target import Target
from jax_cutlass.plan import Demands, Gpu, Problem
from jax_cutlass.primitives.product import product_p
from jax_cutlass.variants.quantized.matching import trail

_LEAST_GAIN = 1.1  # This leaves room for the epilogue, which the estimate takes to be free.
_REACH = 64  # A search visits at most so many values, which keeps fusion linear in the program.
_COPIES = ("slice", "concatenate")
_CUSTOM_CALLS = ("ffi_call", "pallas_call", "dot_product_attention_fwd_wrapper")  # The last is cuDNN's attention.


def _size_of(value: Value) -> int:
    return int(value.aval.size * value.aval.dtype.itemsize)


class Savings:
    """Judges rewrites of one program. It asks for the target only once a rewrite could gain."""

    def __init__(self, program: Program, target: Callable[[], Target]) -> None:
        self._target = target
        self.makers, self.consumers, self.returned = program.makers(), program.consumers(), set(program.outputs)

    @functools.cached_property
    def _gpu(self) -> Gpu | None:
        """The GPU, if the estimate holds for it."""
        target = self._target()
        return target.gpu if target.allows_rewrites else None

    def may_resize(self, product: Step, axis: int) -> bool:
        """Returns whether the step is a plain 16-bit product, whose result may get another extent along the axis."""
        if not is_product(product):
            return False
        spec, operands = product.params["spec"], product.inputs[:2]
        is_free = spec.loose and spec.implementation != "xla" and not (spec.config or spec.quantizer or spec.sharding)
        is_narrow = {x.aval.dtype.name for x in operands} in ({name} for name in operations.NARROW_FLOATS)
        sources = filter(None, (stored_dtype(x, self.makers) for x in operands))
        is_quantized = any(trail(x, self.makers) for x in operands) or any(jnp.dtype(x).itemsize < 2 for x in sources)
        return is_free and is_narrow and not is_quantized and spec.variant.may_split(spec.out[axis])

    def traffic(self, value: Value, is_contiguous: bool = False) -> int:
        """Returns the bytes of traffic that XLA is spared if a kernel computes this copy, and the work that follows it.

        That is 0 where XLA would do both inside a later pass. A contiguous slice needs no copy of its own.
        """
        found, inside = [value], set[Step]()
        for each in found:
            for step in self.consumers[each]:
                may_follow = step not in inside and len(found) < _REACH and keeps_order(step)
                if may_follow and all(x in found or self._is_small(x, value) for x in step.inputs):
                    inside.add(step)
                    found += step.outputs
        read = [x for x in found if x in self.returned or not inside.issuperset(self.consumers[x])]
        is_written = any(x in self.returned or any(_needs_memory(y, x) for y in self.consumers[x]) for x in read)
        if not is_written or (is_contiguous and all(map(views.is_reshape, inside))):
            return 0
        return _size_of(value) * (2 if len(read) == 1 else 1)  # For other readers, a kernel writes the sums too.

    def _is_small(self, value: Value, like: Value) -> bool:
        """Returns whether the value follows from arrays smaller than `like` alone, as a bias does."""
        while (step := self.makers.get(value)) and views.is_view(step):
            value = step.inputs[0]
        found = [value]
        for each in found:
            size = getattr(each.aval, "size", None)
            if not isinstance(size, int) or size >= like.aval.size or len(found) > _REACH:
                return False
            found += self.makers[each].inputs if each in self.makers else ()
        return True

    def pays(self, old: Iterable[Step], new: Sequence[Step], traffic: int) -> bool:
        """Returns whether the new steps, which spare XLA this traffic, are faster and need no more memory.

        If so, it warns of tuning entries for the old products.
        """
        before, after = ([step for step in each if step.primitive is product_p] for each in (old, new))
        copies = [_size_of(step.outputs[0]) for step in new if step.name in _COPIES]
        unwritten = sum(_size_of(x.outputs[0]) for x in before) - sum(_size_of(x.outputs[0]) for x in after)
        arrays = [x.aval for step in after for x in (*step.inputs[:2], *step.outputs)]
        is_aligned = all(aval.ndim and aval.shape[-1] * aval.dtype.itemsize % 16 == 0 for aval in arrays)
        if sum(copies) > unwritten + traffic // 2 or not is_aligned or not (gpu := self._gpu):
            return False
        if not _is_faster(before, after, copies, traffic, gpu):
            return False
        for step in before:
            outdated_entries.warn_replanned(_problem(step, gpu), gpu)
        return True


def _needs_memory(step: Step, value: Value) -> bool:
    """Returns whether the step reads the value from memory as it lies. XLA may transpose that of a batched product."""
    if step.name == "custom_vjp_call":
        body = Program(step.inputs, [step], step.outputs).undifferentiable()
        return any(_needs_memory(inner, value) for inner in body.consumers()[value])
    if step.primitive is product_p:
        spec = step.params["spec"]
        return not {*spec.lhs} & {*spec.rhs} & {*spec.out}
    return step.name in _CUSTOM_CALLS or step.primitive is forward_p


def _is_faster(before: Sequence[Step], after: Sequence[Step], copies: Sequence[int], traffic: int, gpu: Gpu) -> bool:
    old, new = (sum(heuristic.least_cycles(_problem(step, gpu), gpu) for step in each) for each in (before, after))
    return _LEAST_GAIN * (new + sum(cost.copying(size, gpu) for size in copies)) <= old + cost.moving(traffic, gpu)


def _problem(product: Step, gpu: Gpu) -> Problem:
    """Returns a dense problem with the product's extents, which stands for a ragged one too."""
    spec, sizes = product.params["spec"], sizes_of(product)
    labels = spec.lhs + spec.rhs + spec.out
    sizes |= {label: 1 for label in labels if labels.count(label) == 1}  # Only that of the groups occurs once.
    m, n, k, batch = spec.extents(sizes)
    return Problem(m, n, k, batch, math=math_of(product, gpu), demands=Demands(stores=(spec.dtype.itemsize,)))
