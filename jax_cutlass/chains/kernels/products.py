"""Instantiates the kernel of a stage of products, and binds its arguments."""

import itertools
import struct
from collections.abc import Iterator, Sequence

from jax_cutlass.backends import headers, scale_factors
from jax_cutlass.backends.instance import Binding, braced, declared
from jax_cutlass.chains.kernels.buffers import Buffers
from jax_cutlass.chains.kernels.entries import Entry
from jax_cutlass.chains.kernels.passes import Grid, Work, constant_bytes
from jax_cutlass.chains.kernels.tiling import WARPS, Ring, Tiling, box_of, tiling_of
from jax_cutlass.chains.stages import Chain, ProductStage
from jax_cutlass.chains.weights import FACTOR_BITS, Table, ThinProduct
from jax_cutlass.plan import ceil_div
from jax_cutlass.plan.layout import TMA_ALIGNMENT
from jax_cutlass.plan.maths import round_up
from jax_cutlass.runtime.recipe import Argument, Launch, Pointer, Several, TensorMap

_ALONE_THREADS, _SWIZZLE = 256, 128
_FACTOR_TYPES = headers.ELEMENTS | {"float8_e8m0fnu": "PowerOfTwo", "int4": "Nibble<true>", "uint4": "Nibble<false>"}


def entry(chain: Chain, number: int, buffers: Buffers) -> Entry:
    stage = chain.stages[number]
    assert isinstance(stage, ProductStage)
    if not stage.members:
        return _alone(chain, number, stage, buffers)
    products, tiling = [member.product for member in stage.members], tiling_of(stage, chain.gpu)
    work = Work(chain, number, Grid(tiling.blocks, 32 * WARPS, tiling.columns))
    ring = tiling.ring(work.totals_bytes)
    pointers = ([buffers.pointer(value, number) for value in each.weight.fetched] for each in products)
    maps = [each for product, own in zip(products, pointers) for each in _maps(product, tiling, own)]
    own = _bound(chain, number, work, buffers)
    parameters = {f"Several<TensorMap, {len(maps)}> maps": Several(tuple(maps)), **own.parameters}
    threads, arguments = 32 * WARPS + 32, tuple(parameters.values())
    launch = Launch(
        blocks=tiling.blocks,
        threads=threads,
        cluster=tiling.cluster,
        shared_bytes=ring.shared_bytes,
        arguments=arguments,
    )
    return Entry(
        kind=f"product_{tiling.columns}_{tiling.weight.dtype}",
        namespace="jc::chain",
        header="chains/kernels/product.cuh",
        declarations=[*_constants(products, tiling, ring), *work.lines],
        launch_bounds=f"{threads}, {tiling.resident}",
        function=f"Product<C, {_weight_type(products[0])}, Work>::run",
        binding=Binding(f"maps.items, {own.arguments}", parameters),
        launches=[launch],
    )


def _alone(chain: Chain, number: int, stage: ProductStage, buffers: Buffers) -> Entry:
    written = (*stage.aside.stores, *(update.source for update in stage.aside.updates))
    size = max((value.aval.size for value in written), default=1)  # An earlier stage may have taken over its values.
    blocks = min(ceil_div(size, _ALONE_THREADS), chain.gpu.multiprocessors)
    work = Work(chain, number, Grid(blocks, _ALONE_THREADS))
    binding = _bound(chain, number, work, buffers)
    arguments = tuple(binding.parameters.values())
    launch = Launch(blocks=blocks, threads=_ALONE_THREADS, shared_bytes=work.totals_bytes, arguments=arguments)
    header, bounds = "chains/kernels/passes.cuh", str(_ALONE_THREADS)
    return Entry("rows", "jc::chain", header, work.lines, bounds, "run_alone", binding, [launch])


def _bound(chain: Chain, number: int, work: Work, buffers: Buffers) -> Binding:
    """Binds the generated struct, and the flag that lets the next launch start early."""
    values: list[Argument] = [buffers.pointer(value, number) for value in (*work.reads, *work.writes)]
    values += map(constant_bytes, work.constants)
    parameters = {f"{kind} {name}": value for (kind, name), value in zip(work.parameters, values, strict=True)}
    parameters["int releases"] = struct.pack("<i", number + 1 < len(chain.stages))
    return Binding(f"Work{braced(name for _, name in work.parameters)}, releases", parameters)


def _constants(products: Sequence[ThinProduct], tiling: Tiling, ring: Ring) -> list[str]:
    weight, (rows, _, terms) = products[0].weight, products[0].shape
    constants = {
        **{"Rows": rows, "Terms": terms, "TileN": tiling.columns, "TileK": tiling.terms, "KMajorB": weight.run == 1},
        **{"Cluster": tiling.cluster, "Warps": WARPS, "Slots": ring.slots, "SlotBytes": tiling.slot_bytes},
        **{"ChunkSlots": tiling.chunk_slots, "InFlight": ring.in_flight, "SharedBytes": ring.shared_bytes},
    }
    firsts = [0, *itertools.accumulate(tiling.tiles)][:-1]
    passed = " + ".join(f"(tile >= {first})" for first in firsts)
    members = [
        f"using Element = {headers.ELEMENTS[products[0].left.aval.dtype.name]};",
        f"static constexpr int member_of(unsigned tile) {{ return {passed} - 1; }}",
        _by_member("first_tile", firsts),
        _by_member("run_of", [each.weight.run for each in products]),
    ]
    if weight.bits < 16:  # These are what dequantize.cuh asks for.
        zero_points = [table for table in weight.tables if table.name == "zero_points"]
        constants |= {"HasScales": False, "HasZeroPoints": bool(zero_points), "ByTerms": False}
        constants |= {"WideFactors": not all(table.fits for table in zero_points), "ScaleBlock": tiling.terms}
        constants |= {"PartsB": 1, "ColumnRun": 1 if weight.run == 1 else 16 // weight.bits}
        members.append(f"using Format = {scale_factors.FORMATS[weight.dtype]};")
    return declared("C", constants, members)


def _by_member(name: str, values: Sequence[int]) -> str:
    choices = "".join(f"member == {index} ? {value} : " for index, value in enumerate(values[:-1]))
    return f"static constexpr unsigned {name}(int member) {{ return {choices}{values[-1]}; }}"


def _weight_type(product: ThinProduct) -> str:
    def factors(table: Table) -> str:
        layout = f"{table.blocks[0]}, {table.blocks[1]}, {str(table.k_major).lower()}"
        return f"Factors<C, {_FACTOR_TYPES[table.dtype]}, {FACTOR_BITS[table.dtype]}, {layout}>"

    if product.weight.bits == 16:
        return "PlainWeight<C>"
    types = {table.name: factors(table) for table in product.weight.tables}
    return f"QuantizedWeight<C, {types.get('scales', 'Absent')}, {types.get('zero_points', 'Absent')}>"


def _maps(product: ThinProduct, tiling: Tiling, pointers: Sequence[Pointer]) -> Iterator[TensorMap]:
    """Yields the tensor maps of a weight: that of its values' bytes, and those of its tables."""
    weight, (_, columns, terms) = product.weight, product.shape
    if weight.run == 1:
        (line, *outer), (width, lines) = (terms, columns, 1), (tiling.terms, tiling.columns)
    else:
        (line, *outer), (width, lines) = (weight.run, terms, columns // weight.run), (tiling.columns, tiling.terms)
    line, width = line * weight.bits // 8, min(width * weight.bits // 8, _SWIZZLE)
    first, *others = pointers
    yield TensorMap(first.buffer, (line, *outer), (1, line, line * outer[0]), (width, lines, 1), width, first.offset)
    for table, pointer in zip(weight.tables, others):
        bits, count = FACTOR_BITS[table.dtype], table.counts[table.k_major]
        size, pitch = max(1, bits // 8), round_up(table.line_bits // 8, TMA_ALIGNMENT)
        items, lines = box_of(table, tiling.columns, tiling.terms)
        extents, box = (table.line_bits // 8 // size, count, 1), (items * bits // 8 // size, lines, 1)
        yield TensorMap(pointer.buffer, extents, (size, pitch, pitch * count), box, 0, pointer.offset)
