"""Binds the parameters of attention's kernels to the buffers of a custom call, and describes their launches."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax

from jax_cutlass.attention.kernels import source
from jax_cutlass.attention.kernels.tiling import BOX_COLUMNS, STATISTICS, TILE_ROWS, Tiling
from jax_cutlass.attention.spec import BATCH, GROUP, HEAD, KEY, QUERY, SCORES
from jax_cutlass.backends.instance import Binding, braced
from jax_cutlass.backends.structs import INT, LONG, pack, struct
from jax_cutlass.plan import Gpu, ceil_div
from jax_cutlass.plan.layout import TMA_ALIGNMENT, Labels
from jax_cutlass.runtime.recipe import Argument, Launch, Pointer, TensorMap

# These mirror the structs of arrays.cuh.
EXTENTS = struct(
    **dict.fromkeys(("heads", "groups", "queries", "keys", "width", "value_width"), INT),
    **dict.fromkeys(("tile_groups", "planes", "section", "repeats"), INT),
)
STRIDES = struct(of=(LONG, len(SCORES)))
COUNTERS = jax.ShapeDtypeStruct((4,), INT)  # This holds Counters of scheduler.cuh.
# A section has at least so many planes, or the last one could not balance its tiles, and more if their blocks fit L2.
_LEAST_SECTION, _SECTION_BYTES = 32, 16 * 2**20


class Buffer(NamedTuple):
    """One of the call's operands or results. Its first axes have these labels."""

    number: int
    aval: Any
    labels: Labels = ()

    def stride(self, label: int) -> int:
        return math.prod(self.aval.shape[self.labels.index(label) + 1 :]) if label in self.labels else 0

    def pointer(self, alignment: int | None = None) -> Pointer:
        size = self.aval.dtype.itemsize
        return Pointer(self.number, self.aval.size * size, alignment or size)

    def map(self, rows: int) -> TensorMap:
        """Returns the tensor map of queries, keys, values or a cotangent, for tiles of so many rows."""
        return self._map(QUERY if QUERY in self.labels else KEY, (BOX_COLUMNS, rows), swizzle=128)

    def statistics_map(self, columns: int) -> TensorMap:
        return self._map(KEY, (columns, STATISTICS), swizzle=0)

    def _map(self, row: int, box: tuple[int, int], swizzle: int) -> TensorMap:
        size, known = self.aval.dtype.itemsize, dict(zip(self.labels, self.aval.shape))
        extents = {label: known.get(label, 1) for label in (row, GROUP, HEAD, BATCH)}
        # The stride of an axis with one entry is never used, but must look aligned.
        pitches = (self.stride(label) * size if extent > 1 else TMA_ALIGNMENT for label, extent in extents.items())
        return TensorMap(
            self.number, (self.aval.shape[-1], *extents.values()), (size, *pitches), (*box, 1, 1, 1), swizzle
        )


def joined(prefix: str, parts: Sequence[Binding]) -> Binding:
    """Binds a struct of the type `prefix`, whose members are these parts."""
    parameters = {declaration: value for each in parts for declaration, value in each.parameters.items()}
    return Binding(prefix + braced(each.arguments for each in parts), parameters)


def named(kind: str, name: str, value: Argument) -> Binding:
    return Binding(name, {f"{kind} {name}": value})


def pointer(kind: str, name: str, buffer: Buffer | None, alignment: int | None = None) -> Binding:
    """Binds a pointer, which is null if there is no buffer."""
    return named(f"{kind}*", name, buffer.pointer(alignment) if buffer else bytes(8))


def array(kind: str, name: str, buffer: Buffer | None, alignment: int | None = None) -> Binding:
    """Binds an Array of arrays.cuh."""
    strides = pack(STRIDES, of=[buffer.stride(label) if buffer else 0 for label in SCORES])
    return joined("", [pointer(kind, name, buffer, alignment), named("Strides", f"{name}_strides", strides)])


def maps(tiling: Tiling, rows: Sequence[Buffer], columns: Sequence[Buffer], statistics: Buffer | None) -> Binding:
    """Binds the Maps of kernel.cuh. A map that the kernel does not use is the first one again."""
    found = dict(zip(("rows", "second_rows"), (each.map(TILE_ROWS) for each in rows)))
    found |= dict(zip(("columns", "second_columns"), (each.map(tiling.columns) for each in columns)))
    if statistics and tiling.kind.is_transposed:
        found["statistics"] = statistics.statistics_map(tiling.columns)
    names = (x if x in found else "rows" for x in ("rows", "second_rows", "columns", "second_columns", "statistics"))
    return Binding(braced(f"{x}_map" for x in names), {f"TensorMap {name}_map": each for name, each in found.items()})


class Grid(NamedTuple):
    """The work tiles of one kernel."""

    tiling: Tiling
    extents: Mapping[int, int]
    widths: tuple[int, int]
    tile_groups: int = 1

    @property
    def planes(self) -> int:
        return math.prod(self.extents[label] for label in (BATCH, HEAD, GROUP)) // self.tile_groups

    @property
    def tiles(self) -> int:
        return self.planes * ceil_div(self.extents[KEY if self.tiling.kind.is_transposed else QUERY], TILE_ROWS)

    def packed(self, repeats: bool = False) -> bytes:
        """Returns the kernel's Extents."""
        heads, groups, queries, keys = (self.extents[label] for label in (HEAD, GROUP, QUERY, KEY))
        columns = queries * self.tile_groups if self.tiling.kind.is_transposed else ceil_div(keys, groups)
        wanted = max(_LEAST_SECTION, _SECTION_BYTES // (2 * columns * sum(self.widths)))
        return pack(
            EXTENTS,
            **dict(heads=heads, groups=groups, queries=queries, keys=keys, repeats=repeats),
            **dict(zip(("width", "value_width"), self.widths), tile_groups=self.tile_groups, planes=self.planes),
            section=ceil_div(self.planes, max(1, self.planes // wanted)),
        )

    def launch(self, binding: Binding, gpu: Gpu) -> Launch:
        return Launch(
            blocks=min(self.tiles, gpu.multiprocessors),
            threads=source.THREADS,
            shared_bytes=self.tiling.shared_bytes,
            persistent=True,
            overlaps=True,
            arguments=tuple(binding.parameters.values()),
            suffix=self.tiling.kind.value,
        )


def start(counters: Buffer) -> Launch:
    """Returns the launch that clears the counters."""
    return Launch(blocks=1, threads=1, overlaps=True, arguments=(counters.pointer(),), suffix=source.START)
