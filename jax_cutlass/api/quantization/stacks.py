"""Weighs the evidence that an axis of a plain weight is that of a stack, which `scan` or `vmap` would divide.

Every array of a stacked module has the stack's extent on the stack's axis. So the wider the module whose arrays all
agree on an axis, the likelier it is that axis. Shapes alone cannot always tell.
"""

import math
from collections import defaultdict
from collections.abc import Mapping

Shape = tuple[int, ...]
_LOPSIDED = 8  # No layer of a stack is taken to have so many times more rows than columns, or the reverse.


class Stacks:
    """The shapes in each module of a model, at any depth."""

    def __init__(self, shapes: Mapping[str, Shape]) -> None:
        self._shapes, self._modules = shapes, defaultdict[str, set[Shape]](set)
        self._unstacked = set[str]()  # These modules hold a weight that is only a matrix.
        for path, shape in shapes.items():
            for module in _modules_of(path):
                self._modules[module].add(shape)
                if len(shape) == 2 and path.rpartition("/")[2] in ("kernel", "embedding"):
                    self._unstacked.add(module)

    def is_evident(self, path: str, axis: int) -> bool:
        """Returns whether more arrays share this axis of the weight than any other."""
        counts = [self._agreeing(path, each) for each in range(len(self._shapes[path]))]
        return counts.pop(axis) > max(1, *counts)

    def is_plausible(self, path: str, axis: int) -> bool:
        """Returns whether no other axis is shared more widely, and a stack here would hold likely weights."""
        shape = self._shapes[path]
        counts = [self._agreeing(path, each) for each in range(len(shape))]
        if counts[axis] < max(1, *counts):
            return False
        rest = shape[:axis] + shape[axis + 1 :]
        weights = {x for x in self._modules[self._widest(path, axis) or ""] if len(x) == len(shape)}
        return self.is_evident(path, axis) or len(weights) > 1 or math.prod(rest) < _LOPSIDED * min(rest) ** 2

    def _agreeing(self, path: str, axis: int) -> int:
        """Returns how many distinct shapes, other than of vectors, a stack on this axis of the weight could hold."""
        module = self._widest(path, axis)
        return 0 if module is None else sum(len(x) > 1 for x in self._modules[module])

    def _widest(self, path: str, axis: int) -> str | None:
        """Returns the outermost module around the weight that could be stacked on this axis, if there is one."""
        shape, found = self._shapes[path], None
        place = slice(-1, None) if axis == len(shape) - 1 else slice(axis, axis + 1)
        if bias := self._shapes.get(f"{path.rpartition('/')[0]}/bias".removeprefix("/")):
            own_bias, own = list(bias), list(shape)
            del own_bias[place], own[place]
            if own_bias[-1:] != own[-1:]:
                return None
        for module in _modules_of(path):
            if module in self._unstacked or any(x[place] != shape[place] for x in self._modules[module]):
                break
            found = module
        return found


def _modules_of(path: str) -> list[str]:
    """Returns the paths of the modules that hold an array, from its own layer to the whole model."""
    names = path.split("/")
    return ["/".join(names[:count]) for count in reversed(range(len(names)))]
