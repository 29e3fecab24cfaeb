"""A dense problem of the command line. Each kind describes itself, so the commands hold nothing of one operation."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jax_cutlass._cli import values
from jax_cutlass._configs import configs
from jax_cutlass.ops.gemm import gemm
from jax_cutlass.plan.config import Config
from jax_cutlass.tuning import inputs

_TRANSPOSES: dict[str, Any] = {"n": False, "t": True, "c": "conj"}


@dataclass(frozen=True)
class Gemm:
    """`alpha * (a @ b) + beta * c`, with `m` rows, `n` columns and `k` summed terms."""

    m: int
    n: int
    k: int
    batch: int = 1
    dtype: str = "bfloat16"
    layout: str = "nn"  # for each operand: as it is, transposed, or conjugated and transposed
    precision: str = "default"
    alpha: int | float | complex = 1
    beta: int | float | complex = 0

    READERS: ClassVar[dict[str, Callable[..., Any]]] = {
        **dict.fromkeys(("m", "n", "k", "batch"), values.extent),
        **{"dtype": values.dtype, "layout": values.layout, "precision": values.precision},
        **dict.fromkeys(("alpha", "beta"), values.scale),
    }
    REQUIRED: ClassVar[tuple[str, ...]] = ("m", "n", "k")

    def __post_init__(self) -> None:
        for name, value in (("alpha", self.alpha), ("beta", self.beta)):
            if isinstance(value, complex) and not self._is_complex:
                raise ValueError(f"{name}={value} is complex, and dtype={self.dtype} is not: use a real number")

    def __str__(self) -> str:
        return f"{self.dtype} {self.layout} " + f"{self.batch}×" * (self.batch > 1) + f"{self.m}×{self.k}→{self.n}"

    @property
    def flops(self) -> float:
        return 2.0 * self.batch * self.m * self.n * self.k * (4 if self._is_complex else 1)

    @property
    def arguments(self) -> list[jax.ShapeDtypeStruct]:
        shapes = zip(((self.m, self.k), (self.k, self.n)), self.layout)
        operands = [self._array(shape if flip == "n" else shape[::-1], self.dtype) for shape, flip in shapes]
        return operands + [self.result] * (self.beta != 0)

    @property
    def result(self) -> jax.ShapeDtypeStruct:
        is_scaled = isinstance(self.alpha, float) or isinstance(self.beta, float)
        dtype = self.dtype if "int" not in self.dtype else "float32" if is_scaled else "int32"
        return self._array((self.m, self.n), dtype)

    @property
    def rounding(self) -> float:
        """About the relative error of a right result: that of rounding it, and that of the sum."""
        if self.result.dtype == jnp.int32:
            return 0.0
        limits = jnp.finfo(self.result.dtype)
        is_tf32 = self.dtype in ("float32", "complex64") and self.precision == "default"
        summing = min(float(limits.eps), 2**-23) * (4 + self.k**0.5 + self.k / 16 * (limits.bits == 16 or is_tf32))
        return (2**-10 if is_tf32 else float(limits.eps) / 2) + summing

    @property
    def typical(self) -> float:
        """The size of an element of the result."""
        is_float = self.result.dtype != jnp.int32  # below the least normal number, rounding errors stop shrinking
        return abs(self.alpha) + abs(self.beta) + (float(jnp.finfo(self.result.dtype).tiny) if is_float else 0)

    @property
    def overflows(self) -> bool:
        return self.result.dtype != jnp.int32 and 8 * self.typical > float(jnp.finfo(self.result.dtype).max)

    def settings(self) -> contextlib.AbstractContextManager[Any]:
        """Those of JAX that its functions need."""
        return jax.enable_x64(True) if self.dtype in ("float64", "complex128") else contextlib.nullcontext()

    def configs(self, arch: str) -> Sequence[Config]:
        return configs(arch, self.dtype, precision=self.precision)

    def on_kernel(self, config: Config | None = None) -> Callable[..., Any]:
        trans_a, trans_b = map(_TRANSPOSES.__getitem__, self.layout)
        options = {"alpha": self.alpha, "beta": self.beta, "precision": self.precision, "config": config}
        return functools.partial(gemm, trans_a=trans_a, trans_b=trans_b, implementation="cutlass", **options)  # type: ignore[arg-type]

    def in_jax(self, *arrays: Any) -> Any:
        """As a user would write it."""
        (a, b, *c), sums = arrays, jnp.int32 if "int" in self.dtype else None
        return self._scaled(jnp.matmul(*self._flipped(a, b), precision=self.precision, preferred_element_type=sums), *c)

    def on_host(self, *arrays: jax.Array) -> np.ndarray:
        a, b, *c = map(self._widened, arrays)
        return self._narrowed(np.matmul(*self._flipped(a, b)), *c)

    def joined(self, result: Any) -> jax.Array:
        """What its functions return, as the one array that `result` describes."""
        return result

    def sample(self, index: int) -> list[jax.Array]:
        """The same random arguments for the same index."""
        scaled = enumerate(zip(self.arguments, (1.0, self.k**-0.5, 1.0)), 3 * index)
        return [inputs.normal(*each.shape, scale=scale, dtype=each.dtype, seed=seed) for seed, (each, scale) in scaled]

    @property
    def _is_complex(self) -> bool:
        return "complex" in self.dtype

    def _widened(self, array: jax.Array) -> np.ndarray:
        return np.asarray(array).astype(np.complex128 if self._is_complex else np.float64)

    def _narrowed(self, sums: np.ndarray, *c: np.ndarray) -> np.ndarray:
        if "int" in self.dtype:  # they wrap around
            sums, c = sums.astype(np.int64).astype(np.int32), tuple(each.astype(self.result.dtype) for each in c)
        return self._scaled(sums, *c).astype(self.result.dtype if self.result.dtype.itemsize >= 4 else np.float32)

    def _array(self, shape: tuple[int, ...], dtype: str) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.batch,) * (self.batch > 1) + shape, jnp.dtype(dtype))

    def _flipped(self, a: Any, b: Any) -> list[Any]:
        return [x if flip == "n" else x.mT if flip == "t" else x.mT.conj() for x, flip in zip((a, b), self.layout)]

    def _scaled(self, sums: Any, c: Any = None) -> Any:
        sums = sums if self.alpha == 1 else self.alpha * sums
        return sums if c is None else sums + (c if self.beta == 1 else self.beta * c)
