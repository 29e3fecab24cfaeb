"""Dense problems that the cost model judges in place of one whose tiles are listed."""

import functools
from collections import Counter
from dataclasses import replace
from math import ceil

from jax_cutlass.plan.problem import Problem

# Group sizes are not known until the kernel runs. These multiples of their mean stand for a router's.
_SIZES = (1.07, 0.8, 0.45, 1.7)
_MOST_MEMBERS = 4


@functools.lru_cache(maxsize=256)
def stand_ins(problem: Problem) -> tuple[tuple[float, Problem], ...]:
    """Each with its share of the time, the most typical first. A dense problem stands for itself."""
    listing = problem.demands.listing
    if listing is None:
        return ((1.0, problem),)
    dense = replace(problem, groups=1, members=(), demands=replace(problem.demands, listing=None))
    if listing == "members":
        work = Counter[tuple[int, int, int]]()
        for m, n, k in problem.members or [(problem.m, problem.n, problem.k)]:
            work[m, n, k] += m * n * k
        largest = dict(work.most_common(_MOST_MEMBERS))
        return tuple(
            (own / sum(largest.values()), replace(dense, m=m, n=n, k=k, batch=round(work.total() / (m * n * k))))
            for (m, n, k), own in largest.items()
        )
    total = problem.m if listing == "rows" else problem.k
    groups = min(problem.groups, total) if listing == "rows" else problem.groups
    sizes = [min(ceil(total / groups * each), total) for each in _SIZES] if groups > 1 else [total]
    dense = replace(dense, batch=problem.batch * groups)
    return tuple((1 / len(sizes), replace(dense, m=x) if listing == "rows" else replace(dense, k=x)) for x in sizes)


def typical(problem: Problem) -> Problem:
    return stand_ins(problem)[0][1]
