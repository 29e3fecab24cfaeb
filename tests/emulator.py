"""Stands in for the GPU. It follows a kernel's recipe with NumPy, and runs its generated epilogue on the host.

So everything but the CUDA templates is tested without a GPU: fusion, layouts, padding, tensor maps and code.
"""

import functools
from dataclasses import replace

import attention_emulator
import encoded
import jax
import libraries
import numpy as np
import segments
import simt_emulator
from host import merge_states, run_function
from im2col import Image, Scattered
from structs import unpack, unpack_all

import jax_cutlass.backends.kernels as families
from jax_cutlass.backends.ports import SCATTERED, Kind
from jax_cutlass.backends.structs import EXTENTS, FACTOR_PITCHES, ITEM, PITCHES, STRIDES
from jax_cutlass.epilogue.codegen import generate
from jax_cutlass.epilogue.operations import REDUCTIONS, STATES
from jax_cutlass.fusion import lower
from jax_cutlass.lowering.target import find_gpu
from jax_cutlass.runtime import environment, ffi
from jax_cutlass.runtime.recipe import Several, TensorMap
from jax_cutlass.variants.gathered.variant import Gathered
from jax_cutlass.variants.prologue.variant import Prologue
from jax_cutlass.variants.quantized.variant import Quantized
from jax_cutlass.variants.ragged.variant import GROUPS
from jax_cutlass.variants.summed.ragged import SummedRagged
from jax_cutlass.variants.summed.variant import Summed
from jax_cutlass.variants.symmetric.variant import Symmetric


def install(monkeypatch):
    """Lowers for the CPU as for an H100, or JAX_CUTLASS_ARCH. Returns a list that collects the kernels."""
    kernels, plan, emit = [], lower.plan, families.emit
    graphs = attention_emulator.collect_graphs(monkeypatch)

    def launch(source, recipe, operands, results, aliases, steady=True):
        if simt_emulator.runs(source):
            run = functools.partial(simt_emulator.run, source, recipe, results, aliases)
            return jax.pure_callback(run, results, *map(encoded.packed, operands))
        if attention_emulator.is_attention(source):
            run = functools.partial(attention_emulator.run, source, graphs[-1], recipe, results, aliases)
            return jax.pure_callback(run, results, *operands)
        operands = [encoded.packed(x) for x in operands]
        return jax.pure_callback(functools.partial(_run, kernels[-1], recipe, results), results, *operands)

    monkeypatch.setattr(
        lower,
        "plan",
        lambda site, target: plan(site, replace(target, gpu=find_gpu(environment.arch() or "sm90"))),
    )
    monkeypatch.setattr(families, "emit", lambda kernel: kernels.append(kernel) or emit(kernel))
    monkeypatch.setattr(ffi, "launch", launch)
    libraries.install(monkeypatch, kernels)
    return kernels


def _strided(buffer, offset, shape, strides):
    """NumPy refuses a view that leaves the buffer."""
    return np.ndarray(shape, buffer.dtype, buffer.reshape(-1).view(np.uint8), offset, strides)


def _mapped(buffers, map):
    """As [z2, z1, z0, y, x], having checked what the driver would."""
    assert map.offset % 16 == 0 and all(stride % 16 == 0 for stride in map.strides[1:])
    width = map.box[0] * map.strides[0]
    assert 0 < min(map.box) <= max(map.box) <= 256
    assert width == map.swizzle in (32, 64, 128) or (map.swizzle == 0 and width % 16 == 0)
    buffer = buffers[map.buffer]
    by_parts = buffer.dtype == np.complex64
    view = _strided(
        buffer.reshape(-1).view(np.float32) if by_parts else buffer, map.offset, map.extents[::-1], map.strides[::-1]
    )
    return (view.view(np.complex64) if by_parts else view)[(None,) * (5 - view.ndim)]


def _sides(kernel, buffers, arguments, port, shape):
    """A view for each member of the port."""
    first = next(arguments)
    size = buffers[first.buffer].itemsize
    offsets = [first.offset + side * size for side in range(len(port.members))]
    if isinstance(first, TensorMap):
        _mapped(buffers, first)
        strides = (0,) * (5 - len(first.strides)) + first.strides[::-1]
        assert all(x == y or (y == 1 and not stride) for x, y, stride in zip(first.extents, shape[::-1], first.strides))
    else:
        given = unpack(STRIDES, next(arguments))
        strides = [stride * port.placement.item_size for stride in (*given.outer[::-1], given.row, given.column)]
        assert first.offset % first.alignment == 0 and first.offset + first.size == buffers[first.buffer].nbytes
        if port.mapped:
            map = next(arguments)
            _mapped(buffers, map)
            assert (map.buffer, map.offset, map.extents) == (first.buffer, first.offset, shape[::-1])
            assert all(x == y for x, y, extent in zip(map.strides[::-1], strides, shape) if extent > 1)
    if port.kind in SCATTERED:
        view_of = functools.partial(_strided, buffers[first.buffer], first.offset, strides=strides)
        return {port.members[0]: Scattered(next(arguments), kernel.layout.phases > 1, shape, view_of)}
    return {
        name: _strided(buffers[first.buffer], offset, shape, strides) for name, offset in zip(port.members, offsets)
    }


def _parts(kernel, role, extent):
    """A mask for each part, as reductions.cuh divides the rows between warps and the columns between tiles."""
    index = np.arange(extent)
    owner = index // (kernel.parts.rows if role == "m" else kernel.parts.columns)
    if role == "m" and not kernel.parts.sliced:
        owner = owner * 4 + index // 16 % 4
    return owner == np.arange(kernel.parts.count(role, extent))[:, None]


def _states_of_parts(values, port, kernel):
    def states(rows, columns):
        part = values[..., rows, :][..., columns]
        part = part.mT if port.reduced == ("m",) else part
        part = part.reshape(*part.shape[:3], 1, part[0, 0, 0].size) if len(port.reduced) == 2 else part
        return np.expand_dims(merge_states(STATES[port.reduction], part), 3 if port.reduced == ("m",) else 4)

    rows, columns = (_parts(kernel, *x) if x[0] in port.reduced else [np.s_[:]] for x in zip("mn", values.shape[3:]))
    return np.block([[states(own, each) for each in columns] for own in rows])


def _reduce_in_parts(values, port, kernel):
    if port.reduction in STATES:
        return _states_of_parts(values.real, port, kernel)
    combine = {"kSum": np.add, "kMax": np.maximum, "kMin": np.minimum}[REDUCTIONS[port.reduction]]
    limits = (np.iinfo(port.dtype).min, np.iinfo(port.dtype).max) if "int" in port.dtype else (-np.inf, np.inf)
    initial = {np.add: 0, np.maximum: limits[0], np.minimum: limits[1]}[combine]
    values = values.astype(port.dtype)
    for role in port.reduced:
        axis = {"m": 3, "n": 4}[role]
        parts = (values.compress(part, axis) for part in _parts(kernel, role, values.shape[axis]))
        values = np.stack([combine.reduce(part, axis, port.dtype, initial=initial) for part in parts], axis)
    return values


def _matrix(kernel, buffers, arguments, outer, free, k_major, alignment):
    """An operand of the warp family, as a tensor map would give it."""
    pointer, given = next(arguments), unpack(PITCHES, next(arguments))
    line, pitches, offset, size = given.line, given.outer, given.offset, given.size
    buffer, extents = buffers[pointer.buffer], (free, kernel.problem.k)[:: 1 if k_major else -1]
    assert size == pointer.size == buffer.nbytes and not any(x % alignment for x in (line, *pitches, offset))
    return _strided(buffer, offset, (*outer, *extents), (*pitches[::-1], line, buffer.itemsize))


def _unwindowed(view):
    """An operand of a ragged sum, whose map has a window of terms at each start."""
    return np.concatenate([view[:, :, :, 0], view[:, :, -1, 1:]], 2)[:, :, None]


def _operands(kernel, buffers, arguments, outer):
    """A as [z2, z1, z0, m, k], and each part of B as [z2, z1, z0, k, n]."""
    problem, interleaved = kernel.problem, kernel.problem.demands.interleaved
    parts = 1 if interleaved else kernel.graph.accumulators
    if isinstance(kernel.fused.variant, Quantized):
        return _quantized_operands(kernel, buffers, arguments, outer, parts)
    image = Image(kernel, buffers, arguments) if kernel.problem.demands.im2col else None
    if kernel.config.family == "hopper":
        operands = [_mapped(buffers, next(arguments)) for _ in range((not image) + parts)]
        operands = list(map(_unwindowed, operands)) if kernel.layout.group_mode == "k_grouped" else operands
    else:
        sides = [(problem.m, problem.k_major_a, problem.alignment_a)] * (not image)
        sides += [(problem.n // parts, problem.k_major_b, problem.alignment_b)] * parts
        operands = [_matrix(kernel, buffers, arguments, outer, *side) for side in sides]
    if image:
        b = operands[0].astype(problem.math.accumulator)
        return image, b.mT if problem.k_major_b else b
    first, second = kernel.fused.conjugates[:: -1 if kernel.layout.swapped else 1]
    a, *bs = (
        (x.conj() if conjugate else x).astype(problem.math.accumulator)
        for x, conjugate in zip(operands, (first, second, second))
    )
    return [a if problem.k_major_a else a.mT, *(b.mT if problem.k_major_b else b for b in bs)]


def _quantized_operands(kernel, buffers, arguments, outer, parts):
    """As `_operands`, with their tables applied."""
    problem, dequant = kernel.problem, kernel.problem.demands.dequant
    packing, columns = kernel.operands[1].packing, problem.n // parts

    def read(free, k_major, packing=1):
        extents = (free, problem.k)[:: 1 if k_major else -1]
        if kernel.config.family == "hopper":
            view = _mapped(buffers, next(arguments))
        else:
            pointer, given = next(arguments), unpack(PITCHES, next(arguments))
            buffer, shape = buffers[pointer.buffer], (*outer, extents[0], -(-extents[1] // packing))
            view = _strided(buffer, given.offset, shape, (*given.outer[::-1], given.line, buffer.itemsize))
        view = encoded.unpacked(view, dequant.values)[..., : extents[1]] if packing > 1 else view
        assert view.shape[-2:] == extents
        return (view.mT if k_major else view).astype(np.float32)

    def table(blocks, extents):
        """With an item for each entry. Blocks and extents are of its lines, and then along them."""
        first, counts = next(arguments), tuple(-(-extent // block) for extent, block in zip(extents, blocks))
        if isinstance(first, TensorMap):
            view = _mapped(buffers, first)
        else:
            given, buffer = unpack(FACTOR_PITCHES, next(arguments)), buffers[first.buffer]
            line, pitches = given.line, given.outer
            assert not any(x % first.alignment for x in (line, *pitches, first.offset))
            view = _strided(buffer, first.offset, (*outer, *counts), (*pitches[::-1], line, buffer.itemsize))
        assert view.shape[-2:] == counts and view.dtype == (
            "float32" if not dequant or dequant.wide else problem.math.dtype
        )
        rows, items = (np.arange(extent) // block for extent, block in zip(extents, blocks))
        return view[..., rows[:, None], items].astype(np.float32)

    a, bs = read(problem.m, problem.k_major_a), [read(columns, problem.k_major_b, packing) for _ in range(parts)]
    if scales := problem.demands.block_scales:
        a = a * table((1, scales.left), (problem.m, problem.k)).mT if scales.left else a
        return [a.mT, *(b * table(scales[1:], b.shape[-2:]) if scales.right else b for b in bs)]

    def decoded(b):
        b = b.mT if dequant.by_terms else b
        scales = table((dequant.block, 1), b.shape[-2:]) if dequant.scaled else 1
        zeros = table((dequant.block, 1), b.shape[-2:]) if dequant.shifted else 0
        b = (b - (zeros if dequant.wide else np.rint(zeros))) * scales  # in 16 bits they join the code's excess
        return (b.mT if dequant.by_terms else b).astype(problem.math.dtype).astype(np.float32)

    return [a.mT, *map(decoded, bs)]


def _summed_operands(kernel, buffers, arguments, variant, steps):
    """Returns A and B of a sum of products, joined along K from the tensor maps that each step would read."""
    later = [([next(arguments), next(arguments)], next(arguments)) for _ in variant.later]
    first, tile_k = (next(arguments), next(arguments)), kernel.problem.math.tile_k
    assert all([(x.box, x.swizzle) for x in first] == [(x.box, x.swizzle) for x in maps] for maps, _ in later)
    starts = [(first, 0), *((maps, np.frombuffer(start, np.int32).item()) for maps, start in later)]
    pairs = [(_operands(kernel, buffers, iter(maps), None), start) for maps, start in starts]

    def fetched(k):
        (a, b), k = [(pair, k - start) for pair, start in pairs if k >= start][-1]
        boxes = a[..., k : k + tile_k], b.mT[..., k : k + tile_k]
        return [np.pad(box, [(0, 0)] * 4 + [(0, tile_k - box.shape[-1])]) for box in boxes]

    a, b = (np.concatenate(boxes, -1) for boxes in zip(*(fetched(step * tile_k) for step in range(steps))))
    return a, b.mT


def _gathered_operands(kernel, buffers, arguments):
    """Returns A and B from the launch's arguments, for a kernel that gathers one of them by an index."""
    problem, summed = kernel.problem, kernel.layout.group_mode == "k_grouped"
    indices = buffers[next(arguments).buffer]
    pitch, count = (unit * np.frombuffer(next(arguments), np.int32).item() for unit in (16, 1))

    def read(free, k_major):
        if free != problem.demands.gathered:
            view = _mapped(buffers, next(arguments))
            view = _unwindowed(view) if summed else view
        else:
            pointer, width = next(arguments), getattr(problem, free if summed else "k")
            assert pointer.size == count * pitch and k_major != summed
            tokens = _strided(buffers[pointer.buffer], 0, (count, width), (pitch, 2))
            view = tokens[indices.clip(0, count - 1)][None, None, None]
        return (view if k_major == (free == "m") else view.mT).astype(np.float32)

    parts = 1 if problem.demands.interleaved else kernel.graph.accumulators
    return [read("m", problem.k_major_a), *(read("n", problem.k_major_b) for _ in range(parts))]


def _mirrored(kernel, sums):
    """The sums as a symmetric kernel has them: each square above the diagonal is the transpose of one below it."""
    squares = np.arange(sums.shape[-1]) // kernel.config.tile_n
    return np.where(squares[:, None] >= squares, sums, sums.mT)


def _after_prologue(kernel, buffers, arguments, a):
    """Returns A as the main loop multiplies it."""
    variant, given = kernel.fused.variant, {"acc0": a}
    assert next(arguments) == generate(variant.graph).constants
    for index in range(len(variant.operands)):
        vector = buffers[next(arguments).buffer]
        along_k = variant.additions(kernel).constants["SumsChannels"]
        assert vector.dtype == np.float32 and vector.shape == (a.shape[-1 if along_k else -2],)
        given[f"in{index}_0"] = vector if along_k else vector[:, None]
    return run_function(variant.graph, given)["out0_0"].astype(kernel.problem.math.dtype).astype(np.float32)


def _by_half(kernel, sums):
    return [sums[0][..., 0::2], sums[0][..., 1::2]] if kernel.problem.demands.interleaved else sums


def _computed(kernel, buffers, arguments, ports, accumulators):
    """The epilogue's values, with a view of the array for each result."""
    next(arguments)  # the function's constants
    given, shape = {f"acc{side}": x for side, x in enumerate(accumulators)}, accumulators[0].shape
    for port in ports:
        if port.buffer < len(kernel.inputs):
            lacks_last = kernel.layout.group_mode == "m_grouped" and "z0" in port.placement.roles
            own = (*shape[:2], shape[2] - lacks_last, shape[3], port.placement.shape[-1] if port.table else shape[4])
            views = _sides(kernel, buffers, arguments, port, own)
            if port.table:
                views = {name: segments.repeated(port.table, x, shape[4]) for name, x in views.items()}
            views = {name: x.read() if isinstance(x, Scattered) else x for name, x in views.items()}
            given |= {name: _with_zeros(x) if lacks_last else x for name, x in views.items()}
    computed = segments.run(kernel, ports, given) if kernel.graph.segment else run_function(kernel.graph, given)
    for port in ports:
        if port.buffer >= len(kernel.inputs):
            values = {name: computed[name] for name in port.members}
            if port.kind is Kind.SEGMENT_OUTPUT:
                values = {name: x[..., :: kernel.problem.demands.segments.width] for name, x in values.items()}
            if port.reduction:
                values = {name: _reduce_in_parts(each, port, kernel) for name, each in values.items()}
            for name, view in _sides(kernel, buffers, arguments, port, values[port.members[0]].shape).items():
                yield view, values[name]


def _with_zeros(array):
    """With one more group, of zeros."""
    return np.concatenate([array, np.zeros_like(array[:, :, :1])], 2)


def _groups_of(launch, buffers, extent, outer):
    """The group of each place along the ragged axis, as [z2, z1, 1, place]. `outer` ends with the count of groups."""
    _, sizes, described, items = launch.arguments
    given = unpack(GROUPS, described)
    strides, lead = given.strides, given.lead
    assert items.size == buffers[items.buffer].nbytes and sizes.size == buffers[sizes.buffer].nbytes
    sizes = _strided(buffers[sizes.buffer], 0, (*outer[:2], lead + outer[2]), [4 * x for x in (*strides[::-1], 1)])
    ends = np.cumsum(np.maximum(sizes, 0), -1, np.int64)
    groups = (ends[..., None] <= np.arange(extent)).sum(-2, keepdims=True) - lead
    return np.where(groups < 0, outer[2], groups)


def _run_ragged(kernel, recipe, buffers):
    """Each group's product is computed whole, with one more group for the rows in none."""
    lister, launch = recipe.launches
    arguments, summed = iter(launch.arguments), kernel.layout.group_mode == "k_grouped"
    extents = unpack(EXTENTS, next(arguments))
    m, k, (z0, z1, z2) = extents.m, extents.k, extents.batch
    assert next(arguments) == lister.arguments[-1]
    member = _groups_of(lister, buffers, k if summed else m, (z2, z1, z0)) == np.arange(z0 + (not summed))[:, None]
    if isinstance(kernel.fused.variant, SummedRagged):
        a, *bs = _summed_operands(kernel, buffers, arguments, kernel.fused.variant.second, extents.steps)
    elif isinstance(kernel.fused.variant, Gathered):
        a, *bs = _gathered_operands(kernel, buffers, arguments)
    else:
        a, *bs = _operands(kernel, buffers, arguments, (z2, z1, z0))
    if summed:
        sums = [np.where(member[..., None, :], a, 0) @ np.where(member[..., None], b, 0) for b in bs]
    else:
        sums = [_with_zeros(a @ b) for b in bs]
    for view, values in _computed(kernel, buffers, arguments, kernel.ports, _by_half(kernel, sums)):
        np.copyto(view, values, "unsafe", summed or member[..., None])


def _run_members(kernel, recipe, buffers):
    """Only the tiles of the list are written."""
    (launch,), shape = recipe.launches, kernel.resources.shape
    extents, items, *arrays = launch.arguments
    items, count = unpack_all(ITEM, buffers[items.buffer]), len(arrays[0].entries)
    assert unpack(EXTENTS, extents).items == len(items)
    for index, member in enumerate(kernel.members):
        own = [
            x.entries[index] if isinstance(x, Several) else x[len(x) // count * index :][: len(x) // count]
            for x in arrays
        ]
        arguments, member = iter(own), replace(member, ports=kernel.ports)
        a, b = _operands(member, buffers, arguments, (1, 1, 1))
        ((view, values),) = _computed(member, buffers, arguments, member.ports, [a @ b])
        for item in (each for each in items if each.outer[0] == index):
            assert (item.m, item.n) == view.shape[-2:]
            assert (item.first, item.last, item.steps) == (0, a.shape[-1], member.problem.steps)
            tile = np.s_[
                ...,
                item.row : item.row + shape.rows * shape.cluster_rows,
                item.column : item.column + shape.columns * shape.cluster_columns,
            ]
            view[tile] = values[tile]


def _run_dense(kernel, recipe, buffers):
    arguments = iter(recipe.launches[0].arguments)
    extents = unpack(EXTENTS, next(arguments))
    m, n, k_repeats, (z0, z1, z2) = extents.m, extents.n, extents.k_repeats, extents.batch
    if isinstance(kernel.fused.variant, Summed):
        a, *bs = _summed_operands(kernel, buffers, arguments, kernel.fused.variant, extents.steps)
    else:
        a, *bs = _operands(kernel, buffers, arguments, (z2, z1, kernel.layout.extent("z0")))
    if isinstance(kernel.fused.variant, Prologue):
        a = _after_prologue(kernel, buffers, arguments, a)
    if kernel.problem.demands.im2col:
        sums = [a.times(*bs, (z2, z1, z0))]
    else:
        sums = _by_half(kernel, [(a @ b).sum(2, keepdims=True) if k_repeats > 1 else a @ b for b in bs])
    assert sums[0].shape == (z2, z1, z0, m, n)
    if isinstance(kernel.fused.variant, Symmetric):
        sums = [_mirrored(kernel, *sums)]
    ports = kernel.ports
    if len(recipe.launches) > 1:
        ports, arguments = kernel.finish_ports, iter(recipe.launches[1].arguments[1:])
        assert next(arguments).size == buffers[-1].nbytes
    elif kernel.finish_ports:
        next(arguments)  # for a workspace
    for view, values in _computed(kernel, buffers, arguments, ports, sums):
        view[...] = values


@np.errstate(all="ignore")
def _run(kernel, recipe, results, *operands):
    written = [np.full(result.shape, -77).astype(result.dtype) for result in results]
    run = _run_members if kernel.members else _run_ragged if kernel.layout.group_mode else _run_dense
    run(kernel, recipe, [np.array(operand, order="C") for operand in operands] + written)
    return written
