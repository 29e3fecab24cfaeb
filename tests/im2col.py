"""The emulator's part for convolutions. It follows the bytes that conv/arguments.py packs, and the im2col map."""

import math

import numpy as np
from structs import unpack, unpack_all

from jax_cutlass.backends.structs import PITCHES
from jax_cutlass.runtime.recipe import TensorMap
from jax_cutlass.variants.conv.arguments import DIGIT, GEOMETRY, PHASE
from jax_cutlass.variants.conv.kernel import implicit_gemm_of


def _divisor(given):
    multiplier, shift, value = given.multiplier, given.shift, given.value
    for number in (value - 1, value, 2**31 - 1, 2**31 // value * value - 1):
        assert (2 * number * multiplier >> 32) >> shift == number // value
    return value


def geometry(packed, rank):
    """Unfolding in unfolding.cuh."""
    found = unpack(GEOMETRY, packed[: GEOMETRY.itemsize])
    found.axes, found.span, found.phases = (
        found.axes[:rank],
        _divisor(found.span),
        unpack_all(PHASE, packed[GEOMETRY.itemsize :]),
    )
    for axis, pitch in zip(found.axes, found.pitches):
        axis.pitch, axis.positions, axis.taps = pitch, _divisor(axis.positions), _divisor(axis.taps)
    for phase in found.phases:
        phase.taps, phase.offsets = phase.taps[:rank], phase.offsets[:rank]
    return found


def _digits(number, extents):
    """The lowest first, and then what is left."""
    for extent in extents:
        number, digit = divmod(number, extent)
        yield digit
    yield number


class Image:
    """A kernel's A. As on the GPU, a map reads on to the end of a step, and threads stop at the end of a line."""

    def __init__(self, kernel, buffers, arguments):
        self.shape, first = geometry(next(arguments), len(implicit_gemm_of(kernel.layout).axes)), next(arguments)
        self.flat, self.map = buffers[first.buffer].reshape(-1), first if isinstance(first, TensorMap) else None
        self.problem, self.packed, axes = kernel.problem, implicit_gemm_of(kernel.layout).packed, self.shape.axes
        if self.map:
            self._check(first, 2 ** {1: 16, 2: 8, 3: 5}[len(axes)])
        elif kernel.config.family == "hopper":
            assert first.size == self.flat.nbytes and all(
                axis.fits_tma(len(axes)) for axis in implicit_gemm_of(kernel.layout).axes
            )
            steps = zip(self.shape.images, self.shape.channels)
            self.pitches = [
                images * self.shape.image_pitch + channels * self.flat.itemsize for images, channels in steps
            ]
        else:
            given = unpack(PITCHES, next(arguments))
            self.pitches = given.outer
            assert (given.offset, given.size, first.size) == (0, self.flat.nbytes, self.flat.nbytes)
        assert not any(pitch % 16 for pitch in (self.shape.image_pitch, *(axis.pitch for axis in axes)))

    def _check(self, map, limit):
        axes = self.shape.axes
        assert map.strides[1:] == (*(axis.pitch for axis in axes), self.shape.image_pitch)
        assert map.box[0] * map.strides[0] == map.swizzle == 128 and map.box[-1] <= 256
        assert sum((x - 1) * stride for x, stride in zip(map.extents, map.strides)) < self.flat.nbytes
        for axis, extent, step, (lower, upper) in zip(axes, map.extents[1:], map.box[1:], map.corners):
            assert (extent, lower, step) == (axis.extent, axis.start, axis.stride) and step <= 8
            assert len(range(lower, extent + upper, step)) == axis.positions
            assert all(-limit // 2 <= corner < limit // 2 for corner in (lower, upper))
        self.offset_limit = limit

    def _stepped(self, count):
        return count + -count % self.problem.math.tile_k if self.map else count

    def _read(self, outer, pixels, phase, tap, channels):
        """[pixels, channels] for one tap."""
        shape, size = self.shape, self.flat.itemsize
        *positions, images = _digits(np.arange(pixels)[:, None], [axis.positions for axis in shape.axes])
        channels = np.arange(channels)
        if self.map:
            images, channels = images + np.dot(outer, shape.images), channels + np.dot(outer, shape.channels)
            assert channels[0] * size % 16 == 0
            inside, address = (images < self.map.extents[-1]) & (channels < self.map.extents[0]), 0
        else:
            inside, address = channels < shape.line, np.dot(outer, self.pitches)
        address = address + images * shape.image_pitch + channels * size
        for axis, place, first, along in zip(shape.axes, positions, phase.offsets, _digits(tap, phase.taps)):
            offset = first + along * axis.dilation
            assert not self.map or 0 <= offset < self.offset_limit
            position = axis.start + place * axis.stride + offset
            inside, address = inside & (position >= 0) & (position < axis.extent), address + position * axis.pitch
        found = self.flat[np.where(inside, address // size, 0)].astype(self.problem.math.accumulator)
        return np.where(inside, found, 0)

    def times(self, b, batch):
        """[z2, z1, z0, m, n], of B as [z2, z1, z0, k, n]."""
        problem, shape = self.problem, self.shape
        b = np.pad(b, [(0, 0)] * 3 + [(0, self._stepped(problem.k) - problem.k), (0, 0)])
        sums = np.zeros((*batch, problem.m, b.shape[-1]), b.dtype)
        for z2, z1, z0 in np.ndindex(*batch):
            phase = shape.phases[z0 * problem.k_major_a]
            assert phase.repeats == math.prod(phase.taps)
            if len(shape.phases) == 1 and phase.repeats:
                assert phase.taps == tuple(axis.taps for axis in shape.axes)
                spans = (problem.k if problem.k_major_a else problem.m) / shape.span
                assert phase.repeats == (problem.k_repeats if problem.k_major_a and not self.packed else spans)
            for tap in range(phase.repeats):
                if problem.k_major_a and self.packed:
                    a = self._read((z0, z1, z2), problem.m, phase, tap, shape.span)
                    sums[z2, z1, z0] += a @ b[z2, z1, z0, tap * shape.span :][: shape.span]
                elif problem.k_major_a:
                    along = _digits(tap, phase.taps)
                    own = phase.first_tap + sum(axis.tap_pitch * x for axis, x in zip(shape.axes, along))
                    a = self._read((own, z1, z2), problem.m, phase, tap, b.shape[-2])
                    sums[z2, z1, z0] += a @ b[z2, z1, own]
                else:
                    a = self._read((z0, z1, z2), b.shape[-2], phase, tap, shape.span)
                    sums[z2, z1, z0, tap * shape.span :][: shape.span] = a.T @ b[z2, z1, z0]
        return sums


class Scattered:
    """A view whose rows are those that Scatter in scattered.cuh gives."""

    def __init__(self, packed, phased, shape, view_of):
        row, phase = np.arange(shape[3]), np.arange(shape[2])[:, None] * phased
        self.rows, self.inside = 0, True
        for digit in unpack_all(DIGIT, packed):
            high, row = divmod(row, _divisor(digit.weight))
            turn, phase = divmod(phase, _divisor(digit.phase_weight))
            value = high * digit.step + digit.start + turn
            self.rows, self.inside = self.rows + value * digit.pitch, self.inside & (value >= 0) & (value < digit.limit)
        self.view = view_of((*shape[:3], self.rows[self.inside].max() + 1, shape[4]))

    def read(self):
        found = self.view[:, :, np.arange(len(self.rows))[:, None], self.rows * self.inside]
        return np.where(self.inside[..., None], found, np.zeros((), found.dtype))

    def __setitem__(self, _, values):
        self.view[:, :, np.nonzero(self.inside)[0], self.rows[self.inside]] = values[:, :, self.inside]
