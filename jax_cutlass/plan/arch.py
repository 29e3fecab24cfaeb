"""What planning knows about a GPU."""

import re
from dataclasses import dataclass

HOPPER = 90
HOPPER_SHARED_BYTES = 227 * 1024  # for one block
_H100_MULTIPROCESSORS = 132


@dataclass(frozen=True)
class Gpu:
    capability: int  # 90 for compute capability 9.0
    multiprocessors: int = _H100_MULTIPROCESSORS  # stands in where the GPU is only named

    def __str__(self) -> str:
        return f"sm{self.capability} with {self.multiprocessors} multiprocessors"


def parse_capability(name: object, argument: str) -> int:
    """90 for "sm90", or for its other spellings "sm_90" and "sm_90a"."""
    match = re.fullmatch(r"sm_?([1-9][0-9]{1,2})a?", name.lower()) if isinstance(name, str) else None
    if not match:
        raise ValueError(f"{argument}={name!r} is not an architecture: use a name such as 'sm90'")
    return int(match[1])
