"""Defines the variant for `f(A, vectors) @ B`. Only lowering makes one, so it has no rules for JAX or shards."""

import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp

from jax_cutlass.backends import headers, key
from jax_cutlass.backends.instance import Binding, braced
from jax_cutlass.backends.kernel import Draft, FusedProduct, Kernel
from jax_cutlass.backends.planning import TooLarge
from jax_cutlass.backends.variant import Additions
from jax_cutlass.epilogue import codegen
from jax_cutlass.epilogue.evaluate import evaluate
from jax_cutlass.epilogue.graph import Graph
from jax_cutlass.epilogue.simplify import simplify, widened, work
from jax_cutlass.plan import Config, Gpu, Layout, Problem
from jax_cutlass.plan.layout import Array, fold
from jax_cutlass.plan.operand import LEFT, Operand
from jax_cutlass.plan.problem import OwnPolicies
from jax_cutlass.primitives.product import Product
from jax_cutlass.primitives.variant import DENSE, DrawSizes, Variant
from jax_cutlass.runtime.recipe import Argument, Pointer

_MOVING_WORK = 4  # Each element takes so many instructions to be loaded, unpacked, rounded and packed again.
_PAIR_BYTES = 8  # The kernel loads two items of a vector at once.


@dataclass(frozen=True)
class Prologue(Variant):
    """The variant of a dense 16-bit product whose kernel applies an elementwise function to its left operand.

    The function's other arguments are the named operands: float32 vectors along the label `channel`. That label is
    either the only one that is summed over, with an even extent, or the only one of the rows.
    """

    traced: Graph  # The function. Its accumulator stands for the operand's element, and its inputs for the vectors.
    channel: int

    commutes = can_gate = False
    policies = OwnPolicies("products with a prologue", "variants/prologue/cuda", ("hopper",))

    @functools.cached_property
    def graph(self) -> Graph:
        """The function as the kernel computes it."""
        return simplify(self.traced, loose=True)

    @property
    def _steps(self) -> list[str]:
        return [node.op for node in self.traced.nodes if node.args and node.op != "convert_element_type"]

    # Planning, the source and the launch.

    @property
    def operands(self) -> tuple[Operand, ...]:
        names = (f"vector{index}" for index in range(len(self.traced.inputs)))
        return tuple(Operand(LEFT, name, "float32", ((self.channel, 1),)) for name in names)

    def folds(self, sizes: Mapping[int, int], fused: FusedProduct, gpu: Gpu, config: Config | None) -> list[Layout]:
        """Returns the layout in which the left operand is A, which is the one that can pass through registers."""
        if fused.graph.segment:
            raise TooLarge
        return [fold(sizes, fused.arrays, may_swap=False, merges=False, pair=fused.graph.pair, one_sum=fused.invariant)]

    def problem(self, dense: Problem, layout: Layout) -> Problem:
        return replace(dense, demands=replace(dense.demands, prologue=work(self.graph) + _MOVING_WORK))

    def complete(self, kernel: Kernel) -> Kernel:
        assert kernel.layout.sizes[self.channel] % 2 == 0
        return replace(kernel, others=tuple(kernel.layout.place(Array(x.labels, 4)) for x in self.operands))

    def additions(self, kernel: Kernel) -> Additions:
        function, count = codegen.generate(self.graph), len(self.operands)
        parameters: dict[str, Argument] = {"C::Prologue::Function prologue": function.constants}
        for buffer, (operand, own) in enumerate(zip(self.operands, kernel.others), len(kernel.operands)):
            parameters[f"const float* {operand.name}"] = Pointer(
                buffer + len(kernel.inputs), own.size_bytes, _PAIR_BYTES
            )
        math, width = kernel.problem.math, kernel.config.tile_n
        items = " ".join(f"v.{codegen.member('in', index, 0)} = items[{index}];" for index in range(count))
        lines = (
            f"using Element = {headers.ELEMENTS[math.dtype]};",
            f"template <Major B> using Atom = cute::SM90::GMMA::MMA_64x{width}x{math.atom}_RS<Major::K, B>;",
            *function.text.splitlines(),
            "static JC_INLINE float of(const Function& function, float element, const float* items) {",
            f"  Function::Values v; v.acc0 = element; {items}",
            f"  return function(v), v.{codegen.member('out', 0, 0)};",
            "}",
        )
        return Additions(
            "_prologue",
            {"Vectors": count, "SumsChannels": self.channel in kernel.layout.groups["k"]},
            aliases=("struct Prologue {", *(f"  {line}" for line in lines), "};"),
            scales=Binding(braced(("prologue", braced(x.name for x in self.operands))), parameters),
        )

    def key_words(self, draft: Draft) -> Iterable[str]:
        words = key.product_words(draft.posed, "gemm", key.extents(draft.posed))
        return [*words, f"prologue={key.counted(Counter(self._steps))}"]

    def details(self, kernel: Kernel) -> Iterator[str]:
        yield f"applied to the left operand as it is loaded: {' '.join(self._steps)}"

    # The reference and dispatch.

    def dequantized(self, operands: Sequence[jax.Array], spec: Product) -> tuple[Sequence[jax.Array], Product]:
        """Returns the operands once XLA has applied the function, and the spec of their dense product."""
        (lhs, rhs, *vectors), traced = operands, self.traced
        inputs = tuple(replace(each, labels=(self.channel,)) for each in traced.inputs)
        graph = replace(widened(traced).relabelled(lambda _: spec.lhs), inputs=inputs)
        (applied,) = evaluate(graph, [lhs], [x.astype(each.dtype) for x, each in zip(vectors, inputs, strict=True)])
        return [applied, rhs], replace(spec, variant=DENSE)

    def for_tuning(self, arrays: list[jax.Array], sizes: Mapping[int, int], draw: DrawSizes) -> list[jax.Array]:
        """Rounds the tuner's vectors to the dtypes that they were widened from."""
        count = len(self.operands)
        rounded = (x.astype(each.dtype).astype(x.dtype) for x, each in zip(arrays[-count:], self.traced.inputs))
        return [*arrays[:-count], *rounded]

    def operand_error(self) -> float:
        return float(jnp.finfo(self.traced.outputs[0].dtype).eps)

    def why_slower(self, spec: Product, kernel: Kernel, extents: tuple[int, ...]) -> str | None:
        """Returns None, since fusion/prologues.py makes such a product only where it estimates a gain."""
        return None
