"""Describes GEMMs with quantized operands as problems for the command line."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_cutlass.api.configs import configs
from jax_cutlass.api.gemm import gemm
from jax_cutlass.api.quantization.quantize import prepare, quantize
from jax_cutlass.cli.problems import Gemm
from jax_cutlass.epilogue.operations import NARROW_FLOATS
from jax_cutlass.plan.config import Config, Family
from jax_cutlass.plan.maths import FLOAT8
from jax_cutlass.plan.quantization import BLOCK_UNIT, MICROSCALED
from jax_cutlass.tuning import inputs


@dataclass(frozen=True)
class Quantized(Gemm):
    """A GEMM with a prepared quantized weight, which has a scale factor for each `block` of terms or for each column.

    If `dtype` has 8 bits or fewer, A is quantized too, and has scale factors of its own.
    """

    op: str = "quantized"
    weights: str = "int4"
    block: int | None = None

    def __post_init__(self) -> None:
        self._require(layout="nn", precision="default", alpha=1, beta=0)
        if self._microscaled:
            return
        quantized = FLOAT8 if self.weights in FLOAT8 else ("int8",) if self.weights == "int8" else ()
        allowed = (*NARROW_FLOATS, *quantized)
        if self.dtype not in allowed:
            raise ValueError(
                f"dtype={self.dtype} is not allowed with weights={self.weights}: use {' or '.join(allowed)}"
            )
        unit = 128 if self._both else BLOCK_UNIT
        if self.block and (self.block % unit or self.dtype == "int8"):
            usable = "drop it" if self.dtype == "int8" else f"use a multiple of {unit}"
            raise ValueError(f"block={self.block} is not allowed with dtype={self.dtype}: {usable}")

    def __str__(self) -> str:
        blocks = f" in blocks of {self.block}" if self.block else ""
        return f"{super().__str__()}, {self.weights} weights{blocks}"

    @property
    def arguments(self) -> list[Any]:
        return jax.eval_shape(lambda: self.sample(0))

    @property
    def result(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shapes[2], "bfloat16" if self._both else self.dtype)

    @property
    def rounding(self) -> float:
        """Returns twice a dense GEMM's error, since the reference rounds its dequantized operands too."""
        return 2 * super().rounding

    def configs(self, arch: str, family: Family | None = None) -> Sequence[Config]:
        if family == "collective":
            runs = self._microscaled or (self._both and not self.block)
            return configs(arch, self.dtype, family=family, block_scaled=self._microscaled) if runs else ()
        decodes = self._microscaled or not self._both
        found = configs(arch, self.result.dtype if decodes else self.dtype, family=family)
        return [x for x in found if not decodes or (x.schedule in ("swapped", "multistage") and x.cluster_n == 1)]

    def on_kernel(self, config: Config | None = None) -> Callable[..., Any]:
        return lambda a, b: gemm(a, b, config=config, implementation="cutlass")

    def in_jax(self, *arrays: Any) -> Any:
        a, b = arrays
        if not self._both or self.block:
            return jnp.asarray(a) @ jnp.asarray(b)
        (left, rows), (right, columns) = map(jax.tree.leaves, arrays)
        sums = jnp.matmul(left, right.mT, preferred_element_type=jnp.int32 if self.dtype == "int8" else jnp.float32)
        return (sums * rows * columns).astype(self.result.dtype)

    def on_host(self, *arrays: jax.Array) -> np.ndarray:
        return np.matmul(*(self._widened(jnp.asarray(x.astype(jnp.float32))) for x in arrays)).astype(np.float32)

    def sample(self, index: int) -> list[Any]:
        dtype, block = self.result.dtype, self.block or -1
        leading = (1,) if self.batch > 1 else ()
        x = inputs.normal(*self.shapes[0], dtype=dtype, seed=2 * index)
        w = inputs.normal(*self.shapes[1], scale=self.k**-0.5, dtype=dtype, seed=2 * index + 1)
        scales = MICROSCALED[self.dtype].scales if self._microscaled else None
        columns = block if self._both and self.block and not self._microscaled else 1
        a = quantize(x, self.dtype, block=(*leading, 1, block), scale_dtype=scales) if self._both else x
        return [a, prepare(quantize(w, self.weights, block=(*leading, block, columns), scale_dtype=scales))]

    @property
    def _microscaled(self) -> bool:
        """Returns whether both operands are NVFP4, or both are MXFP8."""
        form = MICROSCALED.get(self.dtype)
        return form is not None and form == MICROSCALED.get(self.weights) and form.block == self.block

    @property
    def _both(self) -> bool:
        """Returns whether A is quantized as well as the weight."""
        return self.dtype not in NARROW_FLOATS
