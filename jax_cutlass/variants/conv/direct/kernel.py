"""Generates a direct kernel's source and its recipe. The source holds all extents, so that addresses are constants."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax

from jax_cutlass.backends import headers
from jax_cutlass.backends.instance import Binding, declared
from jax_cutlass.backends.kernel import Kernel
from jax_cutlass.backends.source import ARITHMETIC_FLAGS, entry
from jax_cutlass.runtime.compiler import Source
from jax_cutlass.runtime.recipe import Launch, Recipe
from jax_cutlass.variants.conv.direct.cost import Grid
from jax_cutlass.variants.conv.direct.ports import Array, Ports, joined
from jax_cutlass.variants.conv.direct.walks import UNIT, constants_of
from jax_cutlass.variants.conv.windows import FILTER, RESULT

PREFIX = "jax_cutlass_direct"
MERGING_BYTES = 64  # Each thread passes so many bytes at a time to those that merge a block's sums.


@dataclass(frozen=True, eq=False, kw_only=True)
class DirectKernel(Kernel):
    """A planned kernel of the direct family. `image` is the index of the operand that it slides along."""

    grid: Grid
    image: int

    @property
    def is_wgrad(self) -> bool:
        return self.grid.tile.problem.is_wgrad

    @property
    def epilogue(self) -> Ports:
        tile, first_output = self.grid.tile, len(self.operand_placements)
        return Ports(self.graph, self.inputs, self.outputs, tile.features, tile.lanes, self.grid.parts, first_output)

    @property
    def launch_shape(self) -> tuple[int, int, int]:
        """The count of blocks in the grid, of threads in a block, and of blocks that share a multiprocessor."""
        return self.grid.blocks, self.grid.block.threads, self.grid.resident

    def source(self) -> Source:
        grid, tile, rows = self.grid, self.grid.tile, self.grid.tile.rows
        constants = {
            **dict(Features=tile.features, Groups=tile.groups, Channels=tile.channels, Turns=tile.turns),
            **dict(GroupFeatures=tile.problem.features, GroupChannels=tile.problem.channels, Stages=tile.stages),
            **dict(
                Runs=grid.runs, RunSteps=grid.run_steps, FirstStep=grid.first_step, LastStep=rows.reading_steps.stop
            ),
            **dict(LeadingStep=rows.leading_step, ClosingStep=rows.closing_step, IsWgrad=self.is_wgrad),
            **dict(Lanes=grid.block.lanes, Slots=grid.block.slots, LaneBlocks=grid.lane_blocks, AllLanes=tile.lanes),
            **dict(Items=grid.items, Parts=grid.parts, SharedBytes=self.resources.shared_bytes),
            **dict(Batch=tile.problem.images, Images=tile.images, ImageSlots=tile.image_slots),
            "HasInside": rows.steps * rows.positions >= 2 * rows.live > 2 * rows.positions,
            # Otherwise, a line that is added and lies outside the image still has the zeros that it starts as.
            **dict(ClearsLines=rows.advance > 1 or rows.spacing > 1, Overlaps=self.gpu.architecture.overlaps),
        }
        axes = {f"Outer{index}": constants_of(x) for index, x in enumerate([*tile.outer, UNIT, UNIT, UNIT][:3])}
        axes |= {"Rows": rows.constants(), "Columns": tile.columns.constants()}
        members = [line for name, each in axes.items() for line in declared(name, each, ())[:-1]]
        members += [line for array in self._arrays for line in array.declaration()]
        members.append(f"using Element = {headers.ELEMENTS[self.problem.math.dtype]};")
        multiplier = f"direct/{tile.multiplier.lower()}"
        if self.is_wgrad:
            members.append(f"static constexpr int64_t kFilterItems = {tile.problem.count(FILTER)};")
            return self.unit(
                ["direct/wgrad", multiplier],
                "wgrad",
                declared("C", constants, members),
                f"Wgrad<C, {tile.multiplier}<C>>",
            )
        lines = [*declared("C", constants, members), *self.epilogue.declaration()]
        return self.unit(["direct/fprop", multiplier], "fprop", lines, f"Fprop<C, {tile.multiplier}<C>, Epilogue>")

    def unit(self, included: Sequence[str], kind: str, declarations: Iterable[str], template: str) -> Source:
        config = self.config
        name = f"{PREFIX}_{config.schedule}_{config.tile_m}x{config.tile_n}_{self.problem.math.dtype}_{kind}"
        kernel = entry(name, "{1}, {2}".format(*self.launch_shape), f"{template}::run", self.binding())
        includes = (f'#include "variants/conv/{header}.cuh"' for header in included)
        lines = [*includes, "namespace jc::direct {\n", *declarations, kernel, "}\n"]
        flags = f"-arch=sm_{self.gpu.capability}", *ARITHMETIC_FLAGS, *["-fmad=false"] * self.problem.invariant
        return Source(name, "\n".join(lines), flags, headers.FOLDER, headers.SKIPPED)

    @property
    def _arrays(self) -> list[Array]:
        tile, dtype, other = self.grid.tile, self.problem.math.dtype, 1 - self.image
        image = Array("image", self.image, dtype, self.operands[self.image], tile.loaded)
        second = Array("result" if self.is_wgrad else "filter", other, dtype, self.operands[other], tile.features)
        sums = [Array("filter", 2, "float32", x.placement, 1, self.grid.parts) for x in self.outputs if self.is_wgrad]
        return [image, second, *sums]

    def binding(self) -> Binding:
        return joined(
            [*(array.binding() for array in self._arrays), *([] if self.is_wgrad else [self.epilogue.binding()])]
        )

    def recipe(self) -> Recipe:
        (blocks, threads, _), arguments = self.launch_shape, tuple(self.binding().parameters.values())
        size, overlaps = self.resources.shared_bytes, self.gpu.architecture.overlaps
        launch = Launch(blocks=blocks, threads=threads, shared_bytes=size, overlaps=overlaps, arguments=arguments)
        return Recipe((launch,))

    def results(self) -> list[jax.ShapeDtypeStruct]:
        """Returns the types of the arrays that it writes. Each part of a wgrad has sums of its own."""
        if self.is_wgrad:
            return [jax.ShapeDtypeStruct((self.grid.parts, *self.outputs[0].placement.shape), jnp.float32)]
        return self.epilogue.results()

    def finished(self, written: Sequence[jax.Array]) -> list[jax.Array]:
        """Returns its outputs in the shapes of their placements, given what it wrote."""
        if self.is_wgrad:
            return [lax.reduce_sum(written[0], [0])]
        return self.epilogue.finished(written, self.grid.tile.problem.count(RESULT))

    def describe(self) -> str:
        tile = self.grid.tile
        strip = f"a thread has {tile.features} features of {tile.columns.positions} columns"
        return f"{strip}, and slides along {self.grid.run_steps * tile.rows.positions} rows"
