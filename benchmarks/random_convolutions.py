"""Draws seeded programs of one convolution or its gradient: any filter, groups and dtype, with work after it."""

import math
import random
from dataclasses import dataclass

import jax
from jax import lax
from random_programs import EPILOGUES, FLOOR_US, MAX_BYTES

from jax_cutlass.tuning import timing

_AXES = {1: ("NWC", "WIO", "NWC"), 2: ("NHWC", "HWIO", "NHWC"), 3: ("NDHWC", "DHWIO", "NDHWC")}
_DIRECTIONS = "forward", "forward", "input gradient", "filter gradient"
_DTYPES = *["bfloat16"] * 5, "float16", "float32", "float32"
_EPILOGUES = "none", "none", "bias", "relu", "gelu", "residual"
_WINDOWS = (1, 1), (1, 2), (3, 1), (3, 1), (3, 1), (3, 2), (2, 2), (4, 2), (5, 1), (7, 1), (7, 2)  # Extent and stride.


@dataclass(frozen=True)
class Convolution:
    """One convolution with SAME padding, as a function of the five arrays that a random product takes."""

    direction: str
    pixels: tuple[int, ...]  # The batch, and then the image's extents.
    channels: int  # These and the features are those of one group.
    features: int
    groups: int
    window: tuple[int, int]
    dtype: str
    epilogue: str

    def __call__(self, a: jax.Array, b: jax.Array, unused: jax.Array, *terms: jax.Array) -> jax.Array:
        like = jax.ShapeDtypeStruct(self.shapes[2], self.dtype)
        if self.direction == "forward":
            sums = self._convolve(a, b)
        elif self.direction == "input gradient":
            (sums,) = jax.linear_transpose(lambda image: self._convolve(image, b), like)(a)
        else:
            (sums,) = jax.linear_transpose(lambda weights: self._convolve(a, weights), like)(b)
        return EPILOGUES[self.epilogue](sums, None, *terms)

    def __str__(self) -> str:
        pixels, (extent, stride) = "×".join(map(str, self.pixels)), self.window
        widths = f"{self.groups} × " * (self.groups > 1) + f"{self.channels}→{self.features}"
        return f"{pixels}, {widths}, filter {extent}, stride {stride}, {self.direction}, {self.dtype}, {self.epilogue}"

    def _convolve(self, image: jax.Array, weights: jax.Array) -> jax.Array:
        rank = len(self.pixels) - 1
        strides = (self.window[1],) * rank
        return lax.conv_general_dilated(image, weights, strides, "SAME", None, None, _AXES[rank], self.groups)

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        """Returns the shapes of the two operands and of the sums."""
        (batch, *extents), (extent, stride), features = self.pixels, self.window, self.groups * self.features
        image = *self.pixels, self.groups * self.channels
        weights = *[extent] * len(extents), self.channels, features
        result = batch, *(math.ceil(each / stride) for each in extents), features
        orders = (image, weights, result), (result, weights, image), (image, result, weights)
        return orders[_DIRECTIONS[1:].index(self.direction)]

    @property
    def arguments(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        a, b, out = self.shapes
        shapes = a, b, (1,), out[-1:], out if self.epilogue == "residual" else (1,)
        return tuple(jax.ShapeDtypeStruct(shape, self.dtype) for shape in shapes)

    @property
    def terms(self) -> int:
        return max(1, self.flops // 2 // math.prod(self.shapes[2]))

    @property
    def flops(self) -> int:
        (batch, *extents), (extent, stride) = self.pixels, self.window
        taps = math.prod(extent * math.ceil(each / stride) for each in extents)
        return 2 * batch * taps * self.groups * self.channels * self.features


def draw(seed: int) -> Convolution:
    """Returns a convolution whose sizes are drawn again until it neither is bound by the host nor takes long."""
    rng = random.Random(seed)
    direction, window, dtype = rng.choice(_DIRECTIONS), rng.choice(_WINDOWS), rng.choice(_DTYPES)
    epilogue = "none" if direction == "filter gradient" else rng.choice(_EPILOGUES)
    rank, is_grouped = rng.choice((1, 2, 2, 2, 2, 3)), rng.random() < 0.25
    while True:
        pixels = _extent(rng, 0, 8), *[_extent(rng, 2, 16 / rank)] * rank
        groups = 2 ** rng.randint(1, 7) if is_grouped else 1
        channels, features = (_extent(rng, 0, 7) if is_grouped else _extent(rng, 1.5, 10.5) for _ in range(2))
        each = Convolution(direction, pixels, channels, features, groups, window, dtype, epilogue)
        size = sum(map(math.prod, each.shapes)) * each.arguments[0].dtype.itemsize
        if size < MAX_BYTES / 2 and 3 * FLOOR_US[0] < timing.floor_us(each.flops, size) < FLOOR_US[1] / 4:
            return each


def _extent(rng: random.Random, least: float, most: float) -> int:
    """Returns a power of two, three times one, or any number, with a logarithm between the bounds."""
    extent = 2 ** rng.uniform(least, most)
    power = 2 ** round(math.log2(extent))
    return rng.choices((power, max(1, 3 * power // 4), round(extent)), (6, 3, 1))[0]
