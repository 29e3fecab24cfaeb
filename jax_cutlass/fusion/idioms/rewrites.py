"""Applies the rewrites in order, around the forming of a program's final regions."""

from collections.abc import Callable

from jax_cutlass.fusion import scope
from jax_cutlass.fusion.dots import with_products
from jax_cutlass.fusion.idioms import constraints, pooling
from jax_cutlass.fusion.idioms.broadcasts import with_casts_before_broadcasts
from jax_cutlass.fusion.idioms.concatenations import with_joined_operands
from jax_cutlass.fusion.idioms.dequantizing import with_dequantizations
from jax_cutlass.fusion.idioms.halves import with_gate_halves
from jax_cutlass.fusion.idioms.joined_masks import with_masks_joined_before_broadcasts
from jax_cutlass.fusion.idioms.loops import with_products_before_loops
from jax_cutlass.fusion.idioms.masks import with_masks_of_results
from jax_cutlass.fusion.idioms.max_pools import with_indexed_pools
from jax_cutlass.fusion.idioms.norms import with_sums_in_regions
from jax_cutlass.fusion.idioms.padded_images import without_padding
from jax_cutlass.fusion.idioms.permutations import with_gathers
from jax_cutlass.fusion.idioms.reductions import (
    with_indices_in_regions,
    with_plain_reductions,
    with_plain_reductions_in_regions,
)
from jax_cutlass.fusion.idioms.reshapes import with_original_shapes, without_reshapes
from jax_cutlass.fusion.idioms.scaled_matmuls import as_dots
from jax_cutlass.fusion.idioms.scalings import as_multiplications
from jax_cutlass.fusion.idioms.short_filters import with_joint_gradients
from jax_cutlass.fusion.idioms.slices import with_sliced_operands
from jax_cutlass.fusion.idioms.states import with_states_if_unwritten
from jax_cutlass.fusion.pixel_sums.merging import without_idle_sums
from jax_cutlass.fusion.pixel_sums.rewrite import with_pixel_sums
from jax_cutlass.fusion.regions import with_regions
from jax_cutlass.fusion.segments.trials import Trials
from jax_cutlass.ir.program import Program
from jax_cutlass.lowering.target import Target


def with_final_regions(program: Program, target: Callable[[], Target]) -> Program:
    """Returns the program with regions that see through its idioms. It can no longer be differentiated."""
    program, dropped = constraints.without_idle_ones(as_dots(program))
    program = with_products(with_gathers(program, target), lambda step: scope.choice_of(step.origin))
    program = without_idle_sums(as_multiplications(constraints.without_auto_axes(program)))
    program = with_joint_gradients(without_padding(program), target)
    program = with_casts_before_broadcasts(with_masks_of_results(with_dequantizations(program)))
    program = with_masks_joined_before_broadcasts(program)
    program = with_joined_operands(with_sliced_operands(with_gate_halves(program), target), target)
    program = with_states_if_unwritten(with_products_before_loops(program, target))
    program, originals = without_reshapes(with_plain_reductions(with_plain_reductions_in_regions(program)))
    program, lifted = constraints.lifted(program)
    program = pooling.constrained(with_regions(program, Trials(target)), pooling.pooled_operands(program))
    program = constraints.restored(program, lifted)
    program = with_indices_in_regions(with_original_shapes(program, originals))
    program = with_pixel_sums(with_sums_in_regions(program, target), target)
    return constraints.anchored(with_indexed_pools(program, target), dropped)
