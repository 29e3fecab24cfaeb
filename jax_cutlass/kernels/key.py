"""Names a problem for the tuning file. Stored files hold these names, so a change needs a migration."""

from collections import Counter
from collections.abc import Sequence

from jax_cutlass.epilogue.graph import Graph, Input, Output
from jax_cutlass.plan.layout import OUTER, PAIR, Layout
from jax_cutlass.plan.maths import Math
from jax_cutlass.plan.problem import OPERATIONS, Problem


def key_of(problem: Problem, layout: Layout, graph: Graph, steps: Sequence[str]) -> str:
    """Such as "gemm bfloat16 m=64 n=32 k=16 layout=nn in=bfloat16[n] ops=add,max out=bfloat16[m,n]"."""
    inputs, outputs = [_array(x, layout) for x in graph.inputs], [_array(x, layout) for x in graph.outputs]
    counts = Counter(name for name in steps if name != "convert_element_type")
    counts.update(output.reduction for output in graph.outputs if output.reduction)
    alignments = problem.alignment_a, problem.alignment_b
    operation = next(name for name, listing in OPERATIONS.items() if listing == layout.listing)
    parts = (
        (layout.listing or graph.accumulators == 1) and operation,
        graph.accumulators == 2 and "gated",
        _multiplier(problem.math),
        _members(problem) or f"m={problem.m} n={problem.n // graph.accumulators} k={problem.k}",
        layout.listing in ("rows", "sums") and f"groups={problem.groups}",
        problem.k_repeats > 1 and f"k_repeats={problem.k_repeats}",
        problem.batch > 1 and f"batch={problem.batch}",
        f"layout={'n' if problem.k_major_a else 't'}{'t' if problem.k_major_b else 'n'}",
        min(alignments) < 16 and "alignment={},{}".format(*alignments),
        problem.demands.interleaved and "interleaved",
        problem.invariant and "invariant",
        inputs and f"in={','.join(sorted(inputs))}",
        counts and "ops=" + ",".join(op + f"*{count}" * (count > 1) for op, count in sorted(counts.items())),
        f"out={','.join(sorted(outputs))}",
    )
    return " ".join(part for part in parts if isinstance(part, str))


def _members(problem: Problem) -> str:
    counts = sorted(Counter(problem.members).items())
    return "mnk=" * bool(counts) + ",".join(f"{m}x{n}x{k}" + f"*{count}" * (count > 1) for (m, n, k), count in counts)


def _multiplier(math: Math) -> str:
    return f"{math.dtype}/tf32" if math.unit == "tf32" else math.dtype


def _array(array: Input | Output, layout: Layout) -> str:
    names = {PAIR: "side", **dict.fromkeys(OUTER, "batch")}
    roles = {label: names.get(role, role) for role, labels in layout.groups.items() for label in labels}
    return f"{array.dtype}[{','.join(dict.fromkeys(roles[label] for label in array.labels))}]"
