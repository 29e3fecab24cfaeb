"""Runs the CUDA source of the decoding kernel on the host, thread by thread, with the stand-ins of the folder simt."""

import ctypes
import threading
from pathlib import Path

import numpy as np
from host import library

from jax_cutlass.runtime.recipe import Pointer

loaded_bytes = []  # Each call appends how many bytes of queries, keys and values it has loaded.
_RUNNING = threading.Lock()  # A library has one set of threads.
_FLAGS = "-std=c++20", "-O1", "-w", "-fno-strict-aliasing", "-fvisibility=hidden", "-nostdinc++"
_LAUNCHER = """
extern "C" __attribute__((visibility("default")))
long launch(int blocks, int threads, int shared_bytes, void** arguments, const simt::Range* buffers) {
  using namespace jc::attention;
  simt::threads = threads, simt::buffers = buffers, simt::faults = shared_bytes > sizeof memory, loaded_bytes = 0;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    memset(memory, 0xff, sizeof memory);
    simt::run_block(KERNEL, arguments);
  }
  return simt::faults ? -1 : loaded_bytes;
}"""


def is_decoding(source):
    return source.name.startswith("jax_cutlass_attention_decoding_")


def run(source, recipe, results, *operands):
    code = source.text + _LAUNCHER.replace("KERNEL", source.name)
    launch = ctypes.CDLL(library(code, *_FLAGS, f"-iquote{Path(__file__).with_name('simt')}")).launch
    launch.restype = ctypes.c_long
    # Results start as NaN.
    written = [np.full(x.size * x.dtype.itemsize, 0xFF, np.uint8).view(x.dtype).reshape(x.shape) for x in results]
    buffers = [np.array(operand, order="C") for operand in operands] + written
    ranges = np.array([*((x.ctypes.data, x.ctypes.data + x.nbytes) for x in buffers), (0, 0)], np.uint64)

    def value_of(argument):
        if isinstance(argument, Pointer):
            assert argument.size == buffers[argument.buffer].nbytes
            return ranges[argument.buffer]
        return np.frombuffer(argument, np.uint8).copy()

    counts = []
    for each in recipe.launches:
        values = list(map(value_of, each.arguments))
        arguments = np.array([value.ctypes.data for value in values], np.uint64)
        with _RUNNING:
            counts.append(launch(each.blocks, each.threads, each.shared_bytes, arguments.ctypes, ranges.ctypes))
    assert min(counts) >= 0, "the kernel loaded from outside its buffers, or a misaligned chunk"
    loaded_bytes.append(sum(counts))
    return written
