"""A generated program: its Python source, its random inputs, and the functions that the source defines."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

DTYPES = {"bf16": jnp.bfloat16, "f16": jnp.float16, "f32": jnp.float32, "i8": jnp.int8, "i32": jnp.int32}
FLOATS = ("bf16", "f16", "f32")
MERGING = "merged products"  # A program with this feature has products that could share a kernel, at any size.
Axes = tuple[str, ...]  # Each axis is the name of its extent.


@dataclass(frozen=True)
class Input:
    """An argument of a program. `over` names the extents that its distribution depends on.

    "normal" numbers are scaled so that a sum over those axes has unit variance. "integers" lie in [-3, 3]. An "index"
    is below that extent, and group "sizes" add up to it.
    """

    name: str
    axes: Axes
    dtype: str
    distribution: Literal["normal", "integers", "index", "sizes"] = "normal"
    over: Axes = ()

    def draw(self, rng: np.random.Generator, extents: Mapping[str, int]) -> np.ndarray:
        shape, count = [extents[x] for x in self.axes], math.prod(extents[x] for x in self.over)
        values: Any
        if self.distribution == "normal":
            values = rng.standard_normal(shape, np.float32) * np.float32(count**-0.5)
        elif self.distribution == "integers":
            values = rng.integers(-3, 4, shape)
        elif self.distribution == "index":
            values = rng.integers(count, size=shape)
        else:
            values = rng.multinomial(count, rng.dirichlet(np.full(shape, 0.7)))
        return np.asarray(values).astype(DTYPES[self.dtype])

    def __str__(self) -> str:
        over = f" over {' * '.join(self.over)}" if self.over else ""
        return f"{self.name}: {self.dtype}[{', '.join(self.axes)}], {self.distribution}{over}"


@dataclass(frozen=True)
class Program:
    """The source defines `main`, a function of the inputs that calls `fuse` on one side of its derivatives."""

    source: str
    inputs: tuple[Input, ...]
    extents: Mapping[str, int]
    mode: str
    implementation: Literal["auto", "cutlass"]
    features: frozenset[str]
    seed: tuple[int, ...]

    @property
    def elements(self) -> int:
        return sum(math.prod(self.extents[x] for x in each.axes) for each in self.inputs)

    def arguments(self, draw: int) -> list[np.ndarray]:
        rng = np.random.default_rng([*self.seed, draw])
        return [each.draw(rng, self.extents) for each in self.inputs]

    def function(self, fuse: Callable[..., Any] = lambda f: f, in_float64: bool = False) -> Callable[..., Any]:
        """Returns `main`, which is plain JAX by default. In float64, every float that the source names is that wide."""
        dtypes = DTYPES | dict.fromkeys(FLOATS, jnp.float64) if in_float64 else DTYPES
        names: dict[str, Any] = {"jax": jax, "jnp": jnp, "lax": jax.lax, "fuse": fuse, **dtypes, **self.extents}
        exec(self.source, names)
        return names["main"]

    def __str__(self) -> str:
        extents = f"{', '.join(self.extents)} = {', '.join(map(str, self.extents.values()))}"
        fuse = f"fuse = functools.partial(jc.fuse, implementation={self.implementation!r})"
        return "\n".join([*(f"# {x}" for x in self.inputs), extents, fuse, self.source])
