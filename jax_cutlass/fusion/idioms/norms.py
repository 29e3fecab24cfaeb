"""Moves the sums of a norm into the epilogue of the product before it, where that spares XLA a pass.

A norm sums each row and its squares, and then scales that row. If a derivative needs those statistics too, XLA passes
over the input twice. The kernel that writes the input can take the sums on the way, from its rounded result. So only
the order of summation changes. A variance about the mean would have to wait for the whole row, so the kernel keeps the
state of its moments instead.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import jax.numpy as jnp
from jax import lax

from jax_cutlass.epilogue import operations
from jax_cutlass.fusion.absorbing import is_square
from jax_cutlass.fusion.idioms import states
from jax_cutlass.fusion.idioms.steps import emitted, is_fused, is_typed_whole
from jax_cutlass.fusion.stages import Stage
from jax_cutlass.fusion.surroundings import Surroundings
from jax_cutlass.ir import views
from jax_cutlass.ir.program import Program, Step, Value, enclose, inline
from jax_cutlass.lowering.dispatch import sizes_of
from jax_cutlass.lowering.target import Target
from jax_cutlass.primitives.product import product_p
from jax_cutlass.primitives.region import region_p
from jax_cutlass.primitives.variant import DENSE

# A pass over fewer elements takes no longer than the kernel that adds the partial sums. With fewer terms, the product's
# own time is that of its epilogue.
_MIN_ELEMENTS, _MIN_TERMS = 2**22, 512
_REACH = 64  # A search visits at most so many values, which keeps fusion linear in the program.

_Path = Sequence[Step]  # The steps from a norm's input to one of its sums.


def with_sums_in_regions(program: Program, target: Callable[[], Target]) -> Program:
    """Returns the program with the sums of each norm in the final region that writes the norm's input."""
    candidates = {step: product for step in program.steps if (product := _large_product(step))}
    if not candidates:
        return program
    around, chosen = Surroundings(program), dict[Step, list[_Path]]()
    # This counts the products up to each step.
    stages = dict(zip(program.steps, itertools.accumulate(x.primitive in (region_p, product_p) for x in program.steps)))
    for region, product in candidates.items():
        for index, result in enumerate(region.outputs):
            paths = list(_paths_to_sums(around, result))
            if any(map(_difference, paths)) and not _has_column_sums(around, result):
                continue
            # A mean alone saves nothing, since XLA then sums the variance in the kernel that scales the rows.
            is_norm = any(_squares(step) for path in paths for step in path)
            if is_norm and any(_is_kept(around, stages, x[-1]) for x in paths) and _has_rows(region, product, index):
                chosen.setdefault(region, []).extend(paths)
    # On a mesh, the norm may be sharded otherwise than the product, and its sums could then need more collectives.
    if not chosen or not target().allows_rewrites:
        return program
    return _moved(program, chosen)


def _moved(program: Program, chosen: Mapping[Step, Sequence[_Path]]) -> Program:
    """Returns the program with the sum of each path taken by the region from whose result the path starts."""
    replacements: dict[Step, list[Step]] = {}
    for region, paths in chosen.items():
        inside: list[Step] = []
        for path in paths:
            taken, replacements[path[-1]] = _divided(path)
            inside += taken
        replacements[region] = [_extended(region, list(dict.fromkeys(inside)))]
    return replace(program, steps=[x for step in program.steps for x in replacements.get(step, [step])]).pruned()


def _divided(path: _Path) -> tuple[list[Step], list[Step]]:
    """Returns the steps of a sum that a kernel takes, and those by which XLA finishes it."""
    if not (difference := _difference(path)):
        return list(path), []
    (values, centre), total = difference.inputs, path[-1]
    taken, finishing = list(path[: path.index(difference)]), list[Step]()
    moments = functools.partial(states.state_of_values, operations.MOMENTS, (values.aval.ndim - 1,))
    about = functools.partial(states.sum_about, operations.MOMENTS, values.aval.shape[-1], total.outputs[0].aval.dtype)
    emitted(about, [*emitted(moments, [values], total, taken), centre], total, finishing)
    return taken, [*finishing[:-1], replace(finishing[-1], outputs=total.outputs)]


def _large_product(region: Step) -> Step | None:
    """Returns the product of a region, if that is one large 16-bit product of matrices whose kernel `fuse` chooses."""
    if region.primitive is not region_p or not (is_fused(region) and is_typed_whole(region)):
        return None
    products = [step for step in region.params["program"].steps if step.primitive is product_p]
    if len(products) != 1:
        return None
    spec, (lhs, rhs, *_) = products[0].params["spec"], products[0].inputs
    is_plain = spec.variant == DENSE and spec.loose and spec.implementation != "xla" and not spec.config
    if not (is_plain and lhs.aval.dtype == rhs.aval.dtype and lhs.aval.dtype.name in operations.NARROW_FLOATS):
        return None
    rows, columns, terms, batch = spec.extents(sizes_of(products[0]))
    return products[0] if batch == 1 and rows * columns >= _MIN_ELEMENTS and terms >= _MIN_TERMS else None


def _has_rows(region: Step, product: Step, index: int) -> bool:
    """Returns whether the last axis of this result of the region is one whole side of the product."""
    program: Program = region.params["program"]
    dependent, spec = program.downstream(product.outputs), product.params["spec"]
    epilogue = Stage([product], [x for x in program.steps if not dependent.isdisjoint(x.inputs)]).epilogue()
    axes = epilogue.axes.get(program.outputs[index], ())
    if not axes or epilogue.pair is not None or epilogue.refused:
        return False
    own = spec.lhs if axes[-1] in spec.lhs else spec.rhs
    return [x for x in views.labels_of(axes) if x in own] == [axes[-1]]


def _paths_to_sums(around: Surroundings, value: Value, path: _Path = ()) -> Iterator[_Path]:
    """Yields the steps from the value to each float32 sum over its last axis.

    Its terms are the elements, their squares, or the squares of their distances from a centre of the row. None of the
    steps rounds to 16 bits, which XLA may or may not do in its own copy of such a value.
    """
    is_centred, is_squared = _difference(path) is not None, any(map(_squares, path))
    for step in (step for step in around.consumers[value] if _is_wide(around, step)):
        if step.name == "reduce_sum" and tuple(step.params["axes"]) == (value.aval.ndim - 1,):
            if is_squared or not is_centred:
                yield (*path, step)
        elif not is_squared and (
            _squares(step) or (operations.widens(step) and not path) or (_centres(step, value) and not is_centred)
        ):
            yield from _paths_to_sums(around, step.outputs[0], (*path, step))


def _difference(path: _Path) -> Step | None:
    """Returns the step of the path that subtracts a centre, if there is one."""
    return next((step for step in path if step.name == "sub"), None)


def _centres(step: Step, value: Value) -> bool:
    """Returns whether the step subtracts one number from each row of the value."""
    row = (*value.aval.shape[:-1], 1)
    return step.name == "sub" and step.inputs[0] is value and step.inputs[1].aval.shape == row and is_typed_whole(step)


def _squares(step: Step) -> bool:
    """Returns whether the step squares its first input. Keras does that by a power whose exponent is a float."""
    if step.name == "pow":
        return step.inputs[1].aval.ndim == 0 and bool(step.inputs[1].constant == 2)
    return is_square(step) and not (step.name == "mul" and operations.refusal(step))


def _is_kept(around: Surroundings, stages: Mapping[Step, int], reduction: Step) -> bool:
    """Returns whether the sums are needed after the next product, as they are by a derivative.

    Otherwise XLA has a single kernel for many a whole norm. The search follows what XLA derives from the sums, up to
    the full-size arrays that it must write, such as the norm's result.
    """
    size, stage = reduction.inputs[0].aval.size, stages[reduction]
    found = _reached(
        around,
        reduction.outputs[0],
        lambda step: (step in around.elementwise or views.is_reshape(step)) and is_typed_whole(step),
        lambda value: value.aval.size >= size and around.must_be_written(value, ()),
    )
    return any(value in around.returned or any(stages[x] > stage for x in around.consumers[value]) for value in found)


def _has_column_sums(around: Surroundings, value: Value) -> bool:
    """Returns whether float32 work on the value's elements is summed over rows, as for the gradient of a norm's weight.

    Without such sums XLA often has one kernel for a norm with a variance about the mean, and one for its derivative.
    It loses the second if it does not compute the statistics itself.
    """
    shape = value.aval.shape
    found = _reached(around, value, lambda step: _is_wide(around, step) and step.outputs[0].aval.shape == shape)
    sums = (x for each in found for x in around.consumers[each] if x.name == "reduce_sum" and _is_wide(around, x))
    return any(len(shape) - 1 not in step.params["axes"] for step in sums)


def _is_wide(around: Surroundings, step: Step) -> bool:
    """Returns whether the step is float32 work that an epilogue could hold."""
    return step in around.fusible and step.outputs[0].aval.dtype == jnp.float32


def _reached(
    around: Surroundings, start: Value, passes: Callable[[Step], bool], ends: Callable[[Value], bool] = lambda _: False
) -> Iterator[Value]:
    """Yields the value and the nearest ones that follow from it by steps that pass, but none at which a path ends."""
    found = [start]
    for value in itertools.filterfalse(ends, found):
        yield value
        results = (x for step in filter(passes, around.consumers[value]) for x in step.outputs)
        found += [x for x in results if x not in found][: _REACH - len(found)]


def _extended(region: Step, steps: Sequence[Step]) -> Step:
    """Returns the region with a copy of these steps, which read only its results. Their sums are further results."""
    sums = [step.outputs[0] for step in steps if step.name in ("reduce_sum", operations.MOMENTS)]
    plain = [Step(lax.square_p, {}, x.inputs[:1], x.outputs, x.origin) if _squares(x) else x for x in steps]
    added, body = enclose(plain, sums), list[Step]()
    written = dict(zip(region.outputs, inline(region.params["program"], region.inputs, body)))
    results = [*written.values(), *inline(added, [written[x] for x in added.inputs], body)]
    params = {**region.params, "program": Program(region.inputs, body, results)}
    return replace(region, params=params, outputs=[*region.outputs, *sums])
