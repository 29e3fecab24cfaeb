"""Launches one planned kernel on the arrays of one device."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import jax

from jax_cutlass.backends import kernels, storage
from jax_cutlass.backends.backend import backend_of
from jax_cutlass.epilogue.evaluate import Completing, as_read, evaluate
from jax_cutlass.epilogue.graph import Graph
from jax_cutlass.lowering import accuracy
from jax_cutlass.plan.config import Config
from jax_cutlass.plan.layout import Labels
from jax_cutlass.plan.operand import RIGHT, Operand
from jax_cutlass.primitives.product import Product, vary_alike
from jax_cutlass.primitives.references import reference

T = TypeVar("T")
_watchers: dict[object, list["Call"]] = {}


@dataclass(frozen=True, eq=False)
class Call:
    """A planned kernel, with what is needed to compute the same in XLA.

    Its operands are the left one, one or two right ones, the epilogue's inputs, and the variant's named operands.
    """

    kernel: kernels.Kernel
    spec: Product  # Its labels leave out axes of extent 1.
    traced: Graph  # The epilogue before it was simplified.
    aliases: tuple[tuple[int, int], ...] = ()  # Each pair is an operand, and the result that overwrites it.

    @property
    def operand_labels(self) -> tuple[Labels, ...]:
        weights = [self.spec.rhs] * (len(self.kernel.operands) - 1)
        inputs = [array.labels for array in self.traced.inputs]
        return (self.spec.lhs, *weights, *inputs, *(operand.labels for operand in self.extras.values()))

    @property
    def result_labels(self) -> tuple[Labels, ...]:
        return tuple(output.labels for output in self.traced.outputs)

    @property
    def operand_dtypes(self) -> list[str]:
        left, right = self.spec.variant.operand_dtypes(*self.kernel.problem.math.dtypes)
        weights = [right] * (len(self.kernel.operands) - 1)
        return [left, *weights, *(x.dtype for x in self.traced.inputs), *(x.dtype for x in self.extras.values())]

    @property
    def extras(self) -> dict[int, Operand]:
        """The variant's named operands, by their indices among the call's."""
        first = len(self.kernel.operands) + len(self.traced.inputs)
        return {index: operand for index, (operand, _) in enumerate(self.kernel.fused.extras, first)}

    def products(self, operands: Sequence[T]) -> list[list[T]]:
        """Returns the operands of each of its one or two products, as the product's primitive takes them."""
        named = dict(zip(self.kernel.fused.extras, (operands[index] for index in self.extras)))
        return [
            [operands[0], weight, *(named[x, index if x.side == RIGHT else 0] for x in self.spec.variant.operands)]
            for index, weight in enumerate(operands[1 : len(self.kernel.operands)])
        ]

    @property
    def may_use_xla(self) -> bool:
        """Whether XLA may run the call where it is faster: the implementation is "auto", without batch invariance."""
        return self.spec.implementation == "auto" and not self.kernel.problem.invariant

    @property
    def tuned_to_xla(self) -> bool:
        """Whether the call runs in XLA because its tuning entry says so."""
        return self.may_use_xla and self.kernel.tuned is not None and self.kernel.tuned.entry.path == "xla"

    @property
    def outmatched(self) -> bool:
        """Whether "auto" leaves it to XLA, which has faster matrix instructions than an untuned kernel."""
        kernel, posed = self.kernel, self.kernel.posed
        native = kernel.gpu.architecture.has_faster_units and posed.math.on_wgmma and self.spec.variant.xla_is_native()
        return self.may_use_xla and native and min(posed.m, posed.n, posed.terms) >= 512 and not kernel.tuned

    def shape(self, labels: Labels) -> tuple[int, ...]:
        return tuple(self.kernel.layout.sizes[label] for label in labels)

    def resized(self, sizes: Mapping[int, int]) -> "Call":
        """Returns the call for a shard, which may be so thin that XLA would multiply it at a higher precision."""
        sizes, fused, gpu = {**self.kernel.layout.sizes, **sizes}, self.kernel.fused, self.kernel.gpu
        spec = replace(self.spec, variant=self.spec.variant.resized(sizes))
        fused = replace(fused, variant=spec.variant)
        if fused.math.unit == "tf32":
            fused = replace(fused, math=accuracy.math_of(fused.math.dtype, spec, sizes, gpu.architecture))
        try:
            return replace(self, spec=spec, kernel=kernels.plan(sizes, fused, gpu, spec.config))
        except kernels.TooLarge:  # The kernels for that precision may be too narrow for the epilogue's segments.
            return replace(self, spec=replace(spec, implementation="xla"))

    def configured(self, config: Config) -> "Call":
        """Returns the call with its kernel planned again for this config."""
        kernel = self.kernel
        return replace(self, kernel=kernels.plan(kernel.layout.sizes, kernel.fused, kernel.gpu, config))

    def run(self, operands: Sequence[jax.Array]) -> list[jax.Array]:
        """Runs the call on the kernel or in XLA. Each array has one axis for each of its labels."""
        self.announce()
        if self.tuned_to_xla or self.outmatched or self.spec.implementation == "xla":
            return self.in_xla(operands)
        if self.kernel.tuned and self.kernel.tuned.entry.failed:
            warnings.warn(
                f'A kernel is demanded for "{self.kernel.key}", but none was right when it was tuned, as '
                f"{self.kernel.tuned.file} says. Do not trust its results.",
                stacklevel=1,
            )
        return self.launch(operands)

    def announce(self) -> None:
        """Tells those who are `watching` that the call is being lowered."""
        for seen in list(_watchers.values()):
            seen.append(self)

    def in_xla(self, operands: Sequence[jax.Array]) -> list[jax.Array]:
        """Computes the products and the epilogue in plain JAX."""
        operands = vary_alike(*operands)
        sums = [reference(*each, spec=self.spec) for each in self.products(operands)]
        return self.finish(self.traced, sums, operands)

    def finish(
        self,
        graph: Graph,
        sums: Sequence[jax.Array],
        operands: Sequence[jax.Array],
        completing: Completing | None = None,
    ) -> list[jax.Array]:
        """Runs the epilogue in JAX, given the sums of each product."""
        inputs = operands[len(self.kernel.operands) :][: len(self.traced.inputs)]
        graph, inputs = self.spec.variant.expanded_inputs(graph, inputs, operands, sums[0].shape)
        return evaluate(graph, sums, inputs, completing)

    def stored(self, operands: Sequence[jax.Array]) -> list[jax.Array]:
        """Returns the operands as the kernel reads them."""
        inputs = slice(len(self.kernel.operands), len(self.kernel.operands) + len(self.traced.inputs))
        operands = [*operands[: inputs.start], *as_read(self.traced, operands[inputs]), *operands[inputs.stop :]]
        return self.spec.variant.stored(self.kernel, operands, self.operand_labels)

    def launch(self, operands: Sequence[jax.Array]) -> list[jax.Array]:
        """Runs the kernel, and returns its results with one axis for each of their labels."""
        kernel = self.kernel
        if kernel.summing:
            operands, summing = vary_alike(*operands), Call(kernel.summing, self.spec, kernel.summing.graph)
            return self.finish(self.traced, [summing.launch(x)[0] for x in self.products(operands)], operands)
        stored, backend = vary_alike(*self.stored(operands)), backend_of(kernel.config)
        written = backend.launch(kernel, kernels.emit(kernel), stored, dict(self.aliases), self.spec.steady)
        outputs, placements = kernel.graph.outputs, [each.placement for each in kernel.outputs]
        results = storage.all_restored(self.guarded(written), outputs, placements, kernel.layout, kernel.parts)
        return [array.reshape(self.shape(output.labels)) for array, output in zip(results, outputs)]

    def guarded(self, written: Sequence[jax.Array]) -> list[jax.Array]:
        """Returns the kernel's own results, each behind a barrier if the program may update one in part.

        A barrier after a reshape would keep that out of XLA's fusions, which then could not overwrite the result.
        """
        return list(written if self.spec.untouched else map(jax.lax.optimization_barrier, written))


@contextlib.contextmanager
def watching() -> Iterator[list[Call]]:
    """Collects the calls that any thread lowers meanwhile."""
    token = object()
    try:
        yield _watchers.setdefault(token, [])
    finally:
        del _watchers[token]
