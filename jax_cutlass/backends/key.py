"""Names a problem for the tuning file. Stored files hold these names, so a change needs a migration."""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

from jax_cutlass.backends.kernel import Draft
from jax_cutlass.epilogue.graph import Input, Output
from jax_cutlass.plan import Layout, Math, Problem
from jax_cutlass.plan.layout import OUTER, PAIR


def key_of(draft: Draft) -> str:
    """Returns a key such as "gemm bfloat16 m=64 n=32 k=16 layout=nn in=bfloat16[n] ops=add,max out=bfloat16[m,n]"."""
    fused, graph, layout = draft.fused, draft.graph, draft.layout
    inputs, outputs = [_array(x, layout) for x in graph.inputs], [_array(x, layout) for x in graph.outputs]
    counts = Counter(name for name in fused.steps if name != "convert_element_type")
    counts.update(output.reduction for output in graph.outputs if output.reduction)
    parts = (
        *fused.variant.key_words(draft),
        fused.invariant and "invariant",
        graph.segment and f"segment={math.prod(graph.segment.extents)},{graph.segment.distance}",
        inputs and f"in={','.join(sorted(inputs))}",
        counts and f"ops={counted(counts)}",
        f"out={','.join(sorted(outputs))}",
    )
    return " ".join(part for part in parts if isinstance(part, str))


def product_words(problem: Problem, name: str | None, shape: str) -> list[str]:
    """Returns the words for a product of matrices, given its operation's name and the words for its shape."""
    alignments = problem.alignment_a, problem.alignment_b
    words = (
        name,
        problem.demands.halves == 2 and "gated",
        multiplier(problem.math),
        shape,
        problem.k_repeats > 1 and f"k_repeats={problem.k_repeats}",
        problem.batch > 1 and f"batch={problem.batch}",
        f"layout={'n' if problem.k_major_a else 't'}{'t' if problem.k_major_b else 'n'}",
        min(alignments) < 16 and "alignment={},{}".format(*alignments),
        problem.demands.interleaved and "interleaved",
    )
    return [word for word in words if isinstance(word, str)]


def extents(problem: Problem) -> str:
    return f"m={problem.m} n={problem.n // problem.demands.halves} k={problem.k}"


def counted(counts: Counter[Any], name: Callable[[Any], str] = str) -> str:
    """Returns a sorted list such as "add*2,max"."""
    return ",".join(name(each) + (f"*{count}" if count > 1 else "") for each, count in sorted(counts.items()))


def multiplier(math: Math) -> str:
    """Returns the key's word for how the operands are multiplied, such as "float32/tf32"."""
    if math.unit == "fp8":
        return "*".join(dict.fromkeys(math.dtypes)) + "/fast" * (not math.promotes)
    return f"{math.dtype}/tf32" if math.unit == "tf32" else math.dtype


def _array(array: Input | Output, layout: Layout) -> str:
    names = {PAIR: "side", **dict.fromkeys(OUTER, "batch")}
    roles = dict.fromkeys(names.get(role, role) for role in layout.roles_of(array.labels))
    return f"{array.dtype}[{','.join(roles)}]"
