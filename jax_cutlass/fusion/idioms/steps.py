"""Holds what the rewrites share: which steps could follow a product in its kernel, and how to add steps."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax

from jax_cutlass.fusion import scope, stages
from jax_cutlass.ir import views
from jax_cutlass.ir.program import DERIVATIVE_CALLS, Order, Program, Step, Value, emit
from jax_cutlass.lowering.dispatch import may_have_kernel
from jax_cutlass.lowering.target import Target
from jax_cutlass.primitives.product import product_p

CONSTRAINT = "sharding_constraint"
RESHAPES = ("reshape", "squeeze")


def is_fused(step: Step) -> bool:
    return scope.choice_of(step.origin) is not None


def is_product(step: Step) -> bool:
    """Returns whether the step is a product of a fused function that may get a kernel."""
    return step.primitive is product_p and is_fused(step) and may_have_kernel(step)


def is_typed_whole(step: Step) -> bool:
    """Returns whether all the step's arrays have static shapes, and types that no Explicit mesh axis divides."""
    avals = [value.aval for value in (*step.inputs, *step.outputs)]
    return all(
        isinstance(aval, jax.core.ShapedArray)
        and all(isinstance(extent, int) for extent in aval.shape)
        and not any((*aval.sharding.spec, aval.sharding.spec.unreduced, aval.sharding.spec.reduced))
        for aval in avals
    )


def passes_elements(step: Step) -> bool:
    """Returns whether the step belongs to a fused function, and is elementwise, a reshape or a sharding constraint."""
    return is_fused(step) and (views.is_reshape(step) or step.name == CONSTRAINT or stages.is_elementwise(step))


def is_local(step: Step) -> bool:
    """Returns whether the step belongs to a fused function, and its arrays have static shapes, elements and no mesh."""
    avals = [value.aval for value in (*step.inputs, *step.outputs)]
    return is_fused(step) and is_typed_whole(step) and all(x.size and x.sharding.mesh.empty for x in avals)


def target_of(step: Step, target: Target) -> Target | None:
    """Returns the target of the one device that runs all of a step of a fused function, or None if none does.

    That is so in a program for one device, and inside a `shard_map` over all the axes of its mesh.
    """
    if not (is_fused(step) and is_typed_whole(step)):
        return None
    meshes = [mesh for value in (*step.inputs, *step.outputs) if not (mesh := value.aval.sharding.mesh).empty]
    is_manual = bool(meshes) and all(mesh.are_all_axes_manual for mesh in meshes)
    return replace(target, shards=1) if is_manual or not target.partitioned else None


def keeps_order(step: Step) -> bool:
    """Returns whether the step is fused, and is a reshape or computes each element from those in the same place."""
    moves = views.is_view(step) and step.name != "squeeze"
    return is_fused(step) and (views.is_reshape(step) or (stages.is_elementwise(step) and not moves))


def is_resizable(step: Step) -> bool:
    """Returns whether the step keeps the order of its elements, and has no body whose shapes are fixed."""
    return step.name not in DERIVATIVE_CALLS and keeps_order(step)


def axis_of_input(step: Step, index: int, axis: int) -> int | None:
    """Returns the axis of an input that runs along this axis of a product's or an elementwise step's result, if any."""
    if step.primitive is product_p:
        spec = step.params["spec"]
        labels = (spec.lhs, spec.rhs)[index] if index < 2 else ()
        return labels.index(spec.out[axis]) if spec.out[axis] in labels else None
    shape = step.inputs[index].aval.shape
    return axis if shape and shape[axis] == step.outputs[0].aval.shape[axis] else None


def lineage(program: Program) -> dict[Value, Step]:
    """Maps each value that is computed element by element from products to the latest of those."""
    found: dict[Value, Step] = {}
    numbers: dict[Step, int] = {}
    for step in program.steps:
        if is_product(step):
            found[step.outputs[0]], numbers[step] = step, len(numbers)
        elif (products := [found[x] for x in step.inputs if x in found]) and passes_elements(step):
            found.update(dict.fromkeys(step.outputs, max(products, key=numbers.__getitem__)))
    return found


def epilogue_values(program: Program) -> set[Value]:
    """Returns the values that follow element by element from the latest product that they wait for."""
    order, found = Order(), set[Value]()
    for index, step in enumerate(program.steps):
        if is_product(step):
            order.latest[step.outputs[0]] = index
            found.update(step.outputs)
        elif (latest := order.place(step)) >= 0:
            held = (value for value in step.inputs if order.latest.get(value) == latest)
            found.update(step.outputs if found.issuperset(held) and passes_elements(step) else ())
    return found


def emitted(function: Callable[..., Any], inputs: Sequence[Value], like: Step, steps: list[Step]) -> list[Value]:
    """Appends the steps of a function, with the scope and the source line of `like`. Returns its results."""
    own: list[Step] = []
    results = emit(lambda *arrays: jax.tree.leaves(function(*arrays)), inputs, like, own)
    steps += [replace(step, origin=like.origin) for step in own]
    return results
