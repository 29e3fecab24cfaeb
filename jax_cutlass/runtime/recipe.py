"""How to launch one kernel, in the form that cc/recipe.cc reads.

Exported functions hold these bytes, so a change to them needs a new version and a reader for the old one.
"""

import hashlib
import struct
import zlib
from dataclasses import dataclass

VERSION = 1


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


Argument = bytes | Pointer | TensorMap


@dataclass(frozen=True)
class Recipe:
    blocks: int
    threads: int
    cluster: int
    shared_bytes: int
    persistent: bool  # the kernel covers its work with any number of clusters, so fewer may be launched
    overlaps: bool  # the kernel waits for its predecessor itself
    arguments: tuple[Argument, ...]

    def encode(self, cubin: bytes) -> bytes:
        body = hashlib.sha256(cubin).digest()[:16] + _words(zlib.crc32(cubin))
        body += _words(self.blocks, self.threads, self.cluster, self.shared_bytes, self.persistent, self.overlaps)
        body += b"".join(map(_encode_argument, self.arguments))
        return _words(VERSION, zlib.crc32(body)) + body


def _words(*numbers: int) -> bytes:
    return struct.pack(f"<{len(numbers)}Q", *numbers)


def _encode_argument(argument: Argument) -> bytes:
    if isinstance(argument, bytes):
        return _words(0, len(argument)) + argument
    if isinstance(argument, Pointer):
        return _words(1, argument.buffer, argument.offset, argument.size, argument.alignment)
    head = _words(2, argument.buffer, argument.offset, argument.strides[0], argument.swizzle, len(argument.box))
    dimensions = zip(argument.extents, argument.strides, argument.box, strict=True)
    return head + b"".join(_words(*dimension) for dimension in dimensions)
