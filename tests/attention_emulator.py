"""Follows the recipes of attention's kernels with NumPy, and skips the blocks that they would."""

import itertools
import re
from types import SimpleNamespace

import numpy as np
from host import run_function
from structs import unpack

from jax_cutlass.attention.kernels import source as generator
from jax_cutlass.attention.kernels.functions import FIRST_GRADIENT, INDICES
from jax_cutlass.attention.kernels.launches import EXTENTS, STRIDES
from jax_cutlass.attention.kernels.tiling import GRANULE, TILE_ROWS, Pass
from jax_cutlass.attention.spec import KEY


def is_attention(source):
    return source.name.startswith("jax_cutlass_attention_")


def collect_graphs(monkeypatch):
    """Returns a list that gets the graph and the wanted operands of each source that is generated."""
    graphs, score = [], generator.score
    monkeypatch.setattr(generator, "score", lambda *args: graphs.append(args) or score(*args))
    return graphs


def run(source, graph, recipe, results, aliases, *operands):
    written = [np.full(result.shape, 77).astype(result.dtype) for result in results]
    for operand, result in aliases.items():
        written[result] = np.array(operands[operand])
    buffers = [np.array(operand, order="C") for operand in operands] + written
    start, *launches = recipe.launches
    buffers[start.arguments[0].buffer][:] = 0
    with np.errstate(all="ignore"):
        for launch in launches:
            kernel = _Kernel(source, *graph, launch, buffers)
            kernel.forward() if kernel.kind is Pass.FORWARD else kernel.backward()
    return written


def _view(buffer, shape, strides):
    """NumPy refuses a view that leaves the buffer."""
    return np.ndarray(shape, buffer.dtype, buffer.reshape(-1).view(np.uint8), 0, strides)


class _Kernel:
    """One launch. Its arrays have the axes batch, head, group, and then two of query, key and width."""

    def __init__(self, source, graph, wanted, launch, buffers):
        self.kind, self.graph, self.wanted, self.buffers = Pass(launch.suffix), graph, wanted, buffers
        signature = re.search(rf"void {source.name}{launch.suffix}\((.*?)\) {{", source.text, re.DOTALL)[1]
        self.given = dict(zip(re.findall(r"(\w+)(?:,|$)", signature), launch.arguments, strict=True))
        constants = re.search(rf"struct {self.kind.name} {{(.*?)}};", source.text, re.DOTALL)[1]
        found = {x: int({"true": 1, "false": 0}.get(y, y)) for x, y in re.findall(r"k(\w+) = (\w+);", constants)}
        self.c, self.extents = SimpleNamespace(**found), unpack(EXTENTS, self.given["extents"])
        e = self.extents
        self.planes = e.planes * e.tile_groups // (e.heads * e.groups), e.heads, e.groups
        self.shape, self.fill = (*self.planes, e.queries, e.keys), np.frombuffer(self.given["fill"], np.float32)[0]
        assert launch.shared_bytes == self.c.SharedBytes <= 227 * 1024 and 0 < e.section <= e.planes

    def mapped(self, name, rows):
        map = self.given[f"{name}_map"]
        assert all(stride % 16 == 0 for stride in map.strides[1:]) and map.box[1:] == (rows, 1, 1, 1)
        return _view(self.buffers[map.buffer], map.extents[::-1], map.strides[::-1])

    def array(self, name, shape):
        buffer = self.buffers[self.given[name].buffer]
        return _view(buffer, shape, [x * buffer.itemsize for x in unpack(STRIDES, self.given[f"{name}_strides"]).of])

    def rows(self, name, planes, width):
        """Returns a result whose rows are those of the work tiles."""
        buffer, (*outer, query, key) = (
            self.buffers[self.given[name].buffer],
            unpack(STRIDES, self.given[f"{name}_strides"]).of,
        )
        count, stride = (self.extents.keys, key) if self.kind.is_transposed else (self.extents.queries, query)
        assert all(x % 8 == 0 for x in (*outer, stride, width))
        return _view(buffer, (*planes, count, width), [2 * x for x in (*outer, stride, 1)])

    def flat(self, name):
        return self.buffers[self.given[name].buffer].reshape(*self.planes, -1)

    def function(self, products, cotangents=0):
        values = {"acc0": products, "acc1": cotangents, "in0_0": np.arange(self.shape[3])[:, None]}
        values["in1_0"] = np.arange(self.shape[4])
        for index in range(len(self.graph.inputs) - INDICES):
            values[f"in{INDICES + index}_0"] = self.array(f"operand{index}", self.shape)
        return list(run_function(self.graph, values).values())

    def blocks(self, knows_dense):
        """Returns for each score whether its block is visited, and whether that runs the mask's code."""
        visited, partial = np.ones(self.shape, bool), np.zeros(self.shape, bool)
        if not self.c.Masked:
            return visited, partial
        table = self.array("table", (*self.planes, *(-(-n // GRANULE) for n in self.shape[3:])))
        sizes = (self.c.Columns, TILE_ROWS) if self.kind.is_transposed else (TILE_ROWS, self.c.Columns)
        for starts in itertools.product(*(range(0, n, size) for n, size in zip(self.shape[3:], sizes))):
            block = (..., *(slice(x, x + size) for x, size in zip(starts, sizes)))
            granules = [slice(x // GRANULE, -(-(x + size) // GRANULE)) for x, size in zip(starts, sizes)]
            bits = np.bitwise_or.reduce(table[(..., *granules)], (3, 4), keepdims=True)
            dense = knows_dense and self.flat("dense")[..., granules[0], None].any(3, keepdims=True)
            visited[block], partial[block] = (bits & 1 > 0) | dense, bits & 2 > 0
        return visited, partial

    def forward(self):
        e, counters = self.extents, self.buffers[self.given["counters"].buffer]
        if e.repeats and not counters[-1]:
            return
        query = self.mapped("rows", TILE_ROWS)
        key, value = (self.mapped(x, self.c.Columns).astype(np.float32) for x in ("columns", "second_columns"))
        score, kept = self.function(query.astype(np.float32) @ key.mT)
        visited, partial = self.blocks(e.repeats)
        score = np.where(visited, np.where(partial & ~kept, self.fill, score), -np.inf)
        sinks = self.array("sinks", (*self.planes, 1, 1)) if self.c.HasSinks else np.float32(-np.inf)
        maximum = np.fmax(np.fmax.reduce(score, -1, keepdims=True), sinks)
        shift = np.where(maximum == -np.inf, 0, maximum)
        weights = np.exp(score - shift).astype(query.dtype).astype(np.float32)
        total = weights.sum(-1, keepdims=True) + np.exp(sinks - shift)
        self.rows("out", self.planes, e.value_width)[:] = out = weights @ value / total
        if self.given["remainder"] != bytes(8):
            self.rows("remainder", self.planes, e.value_width)[:] = out - out.astype(query.dtype).astype(np.float32)
        self.flat("maxima")[:], self.flat("log_sums")[:] = maximum[..., 0], np.log(total[..., 0])
        if self.c.Masked and not e.repeats:
            dense = np.pad(maximum[..., 0] <= self.fill + 50, [(0, 0)] * 3 + [(0, -e.queries % TILE_ROWS)])
            self.flat("dense")[:], counters[-1] = dense.reshape(*self.planes, -1, GRANULE).any(-1), dense.any()

    def backward(self):
        e, kind = self.extents, self.kind
        rows = [self.mapped(x, TILE_ROWS) for x in ("rows", "second_rows")]
        columns = [self.mapped(x, self.c.Columns) for x in ("columns", "second_columns")]
        query, d_out, key, value = (
            x.astype(np.float32) for x in (columns + rows if kind.is_transposed else rows + columns)
        )
        if kind.is_transposed:
            statistics = self.mapped("statistics", 3)[..., :3, : e.queries].mT
        else:
            statistics = self.array("statistics", (*self.shape[:4], 3))
        maximum, log_sum, offset = np.split(statistics, 3, -1)
        products, (visited, partial) = query @ key.mT, self.blocks(True)
        score, kept, *_ = self.function(products)
        kept = kept | ~partial
        weights = np.where(visited, np.exp2((np.where(kept, score, self.fill) - maximum) * np.log2(np.e) - log_sum), 0)
        if self.c.Precise:
            excess = (weights * (d_out @ value.mT - offset)).sum(-1, keepdims=True)
            offset = offset + excess - self.array("statistics", (*self.shape[:4], 4))[..., 3:]
        outputs = self.function(products, weights * (d_out @ value.mT - offset))
        slopes, *terms = (np.where(visited & kept, x, 0) for x in outputs[FIRST_GRADIENT - 1 :])
        rounded = lambda x: x.astype(rows[0].dtype).astype(np.float32)
        slopes, weights = (
            rounded(slopes) + (rounded(slopes - rounded(slopes)) if self.c.Precise else 0),
            rounded(weights),
        )

        def store(name, sums):
            sums = sums.reshape(*self.planes[:2], -1, e.tile_groups, *sums.shape[3:]).sum(3)
            self.rows(name, sums.shape[:3], sums.shape[-1])[:] = sums

        if kind.has_slopes:
            store("of_slopes", slopes.mT @ query if kind.is_transposed else slopes @ key)
        if kind.has_weights:
            store("of_weights", weights.mT @ d_out)
        for index, each in zip(() if kind.is_transposed else self.wanted, terms):
            if KEY in self.graph.inputs[INDICES + index].labels:
                np.copyto(self.array(f"gradient{index}", self.shape), each, where=visited & kept)
            else:
                self.array(f"gradient{index}", (*self.shape[:4], 1))[:] = each.sum(-1, keepdims=True)
