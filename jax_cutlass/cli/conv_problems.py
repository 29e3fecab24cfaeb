"""Describes convolutions (fprop, dgrad and wgrad) as problems for the command line."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cutlass.api import conv, conv_geometry
from jax_cutlass.cli.problems import Problem
from jax_cutlass.plan.config import Config
from jax_cutlass.tuning import direct
from jax_cutlass.variants.conv.implicit_gemm import MAX_AXES

PADDINGS = ("same", "same_lower", "valid")


@dataclass(frozen=True)
class Conv(Problem):
    """A channels-last convolution or one of its gradients. For every `op`, the fields describe the forward pass.

    `input` holds the spatial extents, as in "56x56". `filter`, `stride`, `padding` and `dilation` have the same form,
    or give one count for all axes.
    """

    input: str
    channels: int
    features: int
    filter: str
    op: Any = "conv"
    batch: int = 1
    stride: str = "1"
    padding: str = "same"
    dilation: str = "1"
    groups: int = 1
    dtype: str = "bfloat16"
    precision: str = "default"
    alpha: int | float | complex = 1
    beta: int | float | complex = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self._rank > MAX_AXES:
            raise ValueError(
                f"input={self.input} has {self._rank} axes: use 1 to {MAX_AXES}, without batch or channels"
            )
        for name in ("filter", "stride", "padding", "dilation"):
            if getattr(self, name).count("x") + 1 not in (1, self._rank):
                raise ValueError(
                    f"{name}={getattr(self, name)} does not fit input={self.input}: use one count, or one for each axis"
                )
        if self.channels % self.groups or self.features % self.groups:
            raise ValueError(
                f"groups={self.groups} is not allowed: it must divide channels={self.channels} and "
                f"features={self.features}"
            )
        if min(self._arrays[2]) < 1:
            raise ValueError(
                f"filter={self.filter} with dilation={self.dilation} is larger than input={self.input} with "
                f"padding={self.padding}, so there is no result: use more padding, or a smaller filter"
            )

    def __str__(self) -> str:
        usual = {"stride": "1", "padding": "same", "dilation": "1", "groups": 1}
        others = "".join(f", {name} {getattr(self, name)}" for name in usual if getattr(self, name) != usual[name])
        extents = f"{self.batch}×{self.input} {self.channels}→{self.features}"
        return f"{self.dtype} {self.op} {extents}, filter {self.filter}{others}"

    @property
    def shapes(self) -> Sequence[tuple[int, ...]]:
        x, w, y = self._arrays
        return {"conv": (x, w, y), "conv_dgrad": (y, w, x), "conv_wgrad": (x, y, w)}[self.op]

    @property
    def terms(self) -> int:
        return max(1, self._products // math.prod(self.shapes[2]))

    @property
    def flops(self) -> float:
        return 2.0 * self._products * (4 if self._is_complex else 1)

    def on_kernel(self, config: Config | None = None) -> Callable[..., Any]:
        x, w, _ = self._arrays
        options = {"alpha": self.alpha, "beta": self.beta, **self._kernel_options(config)}
        shape = {"conv_dgrad": {"input_shape": x}, "conv_wgrad": {"filter_shape": w}}.get(self.op, {})
        return functools.partial(getattr(conv, self.op), **self._geometry, **shape, **options)

    def in_jax(self, *arrays: Any) -> Any:
        """Computes the problem with `lax`.

        XLA has no convolutions of integers for GPUs, so those run in float64, in which they are exact.
        """
        lhs, rhs, *c = arrays
        if "int" in self.dtype:
            sums = self._in_lax(lhs.astype(jnp.float64), rhs.astype(jnp.float64))
            return self._scaled(sums.round().astype(jnp.int64).astype(jnp.int32), *c).astype(self.result.dtype)
        return self._scaled(self._in_lax(lhs, rhs), *c)

    def settings(self) -> Any:
        return jax.enable_x64(True) if "int" in self.dtype else super().settings()

    def on_host(self, *arrays: jax.Array) -> np.ndarray:
        lhs, rhs, *c = map(self._widened, arrays)
        return self._narrowed(getattr(direct, self.op)(lhs, rhs, self.shapes[2], **self._geometry), *c)

    def _in_lax(self, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        """Returns the unscaled convolution. A gradient is the linear transpose of the forward convolution."""
        (strides, padding, dilation, groups), space = self._geometry.values(), "XYZ"[: self._rank]
        numbers = f"N{space}C", f"{space}IO", f"N{space}C"

        def forward(x: jax.Array, w: jax.Array) -> jax.Array:
            return lax.conv_general_dilated(x, w, strides, padding, None, dilation, numbers, groups, 1, self.precision)

        if self.op == "conv":
            return forward(lhs, rhs)
        result = jax.ShapeDtypeStruct(self.shapes[2], lhs.dtype)
        if self.op == "conv_dgrad":
            return jax.linear_transpose(lambda x: forward(x, rhs), result)(lhs)[0]
        return jax.linear_transpose(lambda w: forward(lhs, w), result)(rhs)[0]

    @property
    def _rank(self) -> int:
        return self.input.count("x") + 1

    def _counts(self, text: str) -> tuple[int, ...]:
        """Parses "3x5" or "3" into one count for each spatial axis."""
        return (tuple(map(int, text.split("x"))) * self._rank)[: self._rank]

    @property
    def _geometry(self) -> dict[str, Any]:
        """Returns the strides, explicit padding, dilation and groups, as keyword arguments of `conv`."""
        strides, dilation = self._counts(self.stride), self._counts(self.dilation)
        if self.padding in PADDINGS:
            spans = [(taps - 1) * step + 1 for taps, step in zip(self._counts(self.filter), dilation)]
            pairs = lax.padtype_to_pads(self._counts(self.input), spans, strides, self.padding.upper())
        else:
            pairs = [(count, count) for count in self._counts(self.padding)]
        return {"strides": strides, "padding": pairs, "dilation": dilation, "groups": self.groups}

    @property
    def _arrays(self) -> tuple[tuple[int, ...], ...]:
        """Returns the shapes of the forward convolution's input, filter and result."""
        image = (self.batch, *self._counts(self.input), self.channels)
        filter = (*self._counts(self.filter), self.channels // self.groups, self.features)
        return conv_geometry.geometry(image, filter, **self._geometry).shapes

    @property
    def _products(self) -> int:
        """Returns the number of multiply-adds, which is the same for the forward pass and for each gradient."""
        _, filter, result = self._arrays
        return math.prod(filter) * math.prod(result[:-1])
