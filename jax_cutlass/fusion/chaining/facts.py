"""Holds what all the chains of one program need to know of it."""

from collections.abc import Collection

import jax
import numpy as np

from jax_cutlass.chains.updates import update_of
from jax_cutlass.fusion import scope
from jax_cutlass.fusion.chaining import expansions
from jax_cutlass.fusion.chaining.constants import Constants
from jax_cutlass.fusion.chaining.memory import offset_of
from jax_cutlass.ir.program import Program, Step, Value, has_effects
from jax_cutlass.plan import Gpu

# A chain needs all of its operands at once. So one that XLA computes may have no more elements than this.
SMALL = 2**21


class Facts:
    """A program with its steps expanded. `originals` maps each step of an expansion to the step that it stands for."""

    def __init__(self, program: Program, gpu: Gpu) -> None:
        self.gpu, self.constants, self.originals = gpu, Constants(), dict[Step, Step]()
        self.plain = set[Step]()  # These steps are on arrays that a kernel can address.
        self._resident, steps = set(program.inputs), list[Step]()
        for step in program.steps:
            found = _is_plain(step) and scope.choice_of(step.origin) and expansions.expanded(step, self.constants)
            self.originals.update(dict.fromkeys(found or (), step))
            for each in found or [step]:
                self._add(each)
                steps.append(each)
        self.program = Program(program.inputs, steps, program.outputs)
        self.makers, self.consumers = self.program.makers(), self.program.consumers()
        self.positions = {step: index for index, step in enumerate(steps)}
        self.returned: Collection[Value] = set(program.outputs)

    def _add(self, step: Step) -> None:
        if not _is_plain(step):
            return
        self.plain.add(step)
        self.constants.add(step)
        if step.inputs and self.is_resident(step.inputs[0]) and stays_resident(step):
            self._resident.update(step.outputs)

    def is_resident(self, value: Value) -> bool:
        """Returns whether the value needs no new memory: it is an input or a constant, or a part or update of one."""
        return value in self._resident or value.constant is not None

    def may_hold(self, value: Value) -> bool:
        """Returns whether a chain may have the value as an operand."""
        return self.is_resident(value) or value.aval.size <= SMALL


def stays_resident(step: Step) -> bool:
    """Returns whether the step's result is a part or an update of its first input."""
    return _is_plain(step) and (offset_of(step) is not None or update_of(step) is not None)


def _is_plain(step: Step) -> bool:
    return not has_effects(step) and all(map(_is_whole_array, (*step.inputs, *step.outputs)))


def _is_whole_array(value: Value) -> bool:
    aval = value.aval
    if type(aval) is not jax.core.ShapedArray or not isinstance(aval.dtype, np.dtype):
        return False
    is_static = all(isinstance(extent, int) and extent for extent in aval.shape)
    is_on_device = aval.memory_space is jax.memory.Space.Device
    return is_static and is_on_device and not (any(aval.sharding.spec) or aval.manual_axis_type.varying)
