"""Defines the interface through which the commands time and check any problem, and the dense GEMM that has it."""

import abc
import contextlib
import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_cutlass.api.configs import configs
from jax_cutlass.api.gemm import gemm
from jax_cutlass.backends import kernels
from jax_cutlass.plan.arch import Gpu
from jax_cutlass.plan.config import Config, Family
from jax_cutlass.plan.maths import DTYPES, FLOAT8
from jax_cutlass.runtime.compiler import Source
from jax_cutlass.tuning import discovery, inputs
from jax_cutlass.tuning.configs import AnyConfig

_TRANSPOSES: dict[str, Any] = {"n": False, "t": True, "c": "conj"}


class Problem(abc.ABC):
    """A computation of the form `alpha * product + beta * c`, with fixed shapes and dtypes.

    Each subclass is a frozen dataclass whose fields are the commands' options.
    """

    op: Any = "gemm"
    cudnn_call = "conv"  # The names of XLA's calls of cuDNN for such a problem start with this.
    dtype: str
    precision: str
    alpha: int | float | complex
    beta: int | float | complex

    def __post_init__(self) -> None:
        if self.dtype not in DTYPES:
            raise ValueError(f"dtype={self.dtype} is allowed only as NVFP4: add weights={self.dtype} and block=16")
        for name, value in (("alpha", self.alpha), ("beta", self.beta)):
            if isinstance(value, complex) and not self._is_complex:
                raise ValueError(f"{name}={value} is complex, and dtype={self.dtype} is not: use a real number")

    @property
    @abc.abstractmethod
    def shapes(self) -> Sequence[tuple[int, ...]]:
        """Returns the shapes of the two operands and of the result."""

    @property
    @abc.abstractmethod
    def terms(self) -> int:
        """Returns how many terms are summed into one element of the result."""

    @property
    @abc.abstractmethod
    def flops(self) -> float: ...

    def configs(self, arch: str, family: Family | None = None) -> Sequence[AnyConfig]:
        """Returns the configs that are offered for this problem: those of `family`, or of the package's own ones."""
        return configs(arch, self.dtype, precision=self.precision, family=family, operation=self.op)

    @abc.abstractmethod
    def on_kernel(self, config: Config | None = None) -> Callable[..., Any]:
        """Returns a function of `arguments` that runs a kernel: that of `config`, or else the library's choice."""

    def planned(self, config: AnyConfig | None, gpu: Gpu) -> tuple[Callable[..., Any], AnyConfig, Collection[Source]]:
        """Returns a function as `on_kernel` does, with its config and its sources. Raises if there is no kernel."""
        if not isinstance(config, Config | None):
            raise ValueError(f"config={config} is not allowed with op={self.op}: it is attention's")
        function = self.on_kernel(config)
        (kernel,) = discovery.kernels_of(function, self.arguments, gpu)
        return function, kernel.config, [kernels.emit(kernel)]

    def baseline(self, name: str) -> Callable[..., Any]:
        """Returns the function that XLA compiles for the baseline of this name."""
        return self.in_jax

    @abc.abstractmethod
    def in_jax(self, *arrays: Any) -> Any:
        """Computes the problem in plain JAX, as a user would write it. This is the baseline."""

    @abc.abstractmethod
    def on_host(self, *arrays: jax.Array) -> np.ndarray:
        """Computes the reference result with NumPy, summing in float64."""

    @property
    def arguments(self) -> list[jax.ShapeDtypeStruct]:
        """Returns the types of the two operands, and of `c` unless `beta` is 0."""
        operands = [jax.ShapeDtypeStruct(shape, self.dtype) for shape in self.shapes[:2]]
        return [*operands, self.result] if self.beta != 0 else operands

    @property
    def result(self) -> jax.ShapeDtypeStruct:
        is_scaled = isinstance(self.alpha, float) or isinstance(self.beta, float)
        dtype = self.dtype if "int" not in self.dtype else "float32" if is_scaled else "int32"
        return jax.ShapeDtypeStruct(self.shapes[2], "bfloat16" if dtype in FLOAT8 else dtype)

    @property
    def rounding(self) -> float:
        """Returns about the relative error of a right result, from its final rounding and from its summation."""
        if self.result.dtype == jnp.int32:
            return 0.0
        limits = jnp.finfo(self.result.dtype)
        is_tf32 = self.dtype in ("float32", "complex64") and self.precision == "default"
        summing = min(float(limits.eps), 2**-23) * (
            4 + self.terms**0.5 + self.terms / 16 * (limits.bits == 16 or is_tf32)
        )
        return (2**-10 if is_tf32 else float(limits.eps) / 2) + summing

    @property
    def typical(self) -> float:
        """Returns the expected magnitude of an element of the result, for the arguments that `sample` draws."""
        is_float = self.result.dtype != jnp.int32  # Rounding errors stop shrinking below the least normal number.
        return abs(self.alpha) + abs(self.beta) + (float(jnp.finfo(self.result.dtype).tiny) if is_float else 0)

    @property
    def overflows(self) -> bool:
        """Returns whether `alpha` or `beta` is so large that results can overflow their dtype."""
        return self.result.dtype != jnp.int32 and 8 * self.typical > float(jnp.finfo(self.result.dtype).max)

    def settings(self) -> contextlib.AbstractContextManager[Any]:
        """Returns a context with the JAX settings that the problem's functions need, such as 64-bit types."""
        return jax.enable_x64(True) if self.dtype in ("float64", "complex128") else contextlib.nullcontext()

    def joined(self, result: Any) -> jax.Array:
        """Converts what `on_kernel` or `in_jax` returned into the single array that `result` describes."""
        return result

    def sample(self, index: int) -> list[jax.Array]:
        """Returns random arguments, which are the same for the same index. B is scaled to keep the sums near 1."""
        scaled = enumerate(zip(self.arguments, (1.0, self.terms**-0.5, 1.0)), 3 * index)
        return [inputs.normal(*each.shape, scale=scale, dtype=each.dtype, seed=seed) for seed, (each, scale) in scaled]

    @property
    def _is_complex(self) -> bool:
        return "complex" in self.dtype

    def _widened(self, array: jax.Array) -> np.ndarray:
        return np.asarray(array).astype(np.complex128 if self._is_complex else np.float64)

    def _narrowed(self, sums: np.ndarray, *c: np.ndarray) -> np.ndarray:
        """Applies `alpha` and `beta` to the host's sums, and casts them to the result's dtype or at least float32."""
        if "int" in self.dtype:  # Integer sums wrap around at 32 bits, as the kernel's do.
            sums, c = sums.astype(np.int64).astype(np.int32), tuple(each.astype(self.result.dtype) for each in c)
        return self._scaled(sums, *c).astype(self.result.dtype if self.result.dtype.itemsize >= 4 else np.float32)

    def _kernel_options(self, config: Config | None) -> dict[str, Any]:
        """Returns the keyword arguments that every operation takes, with which it must run a kernel."""
        return {"precision": self.precision, "config": config, "implementation": "cutlass"}

    def _scaled(self, sums: Any, c: Any = None) -> Any:
        sums = sums if self.alpha == 1 else self.alpha * sums
        return sums if c is None else sums + (c if self.beta == 1 else self.beta * c)


@dataclass(frozen=True)
class Gemm(Problem):
    """The problem `alpha * (a @ b) + beta * c`, with `m` rows, `n` columns and `k` summed terms."""

    m: int
    n: int
    k: int
    batch: int = 1
    dtype: str = "bfloat16"
    layout: str = "nn"  # Each operand is as it is (n), transposed (t), or conjugated and transposed (c).
    precision: str = "default"
    alpha: int | float | complex = 1
    beta: int | float | complex = 0

    def __str__(self) -> str:
        batch = f"{self.batch}×" if self.batch > 1 else ""
        return f"{self.dtype} {self.layout} {batch}{self.m}×{self.k}→{self.n}"

    @property
    def flops(self) -> float:
        return 2.0 * self.batch * self.m * self.n * self.k * (4 if self._is_complex else 1)

    @property
    def shapes(self) -> Sequence[tuple[int, ...]]:
        shapes = zip(((self.m, self.k), (self.k, self.n), (self.m, self.n)), f"{self.layout}n")
        batch = (self.batch,) if self.batch > 1 else ()
        return [batch + (shape if flip == "n" else shape[::-1]) for shape, flip in shapes]

    @property
    def terms(self) -> int:
        return self.k

    def on_kernel(self, config: Config | None = None) -> Callable[..., Any]:
        trans_a, trans_b = map(_TRANSPOSES.__getitem__, self.layout)
        options = self._kernel_options(config)
        return functools.partial(gemm, alpha=self.alpha, beta=self.beta, trans_a=trans_a, trans_b=trans_b, **options)

    def in_jax(self, *arrays: Any) -> Any:
        (a, b, *c), sums = arrays, jnp.int32 if "int" in self.dtype else self.result.dtype
        return self._scaled(jnp.matmul(*self._flipped(a, b), precision=self.precision, preferred_element_type=sums), *c)

    def on_host(self, *arrays: jax.Array) -> np.ndarray:
        a, b, *c = map(self._widened, arrays)
        return self._narrowed(np.matmul(*self._flipped(a, b)), *c)

    def _require(self, **values: Any) -> None:
        """Raises unless these fields have these values, which are the only ones that a subclass's operation takes."""
        for name, only in values.items():
            if getattr(self, name) != only:
                raise ValueError(f"{name}={getattr(self, name)} is not allowed with op={self.op}: use {only}")

    def _flipped(self, a: Any, b: Any) -> list[Any]:
        """Returns the stored operands transposed and conjugated as `layout` says, ready for a plain matmul."""
        return [x if flip == "n" else x.mT if flip == "t" else x.mT.conj() for x, flip in zip((a, b), self.layout)]
