"""Finds the cheapest set of values from which others can be computed, as a minimum cut of their graph."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence

_Node = tuple[Hashable, bool]  # Each value has two nodes. The edge from its first to its second has the value's cost.
_WANTED: _Node = object(), False
_GIVEN: _Node = object(), False


def cheapest_cut(
    wanted: Iterable[Hashable], sources: Mapping[Hashable, Sequence[Hashable]], costs: Mapping[Hashable, int]
) -> list[Hashable]:
    """Returns the values to keep. Of equally cheap sets, it is the one that leaves the least to compute.

    `costs` has every value, and `sources` has the operands of those that can be computed.
    """
    room = defaultdict[_Node, dict[_Node, float]](dict)

    def connect(start: _Node, end: _Node, capacity: float = math.inf) -> None:
        room[start][end] = capacity
        room[end].setdefault(start, 0)

    for value in wanted:
        connect(_WANTED, (value, False))
    for value, cost in costs.items():
        connect((value, False), (value, True), cost)
        for end in [(source, False) for source in sources[value]] if value in sources else [_GIVEN]:
            connect((value, True), end)
    while _GIVEN in (previous := _reached(room)):
        path, node = [], _GIVEN
        while node != _WANTED:
            path.append((previous[node], node))
            node = previous[node]
        flow = min(room[start][end] for start, end in path)
        for start, end in path:
            room[start][end] -= flow
            room[end][start] += flow
    return [value for value in costs if (value, False) in previous and (value, True) not in previous]


def _reached(room: Mapping[_Node, Mapping[_Node, float]]) -> dict[_Node, _Node]:
    """Maps each node that more can flow to, from the wanted values, to the one before it on a shortest path."""
    previous: dict[_Node, _Node] = {_WANTED: _WANTED}
    queue = list(previous)
    for start in queue:
        for end, capacity in room[start].items():
            if capacity > 0 and end not in previous:
                previous[end] = start
                queue.append(end)
    return previous
