"""Times depthwise and narrow grouped convolutions, forward and backward, in XLA and under `fuse`."""

import argparse
import math
import statistics
from typing import Any, NamedTuple

import jax
import races
from jax import lax

import jax_cutlass as jc
from jax_cutlass.tuning.inputs import normal
from jax_cutlass.tuning.timing import floor_us, size_of


class Case(NamedTuple):
    """A convolution with as many features as channels. A causal one has a bias and SiLU."""

    title: str
    shape: tuple[int, ...]
    taps: int
    width: int = 1  # The channels of a group.
    stride: int = 1
    is_causal: bool = False

    def layer(self, x: jax.Array, w: jax.Array, *bias: jax.Array) -> jax.Array:
        space = "XYZ"[: x.ndim - 2]
        padding: Any = [(self.taps - 1, 0)] if self.is_causal else "SAME"
        numbers, groups = (f"N{space}C", f"{space}IO", f"N{space}C"), self.shape[-1] // self.width
        y = lax.conv_general_dilated(x, w, [self.stride] * len(space), padding, None, None, numbers, groups)
        return jax.nn.silu(y + bias[0]) if bias else y

    def passes(self, cotangent: jax.Array, *arrays: jax.Array) -> Any:
        y, backward = jax.vjp(self.layer, *arrays)
        return y, backward(cotangent)

    def inputs(self) -> list[jax.Array]:
        batch, *space, channels = self.shape
        window = *[self.taps] * len(space), self.width
        result = batch, *(-(-extent // self.stride) for extent in space), channels
        w = normal(*window, channels, scale=math.prod(window) ** -0.5)
        return [normal(*result), normal(*self.shape), w, *[normal(channels)] * self.is_causal]

    @property
    def floor(self) -> float:
        """Each of three convolutions moves an image and a result. A causal one's gradients share their cotangent."""
        cotangent, x, *_ = jax.eval_shape(self.inputs)
        return floor_us(0, size_of([x] * 3 + [cotangent] * (2 if self.is_causal else 3)))

    def __str__(self) -> str:
        options = [f"groups of {self.width}"] * (self.width > 1) + [f"stride {self.stride}"] * (self.stride > 1)
        return ", ".join([f"{self.title}: {'×'.join(map(str, self.shape))}", f"filter {self.taps}", *options])


CASES = (
    Case("ConvNeXt", (128, 56, 56, 96), 7),
    Case("ConvNeXt", (128, 14, 14, 384), 7),
    Case("MobileNet", (128, 56, 56, 144), 3),
    Case("MobileNet", (128, 112, 112, 96), 3, stride=2),
    Case("EfficientNet", (128, 14, 14, 672), 5),
    Case("Mamba, with SiLU", (8, 4096, 4096), 4, is_causal=True),
    *(Case("ResNeXt", (128, 56 // x, 56 // x, 128 * x), 3, width=4 * x) for x in (1, 2, 4, 8)),
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    print(races.setting(options.rounds))
    print("| Convolution | Floor ms | XLA ms | Ours ms | Speed |\n|---|" + "--:|" * 4)
    both = [races.Race({"xla": x.passes, "ours": jc.fuse(x.passes)}, x.inputs, 0) for x in CASES]
    grouped = []
    for case, results in zip(CASES, races.run(both, options.rounds)):
        xla, ours = (each.microseconds / 1e3 for each in results.values())
        print(f"| {case} | {case.floor / 1e3:.3f} | {xla:.3f} | {ours:.3f} | {xla / ours:.2f}× |", flush=True)
        grouped += [xla / ours] * (case.width > 1)
    print(f"\nThe geometric mean of the groups is {statistics.geometric_mean(grouped):.2f}×.")


if __name__ == "__main__":
    main()
