"""Moves a ragged product into the region that adds it to another, so that one kernel sums both."""

from collections.abc import Callable
from dataclasses import replace

from jax_cutlass.fusion.alternatives import inlined, with_steps
from jax_cutlass.fusion.idioms.steps import target_of
from jax_cutlass.ir.program import Program, Step
from jax_cutlass.lowering.target import Target
from jax_cutlass.primitives.product import product_p
from jax_cutlass.primitives.region import region_p
from jax_cutlass.variants.ragged.variant import Ragged
from jax_cutlass.variants.summed.ragged import with_summed_products


def with_ragged_sums(program: Program, target: Callable[[], Target]) -> Program:
    """Returns the program without the regions of one bare ragged product that a later region's kernel can sum."""
    bare = [step for step in program.steps if _is_bare(step)]
    if not bare:
        return program
    consumers, readers, replacements = program.consumers(), program.readers(), dict[Step, Step]()
    for earlier in bare:
        (result,), own = earlier.outputs, target_of(earlier, target())
        later = next((x for x in consumers[result] if x.primitive is region_p and x not in replacements), None)
        if own and later and readers[result] == 1 and later.origin and earlier.origin:
            both = with_steps(later, inlined(earlier).steps)
            steps = both.params["program"].steps
            is_summed = len(with_summed_products(both.params["program"], own).steps) < len(steps)
            if is_summed and later.origin.ctx == earlier.origin.ctx:
                replacements[later] = both
    return replace(program, steps=[replacements.get(step, step) for step in program.steps]).pruned()


def _is_bare(region: Step) -> bool:
    if region.primitive is not region_p or len(steps := region.params["program"].steps) != 1:
        return False
    is_ragged = steps[0].primitive is product_p and isinstance(steps[0].params["spec"].variant, Ragged)
    return is_ragged and len(region.outputs) == 1
