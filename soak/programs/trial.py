"""Compiles a program under `fuse`, in plain JAX and in float64, and compares the three on random inputs."""

import contextlib
import functools
import textwrap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_cutlass as jc
from jax_cutlass.lowering.kernel_call import watching
from soak.any_gain import any_gain, any_merge
from soak.bounds import Wrong
from soak.problems import facts_of, lowered
from soak.programs.bound import Errors
from soak.programs.program import MERGING, Program
from soak.workers import UNDECIDED

Run = Callable[[Sequence[np.ndarray]], list[np.ndarray]]

_SMALL = 2**21  # A program whose inputs have fewer elements takes longer to compile than to run.
_QUICK_COMPILE = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
_FEWEST_DRAWS, _MOST_DRAWS, _ELEMENTS_DRAWN = 24, 400, 2**26  # These limit the look at a result that seems wrong.


def _runner(compiled: Callable[..., Any]) -> Run:
    return lambda arguments: [np.asarray(x) for x in jax.tree.leaves(compiled(*arguments))]


class ProgramTrial:
    """`facts` holds what the soak reports of the program, and is filled in as far as the run gets."""

    def __init__(self, program: Program) -> None:
        self.program, self.first_arguments = program, program.arguments(0)
        self.facts: dict[str, Any] = {"features": sorted({program.mode, *program.features})}
        self.is_small = program.elements < _SMALL

    def run(self, launching: bool = True) -> None:
        """Raises `Wrong` unless each result keeps to the bound. Without `launching`, only compiles the kernels."""
        try:
            with any_gain(), any_merge() if MERGING in self.program.features else contextlib.nullcontext():
                fused = self._lower(launching)
        finally:
            self.facts["about"] = textwrap.indent(str(self.program), "    ").lstrip()
        if not launching:
            return
        plain = self.plain()
        if fused.out_tree != plain.out_tree:
            raise Wrong(f"the results are {fused.out_tree}, and plain JAX gives {plain.out_tree}")
        names = [f"result{jax.tree_util.keystr(path)}" for path, _ in jax.tree.leaves_with_path(plain.out_info)]
        compare = functools.partial(self._compare, names, _runner(fused.compile()), self._in_float64())
        suspects = compare(_runner(plain.compile()), range(len(names)))
        verdict = "within the bound"
        if wrong := {index: errors for index, errors in suspects.items() if errors.is_surely_beyond_bound}:
            # XLA may skip a rounding to 16 bits that the program asks for, where `fuse` promises to make it.
            again = compare(_runner(plain.compile({"xla_allow_excess_precision": False})), wrong)
            if still := [wrong[index] for index, errors in again.items() if errors.is_surely_beyond_bound]:
                raise Wrong("; ".join(map(str, still)))
            suspects = {index: errors for index, errors in suspects.items() if index not in wrong} | again
            verdict = "within the bound if XLA skips no rounding"
        for errors in suspects.values():
            print(f"Undecided in program {self.program.seed}: {errors}", flush=True)
        self.facts["verdict"] = UNDECIDED if suspects else verdict

    def plain(self) -> Any:
        """Returns the lowered program in plain JAX, whose error sets the bound."""
        return jax.jit(self.program.function()).lower(*self.first_arguments)

    def _lower(self, launching: bool) -> Any:
        """Lowers the fused program. If it demands a kernel for a product that has none, "auto" is used in its place."""
        function = jax.jit(
            self.program.function(functools.partial(jc.fuse, implementation=self.program.implementation))
        )
        try:
            with watching() as calls:
                program = lowered(function.trace(*self.first_arguments), launching)
        except NotImplementedError as error:
            if self.program.implementation == "auto" or not str(error).startswith('implementation="cutlass"'):
                raise
            self.program = replace(self.program, implementation="auto")
            return self._lower(launching)
        operations = jc.explain(function, *self.first_arguments, arch="sm90").operations
        on_kernels = sum(x.path == "cutlass" for x in operations)
        self.facts |= {"products": len(operations), "on_kernels": on_kernels, **facts_of([x.kernel for x in calls])}
        if on_kernels and not calls:
            raise Wrong(f"explain puts {on_kernels} products on kernels, and no kernel was lowered")
        return program

    def _in_float64(self) -> Run:
        """The CPU compiles a small program soonest, and the default device runs a large one soonest."""
        options, device = (_QUICK_COMPILE, jax.devices("cpu")[0]) if self.is_small else (None, jax.default_device.value)
        run = _runner(jax.jit(self.program.function(in_float64=True), compiler_options=options))

        def widened(arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
            with jax.enable_x64(True), jax.default_device(device):
                return run([x.astype(np.float64) if jnp.issubdtype(x.dtype, jnp.floating) else x for x in arguments])

        return widened

    def _compare(
        self, names: Sequence[str], fused: Run, exact: Run, plain: Run, indices: Iterable[int]
    ) -> dict[int, Errors]:
        """Draws inputs until the results at these indices are decided. Returns those that are not within the bound."""
        suspects = {index: Errors(names[index]) for index in indices}
        first_look = 8 if self.is_small else 1
        for draw in range(min(max(_ELEMENTS_DRAWN // self.program.elements, _FEWEST_DRAWS), _MOST_DRAWS)):
            arguments = self.program.arguments(draw) if draw else self.first_arguments
            results = list(zip(fused(arguments), plain(arguments), exact(arguments), strict=True))
            for index, errors in suspects.items():
                errors.add(*results[index])
            if (draw + 1) % first_look == 0:
                suspects = {index: errors for index, errors in suspects.items() if not errors.is_within_bound}
                if all(errors.is_surely_beyond_bound for errors in suspects.values()):
                    break
        return suspects
