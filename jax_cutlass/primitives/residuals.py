"""Chooses what a region's forward pass saves for its derivative.

Products are never computed again, and the work around them always is. So the forward pass saves one
array for each product whose value the derivative needs, and the operands of the derivative's products.
Where the derivative needs only a mask or two, as ReLU's does, it saves those instead.
"""

from collections.abc import Sequence, Set
from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from jax_cutlass.epilogue import operations
from jax_cutlass.ir import views
from jax_cutlass.ir.program import Program, Step, Value, cast, conversion
from jax_cutlass.primitives.product import product_p

_AFFINE = ("add", "add_any", "sub", "mul", "neg")


def separate(joint: Program, tangent_inputs: int, primal_outputs: int) -> tuple[Program, Program] | None:
    """Splits a program from jax.jvp, whose last inputs and outputs are tangents, into two.

    The forward one returns the primal outputs and then what it saves. The linear one takes some of that and
    some of the joint inputs. None means that one step, such as a loop, computes both primals and tangents.
    """
    return _separate(joint.merged(operations.is_elementwise), tangent_inputs, primal_outputs)


def _separate(joint: Program, tangent_inputs: int, primal_outputs: int) -> tuple[Program, Program] | None:
    tangents = joint.downstream(joint.inputs[-tangent_inputs:])
    results, changes = joint.outputs[:primal_outputs], joint.outputs[primal_outputs:]
    if not tangents.isdisjoint(results):
        return None
    products = {step.outputs[0]: step for step in joint.steps if step.primitive is product_p}
    computed = joint.downstream(value for value in products if value not in tangents) - tangents
    operands = [value for step in products.values() for value in step.inputs if value in computed]
    cuts = [value for value in products if value in computed] + operands
    needed = joint.returning(changes, given=cuts)
    read = dict.fromkeys(
        x for step in needed.steps if step.outputs[0] in tangents for x in step.inputs if x in computed
    )
    masks = [value for value in read if value not in operands]
    if 0 < len(masks) <= 2 and all(value.aval.dtype == bool for value in masks):
        operands += masks
        needed = joint.returning(changes, given=operands)
    # A derivative may compare a function's argument with its result, as that of `maximum` does. If the argument
    # is computed again from rounded sums, then so must the result be.
    shared = [x for step in needed.steps if step.primitive is not product_p for x in step.inputs if x in operands]
    shared = [value for value in shared if value not in masks and value not in products]
    if shared and any(value in products for value in needed.inputs):
        return _separate(_with_own_operands(joint, shared), tangent_inputs, primal_outputs)

    saving = Saving(replace(joint, outputs=results), needed, tangents)
    for value in (value for value in needed.inputs if value in computed):
        saving.add(value, None if value in operands else products[value].params["spec"].narrow_dtype)
    forward = Program(joint.inputs, [*joint.steps, *saving.rounding], ()).returning([*results, *saving.saved])
    return forward, saving.restored(replace(needed, inputs=joint.inputs), changes)


def _with_own_operands(program: Program, values: Sequence[Value]) -> Program:
    """Returns the program with its products reading their own copies of the values."""
    copies = {value: Value(value.aval) for value in values}
    steps: list[Step] = []
    for step in program.steps:
        steps.append(
            replace(step, inputs=[copies.get(x, x) for x in step.inputs]) if step.primitive is product_p else step
        )
        steps += [conversion(value, copies[value]) for value in step.outputs if value in copies]
    return replace(program, steps=steps)


class Saving:
    """Collects values of `forward` to save for `reader`, rounding those of products where that does no harm."""

    def __init__(self, forward: Program, reader: Program | None = None, tangents: Set[Value] = frozenset()) -> None:
        self.saved: list[Value] = []
        self.rounding: list[Step] = []
        self._restoring: list[Step] = []
        self._consumers, self._tangents = (reader or forward).consumers(), tangents
        self._returned = set((reader or forward).outputs)
        self._precise = _precise(forward, forward.outputs)
        self._late = forward.downstream(x.outputs[0] for x in forward.steps if x.primitive is product_p) | tangents

    def add(self, value: Value, narrow: np.dtype | None) -> Value:
        """Returns what is saved for the value. `narrow` is the dtype that its product allows it to be rounded to.

        Nothing is rounded to float16: an epilogue can bring sums back from beyond either end of that range.
        """
        if narrow is not None and narrow != np.float16 and value not in self._precise:
            value = self._past_affine_steps(value)
            if value.aval.dtype.itemsize > narrow.itemsize:
                self.saved.append(cast(value, narrow, self.rounding))
                self._restoring.append(conversion(self.saved[-1], value))
                return self.saved[-1]
        self.saved.append(value)
        return value

    def restored(self, program: Program, outputs: Sequence[Value]) -> Program:
        """Returns a program that computes the outputs from the saved values and the given program's inputs."""
        restored = {step.outputs[0] for step in self._restoring}
        steps = self._restoring + [step for step in program.steps if restored.isdisjoint(step.outputs)]
        return Program(program.inputs, steps, ()).returning(outputs, given=self.saved)

    def _past_affine_steps(self, value: Value) -> Value:
        """Moves on past a scale or a bias, so that what gets rounded is the nonlinear function's own argument.

        A scale can bring a product back into range, and a bias can cancel most of it.
        """
        while len(self._consumers[value]) == 1 and value not in self._returned:
            (step,) = self._consumers[value]
            affine = step.name in _AFFINE or views.is_view(step) or (step.name == "div" and step.inputs[0] is value)
            alone = [operand for operand in step.inputs if operand in self._late] == [value]
            result = step.outputs[0]
            if not (affine and alone) or result in self._tangents or result.aval.size != value.aval.size:
                break
            value = result
        return value


def _precise(joint: Program, results: Sequence[Value]) -> set[Value]:
    """Returns the values that must not be rounded when saved.

    Those are the ones that a wide result shows unrounded, and those whose maximum or minimum the derivative must find
    again.
    """
    found = {value for value in results if jnp.issubdtype(value.aval.dtype, jnp.inexact)}
    for step in reversed(joint.steps):
        wide = any(value in found and value.aval.dtype.itemsize > 2 for value in step.outputs)
        if wide or step.name in ("reduce_max", "reduce_min"):
            found.update(step.inputs)
    return {value for value in found if value.aval.dtype.itemsize > 2}
