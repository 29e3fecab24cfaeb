"""Times and verifies the kernels of one problem against a baseline."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jax.numpy as jnp

from jax_cutlass.cli.problems import Problem
from jax_cutlass.plan.arch import Gpu
from jax_cutlass.plan.tuning_file import TuningFileError
from jax_cutlass.tuning import bench, checking, timing
from jax_cutlass.tuning.configs import AnyConfig

Baseline = Literal["xla", "cublas", "cublas-best", "cudnn"]
Reference = Literal["baseline", "host", "none"]

_ONLY_CUBLAS = {
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_cudnn_gemm_fusion_level": 0,
    "xla_gpu_gemm_rewrite_size_threshold": 0,
}
# Each baseline but plain XLA has the library that it must call, the prefix of that library's custom-call targets, and
# the options for XLA's compiler.
_LIBRARIES: dict[Baseline, tuple[str, str, dict[str, Any]]] = {
    "cublas": ("cuBLAS", "__cublas$", _ONLY_CUBLAS | {"xla_gpu_autotune_level": 0}),
    "cublas-best": ("cuBLAS", "__cublas$", _ONLY_CUBLAS | {"xla_gpu_autotune_level": 4}),
    "cudnn": ("cuDNN", "__cudnn$", {}),
}


@dataclass(eq=False)
class Measurement:
    """The verdict and the times of one config on one problem. The profiler fills them in as it goes."""

    config: AnyConfig | None
    verdict: Literal["passed", "incorrect", "not supported", "failed", "not verified"] = "not verified"
    note: str | None = None
    error: float | None = None
    microseconds: float | None = None
    baseline: str | None = None  # This is the baseline that really ran, which may not be the requested one.
    baseline_microseconds: float | None = None


@dataclass(frozen=True)
class Profiler:
    gpu: Gpu
    baseline: Baseline
    reference: Reference
    rounds: int

    def measure(
        self, problem: Problem, configs: Sequence[AnyConfig | None], advance: Callable[[float], None]
    ) -> list[Measurement]:
        """Returns a measurement for each config, where None stands for the library's own choice.

        A config that fails gets a verdict and raises nothing. `advance` is called with each share of the work done.
        """
        rows = [Measurement(config) for config in configs]
        count = timing.set_count(problem.arguments, problem.result, problem.flops, self.gpu)
        size = count * timing.size_of(problem.arguments) + (count + 3) * timing.size_of(problem.result)
        with problem.settings():
            entered = {row: each for row in rows if (each := self._contender(problem, row, count))}
            try:
                with bench.alone(size):
                    if entered:
                        self._race(problem, entered, count, advance)
            except Exception as error:
                for row in (row for row in entered if row.verdict != "incorrect"):
                    row.verdict = "not supported" if isinstance(error, bench.TooLarge) else "failed"
                    row.note = bench.headline(error)
        return rows

    def _contender(self, problem: Problem, row: Measurement, count: int) -> timing.Contender | None:
        """Plans the row's kernel and records its config. If there is none, marks the row and returns None."""
        try:
            function, row.config, sources = problem.planned(row.config, self.gpu)
        except TuningFileError:
            raise
        except (ValueError, NotImplementedError) as error:
            row.verdict, row.note = "not supported", bench.headline(error)
            return None
        return timing.Contender(function, problem.arguments, count, sources)

    def _race(
        self, problem: Problem, entered: dict[Any, timing.Contender], count: int, advance: Callable[[float], None]
    ) -> None:
        """Compiles, verifies and times the contenders beside the baseline, on `count` sets of inputs.

        The keys of `entered` are the measurements into which the results are written. None stands for the baseline.
        """
        library, target, options = _LIBRARIES.get(self.baseline, (None, None, None))
        target = f"{target}{problem.cudnn_call}" if self.baseline == "cudnn" else target
        plain = problem.baseline(self.baseline)
        contenders = {None: timing.Contender(plain, problem.arguments, count, options=options), **entered}
        compiled = timing.compile_all(contenders, tick=lambda: advance(0.6 / len(contenders)))
        rig, baseline = timing.Rig([problem.sample(index) for index in range(count)]), compiled[None]
        reference = jnp.asarray(problem.on_host(*rig.sets[0])) if self.reference == "host" else None
        programs: dict[Measurement | None, timing.Program] = {}
        if isinstance(baseline, Exception):
            if bench.is_out_of_memory(baseline):
                raise baseline
            name, note = None, f"the baseline failed to compile: {bench.headline(baseline)}"
        else:
            programs[None], name, note = baseline, self.baseline, None
            if library and f'custom_call_target="{target}' not in baseline.compiled.as_text():
                name, note = "xla", f"XLA does not give this product to {library}"
            if self.reference == "baseline":
                reference = problem.joined(rig.result(baseline, rig.sets[0]))
        if problem.overflows:
            reference, note = None, f"results overflow {problem.result.dtype}, so they cannot be compared"
        for row in entered:
            row.baseline, row.note = name, note
            if program := _verified(problem, row, compiled[row], rig, reference):
                programs[row] = program
        times = rig.microseconds(programs, self.rounds)
        for row in entered:
            row.microseconds, row.baseline_microseconds = times.get(row), times.get(None)


def _verified(
    problem: Problem, row: Measurement, program: timing.Program | Exception, rig: timing.Rig, reference: Any
) -> timing.Program | None:
    """Runs the program once and gives the row its verdict. Returns the program, or None if it cannot run."""
    try:
        if isinstance(program, Exception):
            raise program
        result = problem.joined(rig.result(program, rig.sets[0]))
    except Exception as error:
        too_large = bench.is_out_of_memory(error)
        row.verdict = "not supported" if too_large else "failed"
        row.note = ("too large for the GPU: " if too_large else "") + bench.headline(error)
        return None
    if reference is not None:
        difference = checking.difference(result, reference, typical=problem.typical)
        row.error, row.verdict = difference.overall, "passed"
        if not difference.within(problem.rounding):
            row.verdict, row.note = "incorrect", str(difference)
    return program
