"""Defines the variant for symmetric sums. Only lowering makes one, so it has no rules for JAX or shards."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import jax

from jax_cutlass.backends import key
from jax_cutlass.backends.kernel import Draft, FusedProduct, Kernel
from jax_cutlass.backends.planning import TooLarge
from jax_cutlass.backends.variant import Additions
from jax_cutlass.epilogue.graph import Graph
from jax_cutlass.ir.program import Step
from jax_cutlass.plan import Config, Gpu, Layout, Problem, ceil_div
from jax_cutlass.plan.geometry import geometry
from jax_cutlass.plan.problem import OwnPolicies
from jax_cutlass.primitives.product import Product
from jax_cutlass.primitives.variant import DrawSizes, Variant

# In these tiles, whole warps hold each square that is as wide as the tile.
TILES = {"cooperative": ((64, 64), (128, 128), (192, 192), (256, 128)), "pingpong": ((64, 64), (128, 128))}
MAX_SIDE = 2**21  # The scheduler counts the cells of a triangle in 32 bits.
_TRANSPOSING_WORK = 6  # The epilogue takes as long to transpose an element as for so many instructions.


def refusal(config: Config) -> str | None:
    """Returns why a config of the Hopper family cannot run a symmetric product, if it cannot."""
    if (config.tile_m, config.tile_n) not in TILES.get(config.schedule, ()):
        tiles = (f"{schedule} {m}x{n}" for schedule, own in TILES.items() for m, n in own)
        return f"cannot transpose its tile, as a symmetric product does: use one of {', '.join(tiles)}"
    if config.divides_k:
        return "divides K, which symmetric products do not: drop cluster_k, split_k and stream_k"
    return None


@dataclass(frozen=True)
class Triangular(Problem):
    """A problem whose tiles cover the lower triangle, as cuda/triangle.cuh arranges them."""

    raster_swizzle = 4  # The 16 multiprocessors that merge their requests then have a square of tiles.

    def tiles(self, config: Config) -> int:
        least, side = sorted(geometry(config).cluster_tile)
        count = ceil_div(self.n, side)
        return count * (count + 1) // 2 * (side // least) * self.batch

    @functools.cached_property
    def stand_ins(self) -> tuple[tuple[float, Problem], ...]:
        """The problem with twice its epilogue, since a tile runs that for its mirror image too."""
        own = self.demands
        twice = replace(own, loads=2 * own.loads, stores=2 * own.stores, work=2 * own.work + _TRANSPOSING_WORK)
        return ((1.0, replace(self, demands=twice)),)


@dataclass(frozen=True)
class Symmetric(Variant):
    """The variant of a dense product whose sums are taken to be the same if two labels of the result change places.

    Those are its only rows and its only columns. The epilogue need not be symmetric.
    """

    side: int  # The extent of both labels.
    order: tuple[int, ...] = ()  # In a call, this transposes the left operand to the right one's labels.

    commutes = can_gate = False
    policies = OwnPolicies("symmetric products", "variants/symmetric/cuda", ("hopper",), refusal)

    # Planning, the source and the launch.

    def folds(self, sizes: Mapping[int, int], fused: FusedProduct, gpu: Gpu, config: Config | None) -> list[Layout]:
        """Returns the layouts in which no part of the rows or the columns has become a batch."""
        layouts = super().folds(sizes, fused, gpu, config)
        if square := [each for each in layouts if each.extent("m") == each.extent("n") == self.side]:
            return square
        raise TooLarge

    def problem(self, dense: Problem, layout: Layout) -> Problem:
        return Triangular.like(dense)

    def additions(self, kernel: Kernel) -> Additions:
        return Additions("_symmetric", {"Mirrors": True})

    def key_words(self, draft: Draft) -> Iterable[str]:
        return key.product_words(draft.posed, "symmetric", key.extents(draft.posed))

    def details(self, kernel: Kernel) -> Iterator[str]:
        yield "its sums are symmetric, so it computes one triangle and stores it twice"

    # The call and the tuner.

    def for_kernel(
        self, step: Step, spec: Product, graph: Graph, sizes: Mapping[int, int]
    ) -> tuple[Product, Graph, Mapping[int, int]]:
        rows = [axis for axis, label in enumerate(spec.lhs) if label not in spec.rhs]
        order = tuple(x for label in spec.rhs for x in ([spec.lhs.index(label)] if label in spec.lhs else rows))
        return replace(spec, variant=replace(self, order=order)), graph, sizes

    def for_tuning(self, arrays: list[jax.Array], sizes: Mapping[int, int], draw: DrawSizes) -> list[jax.Array]:
        """Makes the right operand the mirror image of the left one."""
        return [arrays[0], arrays[0].transpose(self.order), *arrays[2:]]
