"""Defines the task through which the tuner times and checks one product with its epilogue."""

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from jax_cutlass.backends import kernels, shortlist
from jax_cutlass.backends.collective import catalog
from jax_cutlass.epilogue.graph import Output
from jax_cutlass.epilogue.operations import NARROW_FLOATS
from jax_cutlass.epilogue.simplify import widened
from jax_cutlass.lowering.kernel_call import Call
from jax_cutlass.plan.config import Config
from jax_cutlass.plan.maths import FLOAT8
from jax_cutlass.plan.quantization import ScaleFactors
from jax_cutlass.runtime.compiler import Source
from jax_cutlass.tuning import inputs
from jax_cutlass.tuning.checking import gap

_SPREAD = 32  # A probe's sums spread over about this many units, so that even 16 bits show one wrong term.
_OWN_CONFIGS, _RIVALS = 20, 3  # So many of a variant's own family are timed, and so many of the slower kind.


class Task:
    """One problem to tune: its candidates, its test inputs and its reference.

    It is a dense, ragged or quantized product, or a convolution. `key` names it in the tuning file, and `tuned` is its
    current entry there, if it has one.
    """

    times_xla = True

    def __init__(self, call: Call) -> None:
        self._call = replace(call, aliases=())  # XLA would have to copy an input that a result overwrites.
        kernel, problem = call.kernel, call.kernel.posed
        self._terms = problem.terms
        self.key, self.tuned, self.may_use_xla = kernel.key, kernel.tuned, not problem.invariant
        self.flops = 2.0 * problem.m * problem.n * problem.k * problem.k_repeats * problem.batch * problem.math.passes
        self._scale_factors = {index: x for index, x in call.extras.items() if isinstance(x, ScaleFactors)}
        operands = zip(call.operand_labels, call.operand_dtypes)
        self.arguments = [jax.ShapeDtypeStruct(call.shape(labels), jnp.dtype(dtype)) for labels, dtype in operands]
        self.results = [jax.ShapeDtypeStruct(call.shape(x.labels), jnp.dtype(x.dtype)) for x in call.traced.outputs]
        # The relative error that each result may have on a probe.
        self.roundings = [max(self._rounding(x), call.spec.variant.operand_error()) for x in call.traced.outputs]

    def settings(self) -> AbstractContextManager[Any]:
        """Returns a context with the JAX settings under which the problem was found, such as 64-bit types."""
        dtypes = [jnp.dtype(node.dtype) for node in self._call.traced.nodes]
        return jax.enable_x64(True) if any(x != jax.dtypes.canonicalize_dtype(x) for x in dtypes) else nullcontext()

    def shortlist(self, collective: bool = False) -> list[Config]:
        """Returns the configs to time: the heuristic's choice first, and any of the collective family last."""
        problem, gpu = self._call.kernel.posed, self._call.kernel.gpu
        own, are_best = self._call.spec.variant.own_configs(self._call.kernel)
        others = shortlist.shortlist(problem, gpu)
        found = [*own[:_OWN_CONFIGS], *others[:_RIVALS]] if are_best else [*others, *own[:_RIVALS]]
        return found + (catalog.shortlist(problem, gpu) if collective else [])

    def neighbours(self, config: Config) -> list[Config]:
        """Returns the variations of a config that are worth timing if it does well."""
        return shortlist.neighbours(self._call.kernel.posed, config)

    def on_kernel(self, config: Config) -> tuple[Callable[..., Any], Collection[Source]]:
        """Returns a function of the arguments that runs this config, and the sources that it needs compiled."""
        call = self._call.configured(config)
        return lambda *arrays: call.launch(arrays), [kernels.emit(call.kernel)]

    def in_xla(self, *arrays: jax.Array) -> Any:
        """Computes the results in plain JAX, as the library does where no kernel runs."""
        return self._call.in_xla(arrays)

    def sample(self) -> list[jax.Array]:
        """Returns new random arguments for timing."""
        is_narrow = self.arguments[0].dtype.itemsize == 1  # Scaled down, it would be mostly subnormal.
        scales = [1.0 if is_narrow else self._terms**-0.5, *[1.0] * (len(self.arguments) - 1)]
        arrays = [inputs.normal(*x.shape, scale=scale, dtype=x.dtype) for x, scale in zip(self.arguments, scales)]
        for index, factors in self._scale_factors.items():
            if self.arguments[index].dtype.itemsize == 1 or self._call.kernel.posed.demands.left_values:
                # A negative scale factor could make a NaN.
                arrays[index] = inputs.table(arrays[index], factors.name == "scales", index)
        return self._with_sizes(arrays, "random")

    def probes(self) -> Iterator[list[jax.Array]]:
        """Yields sets of arguments whose sums are exact in any order, the most revealing first.

        Later probes drop the signs, since negative values can make a root or a logarithm all NaN.
        """
        count, density = len(self._call.kernel.operands), min(0.75, _SPREAD / math.sqrt(self._terms))
        unit = 2.0 ** -max(0, round(math.log2(density * math.sqrt(self._terms))))
        unit = 1.0 if self._call.kernel.posed.demands.left_values else unit  # Four bits hold nothing so small.
        operands = [
            inputs.signs(each.shape, each.dtype, seed, unit if seed == 0 else 1.0, density)
            for seed, each in enumerate(self.arguments[:count])
        ]
        others = [inputs.moderate(each.shape, each.dtype, seed) for seed, each in enumerate(self.arguments[count:], 3)]
        for index, factors in self._scale_factors.items():
            others[index - count] = inputs.table(self.arguments[index], factors.name == "scales", seed=index)
        arrays = self._with_sizes(operands + others, "awkward")
        operands, others = arrays[:count], arrays[count:]
        yield operands + others
        others = list(map(inputs.unsigned, others))
        yield operands + others
        yield [*map(inputs.unsigned, operands), *others]

    def reference(self, *arrays: jax.Array) -> list[tuple[jax.Array, jax.Array]]:
        """Returns each result in plain JAX, rounded where the kernel rounds, with each element's absolute slack.

        The slack comes from running the epilogue again on sums that are nudged up and down. It is infinite where the
        nudge changes an element by more than about its own size.
        """
        call = self._call
        spec = replace(call.spec, dtype=jnp.dtype(call.traced.accumulator), rounds=False)
        graph = widened(call.traced) if spec.loose else call.traced
        plain = (spec.variant.dequantized(each, spec) for each in call.products(arrays))
        sums = [each.variant.lean_reference(list(map(_widened, operands)), each) for operands, each in plain]
        results = call.finish(graph, sums, arrays)
        if not (any(self.roundings) and jnp.issubdtype(spec.dtype, jnp.inexact)):
            return [(result, jnp.zeros(())) for result in results]
        nudge = 32 * float(jnp.finfo(spec.dtype).eps)
        above, below = (call.finish(graph, [x * (1 + each) for x in sums], arrays) for each in (nudge, -nudge))
        slacks = [2 * (gap(x, up) + gap(x, down)) for x, up, down in zip(results, above, below)]
        return [(x, jnp.where(slack > gap(x, jnp.zeros_like(x)), jnp.inf, slack)) for x, slack in zip(results, slacks)]

    def _with_sizes(self, arrays: list[jax.Array], pattern: inputs.Pattern) -> list[jax.Array]:
        """Suits the arrays to the variant. Group sizes get the pattern, and awkward ones start with a row in none."""

        def draw(rows: int, groups: int) -> tuple[jax.Array, int]:
            return inputs.group_sizes(rows, groups, pattern), int(pattern == "awkward")

        return self._call.spec.variant.for_tuning(arrays, self._call.kernel.layout.sizes, draw)

    def _rounding(self, output: Output) -> float:
        """Returns the relative error that this output may have on a probe, which is 0 if it must be exact."""
        nodes = self._call.traced.nodes
        dtypes = {jnp.dtype(node.dtype) for node in nodes}
        is_bare = all(node.op in ("accumulator", "convert_element_type") for node in nodes) and not output.reduction
        floats = [each for each in dtypes if jnp.issubdtype(each, jnp.inexact)]
        if is_bare or not floats:
            return 0.0
        # Functions are approximated more closely than the narrowest float can show, or else to a few of its last bits.
        unit = max(float(jnp.finfo(each).eps) * (0.5 if each.itemsize < 4 else 64) for each in floats)
        is_coarse = output.coarse or output.dtype in NARROW_FLOATS or not jnp.issubdtype(output.dtype, jnp.inexact)
        return max(unit, 2**-8 * is_coarse, 2**-12 * bool(output.reduction))


def _widened(operand: jax.Array) -> jax.Array:
    """Converts fp8 operands to bfloat16 for the reference, since XLA's own sums of fp8 are not exact."""
    return operand.astype(jnp.bfloat16) if operand.dtype.name in FLOAT8 else operand
