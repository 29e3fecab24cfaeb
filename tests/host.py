"""Compiles C++ for the host, and runs generated epilogues there."""

import atexit
import ctypes
import functools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

from jax_cutlass.backends.headers import FOLDER
from jax_cutlass.epilogue import rounds
from jax_cutlass.epilogue.codegen import generate, members
from jax_cutlass.epilogue.operations import VALUE_TYPES


@functools.cache
def library(code, *flags):
    compiler = shutil.which(os.environ.get("CXX", "c++"))
    if not compiler:
        pytest.skip("needs a C++ compiler")
    folder = tempfile.mkdtemp(prefix="jax-cutlass-host-")
    atexit.register(shutil.rmtree, folder)
    path = Path(folder) / "library.so"
    command = [compiler, "-std=c++17", "-shared", "-fPIC", f"-I{FOLDER}", *flags, "-xc++", "-", "-o", path]
    compiled = subprocess.run(command, input=code, text=True, capture_output=True)
    assert compiled.returncode == 0, compiled.stderr
    return path


def _dtype(kind):
    return np.dtype(next(name for name, each in reversed(VALUE_TYPES.items()) if each == kind))


def run_function(graph, given):
    """Applies a graph's generated function to arrays that broadcast, by the names of its members.

    Results are not yet rounded or reduced.
    """
    function = generate(graph)
    inputs = {f"acc{side}": VALUE_TYPES[graph.accumulator] for side in range(graph.accumulators)} | members(graph, "in")
    outputs = members(graph, "out")
    if graph.segment:
        inputs |= {"partner": VALUE_TYPES[graph.accumulator], "side": "bool"}
        for total in range(len(rounds.totals(graph))):
            inputs[f"totals[{total}]"] = outputs[f"terms[{total}]"] = "float"
    slots = {name: f"(({kind}*)arrays[{i}])[e]" for i, (name, kind) in enumerate((inputs | outputs).items())}
    code = f"""
        #include <math.h>
        #include <stdint.h>
        #include <string.h>
        #include "epilogue/math.cuh"
        {function.text}
        extern "C" void run(const Function* function, long count, void** arrays) {{
          for (long e = 0; e < count; ++e) {{
            Function::Values v;
            {" ".join(f"v.{name} = {slots[name]};" for name in inputs)}
            (*function)(v);
            {" ".join(f"{slots[name]} = v.{name};" for name in outputs)}
          }}
        }}"""
    shape = given["acc0"].shape
    arrays = [np.ascontiguousarray(np.broadcast_to(given[name], shape), _dtype(kind)) for name, kind in inputs.items()]
    results = {name: np.empty(shape, _dtype(kind)) for name, kind in outputs.items()}
    arrays += results.values()
    pointers = (ctypes.c_void_p * len(arrays))(*(array.ctypes.data for array in arrays))
    # The C++ library's headers would take most of the time.
    ctypes.CDLL(library(code, "-nostdinc++")).run(function.constants, ctypes.c_long(arrays[0].size), pointers)
    return results


def merge_states(state, values):
    """Merges each row of float32 values, from first to last, into a state of states.cuh. Returns what is stored."""
    code = f"""
        #include <math.h>
        #include <stdint.h>
        #include <string.h>
        #include "epilogue/states.cuh"
        using namespace jc::math;
        extern "C" void run(long rows, long count, const float* values, Complex<float>* results) {{
          for (long row = 0; row < rows; ++row) {{
            {state} lanes[4] = {{{state}::empty(), {state}::empty(), {state}::empty(), {state}::empty()}};
            for (long e = 0; e < count; ++e) lanes[e / 2 % 4] = lanes[e / 2 % 4].merged({state}::of(*values++));
            results[row] = lanes[0].merged(lanes[1]).merged(lanes[2].merged(lanes[3])).stored();
          }}
        }}"""
    values, results = np.ascontiguousarray(values, np.float32), np.empty(values.shape[:-1], np.complex64)
    sizes, arrays = map(ctypes.c_long, (results.size, values.shape[-1])), (values.ctypes, results.ctypes)
    ctypes.CDLL(library(code, "-nostdinc++")).run(*sizes, *arrays)
    return results
