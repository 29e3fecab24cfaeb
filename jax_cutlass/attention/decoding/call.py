"""Generates the source of the decoding kernel, and traces its custom call on the arrays of one device."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp

from jax_cutlass.attention.decoding.tiles import WARPS, Tiles, forms_cluster
from jax_cutlass.attention.kernels import functions, source
from jax_cutlass.attention.kernels.buffers import Buffers
from jax_cutlass.attention.kernels.launches import array, joined, named, pointer
from jax_cutlass.attention.spec import BATCH, GROUP, HEAD, KEY, QUERY, ROWS, Arrays, Attention, Results
from jax_cutlass.backends import headers
from jax_cutlass.backends.instance import Binding, declared
from jax_cutlass.backends.source import ARITHMETIC_FLAGS, entry
from jax_cutlass.backends.structs import INT, pack, struct
from jax_cutlass.plan import Gpu
from jax_cutlass.runtime.compiler import Source
from jax_cutlass.runtime.recipe import Launch

# This mirrors DecodingExtents of kernel.cuh.
_COUNTS = "heads", "groups", "queries", "keys", "row_tiles", "splits", "merges", "prefetches", "releases"
_EXTENTS = struct(**dict.fromkeys(_COUNTS, INT))
_THREADS, _CHUNK_BYTES = 32 * WARPS, 16
HEADER, LAUNCH_BOUNDS = "attention/decoding/kernel.cuh", f"{_THREADS}, 1"


class Described(NamedTuple):
    """The kernel of a pass, and its launches on the buffers of a call of its own."""

    kind: str
    declarations: Sequence[str]
    binding: Binding
    buffers: Buffers
    launches: Sequence[Launch]


def forward(spec: Attention, arrays: Arrays, gpu: Gpu, splits: int, is_steady: bool) -> Results:
    """Runs the pass as a call of its own. `is_steady` is as for `staging.encode`."""
    kind, declarations, binding, buffers, launches = described(spec, arrays, gpu, splits)
    kernel = entry(f"jax_cutlass_{kind}", LAUNCH_BOUNDS, "decode", binding)
    lines = [
        f'#include "{HEADER}"',
        "namespace jc::attention {\n",
        *declarations,
        kernel,
        "}  // namespace jc::attention\n",
    ]
    flags = f"-arch=sm_{gpu.capability}", *ARITHMETIC_FLAGS
    unit = Source(f"jax_cutlass_{kind}", "\n".join(lines), flags, headers.FOLDER, headers.SKIPPED)
    return Results(*buffers.trace(unit, launches, is_steady)[:3])


def described(
    spec: Attention, arrays: Arrays, gpu: Gpu, splits: int, is_preceded: bool = False, is_followed: bool = False
) -> Described:
    """Describes one launch, or two for splits that do not form a cluster. The arrays may be types.

    `is_preceded` and `is_followed` say whether the call has other launches before and after, which may overlap these.
    """
    tiles, extents, dtype = Tiles.of(spec, arrays), arrays.extents(spec), arrays.query.dtype
    graph, overlaps = functions.graph_of(spec.score), gpu.architecture.overlaps
    is_clustered = forms_cluster(splits, gpu)
    shared_bytes = WARPS * tiles.rows * tiles.part_bytes + 16
    of_splits = splits * min(extents[GROUP] * extents[QUERY], tiles.rows) * tiles.part_bytes  # These are of one tile.
    call = Buffers(spec, arrays, graph)
    lengths = None if arrays.lengths is None else call.operand(arrays.lengths, (BATCH,))
    sinks = None if arrays.sinks is None else call.operand(arrays.sinks, (BATCH, HEAD, GROUP))
    read = zip(("queries", "keys", "values"), (call.query, *call.keys_and_values))
    members = [
        call.score(),
        *(array("const uint16_t", name, each, _CHUNK_BYTES) for name, each in read),
        array("const int", "lengths", lengths),
        array("const float", "sinks", sinks),
        array("uint16_t", "out", call.result(spec.out, dtype, tiles.value_width), _CHUNK_BYTES),
        *(array("float", name, call.result(ROWS, jnp.float32)) for name in ("maxima", "log_sums")),
    ]
    is_merged_later = splits > 1 and not is_clustered
    workspace = call.result((), jnp.uint8, tiles.count * of_splits) if is_merged_later else None
    members.append(pointer("void", "workspace", workspace, _CHUNK_BYTES))

    def bound(merges: bool) -> Binding:
        counts = dict(heads=extents[HEAD], groups=extents[GROUP], queries=extents[QUERY], keys=extents[KEY])
        flags = dict(merges=merges, prefetches=is_preceded and not merges)
        flags["releases"] = is_followed or (is_merged_later and not merges)
        packed = pack(_EXTENTS, **counts, **flags, row_tiles=tiles.row_tiles, splits=splits)
        return joined("Decoding<C, Score>", [named("DecodingExtents", "extents", packed), *members])

    def launch(merges: bool) -> Launch:
        return Launch(
            blocks=tiles.count * (1 if merges else splits),
            threads=_THREADS,
            cluster=splits if is_clustered else 1,
            shared_bytes=shared_bytes + (of_splits if is_clustered else 0),
            overlaps=overlaps,
            arguments=tuple(bound(merges).parameters.values()),
        )

    constants = {
        **{"Rows": tiles.rows, "Width": tiles.width, "ValueWidth": tiles.value_width},
        **{"Masked": spec.score.fill is not None, "HasLengths": bool(lengths), "HasSinks": bool(sinks)},
        **{"SharedBytes": shared_bytes, "Clustered": is_clustered, "Overlaps": overlaps},
    }
    declarations = declared("C", constants, [f"using Element = {headers.ELEMENTS[dtype.name]};"])
    launches = [launch(False), launch(True)] if workspace else [launch(False)]
    kind = f"attention_decoding_{tiles.width}_{dtype.name}"
    return Described(kind, [*declarations, *source.score(graph, ())], bound(False), call, launches)
