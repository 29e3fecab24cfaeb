"""Describes attention, alone or with its gradients, as a problem for the command line."""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_cutlass.api.attention import dot_product_attention
from jax_cutlass.attention.kernels.tiling import MAX_WIDTH
from jax_cutlass.attention.planned import PlannedPass
from jax_cutlass.cli.problems import Problem
from jax_cutlass.epilogue.operations import NARROW_FLOATS
from jax_cutlass.fusion.functions import Function
from jax_cutlass.plan.arch import Gpu, parse_capability
from jax_cutlass.plan.config import Config, Family
from jax_cutlass.runtime.compiler import Source
from jax_cutlass.tuning import discovery, inputs
from jax_cutlass.tuning.configs import AnyConfig

ATTENTIONS = ("attention", "attention_backward")


@dataclass(frozen=True)
class Attention(Problem):
    """An attention in `jax.nn`'s layout. "attention_backward" runs both passes, as its baselines must.

    `keys`, `key_heads` and `value_width` are by default those of the queries.
    """

    queries: int
    heads: int
    width: int
    op: Any = "attention"
    batch: int = 1
    keys: int = 0
    key_heads: int = 0
    value_width: int = 0
    causal: str = "no"
    dtype: str = "bfloat16"

    precision, alpha, beta, cudnn_call = "default", 1, 0, "fmha"

    def __post_init__(self) -> None:
        for name, default in (("keys", self.queries), ("key_heads", self.heads), ("value_width", self.width)):
            object.__setattr__(self, name, getattr(self, name) or default)
        if self.dtype not in NARROW_FLOATS:
            raise ValueError(f"dtype={self.dtype} is not allowed with op={self.op}: use bfloat16 or float16")
        if self.heads % self.key_heads:
            raise ValueError(f"key_heads={self.key_heads} is not allowed: it must divide heads={self.heads}")
        for name, width in (("width", self.width), ("value_width", self.value_width)):
            if width % 8 or width > MAX_WIDTH:
                raise ValueError(f"{name}={width} is not allowed: use a multiple of 8 up to {MAX_WIDTH}")

    def __str__(self) -> str:
        name = f"causal {self.op}" if self._is_causal else self.op
        heads = f"{self.heads}/{self.key_heads} heads of {self.width}→{self.value_width}"
        return f"{self.dtype} {name} {self.batch}×{self.queries}×{self.keys}, {heads}"

    @property
    def shapes(self) -> Sequence[tuple[int, ...]]:
        """Returns the shapes of the query, the key, the value and the result."""
        rows, columns = (self.batch, self.queries, self.heads), (self.batch, self.keys, self.key_heads)
        return (*rows, self.width), (*columns, self.width), (*columns, self.value_width), (*rows, self.value_width)

    @property
    def terms(self) -> int:
        return self.keys

    @property
    def flops(self) -> float:
        """Counts the scores that are kept, in two products forward and in five more backward."""
        diagonal = min(self.queries, self.keys)
        kept = self.queries * diagonal - diagonal * (diagonal - 1) // 2 if self._is_causal else self.queries * self.keys
        widths = 4 * self.width + 3 * self.value_width if self._is_backward else self.width + self.value_width
        return 2.0 * self.batch * self.heads * kept * widths

    @property
    def arguments(self) -> list[jax.ShapeDtypeStruct]:
        """Returns the types of the query, the key and the value, and for gradients that of the result's cotangent."""
        return [jax.ShapeDtypeStruct(shape, self.dtype) for shape in self.shapes[: 4 if self._is_backward else 3]]

    @property
    def result(self) -> jax.ShapeDtypeStruct:
        shapes = self.shapes if self._is_backward else self.shapes[-1:]
        return jax.ShapeDtypeStruct((sum(map(math.prod, shapes)),), self.dtype)

    @property
    def rounding(self) -> float:
        """Allows for rounded weights too, which in float16 are subnormal in long rows, and for their cotangents."""
        return max(float(jnp.finfo(self.dtype).eps), 2**-9) * (2 if self._is_backward else 1)

    @property
    def typical(self) -> float:
        return 0.0

    def configs(self, arch: str, family: Family | None = None) -> Sequence[AnyConfig]:
        gpu = Gpu.typical(parse_capability(arch, "arch"))
        return discovery.passes_of(Function(self.on_kernel(), self.arguments), gpu)[-1].offered

    def on_kernel(self, config: Config | None = None) -> Callable[..., Any]:
        if config:
            raise ValueError(f"config={config} is not allowed with op={self.op}: it is a product's")
        return functools.partial(self._by, dot_product_attention, "cutlass")

    def planned(self, config: AnyConfig | None, gpu: Gpu) -> tuple[Callable[..., Any], AnyConfig, Collection[Source]]:
        """Launches the passes directly, since `dot_product_attention` takes no config. It is the last pass's."""
        *earlier, last = discovery.passes_of(Function(self.on_kernel(), self.arguments), gpu)
        passes = [*earlier, last.configured(config.name) if config else last]
        return functools.partial(self._launch, passes), passes[-1].config, [x for p in passes for x in p.sources()]

    def in_jax(self, *arrays: Any) -> Any:
        is_usual = self.width == self.value_width  # `jax.nn` takes no other.
        return self._by(jax.nn.dot_product_attention if is_usual else dot_product_attention, "xla", *arrays)

    def baseline(self, name: str) -> Callable[..., Any]:
        return functools.partial(self._by, jax.nn.dot_product_attention, name) if name == "cudnn" else self.in_jax

    def on_host(self, *arrays: jax.Array) -> np.ndarray:
        query, key, value, *d_out = map(self._widened, arrays)
        out, d_query, d_key, d_value = (np.zeros(self.shapes[index]) for index in (3, 0, 1, 2))
        kept, scale = np.tri(self.queries, self.keys, dtype=bool) if self._is_causal else True, self.width**-0.5
        for batch, head in np.ndindex(self.batch, self.heads):
            own, shared = np.s_[batch, :, head], np.s_[batch, :, head * self.key_heads // self.heads]
            scores = np.where(kept, query[own] @ key[shared].T * scale, -np.inf)
            weights = np.exp(scores - scores.max(1, keepdims=True))
            weights /= weights.sum(1, keepdims=True)
            out[own] = weights @ value[shared]
            for cotangent in (each[own] for each in d_out):
                slopes = scale * weights * (cotangent @ value[shared].T - (cotangent * out[own]).sum(1, keepdims=True))
                d_query[own] = slopes @ key[shared]
                d_key[shared] += slopes.T @ query[own]
                d_value[shared] += weights.T @ cotangent
        return np.asarray(self.joined([out, d_query, d_key, d_value] if d_out else [out]))

    def joined(self, result: Any) -> jax.Array:
        """Joins the result and any gradients, with rows scaled to about one size, so that one bound suits them all."""
        seen = min(self.queries, self.keys) if self._is_causal else self.keys
        readers = self.queries * self.heads // self.key_heads / seen  # A key's gradients grow with its queries.
        parts = []
        for array, share in zip(result, (1, 1, 1 / max(1, readers), 1 / max(1, readers))):
            counts = np.minimum(np.arange(array.shape[1]) + 1, seen) if self._is_causal else np.full(1, seen)
            factors = np.sqrt(counts * share).astype(np.float32)[:, None, None]
            parts.append((array.astype(np.float32) * factors).ravel())
        return jnp.concatenate(parts)

    def sample(self, index: int) -> list[jax.Array]:
        return [inputs.normal(*x.shape, dtype=x.dtype, seed=seed) for seed, x in enumerate(self.arguments, 4 * index)]

    @property
    def _is_backward(self) -> bool:
        return bool(self.op == "attention_backward")

    @property
    def _is_causal(self) -> bool:
        return self.causal == "yes"

    def _by(self, attention: Callable[..., Any], implementation: str, *arrays: jax.Array) -> list[jax.Array]:
        function = functools.partial(attention, is_causal=self._is_causal, implementation=implementation)
        if not self._is_backward:
            return [function(*arrays)]
        out, pull_back = jax.vjp(function, *arrays[:3])
        return [out, *pull_back(arrays[3])]

    def _launch(self, passes: Sequence[PlannedPass], *arrays: jax.Array) -> list[jax.Array]:
        """Runs the planned passes, which take the query's heads in groups."""
        forward, *backward = passes
        own = [x.reshape(like.shape) for x, like in zip(arrays, forward.inputs)]
        out, *statistics = forward.launch(*own)
        gradients = [x for each in backward for x in each.launch(*own, out, *statistics, arrays[3].reshape(out.shape))]
        return [out.reshape(self.shapes[3]), *(x.reshape(shape) for x, shape in zip(gradients, self.shapes))]
