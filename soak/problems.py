"""Makes the problem of a case, lowers it, runs it and checks it."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jax_cutlass.backends.kernels import Kernel, emit
from jax_cutlass.lowering.kernel_call import watching
from jax_cutlass.runtime.recipe import Recipe
from jax_cutlass.variants.conv.implicit_gemm import implicit_gemm_of
from jax_cutlass.variants.summed.ragged import SummedRagged
from jax_cutlass.variants.summed.variant import Summed
from jax_cutlass.variants.symmetric.variant import Symmetric
from soak import bounds, convolutions, dense, experts, narrow_groups, prologues, quantized, ragged, symmetric
from soak.cases import Case
from soak.draws import Draw, Problem

_MAKERS: dict[str, Callable[[Draw], Problem]] = {
    "gemm": dense.gemm,
    "einsum": dense.einsum,
    "dot_general": dense.einsum,
    "gated": dense.gated,
    "gradients": dense.gradients,
    "summed": dense.summed,
    "grouped_gemm": dense.grouped_gemm,
    "quantized": quantized.quantized,
    "ragged_dot": ragged.ragged_dot,
    "ragged_sum": ragged.ragged_sum,
    "ragged_gradients": ragged.ragged_gradients,
    **dict.fromkeys(convolutions.DIRECTIONS, convolutions.convolution),
    "narrow_groups": narrow_groups.convolution,
    "joint": narrow_groups.joint,
    "prologue": prologues.pointwise,
    "gathered": experts.gathered,
    "gathered_sum": experts.gathered_sum,
    "ragged_summed": experts.summed,
    "symmetric": symmetric.gram,
}


def _traits(kernel: Kernel) -> set[str]:
    """Its family and schedule, and the parts of that which it runs."""
    config, demands, split = kernel.config, kernel.problem.demands, kernel.split
    if config.collective:
        return {f"collective {config.collective}" + " stream_k" * config.stream_k}
    if config.family == "direct":
        return {f"direct {config.schedule} {emit(kernel).name.rpartition('_')[2]}"}
    gathers = kernel.problem.demands.im2col and (implicit_gemm_of(kernel.layout).form.packed or config.family == "warp")
    parts = {
        config.schedule: True,
        "multicast": config.cluster_m * config.cluster_n > 1,
        "cluster_k": config.cluster_k > 1,
        "crews": config.crews > 1,
        "split_k": config.split_k > 1 and split.span_parts > 1,
        "stream_k": config.stream_k and split.spans,
        "decoding": demands.dequant,
        "promoted": kernel.problem.math.promotes,
        "ragged rows": demands.group_mode == "m_grouped",
        "ragged sums": demands.group_mode == "k_grouped",
        "grouped": kernel.members,
        "gather": gathers,
        "im2col": kernel.problem.demands.im2col and not gathers,
        "segments": kernel.graph.segment,
        "states": "StateField" in emit(kernel).text,
        "summed": isinstance(kernel.fused.variant, Summed),
        "ragged summed": isinstance(kernel.fused.variant, SummedRagged),
        "gathered rows": demands.gathered,
        "symmetric": isinstance(kernel.fused.variant, Symmetric),
        "prologue": demands.prologue,
        "waves": split.items > kernel.resources.wave(kernel.gpu),
    }
    return {f"{config.family} {name}" for name, present in parts.items() if present}


def facts_of(kernels: Sequence[Kernel]) -> dict[str, Any]:
    return {"names": [emit(x).name for x in kernels], "traits": sorted({x for each in kernels for x in _traits(each)})}


def lowered(traced: Any, launching: bool) -> Any:
    """This compiles the kernels. Unless they are to be launched, it needs no GPU."""
    return traced.lower() if launching else traced.lower(lowering_platforms=("cuda",))


def on_two_clusters(recipe: Recipe) -> Recipe:
    """Returns the recipe as on a small GPU, so that each block of a tiny problem takes several tiles."""
    launches = recipe.launches
    return Recipe(tuple(replace(x, blocks=min(x.blocks, 2 * x.cluster)) if x.persistent else x for x in launches))


def check_results(problem: Any, results: Sequence[np.ndarray]) -> None:
    """Raises unless each result is within its bound of the problem's reference."""
    for index, (found, wanted) in enumerate(zip(results, problem.reference(), strict=True)):
        bounds.check(f"result {index}", found, *wanted)


def run_and_check(program: Any, problem: Any, types: Sequence[Any], repeats: int) -> list[np.ndarray]:
    """Runs a lowered program on poisoned results, and checks them. Each repeat must give the same bits."""
    compiled, arguments = program.compile(), jax.device_put(problem.arguments)
    first, *others = ([np.array(x) for x in compiled(arguments, poison(types))] for _ in range(repeats))
    check_results(problem, first)
    if any(x.tobytes() != y.tobytes() for results in others for x, y in zip(first, results)):
        raise bounds.Wrong("a repeat gave other bits")
    return first


class Trial:
    def __init__(self, case: Case) -> None:
        self.draw, self.kernels = Draw(case), list[Kernel]()
        self.problem = _MAKERS[case.operation](self.draw)

    @property
    def facts(self) -> dict[str, Any]:
        return {"about": str(self.draw), **facts_of(self.kernels)}

    @contextlib.contextmanager
    def _precision(self) -> Iterator[None]:
        """For every thread, since callbacks run in XLA's."""
        before = jax.enable_x64.value
        jax.config.update("jax_enable_x64", self.draw.x64)
        try:
            yield
        finally:
            jax.config.update("jax_enable_x64", before)

    def run(self, launching: bool = True, repeats: int = 1) -> list[np.ndarray]:
        """The results, which have passed. Each repeat must give the same bits."""
        with self._precision():
            program, types = self._lower(launching)
            if not launching:
                return []
            return run_and_check(program, self.problem, types, repeats)

    def _lower(self, launching: bool) -> tuple[Any, list[Any]]:
        """With the first config that is not refused. The program overwrites its second argument with its results."""
        for config in self.draw.configs:
            self.draw.chosen["config"] = config
            function = jax.jit(functools.partial(self.problem.function, config=config, implementation="cutlass"))
            types = jax.tree.leaves(function.eval_shape(*self.problem.arguments))
            overwriting = jax.jit(functools.partial(_results, function), donate_argnums=1, keep_unused=True)
            try:
                with watching() as calls, self.problem.lowering():
                    program = lowered(overwriting.trace(self.problem.arguments, types), launching)
            except ValueError as error:
                if config is self.draw.configs[-1] or not str(error).startswith(f"config='{config}'"):
                    raise
            else:
                break
        self.kernels = [call.kernel for call in calls]
        if len(calls) < self.problem.kernels:
            raise bounds.Wrong(f"it has {len(calls)} kernels, not {self.problem.kernels}")
        return program, types


def _results(function: Callable[..., Any], arguments: Sequence[Any], _: Any) -> list[jax.Array]:
    return jax.tree.leaves(function(*arguments))


def poison(types: Sequence[Any]) -> list[jax.Array]:
    """Returns arrays for the results to overwrite, so that an element that is not written shows."""
    return jax.device_put([np.full(x.shape, -77 if x.dtype.kind == "i" else np.nan, x.dtype) for x in types])
