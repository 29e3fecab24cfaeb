"""Tells which product each value waits for, and so which operands would take more memory if their products were merged.

A merged kernel needs the operands of all its products at once, where XLA could write and free them in turn.
"""

from collections import defaultdict
from collections.abc import Mapping

from jax_cutlass.ir import views
from jax_cutlass.ir.program import Order, Program, Step, Value
from jax_cutlass.primitives.product import product_p
from jax_cutlass.primitives.region import region_p

_CUTS = ("split", "unstack")  # XLA copies each result of these on its own.


class Waiting:
    """The order of a program's products and regions. Each is known by its position, and -1 stands for none."""

    def __init__(self, program: Program) -> None:
        self._makers, self._order = program.makers(), Order()
        self.waits: dict[Step, int] = {}  # This maps each product to the last one that it waits for.
        self._readers = defaultdict[Value, list[Step]](list)  # These are the products that read each array.
        for index, step in enumerate(program.steps):
            ready = self._order.place(step)
            if step.primitive in (region_p, product_p):
                self.waits[step] = ready
                self._order.latest.update(dict.fromkeys(step.outputs, index))
                for array in {self.array(value, {}) for value in step.inputs}:
                    self._readers[array].append(step)

    def array(self, value: Value, inner: Mapping[Value, Step]) -> Value:
        """Returns the array of which the value is a reshape. `inner` gives the steps inside an inlined region."""
        while (step := inner.get(value) or self._makers.get(value)) and views.is_reshape(step):
            value = step.inputs[0]
        return value

    def ready(self, array: Value) -> int:
        """Returns the last product that the array waits for."""
        return self._order.latest.get(array, -1)

    def is_made(self, array: Value) -> bool:
        return array in self._makers

    def is_made_with_others(self, array: Value) -> bool:
        """Returns whether one operation writes the array and others, as the derivative of attention does."""
        maker = self._makers.get(array)
        return maker is not None and len(maker.outputs) > 1 and maker.name not in _CUTS

    def is_shared(self, array: Value) -> bool:
        """Returns whether several products read the array, as both gradients of a layer read its cotangent."""
        return len(self._readers[array]) > 1

    def is_kept(self, array: Value) -> bool:
        """Returns whether one reader of the array waits for a later product than another, as a derivative does."""
        return len({self.waits[step] for step in self._readers[array]}) > 1
