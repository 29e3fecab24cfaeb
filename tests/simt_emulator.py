"""Runs the CUDA source of chains, decoding and direct convolutions on the host, with the stand-ins of simt/."""

import atexit
import ctypes
import functools
import re
import shutil
import tempfile
import threading
from pathlib import Path

import numpy as np
from host import library

from jax_cutlass.backends.headers import FOLDER
from jax_cutlass.chains.call import NAME as CHAIN
from jax_cutlass.runtime.recipe import Pointer, Several
from jax_cutlass.variants.conv.direct.kernel import PREFIX as DIRECT

loaded_bytes = []  # Each call appends how many bytes of queries, keys and values it has loaded.
_RUNNING = threading.Lock()  # A library has one set of threads.
_FLAGS = "-std=c++20", "-O1", "-w", "-fno-strict-aliasing", "-fvisibility=hidden", "-nostdinc++", "-U_FORTIFY_SOURCE"
_LAUNCHER = """
extern "C" __attribute__((visibility("default")))
long launch_NAME(int blocks, int threads, int cluster, int shared_bytes, void** arguments, const simt::Range* buffers) {
  using namespace simt;
  simt::threads = threads, simt::buffers = buffers, faults = shared_bytes > kSharedBytes, loaded_bytes = 0;
  fenv_t flushing;  // XLA's threads flush subnormals, which dequantizing needs
  fegetenv(&flushing), fesetenv(FE_DFL_ENV);
  for (int block = blocks - 1; block >= 0 && !faults; --block) {
    blockIdx.x = block, rank = block % cluster;
    memset(shared, 0xff, kSharedBytes);
    run_block(SPACE::NAME, arguments);
  }
  fesetenv(&flushing);
  return faults ? -1 : loaded_bytes;
}"""


def runs(source):
    return source.name == CHAIN or source.name.startswith(("jax_cutlass_attention_decoding_", DIRECT))


@functools.cache
def _host_headers():
    """A folder with dequantize.cuh, in which C++ does what its inline PTX does."""
    text, folder = (FOLDER / "backends/common/dequantize.cuh").read_text(), tempfile.mkdtemp(prefix="jax-cutlass-host-")
    atexit.register(shutil.rmtree, folder)
    text = re.sub(r'asm\("fma.*', "result = simt::fma_pairs<Element>(x, y, z);", text)
    Path(folder, "host_dequantize.cuh").write_text(re.sub(r'asm\("lop3.*', "result = word & mask ^ flips;", text))
    return folder


def _compiled(source):
    entries = re.findall(r"namespace (\S+) \{.*?__launch_bounds__\(.*?\) void (\w+)", source.text, re.DOTALL)
    launchers = (_LAUNCHER.replace("SPACE", space).replace("NAME", name) for space, name in entries)
    folders = (f"-iquote{folder}" for folder in (Path(__file__).with_name("simt"), _host_headers()))
    return ctypes.CDLL(library("".join([source.text, *launchers]), *_FLAGS, "-ffp-contract=off", *folders))


def _tensor_map(map, buffer):
    """Returns the fields of the emulator's TMA descriptor, which simt/chains/kernels/instructions.cuh declares.

    It first asserts the alignments and bounds that the driver and the launcher demand of a real descriptor.
    """
    assert map.offset % 16 == 0 and all(stride % 16 == 0 for stride in map.strides[1:])
    assert 0 < min(map.box) <= max(map.box) <= 256 and min(map.extents) > 0
    width = map.box[0] * map.strides[0]
    assert width == map.swizzle in (32, 64, 128) or (map.swizzle == 0 and width % 16 == 0)
    assert map.offset + map.strides[0] + np.dot(np.subtract(map.extents, 1), map.strides) <= buffer.nbytes
    return [buffer.ctypes.data + map.offset, *map.extents, *map.strides, *map.box, map.swizzle]


def run(source, recipe, results, aliases, *operands):
    # Results start as NaN.
    written = [np.full(x.size * x.dtype.itemsize, 0xFF, np.uint8).view(x.dtype).reshape(x.shape) for x in results]
    buffers = [np.array(operand, order="C") for operand in operands] + written
    for operand, result in aliases.items():
        written[result][...] = buffers[operand]

    def value_of(argument):
        if isinstance(argument, Pointer):
            assert argument.offset + argument.size <= buffers[argument.buffer].nbytes
            assert argument.offset % argument.alignment == 0
            return np.uint64([buffers[argument.buffer].ctypes.data + argument.offset])
        if isinstance(argument, Several):
            return np.int64([_tensor_map(each, buffers[each.buffer]) for each in argument.entries])
        return np.frombuffer(argument, np.uint8).copy()

    counts, compiled = [], _compiled(source)
    for each in recipe.launches:
        values, launch = list(map(value_of, each.arguments)), getattr(compiled, f"launch_{source.name}{each.suffix}")
        arguments = np.uint64([value.ctypes.data for value in values])
        spans = [(x[0], x[0] + y.size) for x, y in zip(values, each.arguments) if isinstance(y, Pointer)]
        sizes, ranges = (each.blocks, each.threads, each.cluster, each.shared_bytes), np.uint64([*spans, (0, 0)])
        launch.restype = ctypes.c_long
        with _RUNNING:
            counts.append(launch(*sizes, arguments.ctypes, ranges.ctypes))
        assert counts[-1] >= 0, f"{each.suffix} hung, or touched memory that is not its own or is misaligned"
    loaded_bytes.append(sum(counts))
    return written
