"""Tells who makes and reads each value of a program, and so which values must be in memory."""

from collections.abc import Collection, Iterable

from jax_cutlass.epilogue import operations
from jax_cutlass.fusion import scope, stages
from jax_cutlass.fusion.absorbing import is_free, is_positive_mask
from jax_cutlass.ir import views
from jax_cutlass.ir.program import Program, Step, Value
from jax_cutlass.primitives.product import product_p

_GATE_STEPS = (operations.STACK, operations.UNSTACK)
_READERS = ("jit", "reshape", *operations.REDUCTIONS)  # Like elementwise steps, these take in a cast of their operand.


def item_bytes(values: Iterable[Value]) -> int:
    """Returns the bytes that one element of each value takes, in total."""
    return sum(value.aval.dtype.itemsize for value in values)


class Surroundings:
    """The program around the epilogues whose regions are being formed."""

    def __init__(self, program: Program) -> None:
        """Only the steps in `fused` belong to a fused function. What the others read counts as returned by it."""
        self.fused = fused = {step for step in program.steps if scope.choice_of(step.origin)}
        self.elementwise = {step for step in fused if stages.is_elementwise(step) or step.name in _GATE_STEPS}
        self.fusible = self.elementwise | {step for step in fused if step.name in operations.REDUCTIONS}
        self.consumers, self.makers = program.consumers(), program.makers()
        self.positions = {step: index for index, step in enumerate(program.steps)}
        self.returned = {*program.outputs, *(x for step in program.steps if step not in fused for x in step.inputs)}
        self.outputs = set(program.outputs)
        self.written: set[Value] = set()  # Kernels write these values.

    def uses(self, value: Value) -> int:
        """Counts the value's readers, of which the caller may be one."""
        return len(self.consumers[value]) + (value in self.returned)

    def source(self, value: Value) -> Value:
        """Returns the value of which this one is a view or a widened copy."""
        while value not in self.written and value in self.makers and self.is_free(self.makers[value]):
            value = self.makers[value].inputs[0]
        return value

    def is_free(self, step: Step) -> bool:
        """Returns whether the step is a view or a widening cast in a fused function."""
        return step in self.elementwise and is_free(step)

    def is_small(self, value: Value, like: Value) -> bool:
        """Returns whether the value is broadcast from fewer elements than `like` has."""
        size = self.source(value).aval.size
        return isinstance(size, int) and size < like.aval.size

    def is_stored(self, value: Value) -> bool:
        """Returns whether a kernel writes the value, or something reads it that XLA cannot fuse it into."""
        return value in self.written or self.must_be_written(value, ())

    def must_be_written(self, value: Value, inside: Collection[Step]) -> bool:
        """Returns whether the value, or a view of it, is returned or is read by a step that XLA cannot fuse it into."""
        pending = [value]
        while pending:
            value = pending.pop()
            if value in self.returned:
                return True
            for step in self.consumers[value]:
                if step in inside:
                    continue
                if step.name == "reshape" or (step in self.elementwise and views.is_view(step)):
                    pending += step.outputs
                elif step not in self.elementwise and step.name not in operations.REDUCTIONS:
                    return True
        return False

    def is_stored_wide(self, value: Value) -> bool:
        """Returns whether the value is in memory at any width. XLA fuses a widening cast into its readers."""
        readers = self.consumers[value]
        if self.source(value) is value:
            return value in self.returned or any(step.primitive is product_p for step in readers)
        # An optimizer outside the fused function widens a gradient as it reads it, in half the memory.
        is_free = (step.name in _READERS or operations.is_elementwise(step) for step in readers)
        return value in self.outputs or (value in self.returned and not all(is_free))

    def is_alias(self, value: Value) -> bool:
        """Returns whether the value is another with axes of extent 1 added or dropped, and so needs no memory."""
        return self.makers[value].name in ("reshape", "squeeze", "broadcast_in_dim")

    def scales_stored(self, step: Step) -> bool:
        """Returns whether the step multiplies an array in memory by a scalar for one reader, as in `c * x + a @ b`."""
        if step.name != "mul" or step not in self.elementwise or self.uses(step.outputs[0]) > 1:
            return False
        arrays = [value for value in step.inputs if self.source(value).aval.size != 1]
        return len(arrays) == 1 and (arrays[0] not in self.makers or self.is_stored(arrays[0]))

    def masks_operand(self, step: Step, product: Value) -> bool:
        """Returns whether the step is `x > 0` for some product's operand, which a kernel can read in its place."""
        if not is_positive_mask(step) or step not in self.elementwise:
            return False
        value = step.inputs[0]
        return item_bytes([value]) <= item_bytes([product]) and any(
            x.primitive is product_p for x in self.consumers[value]
        )
