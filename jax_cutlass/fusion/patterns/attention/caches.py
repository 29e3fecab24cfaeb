"""Finds the attentions that are steps of decoding: a few queries read a cache that the program has just written."""

from collections.abc import Mapping

from jax.sharding import AbstractMesh

from jax_cutlass.attention.decoding import configs, cost
from jax_cutlass.attention.decoding.tiles import Tiles, is_decoding
from jax_cutlass.attention.spec import Arrays
from jax_cutlass.fusion.axis_factors import flat
from jax_cutlass.fusion.buffers import WRITES
from jax_cutlass.fusion.patterns.attention import factors
from jax_cutlass.fusion.patterns.attention.match import Match
from jax_cutlass.ir.program import Step, Value
from jax_cutlass.plan.arch import HOPPER, Gpu


def is_step_of_decoding(
    match: Match, arrays: Arrays, makers: Mapping[Value, Step], mesh: AbstractMesh, gpu: Gpu
) -> bool:
    """Returns whether the decoding kernel would read the keys and the values where they lie, on one device.

    XLA fuses any other work on them into its products, where a kernel would need them written out first. It can also
    divide a cache along its length.
    """
    if any(size > 1 and name not in mesh.manual_axes for name, size in mesh.shape.items()):
        return False
    if gpu.capability != HOPPER and match.spec.implementation == "cutlass":  # A gradient would have no kernel.
        return False
    spec = match.spec
    lie_right = all(
        array.factors == flat(match.labelling.axes(labels, width)) and _is_written(array.value, makers)
        for array, labels, width in ((match.key, spec.key, match.depth), (match.value, spec.value, match.width))
    )
    return lie_right and is_decoding(spec, arrays, gpu)


def why_slower(match: Match, arrays: Arrays, gpu: Gpu) -> str | None:
    """Judges the pass as a part of a chain. Lowering leaves it to XLA after all if it is in none, and gains nothing."""
    tiles = Tiles.of(match.spec, arrays)
    return cost.why_slower(tiles, configs.offered(tiles, gpu)[0].splits, gpu, in_chain=gpu.capability == HOPPER)


def _is_written(value: Value, makers: Mapping[Value, Step]) -> bool:
    """Returns whether the value is an array that was updated in place, in any shape."""
    while (step := makers.get(value)) and factors.keeps_order(step):
        value = step.inputs[0]
    return step is not None and step.name in WRITES
