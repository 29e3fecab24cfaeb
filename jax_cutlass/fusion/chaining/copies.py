"""Finds whether XLA would copy large arrays around the chains of an unrolled loop, where the loop needs no copy."""

from collections import defaultdict
from collections.abc import Collection, Hashable

from jax_cutlass.chains.primitive import chain_p
from jax_cutlass.chains.steps import keeps_order
from jax_cutlass.fusion.buffers import WRITES
from jax_cutlass.ir.program import Program, Step, Value

_LARGE = 2**18
_PARTS = ("slice", "dynamic_slice")


def needs_copies(program: Program, stacks: Collection[Value]) -> bool:
    """Returns whether some steps of a loop, whose layers come from these stacks, had better stay in it."""
    return _keeps_putting_back(program) or _converts_layers(program, stacks) or _overwrites_too_soon(program)


def _is_large(value: Value) -> bool:
    return not isinstance(size := getattr(value.aval, "size", 0), int) or size >= _LARGE


def _is_view(step: Step) -> bool:
    """Returns whether XLA may leave the step to each of its readers, which then read its input."""
    return step.name in (*_PARTS, "transpose") or (any(map(_is_large, step.inputs)) and keeps_order(step))


def _keeps_putting_back(program: Program) -> bool:
    """Returns whether XLA copies one large layer after another into an array. The first layer's update may be XLA's."""
    puts = [step for step in program.steps if step.name in WRITES and any(map(_is_large, step.inputs[1:]))]
    return not {step.outputs[0] for step in puts}.isdisjoint(step.inputs[0] for step in puts)


def _converts_layers(program: Program, stacks: Collection[Value]) -> bool:
    """Returns whether a large array follows from the layers alone. XLA would compute those of all layers at once."""
    layers = set(stacks)
    for step in program.steps:
        read = [value for value in step.inputs if value.constant is None]
        if read and layers.issuperset(read):
            if not _is_view(step) and any(map(_is_large, step.outputs)):
                return True
            layers.update(step.outputs)
    return False


def _overwrites_too_soon(program: Program) -> bool:
    """Returns whether a large array has a reader that its update does not wait for. XLA would then copy it."""
    versions, waits, parts = dict[Value, Hashable](), dict[Value, int](), set[Value]()
    readers, writers = defaultdict[Hashable, int](int), list[tuple[Hashable, int]]()  # These have a bit for each step.
    for index, step in enumerate(program.steps):
        before = 1 << index
        for value in step.inputs:
            before |= waits.get(value, 0)
        waits.update(dict.fromkeys(step.outputs, before))
        if _is_view(step):
            versions[step.outputs[0]] = versions.get(step.inputs[0], step.inputs[0])
            if step.name in _PARTS or step.inputs[0] in parts:
                parts.update(step.outputs)  # XLA updates a copy of one of these.
            continue
        for value in step.inputs:
            readers[versions.get(value, value)] |= 1 << index
        written = step.inputs[:1] if step.name in WRITES and step.inputs[0] not in parts else []
        if step.primitive is chain_p:
            chain = step.params["chain"]
            written = [value for value, own in zip(step.inputs, chain.program.inputs) if own in chain.updated]
            versions.update(zip(step.outputs, ((step, chain.places[own].array) for own in chain.program.outputs)))
        writers += ((versions.get(value, value), before) for value in written if _is_large(value))
    return any(readers[version] & ~before for version, before in writers)
