"""Follows which columns of a product each element of a value depends on, to find what an epilogue can compute."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jax_cutlass.chains import steps
from jax_cutlass.chains.stages import WIDTHS, Ownership
from jax_cutlass.chains.weights import STRIP, ThinProduct
from jax_cutlass.fusion.chaining.constants import slices_of
from jax_cutlass.ir.program import Step


@dataclass(frozen=True, eq=False)
class Owners:
    """The first and the last strip of columns that each element of a value needs, in the order of the elements."""

    first: np.ndarray
    last: np.ndarray

    @classmethod
    def of(cls, product: ThinProduct) -> "Owners":
        out, shape = product.step.params["spec"].out, product.step.outputs[0].aval.shape
        strips = (np.arange(product.shape[1], dtype=np.int32) // STRIP).reshape(product.extents(product.columns))
        strips = strips.transpose([product.columns.index(label) for label in out if label in product.columns])
        strips = strips.reshape([extent if label in product.columns else 1 for label, extent in zip(out, shape)])
        flat = np.broadcast_to(strips, shape).ravel()
        return cls(flat, flat)

    @functools.cached_property
    def ownerships(self) -> dict[int, Ownership]:
        """Has an entry for each width of tile at which every element needs one tile, in a regular pattern."""
        found = ((width, _ownership(*(x // (width // STRIP) for x in (self.first, self.last)))) for width in WIDTHS)
        return {width: ownership for width, ownership in found if ownership}


def _ownership(tiles: np.ndarray, last: np.ndarray) -> Ownership | None:
    if not np.array_equal(tiles, last):
        return None
    first = int(tiles[0])
    share = int(np.argmax(tiles != first)) or tiles.size
    again = np.flatnonzero(tiles[share:] == first)
    width = share + int(again[0]) if again.size else tiles.size
    if tiles.size % width or np.any(tiles.reshape(-1, width) != first + np.arange(width) // share):
        return None
    return Ownership(width, share, first)


def after(step: Step, given: Sequence[Owners | None]) -> Owners | None:
    """Returns the owners of a step's result, from those of its inputs. None means that some element has none."""
    (result,), known = step.outputs, [(x, own) for x, own in zip(step.inputs, given) if own]
    is_elementwise = not steps.is_move(step) and step.name not in steps.REDUCTIONS
    are_alike = len({own for _, own in known}) == 1 and all(x.aval.shape == result.aval.shape for x, _ in known)
    if steps.keeps_order(step) or (is_elementwise and are_alike):
        return known[0][1]
    if not is_elementwise and not all(given[:1] if step.name == "pad" else given):
        return None
    first = _moved(step, [own.first.reshape(x.aval.shape) for x, own in known], np.minimum).ravel()
    last = _moved(step, [own.last.reshape(x.aval.shape) for x, own in known], np.maximum).ravel()
    same = (own for _, own in known if np.array_equal(own.first, first) and np.array_equal(own.last, last))
    return next(same, None) or Owners(first, last)


def _moved(step: Step, arrays: list[np.ndarray], combine: np.ufunc) -> np.ndarray:
    shape, params, source = step.outputs[0].aval.shape, step.params, arrays[0]
    if step.name in steps.REDUCTIONS:
        return np.asarray(combine.reduce(source, tuple(params["axes"])))
    if step.name == "transpose":
        return source.transpose(params["permutation"])
    if step.name == "broadcast_in_dim":
        axes = params["broadcast_dimensions"]
        extents = [source.shape[axes.index(axis)] if axis in axes else 1 for axis in range(len(shape))]
        return np.broadcast_to(source.transpose(np.argsort(axes)).reshape(extents), shape)
    if step.name == "slice":
        return source[slices_of(step)]
    if step.name == "rev":
        return np.flip(source, tuple(params["dimensions"]))
    if step.name == "concatenate":
        return np.concatenate(arrays, params["dimension"])
    if step.name == "pad":  # The padding goes to the tile that has the element beside it.
        arrays = [np.pad(source, [each[:2] for each in params["padding_config"]], mode="edge"), *arrays[1:]]
    return np.broadcast_to(functools.reduce(combine, arrays), shape)
