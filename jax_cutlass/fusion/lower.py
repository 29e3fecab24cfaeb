"""Lowers products, regions and attention to kernels, with what is known of the whole program around them.

Importing this module registers every rule of fusion, also those of `eager`, `interpreters` and `remat`.
"""

import contextlib
import contextvars
import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from jax.extend import core
from jax.interpreters import mlir
from jax.sharding import Sharding

from jax_cutlass.attention import dispatch as attention
from jax_cutlass.attention.primitives import ATTENTION
from jax_cutlass.backends import kernels
from jax_cutlass.chains import primitive as chains
from jax_cutlass.fusion import eager, moving_slices, remat, scope, stored_results, updated_results  # noqa: F401
from jax_cutlass.fusion.decisions import OPERATIONS, PRIMITIVES, Site, decisions, plan
from jax_cutlass.fusion.regroup import regrouped
from jax_cutlass.fusion.stacks.rewrite import with_layers_in_place
from jax_cutlass.ir import scopes
from jax_cutlass.ir.program import Program, Step, equations
from jax_cutlass.lowering.cpu import reference_on_cpu
from jax_cutlass.lowering.dispatch import Unsupported
from jax_cutlass.lowering.meshes import separable
from jax_cutlass.lowering.meshes.sharding import kernel_p
from jax_cutlass.lowering.target import Destination, Target, distinct_gpus, find_target, named_places
from jax_cutlass.plan.arch import Gpu
from jax_cutlass.primitives.product import product_p
from jax_cutlass.primitives.references import reference
from jax_cutlass.primitives.separable import separable_p
from jax_cutlass.runtime import compiler, jax_internals
from jax_cutlass.variants.grouped import call as grouped_call
from jax_cutlass.variants.grouped.primitive import grouped_p


class _WholeProgram:
    """A program that is being lowered. Each thing about it is worked out once, when a rule first asks for it."""

    def __init__(self, jaxpr: core.Jaxpr, destination: Destination) -> None:
        self.jaxpr, self.destination, self._is_compiled = jaxpr, destination, False
        self.plan = functools.cache(plan)
        self.steady = functools.cache(functools.partial(moving_slices.steady_sites, jaxpr))
        self.untouched = functools.cache(functools.partial(updated_results.untouched_sites, jaxpr))
        self.stored = functools.cache(functools.partial(stored_results.stored_results, jaxpr))

    def compile(self, target: Target) -> None:
        """Compiles all the program's kernels side by side, the first time that it is called."""
        if self._is_compiled:
            return
        self._is_compiled, sources = True, set()
        with contextlib.suppress(Unsupported, ValueError):  # The faulty equation raises it again, with a traceback.
            found = list(decisions(self.jaxpr, target, self.plan))
            passes = (each.products[0] for each in found if each.equation.primitive in ATTENTION and not each.fallback)
            for planned in {step.params["planned"] for step in passes} - {None}:
                sources.update(planned.sources())
            for chain in {each.equation for each in found if each.equation.primitive is chains.chain_p}:
                sources.add(self.plan(Site.at(chain), target)[0].steps[0].params["call"].source)
            for call in {each.call for each in found}:
                if call and call.params["mesh"] is None:
                    sources.add(kernels.emit(call.params["call"].kernel))
        compiler.build_all(sources)


_CURRENT = contextvars.ContextVar[_WholeProgram | None]("program", default=None)
# JAX caches a lowering by its jaxpr and not by its devices, so each kind and count of GPUs has its own regrouped jaxpr.
_REGROUPED: weakref.WeakKeyDictionary[Any, dict[tuple[frozenset[Gpu], int], Any]] = weakref.WeakKeyDictionary()


def _lower_program(lower: Callable[[Any], Any], closed: Any, arguments: Sequence[Any]) -> Any:
    """Lowers a whole program with its final regions. One that does not use the library is passed on as it is."""
    if not any(each.primitive in OPERATIONS or scope.choice_of(each) for each in equations([closed.jaxpr])):
        return lower(closed)
    places = [*arguments, *named_places(closed.jaxpr)]
    destination = Destination.of(places).or_default()
    # A sharding over an abstract mesh has a count of devices, although it names none.
    count = max(1, len(destination.devices), *(x.num_devices for x in places if isinstance(x, Sharding)))
    known, gpus = _REGROUPED.setdefault(closed, {}), (distinct_gpus(destination.devices), count)
    if gpus not in known:
        target = functools.cache(lambda: replace(find_target(destination), shards=count))
        known[gpus] = with_layers_in_place(regrouped(closed, target), target)
    token = _CURRENT.set(_WholeProgram(known[gpus].jaxpr, destination))
    try:
        return lower(known[gpus])
    finally:
        _CURRENT.reset(token)


def _target(context: mlir.LoweringRuleContext, cuda: bool, whole: _WholeProgram | None) -> Target:
    """Returns the target of a lowering. Without the whole program, its kernels must suit every device there is."""
    module = context.module_context
    axes: Any = module.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        mesh, devices = axes.mesh.abstract_mesh, axes.mesh.size
        partitioned = any(size > 1 for name, size in mesh.shape.items() if name not in axes.manual_axes)
    else:
        mesh, devices = getattr(axes, "abstract_mesh", None), getattr(axes, "num_devices", 1)
        partitioned = devices > 1
    if cuda:
        everywhere = Destination(tuple(module.backend.devices()) if module.backend else ())
        target = find_target(whole.destination if whole else everywhere)
    else:
        platforms = [name for name in context.platforms or module.platforms if name != "cuda"]
        target = Target(None, f"the platform is {' or '.join(platforms)}, not cuda")
    exporting = module.lowering_parameters.for_export
    return replace(target, shards=devices if partitioned else 1, mesh=mesh, exporting=exporting)


def _with_specs(fused: Program, **changes: bool) -> Program:
    """Returns a partitioned program with these changes to the spec of each kernel's call."""

    def changed(step: Step) -> Step:
        if step.primitive not in (kernel_p, grouped_p):
            return step
        call = step.params["call"]
        return replace(step, params={**step.params, "call": replace(call, spec=replace(call.spec, **changes))})

    return replace(fused, steps=list(map(changed, fused.steps)))


def _lower(
    primitive: core.Primitive, cuda: bool, context: mlir.LoweringRuleContext, *operands: Any, **params: Any
) -> Any:
    """Lowers a product or a region to kernels where it can, and to plain JAX operations elsewhere."""
    whole, site = _CURRENT.get(), Site.of(primitive, context.avals_in, context.avals_out or (), params)
    target = _target(context, cuda, whole)
    fused, _ = (whole.plan if whole else plan)(site, target)
    if target.gpu:
        if whole:
            whole.compile(target)
        # Any program may call an exported function, pass it any slices and update its results.
        if not whole or target.exporting or site not in whole.steady(target.shards):
            fused = _with_specs(fused, steady=False)
        if not whole or target.exporting or site not in whole.untouched():
            fused = _with_specs(fused, untouched=False)
        elif stored := whole.stored().get(site):
            fused = stored_results.with_barriers(fused, stored)
    is_cpu = not cuda and "cpu" in (context.platforms or context.module_context.platforms)
    overrides = {product_p: reference_on_cpu if is_cpu else reference, grouped_p: grouped_call.run}
    with scopes.as_traced([*site.inputs, *fused.avals()]):
        return mlir.lower_fun(lambda *args: fused.run(args, overrides))(context, *operands)


def _lower_attention(
    primitive: core.Primitive, cuda: bool, context: mlir.LoweringRuleContext, *operands: Any, **params: Any
) -> Any:
    """Lowers a pass of attention to kernels, to cuDNN or to plain JAX operations."""
    whole, site = _CURRENT.get(), Site.of(primitive, context.avals_in, context.avals_out or (), params)
    target = _target(context, cuda, whole)
    (step,) = (whole.plan if whole else plan)(site, target)[0].steps
    planned = step.params["planned"]
    if whole and target.gpu:
        whole.compile(target)
    if whole and planned and not target.exporting:
        planned = replace(planned, is_steady=site in whole.steady(target.shards))
    # Nothing is left to differentiate, so it no longer matters which values vary between devices.
    inputs, outputs = (list(map(jax_internals.unvarying, avals)) for avals in (site.inputs, site.outputs))
    context, route = context.replace(avals_in=inputs, avals_out=outputs), step.params["route"]
    if route and route.by_cudnn and route.mesh is None:
        context = jax_internals.with_one_device(context)
    with scopes.as_traced(site.inputs):
        run = functools.partial(attention.run, work=params["work"], route=route, planned=planned)
        return mlir.lower_fun(run)(context, *operands)


def _lower_chain(cuda: bool, context: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
    """Lowers a chain to its call, or on another platform to its steps."""
    whole, site = _CURRENT.get(), Site.of(chains.chain_p, context.avals_in, context.avals_out or (), params)
    assert whole  # Only the lowering of a whole program forms chains.
    target = _target(context, cuda, whole)
    (step,) = whole.plan(site, target)[0].steps
    if target.gpu:
        whole.compile(target)
    is_steady = not target.exporting and site in whole.steady(target.shards)
    with scopes.as_traced(params["chain"].program.avals()):
        return mlir.lower_fun(functools.partial(chains.run, **step.params, is_steady=is_steady))(context, *operands)


def _lower_separable(cuda: bool, context: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
    return separable.lower(_target(context, cuda, _CURRENT.get()), context, *operands, **params)


jax_internals.intercept_lowering(_lower_program)
for _primitive in PRIMITIVES:
    mlir.register_lowering(_primitive, functools.partial(_lower, _primitive, False))
    mlir.register_lowering(_primitive, functools.partial(_lower, _primitive, True), platform="cuda")
for _primitive in ATTENTION:
    mlir.register_lowering(_primitive, functools.partial(_lower_attention, _primitive, False))
    mlir.register_lowering(_primitive, functools.partial(_lower_attention, _primitive, True), platform="cuda")
mlir.register_lowering(chains.chain_p, functools.partial(_lower_chain, False))
mlir.register_lowering(chains.chain_p, functools.partial(_lower_chain, True), platform="cuda")
mlir.register_lowering(separable_p, functools.partial(_lower_separable, False))
mlir.register_lowering(separable_p, functools.partial(_lower_separable, True), platform="cuda")
