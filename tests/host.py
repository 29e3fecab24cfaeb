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

from jax_cutlass.epilogue.codegen import generate
from jax_cutlass.epilogue.operations import VALUE_TYPES
from jax_cutlass.kernels.headers import FOLDER

_NUMPY = {"float": np.float32, "int": np.int32, "unsigned": np.uint32, "bool": np.bool_}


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


def run_function(graph, accumulators, inputs):
    """Applies a graph's generated function to arrays that broadcast. Results are not yet rounded or reduced."""
    function = generate(graph)
    members = [(f"acc{i}", "float") for i in range(len(accumulators))]
    members += [(f"in{i}", VALUE_TYPES[array.dtype]) for i, array in enumerate(graph.inputs)]
    results = [(f"out{i}", VALUE_TYPES[array.dtype]) for i, array in enumerate(graph.outputs)]
    slots = {name: f"(({kind}*)arrays[{i}])[e]" for i, (name, kind) in enumerate(members + results)}
    code = f"""
        #include <math.h>
        #include <string.h>
        #include "epilogue/math.cuh"
        {function.text}
        extern "C" void run(const Function* function, long count, void** arrays) {{
          for (long e = 0; e < count; ++e) {{
            Function::Values v;
            {" ".join(f"v.{name} = {slots[name]};" for name, _ in members)}
            (*function)(v);
            {" ".join(f"{slots[name]} = v.{name};" for name, _ in results)}
          }}
        }}"""
    shape = accumulators[0].shape
    given = zip([*accumulators, *inputs], members, strict=True)
    arrays = [np.ascontiguousarray(np.broadcast_to(x, shape).astype(_NUMPY[kind])) for x, (_, kind) in given]
    arrays += [np.empty(shape, _NUMPY[kind]) for _, kind in results]
    pointers = (ctypes.c_void_p * len(arrays))(*(array.ctypes.data for array in arrays))
    ctypes.CDLL(library(code)).run(function.constants, ctypes.c_long(arrays[0].size), pointers)
    return arrays[len(members) :]
