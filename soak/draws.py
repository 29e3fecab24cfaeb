"""The random choices that make a problem.

What decides a kernel's source is chosen once for a kind, by its name. Extents and numbers differ with each shape.
"""

import contextlib
import functools
import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np

import jax_cutlass as jc
from jax_cutlass.backends.hopper.backend import CREWS
from jax_cutlass.plan.geometry import geometry
from soak.bounds import Bounded
from soak.cases import Case

T = TypeVar("T")
HALVES, FLOAT8, INTEGERS = ("bfloat16", "float16"), ("float8_e4m3fn", "float8_e5m2"), ("int8", "uint8")
FLOATS = (*HALVES * 3, "bfloat16", "float32", "float32", "float32", "float64")
NUMBERS = (*FLOATS, "complex64", "complex64", "complex128", *INTEGERS)
DTYPES = (*NUMBERS, *FLOAT8)
# What keeps a reference to a fraction of a second.
_MAX_ITEMS, _MAX_PRODUCTS = 5_000_000, 2_500_000_000
_MULTIPROCESSORS, _MAX_DRAWS = 132, 60
_SCHEDULES = (*["cooperative"] * 3, *["pingpong", "swapped"] * 2, "multistage", "gemv")


@dataclass(frozen=True)
class Problem:
    function: Callable[..., Any]  # of the arguments, and the keywords that choose a kernel
    arguments: Sequence[Any]
    reference: Callable[[], Sequence[tuple[Bounded, Any]]]  # with each result's dtype
    kernels: int = 1  # how many it must launch
    lowering: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext  # It is lowered in this.


@functools.cache
def _offered(dtype: str, precision: str | None, gated: bool, operation: Any, dequant: bool) -> list[jc.Config]:
    configs = list(jc.configs("sm90", dtype, precision=precision, gated=gated, operation=operation))
    return [x for x in configs if not dequant or (x.schedule in ("swapped", "multistage") and x.cluster_n == 1)]


class Draw:
    def __init__(self, case: Case) -> None:
        self.case, self.rng = case, np.random.default_rng([case.seed, case.kind, case.shape])
        self.chosen: dict[str, Any] = {}
        self.configs: list[jc.Config | None] = [None]  # the first that the problem takes is its own
        self.whole = bool(self.rng.random() < 0.6)  # whether numbers are small integers, whose sums are exact

    def __str__(self) -> str:
        chosen = {**self.chosen, "whole": self.whole}
        return " ".join([self.case.operation, *(f"{name}={value}" for name, value in chosen.items() if value)])

    def _generator(self, name: str) -> np.random.Generator:
        return np.random.default_rng([self.case.seed, self.case.kind, zlib.crc32(name.encode())])

    def choose(self, name: str, *options: T) -> T:
        """For the kind. The first option is the plainest."""
        drawn = options[0 if self.case.fixed else self._generator(name).integers(len(options))]
        self.chosen[name] = self.case.fixed.get(name, drawn)
        return self.chosen[name]

    def deal(self, name: str, *options: T) -> T:
        """Chooses for the kind too, but gives each option to one kind in every run of that many."""
        turn, place = divmod(self.case.kind, len(options))
        order = np.random.default_rng([self.case.seed, turn, zlib.crc32(name.encode())]).permutation(len(options))
        return self.choose(name, options[0 if self.case.fixed else order[place]])

    def between(self, least: int, most: int) -> int:
        """For this shape."""
        return int(self.rng.integers(least, max(least, most) + 1))

    def numbers(self, *dtypes: str) -> None:
        """Chooses the operands' dtype, the precision and the result's dtype."""
        self.dtype = dtype = self.choose("dtype", *dtypes)
        others = {"float32": "highest", "complex64": "highest"} | dict.fromkeys(FLOAT8, "ANY_F8_ANY_F8_F32_FAST_ACCUM")
        self.precision = self.choose("precision", None, None, others.get(dtype))
        usual = "int32" if dtype in INTEGERS else "bfloat16" if dtype in FLOAT8 else dtype
        self.result = self.choose("result", usual, usual, "float32" if usual in HALVES else usual)
        self.whole |= dtype in (*INTEGERS, *FLOAT8)

    @property
    def x64(self) -> bool:
        return self.dtype in ("float64", "complex128")

    @property
    def options(self) -> dict[str, Any]:
        return {"precision": self.precision, "preferred_element_type": jnp.dtype(self.result)}

    def configure(self, operation: str = "gemm", gated: bool = False, dequant: bool = False) -> None:
        """Leaves it to the heuristic, or draws configs."""
        if "config" in self.case.fixed:
            self.configs = [jc.Config.parse(self.case.fixed["config"])]
        elif self._generator("heuristic").random() > 0.15:
            offered = _offered(self.dtype, self.precision, gated, operation, dequant)
            self.configs = list(_drawn(self._generator("config"), offered, dequant and operation == "gemm"))

    def extents(self, batch: int = 1, weights: int = 1, inner_rows: bool = False, unit: int = 0) -> tuple[int, ...]:
        """m, n and k, for so many results and right operands. `unit` is the items of 16 bytes."""
        self.unit = unit or 16 // jnp.dtype(self.dtype).itemsize
        self.chosen["extents"] = self.case.fixed.get("extents") or self._extents(batch, weights, inner_rows)
        return self.chosen["extents"]

    def _extents(self, batch: int, weights: int, inner_rows: bool) -> tuple[int, ...]:
        config, small = self.configs[0], self.case.small
        height, width = (128, 128) if config is None else (config.tile_m, config.tile_n)
        if config and config.family == "hopper":
            shape = geometry(config)
            height, width = shape.rows * shape.cluster_rows, shape.columns * shape.cluster_columns
        few = self.choose("few_rows", False, height <= 32, height <= 32 or config is None)
        m = self.between(2, min(height, 16)) if few else self._near(height)
        n, k = self._near(width), self._near(8 * self.unit, 6)
        if self.rng.random() < (0.7 if config and config.divides_k else 0.15):
            k = self._near(8 * self.unit, 48)
        if small:
            m, n, k = (x if x < 150 else x % 128 + 2 for x in (m, n, k))
        elif self.rng.random() < (0.35 if config and config.stream_k else 0.08):
            self.chosen["waves"] = True
            items = min(_MULTIPROCESSORS * height * width * self.rng.uniform(1.1, 4), _MAX_ITEMS) / batch
            m = m if few else int(items**0.5 * self.rng.uniform(0.5, 2))
            n, k = int(items / max(m, height if few else 1)), max(k, 80 * self.unit * bool(config and config.stream_k))
        k = max(2, min(k, _MAX_PRODUCTS // (m * n * batch), _MAX_ITEMS // (m * batch + n * weights)))
        return self.aligned("m", m, inner_rows), self.aligned("n", n), self.aligned("k", k)

    def _near(self, tile: int, most: int = 3) -> int:
        """Half of the time, whole tiles or one more or less."""
        if self.rng.random() < 0.5:
            return max(2, tile * self.between(1, most) + self.between(-1, 1))
        return self.between(2, max(tile, 16) * self.between(1, most))

    def aligned(self, axis: str, extent: int, contiguous: bool = True) -> int:
        """The next extent whose lines have the kind's alignment, which is part of a kernel."""
        form = self.choose(f"{axis}_is", *[None] * 20, *["odd"] * 7, *["even"] * 2, "one")
        if form == "one" or not contiguous:
            return 1 if form == "one" else extent
        return extent | 1 if form == "odd" else extent // 4 * 4 + 2 if form else -(-extent // self.unit) * self.unit

    def array(self, *shape: int, dtype: str | None = None, most: int = 2) -> np.ndarray:
        """No entry is near 0, so every term shows in its sum."""
        dtype = dtype or self.dtype
        if dtype in INTEGERS:
            return self.rng.integers(1, 256, shape, np.uint8).view(dtype)
        if dtype.startswith("complex"):
            part = "float32" if dtype == "complex64" else "float64"
            return self.array(*shape, 2, dtype=part, most=most).view(dtype)[..., 0]
        if self.whole:
            values = np.array([x for x in range(-most, most + 1) if x], np.float32).astype(dtype)
            return values[self.rng.integers(0, len(values), shape, np.uint8)]
        drawn = self.rng.uniform(-1, 1, shape)
        values = (drawn + np.copysign(1, drawn)).astype(dtype)
        if dtype == "float32" and self.precision is None:  # so that TF32 multiplies them exactly
            values.view(np.uint32)[...] &= 0xFFFFE000
        return values

    def product(self, multiply: Callable[..., Any], a: Any, b: Any, terms: int) -> Bounded:
        eps = 2.0**-52 if self.x64 else 2.0**-23
        return Bounded.product(multiply, a, b, terms * (1 + self.dtype.startswith("complex")), eps, self.whole)


def _drawn(rng: np.random.Generator, offered: Sequence[jc.Config], crews: bool) -> Iterator[jc.Config]:
    """The schedule comes first, so that its chance does not depend on how many tiles it has."""

    def pick(*options: T) -> T:
        return options[rng.integers(len(options))]

    schedules = [x for x in _SCHEDULES if any(config.schedule == x for config in offered)]
    for _ in range(_MAX_DRAWS):
        schedule = pick(*schedules)
        config = pick(*(x for x in offered if x.schedule == schedule))
        fields: dict[str, Any] = {"raster": pick("m", "n"), "band": pick(1, 2, 3, 5, 8)}
        if crews and schedule == "swapped" and pick(True, False):
            tile = pick(*CREWS)
            config = jc.Config(schedule="swapped", tile_m=tile, tile_n=16, crews=pick(1, *CREWS[tile]))
            fields["cluster_k"] = pick(1, 1, 2, 3, 8)
        elif config.cluster_k > 1:
            fields["cluster_k"] = pick(*range(2, 8 // math.prod((config.cluster_m, config.cluster_n)) + 1))
        elif config.split_k > 1:
            fields["split_k"] = pick(2, 3, 7, 40)
        if schedule != "gemv" and config.crews == 1:
            fields["stages"] = pick(config.stages, config.stages, 2, 3)
        with contextlib.suppress(ValueError):
            yield replace(config, **fields)
