"""Makes the tuner's task for a planned call, which may hold several products that share a launch."""

from collections.abc import Iterator

import jax

from jax_cutlass.lowering.kernel_call import Call
from jax_cutlass.tuning.task import Task
from jax_cutlass.variants.grouped.call import GroupedCall
from jax_cutlass.variants.grouped.primitive import pairs


class GroupedTask(Task):
    """The tuning task of a grouped GEMM. Its arguments and results are those of its members, one after another."""

    def __init__(self, call: GroupedCall) -> None:
        super().__init__(call)
        self._members = list(map(Task, call.members))
        self.flops = sum(member.flops for member in self._members)
        self.arguments, self.results, self.roundings = (
            [x for member in self._members for x in getattr(member, name)]
            for name in ("arguments", "results", "roundings")
        )

    def sample(self) -> list[jax.Array]:
        return [x for member in self._members for x in member.sample()]

    def probes(self) -> Iterator[list[jax.Array]]:
        for arrays in zip(*(member.probes() for member in self._members)):
            yield [x for pair in arrays for x in pair]

    def reference(self, *arrays: jax.Array) -> list[tuple[jax.Array, jax.Array]]:
        return [x for member, pair in zip(self._members, pairs(arrays)) for x in member.reference(*pair)]


def task_of(call: Call) -> Task:
    return GroupedTask(call) if isinstance(call, GroupedCall) else Task(call)
