"""Draws seeded programs of one product: any shape, layout and dtype, with casts before it and work after it."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import nn

from jax_cutlass.tuning import timing

# In each, the axes a and b are rows, n and o are columns, k and l are summed, and y and z are a batch.
LAYOUTS = (
    *("ak,kn->an", "abk,kn->abn", "ak,nk->an", "ka,kn->an") * 2,
    *("ka,nk->an", "ak,kn->na", "abk,kno->abno", "abk,kno->anbo", "abkl,kln->abn", "akbl,kln->abn", "kla,kln->an"),
    *("zak,zkn->zan", "zak,znk->zan", "zayk,znyk->zyan", "zyak,zkyn->zayn", "zaybk,znyk->zanyb"),
)
# These give the dtypes in which the two operands are stored, that in which they are multiplied, and that of the sums.
DTYPES = (
    *[("bfloat16", "bfloat16", "bfloat16", None)] * 6,
    *[("float32", "float32", "float32", None)] * 3,
    *[("bfloat16", "float32", "bfloat16", None)] * 2,
    ("float32", "float32", "bfloat16", None),
    ("float16", "float16", "float16", None),
    ("bfloat16", "int8", "bfloat16", None),
    ("bfloat16", "bfloat16", "bfloat16", "float32"),
    ("float32", "bfloat16", "float32", None),
    ("float8_e4m3fn", "float8_e4m3fn", "bfloat16", None),
    ("int8", "int8", "int8", "int32"),
)
# Each takes the sums, a second product's, a vector along the last axis and a residual. What it ignores is dropped.
EPILOGUES: dict[str, Callable[..., jax.Array]] = {
    "none": lambda sums, other, vector, residual: sums,
    "bias": lambda sums, other, vector, residual: sums + vector,
    "relu": lambda sums, other, vector, residual: nn.relu(sums + vector),
    "gelu": lambda sums, other, vector, residual: nn.gelu(sums + vector),
    "scale": lambda sums, other, vector, residual: sums * vector,
    "residual": lambda sums, other, vector, residual: sums + residual,
    "table": lambda sums, other, vector, residual: sums + residual[:1],
    "gate": lambda sums, other, vector, residual: nn.silu(sums) * other,
    "softmax": lambda sums, other, vector, residual: nn.softmax(sums * 0.125),
    "minimum": lambda sums, other, vector, residual: (sums - vector).min(-1),
    "argmax": lambda sums, other, vector, residual: sums.argmax(-1),
}
FLOOR_US, MAX_BYTES = (2, 500), 2**29


@dataclass(frozen=True)
class Program:
    """One einsum and the elementwise work that follows it, as a function of five arrays."""

    layout: str
    sizes: dict[str, int]
    dtypes: tuple[str, str, str, str | None]
    epilogue: str

    def __call__(self, a: jax.Array, b: jax.Array, second: jax.Array, *terms: jax.Array) -> jax.Array:
        *_, dtype, sums = self.dtypes
        both = (
            jnp.einsum(self.layout, a.astype(dtype), x.astype(dtype), preferred_element_type=sums) for x in (b, second)
        )
        return EPILOGUES[self.epilogue](*(each.astype(terms[0].dtype) for each in both), *terms)

    def __str__(self) -> str:
        left, right, multiplied, _ = self.dtypes
        sizes = " ".join(f"{axis}={size}" for axis, size in self.sizes.items())
        return f"`{self.layout}` {sizes}, {left} by {right} in {multiplied}, {self.epilogue}"

    @property
    def arguments(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        """Returns the types of the program's arguments: two operands, a gate's second weight, a vector and a residual.

        Every program takes all five. A second weight or a residual that its epilogue does not read has one element.
        """
        a, b, out = (tuple(self.sizes[axis] for axis in each) for each in self.layout.replace("->", ",").split(","))
        left, right, multiplied, sums = self.dtypes
        dtype = "float32" if sums else multiplied
        residual = out if self.epilogue == "residual" else (1, *out[1:]) if self.epilogue == "table" else (1,)
        second = b if self.epilogue == "gate" else (1,) * len(b)
        types = (a, left), (b, right), (second, right), (out[-1:], dtype), (residual, dtype)
        return tuple(jax.ShapeDtypeStruct(*each) for each in types)

    @property
    def terms(self) -> int:
        return math.prod(size for axis, size in self.sizes.items() if axis not in self.layout.split("->")[1])

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.sizes.values()) * (2 if self.epilogue == "gate" else 1)


def draw(seed: int) -> Program:
    """Returns a program whose sizes are drawn again until it neither is bound by the host nor takes long."""
    rng = random.Random(seed)
    layout, dtypes, epilogue = rng.choice(LAYOUTS), rng.choice(DTYPES), rng.choice([*EPILOGUES, "none"])
    axes = dict.fromkeys(filter(str.isalpha, layout))
    while True:
        program = Program(layout, {axis: _extent(rng, axis, len(axes)) for axis in axes}, dtypes, epilogue)
        size = timing.size_of(program.arguments) + 4 * math.prod(program.sizes[x] for x in layout.split("->")[1])
        if size < MAX_BYTES and FLOOR_US[0] < timing.floor_us(program.flops, size) < FLOOR_US[1]:
            return program


def _extent(rng: random.Random, axis: str, rank: int) -> int:
    """Returns a power of two, three times one, or any number. One extent in four is drawn from a far wider range."""
    usual = (1, 7) if axis in "yz" else (7, 14) if rank == 3 else (4, 12)
    extent = 2 ** rng.uniform(*((0, 20) if rng.random() < 0.25 else usual))
    power = 2 ** round(math.log2(extent))
    return rng.choices((power, max(1, 3 * power // 4), round(extent)), (5, 3, 2))[0]
