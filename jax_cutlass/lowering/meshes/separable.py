"""Runs a separable function under Auto mesh axes, on the blocks that XLA's partitioner leaves on each device."""

import functools
import hashlib
import math
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jax_cutlass.ir import scopes
from jax_cutlass.ir.program import REGION, equations
from jax_cutlass.lowering.meshes.partitioner import custom_call, package_digest, rule_along_labels
from jax_cutlass.lowering.meshes.shards import axes_of, first_free
from jax_cutlass.lowering.target import Target
from jax_cutlass.plan import tuning_file
from jax_cutlass.primitives.separable import Separable, whole
from jax_cutlass.runtime import environment, jax_internals, toolchain

TARGET = "jax_cutlass_partitioned_function"


@dataclass(eq=False)
class _Call:
    """What the partitioner's callback needs in order to lower one function on its shards."""

    work: Separable
    mesh: AbstractMesh
    inputs: Sequence[Any]
    platforms: Sequence[str]
    backend: Any

    def divided(self, given: Iterable[PartitionSpec]) -> tuple[bytes, list[PartitionSpec]]:
        """Returns the module that one device runs, and the specs of the inputs and the results.

        Each label gets the first mesh axes that it has among those `given`, if they are free and divide it evenly.
        """
        work, mesh, labels = self.work, self.mesh, (*self.work.inputs, *self.work.results)
        extents: dict[Any, int] = {x: size for own, y in zip(labels, self.inputs) for x, size in zip(own, y.shape)}

        def divides(label: int, names: Iterable[Any]) -> bool:
            return label in extents and extents[label] % math.prod(mesh.shape[name] for name in names) == 0

        wishes = (
            {label: tuple(name for name in names if mesh.shape[name] > 1) for label, names in wish.items()}
            for wish in map(axes_of, labels, given)
        )
        chosen: Mapping[Any, tuple[Any, ...]] = first_free(wishes, divides)
        specs = [PartitionSpec(*map(chosen.get, own)) for own in labels]
        shapes = (NamedSharding(mesh, spec).shard_shape(x.shape) for spec, x in zip(specs, self.inputs))
        shards = [jax.core.ShapedArray(shape, x.dtype) for shape, x in zip(shapes, self.inputs)]

        def run(*arrays: jax.Array) -> list[jax.Array]:
            lacking = (tuple(x for label in chosen if label not in own for x in chosen[label]) for own in work.results)
            results = whole(*arrays, work=work, jaxpr=work.traced(shards))
            return [lax.psum(result, names) if names else result for result, names in zip(results, lacking)]

        with scopes.as_traced(shards):
            return jax_internals.lower_on_shards(run, shards, mesh, self.platforms, self.backend), specs


# Each lowered program keeps its own entries alive.
_CALLS: weakref.WeakValueDictionary[bytes, _Call] = weakref.WeakValueDictionary()


def lower(
    target: Target, context: mlir.LoweringRuleContext, *operands: Any, work: Separable, jaxpr: core.ClosedJaxpr
) -> Any:
    """Lowers to a call that the partitioner hands back, or where there can be none, to the work on whole arrays."""
    avals: Sequence[Any] = context.avals_in
    module, meshes = context.module_context, (each.sharding.mesh for each in avals)
    mesh = next((each for each in meshes if not each.empty), target.mesh or AbstractMesh((), ()))
    platforms = context.platforms or module.platforms
    is_divided = target.partitioned and mesh.are_all_axes_auto and {*platforms} <= {"cuda", "cpu"}
    if not is_divided or target.exporting or jax_internals.why_no_partitioner():
        return mlir.lower_fun(functools.partial(whole, work=work, jaxpr=jaxpr))(context, *operands)
    call = _Call(work, mesh, avals, platforms, module.backend)
    tuned = [list(tuning_file.read(path).values()) for path in tuning_file.in_use()]
    settings = environment.batch_invariant(), environment.disabled(), target.gpu and toolchain.expected_nvrtc()
    digest = hashlib.sha256(f"{package_digest()} {work} {mesh} {platforms} {target.gpu} {tuned} {settings}".encode())
    for part in _meaning(jaxpr):
        digest.update(part)
    module.add_keepalive(_CALLS.setdefault(digest.hexdigest().encode(), call))
    rule = rule_along_labels(zip(work.inputs, jaxpr.in_avals), zip(work.results, jaxpr.out_avals))
    return custom_call(context, TARGET, operands, digest.hexdigest(), rule)


def _meaning(jaxpr: core.ClosedJaxpr) -> Iterator[bytes]:
    """Yields all that tells a program from another. Its text leaves out constants and the steps of regions."""
    yield str(jaxpr).encode()
    constants = list(jaxpr.consts)
    for equation in equations([jaxpr.jaxpr]):
        constants += [x.val for x in equation.invars if isinstance(x, core.Literal)]
        constants += [x for each in equation.params.values() for x in getattr(each, "consts", ())]
        if equation.primitive.name == REGION:
            with scopes.as_traced(equation.params["program"].avals()):
                inner = jax.make_jaxpr(equation.params["program"])(*(x.aval for x in equation.invars))
            yield from _meaning(inner)
    for each in constants:
        is_key = isinstance(each, jax.Array) and jax.dtypes.issubdtype(each.dtype, jax.dtypes.prng_key)
        yield np.asarray(jax.random.key_data(each) if is_key else each).tobytes()


def lower_shards(program: Any) -> None:
    """Lowers each function in a lowered program on its shards, as Shardy would divide them."""
    for key, operands, results in dict.fromkeys(jax_internals.propagated_shardings(program, TARGET)):
        _CALLS[key].divided([*operands, *results])


def _partition(shapes: Any, shardings: Any, result_shape: Any, result_sharding: Any, key: bytes) -> Any:
    """Answers XLA's partitioner with the module for one shard, and the shardings of its operands and its result."""
    call, is_tuple, count = _CALLS[key], result_shape.is_tuple(), len(shardings)
    given = [*shardings, *(result_sharding.tuple_elements() if is_tuple else [result_sharding])]
    module, specs = call.divided(jax_internals.spec_of(each, call.mesh) for each in given)
    placed = [jax_internals.hlo_sharding(call.mesh, spec) for spec in specs]
    result = type(result_sharding).tuple_sharding(result_shape, placed[count:]) if is_tuple else placed[count]
    return module, placed[:count], result


jax_internals.register_partitioner(TARGET, _partition)
