"""Names a problem for the tuning file. Stored files hold these names, so a change needs a migration."""

from collections import Counter
from collections.abc import Sequence

from jax_cutlass.epilogue.graph import Graph
from jax_cutlass.kernels.ports import Buffer
from jax_cutlass.plan.layout import OUTER, PAIR
from jax_cutlass.plan.maths import Math
from jax_cutlass.plan.problem import Problem


def key_of(problem: Problem, graph: Graph, buffers: Sequence[Buffer]) -> str:
    """Such as "gemm bfloat16 m=64 n=32 k=16 layout=nn in=bfloat16[n] ops=add,max out=bfloat16[m,n]"."""
    arrays = list(map(_array, buffers))
    inputs, outputs = arrays[: len(graph.inputs)], arrays[len(graph.inputs) :]
    counts = Counter(node.op for node in graph.nodes if node.args and node.op != "convert_element_type")
    counts.update(output.reduction for output in graph.outputs if output.reduction)
    alignments = problem.alignment_a, problem.alignment_b
    parts = (
        "gated" if graph.accumulators == 2 else "gemm",
        _multiplier(problem.math),
        f"m={problem.m} n={problem.n // graph.accumulators} k={problem.k}",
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


def _multiplier(math: Math) -> str:
    return f"{math.dtype}/tf32" if math.unit == "tf32" else math.dtype


def _array(buffer: Buffer) -> str:
    names = {PAIR: "side", **dict.fromkeys(OUTER, "batch")}
    return f"{buffer.dtype}[{','.join(dict.fromkeys(names.get(role, role) for role in buffer.placement.roles))}]"
