"""Plans the joint kernel from the three direct ones that it replaces, and generates its source."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from jax_cutlass.backends import headers
from jax_cutlass.backends.instance import Binding, declared
from jax_cutlass.backends.kernel import Kernel
from jax_cutlass.backends.ports import Buffer
from jax_cutlass.epilogue.codegen import member
from jax_cutlass.plan import Config, Gpu, Placement, ceil_div
from jax_cutlass.runtime.compiler import Source
from jax_cutlass.variants.conv.direct import ports
from jax_cutlass.variants.conv.direct.kernel import MERGING_BYTES, DirectKernel
from jax_cutlass.variants.conv.direct.placing import Placer
from jax_cutlass.variants.conv.direct.problem import Oriented, Problem
from jax_cutlass.variants.conv.direct.tiling import Block, block_of, warps_with
from jax_cutlass.variants.conv.windows import FILTER, IMAGE, RESULT

_LANE_BYTES, _STAGES = 4, 8  # A thread moves so much of a row, and loads about so many rows ahead.
_BASE_REGISTERS = 36
_LEAST_RUN = 32


class Runs(NamedTuple):
    """How the steps along the axis are divided between threads, each of which has so many features."""

    features: int
    stages: int
    lanes: int
    block: Block
    resident: int
    steps: range
    per_image: int
    images: int

    @classmethod
    def of(cls, problem: Problem, gpu: Gpu) -> Self:
        (window,) = problem.windows
        taps, most = window.extents[FILTER], _LANE_BYTES // problem.item_size
        features = math.gcd(most, problem.groups)
        stages = taps * max(1, _STAGES // taps // max(1, len(problem.loads)))
        registers = _BASE_REGISTERS + (5 * taps + problem.held) * features + stages * (1 + len(problem.loads))
        warps, lanes = warps_with(registers), problem.groups // features
        block = block_of(lanes, features * problem.item_size, warps, True)
        steps = range(min(0, -window.padding), max(window.extents[IMAGE], window.extents[RESULT] - window.padding))
        resident = warps // block.warps
        slots = max(1, resident * gpu.multiprocessors // ceil_div(lanes, block.lanes)) * block.slots
        # Of the counts that make up to four waves, this takes the one whose last wave ends first.
        counts = range(1, max(1, min(4 * slots // problem.images, len(steps) // _LEAST_RUN)) + 1)
        count = min(counts, key=lambda x: ceil_div(x * problem.images, slots) * (ceil_div(len(steps), x) + _LEAST_RUN))
        count = ceil_div(len(steps), ceil_div(len(steps), count))
        return cls(features, stages, lanes, block, resident, steps, count, problem.images)

    @property
    def length(self) -> int:
        return ceil_div(len(self.steps), self.per_image)

    @property
    def lane_blocks(self) -> int:
        return ceil_div(self.lanes, self.block.lanes)

    @property
    def parts(self) -> int:
        return ceil_div(self.images * self.per_image, self.block.slots)


@dataclass(frozen=True, eq=False, kw_only=True)
class JointKernel(DirectKernel):
    """An fprop whose graph's last output is the cotangent, and whose one other operand is the filter of the dgrad.

    Its own outputs are the graph's others, and then the gradients of the image and of the filter.
    """

    runs: Runs
    is_reversed: bool  # Whether that filter's taps run against the fprop's.

    @classmethod
    def of(cls, fprop: Kernel, dgrad: Kernel, wgrad: Kernel) -> Self:
        """The fprop's graph must end in the cotangent."""
        own, adjoint, summed = map(Oriented.of, (fprop, dgrad, wgrad))
        runs, dtype, graph = Runs.of(Problem.of(own, fprop), fprop.gpu), fprop.problem.math.dtype, fprop.graph

        def place(kernel: Kernel, oriented: Oriented, part: int) -> Placement:
            labels = kernel.fused.arrays[oriented.convolution.parts.index(part)]
            return _placer(kernel, oriented).place(part, labels, dtype)

        placer, threads = _placer(fprop, own), runs.block.threads
        inputs, outputs = (
            tuple(Buffer(x.dtype, placer.place(RESULT, x.labels, x.dtype)) for x in arrays)
            for arrays in (graph.inputs, graph.outputs[:-1])
        )
        filter_sums = _placer(wgrad, summed).place(FILTER, wgrad.graph.labels, "float32")
        changes: dict[str, Any] = dict(
            config=Config(schedule="sliding", tile_m=1, tile_n=runs.features, stages=runs.stages),
            resources=replace(fprop.resources, stages=runs.stages, shared_bytes=threads * MERGING_BYTES),
            operands=tuple(place(fprop, own, part) for part in own.convolution.parts[:2]),
            inputs=inputs,
            others=(place(dgrad, adjoint, FILTER),),
            outputs=(*outputs, Buffer(dtype, place(dgrad, adjoint, RESULT)), Buffer("float32", filter_sums)),
            tuned=None,
        )
        return cls(**vars(fprop) | changes, runs=runs, is_reversed=adjoint.windows[0].dilation > 0)

    @property
    def epilogue(self) -> ports.Ports:
        runs, first_output = self.runs, len(self.operand_placements)
        return ports.Ports(
            self.graph, self.inputs, self.outputs[:-2], runs.features, runs.lanes, runs.parts, first_output
        )

    @property
    def launch_shape(self) -> tuple[int, int, int]:
        return self.runs.parts * self.runs.lane_blocks, self.runs.block.threads, self.runs.resident

    def source(self) -> Source:
        runs, problem = self.runs, self.grid.tile.problem
        (window,) = problem.windows
        constants = {
            **dict(zip(("ImageExtent", "Taps", "ResultExtent"), window.extents), Padding=window.padding),
            **dict(Features=runs.features, Stages=runs.stages, Reversed=self.is_reversed),
            **dict(Runs=runs.per_image, RunSteps=runs.length, Items=runs.images * runs.per_image),
            **dict(FirstStep=runs.steps.start, LastStep=runs.steps.stop, FilterItems=problem.count(FILTER)),
            **dict(Lanes=runs.block.lanes, Slots=runs.block.slots, LaneBlocks=runs.lane_blocks, AllLanes=runs.lanes),
            **dict(SharedBytes=self.resources.shared_bytes, Overlaps=self.gpu.architecture.overlaps),
        }
        members = [line for array in self._arrays for line in array.declaration()]
        epilogue, cotangent = self.epilogue, member("out", len(self.graph.outputs) - 1, 0)
        element = headers.ELEMENTS[self.problem.math.dtype]
        body = epilogue.for_features([f"kept[i] = {element}::decode({element}::encode(v.{cotangent}));"])
        keep = ports.method(f"void keep({epilogue.parameters}, float (&kept)[{runs.features}])", body)
        lines = [*declared("C", constants, members), *epilogue.declaration(keep)]
        return self.unit(["joint/kernel"], "joint", lines, "Joint<C, Epilogue>")

    @property
    def _arrays(self) -> list[ports.Array]:
        dtype, count, first = self.problem.math.dtype, self.runs.features, len(self.operand_placements)
        (gradient, sums), last = self.outputs[-2:], first + len(self.outputs) - 1
        return [
            ports.Array("image", self.image, dtype, self.operands[self.image], count),
            ports.Array("filter", 1 - self.image, dtype, self.operands[1 - self.image], count),
            ports.Array("adjoint", first - 1, dtype, self.others[0], count),
            ports.Array("gradient", last - 1, dtype, gradient.placement, count),
            ports.Array("parts", last, "float32", sums.placement, 1, self.runs.parts),
        ]

    def binding(self) -> Binding:
        image, filter, *others = (array.binding() for array in self._arrays)
        return ports.joined([image, filter, self.epilogue.binding(), *others])

    def results(self) -> list[jax.ShapeDtypeStruct]:
        (gradient, sums), parts = self.outputs[-2:], self.runs.parts
        own = (gradient.placement.shape, gradient.dtype), ((parts, *sums.placement.shape), "float32")
        return [*self.epilogue.results(), *(jax.ShapeDtypeStruct(shape, jnp.dtype(dtype)) for shape, dtype in own)]

    def finished(self, written: Sequence[jax.Array]) -> list[jax.Array]:
        own = self.epilogue.finished(written[:-2], self.grid.tile.problem.count(RESULT))
        return [*own, written[-2], lax.reduce_sum(written[-1], [0])]

    def describe(self) -> str:
        work = f"a thread has {self.runs.features} features of {self.runs.length} rows"
        return f"{work}, computes their sums again, and takes both gradients"


def _placer(kernel: Kernel, oriented: Oriented) -> Placer:
    return Placer(oriented, {"Row": oriented.windows[0]}, kernel.layout.sizes)
