"""Generates the source of the decoding kernel, and traces its custom call on the arrays of one device."""

import jax.numpy as jnp

from jax_cutlass.attention.decoding.tiles import WARPS, Tiles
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
_EXTENTS = struct(**dict.fromkeys(("heads", "groups", "queries", "keys", "row_tiles", "splits", "merges"), INT))
_THREADS, _CHUNK_BYTES = 32 * WARPS, 16


def forward(spec: Attention, arrays: Arrays, gpu: Gpu, splits: int, is_steady: bool) -> Results:
    """Runs the pass in one launch, or with several splits in two. `is_steady` is as for `staging.encode`."""
    tiles, extents, dtype = Tiles.of(spec, arrays), arrays.extents(spec), arrays.query.dtype
    graph, overlaps = functions.graph_of(spec.score), gpu.architecture.overlaps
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
    workspace = call.result((), jnp.uint8, tiles.count * splits * tiles.part_bytes) if splits > 1 else None
    members.append(pointer("void", "workspace", workspace, _CHUNK_BYTES))

    def bound(merges: bool) -> Binding:
        counts = dict(heads=extents[HEAD], groups=extents[GROUP], queries=extents[QUERY], keys=extents[KEY])
        packed = pack(_EXTENTS, **counts, row_tiles=tiles.row_tiles, splits=splits, merges=merges)
        return joined("Decoding<C, Score>", [named("DecodingExtents", "extents", packed), *members])

    def launch(merges: bool) -> Launch:
        return Launch(
            blocks=tiles.count * (1 if merges else splits),
            threads=_THREADS,
            shared_bytes=WARPS * tiles.part_bytes,
            overlaps=overlaps,
            arguments=tuple(bound(merges).parameters.values()),
        )

    constants = {
        **{"Rows": tiles.rows, "Width": tiles.width, "ValueWidth": tiles.value_width},
        **{"Masked": spec.score.fill is not None, "HasLengths": bool(lengths), "HasSinks": bool(sinks)},
        **{"SharedBytes": WARPS * tiles.part_bytes, "Overlaps": overlaps},
    }
    declarations = declared("C", constants, [f"using Element = {headers.ELEMENTS[dtype.name]};"])
    name = f"jax_cutlass_attention_decoding_{tiles.width}_{dtype.name}"
    unit = _unit(name, [*declarations, *source.score(graph, ())], bound(False), gpu)
    return Results(*call.trace(unit, [launch(False), launch(True)] if workspace else [launch(False)], is_steady)[:3])


def _unit(name: str, declarations: list[str], binding: Binding, gpu: Gpu) -> Source:
    lines = [
        '#include "attention/decoding/kernel.cuh"',
        "namespace jc::attention {\n",
        *declarations,
        entry(name, f"{_THREADS}, 1", "decode", binding),
        "}  // namespace jc::attention\n",
    ]
    flags = f"-arch=sm_{gpu.capability}", *ARITHMETIC_FLAGS
    return Source(name, "\n".join(lines), flags, headers.FOLDER, headers.SKIPPED)
