"""How to launch one kernel, in the form that cc/recipe.cc reads.

Exported functions hold these bytes, so a change to them needs a new version and a reader for the old one.
"""

import hashlib
import struct
import zlib
from dataclasses import dataclass

VERSION = 4


@dataclass(frozen=True)
class Pointer:
    """An address in a buffer. Buffers count the custom call's operands first, then its results."""

    buffer: int
    size: int  # the bytes from there on that the kernel may touch
    alignment: int
    offset: int = 0


@dataclass(frozen=True)
class TensorMap:
    """A TMA descriptor over a buffer. Dimensions are innermost first, and strides are in bytes."""

    buffer: int
    extents: tuple[int, ...]
    strides: tuple[int, ...]  # the first is the item's size
    box: tuple[int, ...]
    swizzle: int
    offset: int = 0
    tf32: bool = False  # whether floats are rounded to TF32 as they arrive
    # An im2col map has its bounding box's lower and upper corner for each dimension but the first and the last.
    # Its `box` has the count of channels, each of those dimensions' steps, and the count of pixels.
    corners: tuple[tuple[int, int], ...] = ()


@dataclass(frozen=True)
class Several:
    """One parameter that is an array."""

    entries: tuple[Pointer | TensorMap, ...]


Argument = bytes | Pointer | TensorMap | Several


@dataclass(frozen=True, kw_only=True)
class Launch:
    blocks: int
    threads: int
    cluster: int = 1
    shared_bytes: int = 0
    persistent: bool = False  # the kernel covers its work with any number of clusters, so fewer may be launched
    overlaps: bool = False  # the kernel waits for its predecessor itself
    arguments: tuple[Argument, ...]
    suffix: str = ""  # follows the custom call's `kernel` in the name of the entry

    def encode(self) -> bytes:
        head = _words(self.blocks, self.threads, self.cluster, self.shared_bytes, self.persistent, self.overlaps)
        count = sum(2 * len(each.entries) - 1 if isinstance(each, Several) else 1 for each in self.arguments)
        head += _words(len(self.suffix)) + self.suffix.encode() + _words(count)
        return head + b"".join(map(_encode_argument, self.arguments))


@dataclass(frozen=True)
class Recipe:
    launches: tuple[Launch, ...]  # in turn, of entries of one cubin

    def encode(self, cubin: bytes) -> bytes:
        body = hashlib.sha256(cubin).digest()[:16] + _words(zlib.crc32(cubin))
        body += b"".join(launch.encode() for launch in self.launches)
        return _words(VERSION, zlib.crc32(body)) + body


def _words(*numbers: int) -> bytes:
    return struct.pack(f"<{len(numbers)}Q", *numbers)


def _encode_argument(argument: Argument) -> bytes:
    if isinstance(argument, Several):
        return _words(4).join(map(_encode_argument, argument.entries))
    if isinstance(argument, bytes):
        return _words(0, len(argument)) + argument
    if isinstance(argument, Pointer):
        return _words(1, argument.buffer, argument.offset, argument.size, argument.alignment)
    kind = (5 if argument.corners else 2) + argument.tf32
    head = _words(kind, argument.buffer, argument.offset, argument.strides[0], argument.swizzle, len(argument.box))
    dimensions = zip(argument.extents, argument.strides, argument.box, strict=True)
    corners = b"".join(struct.pack("<2q", *each) for each in argument.corners)
    return head + b"".join(_words(*dimension) for dimension in dimensions) + corners
