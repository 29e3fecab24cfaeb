"""Compiles CUDA source through the cache: to a cubin by NVRTC, or to a library by nvcc."""

import functools
import hashlib
import json
import os
import re
import subprocess
import tempfile
import threading
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from jax_cutlass.runtime import nvcc, toolchain
from jax_cutlass.runtime.cache import Cache
from jax_cutlass.runtime.toolchain import CompileError

_ENTRY_VERSION = 1
# NVRTC's own cache would start the driver, and would swallow the report of ptxas.
_FLAGS = ("-std=c++20", "-default-device", "-DNDEBUG", "-w", "--no-cache", "--ptxas-options=-v")
_INCLUDE = re.compile(rb'include[ \t]*(?:[<"]([\w./+-]+)[>"]|CUDA_STD_HEADER\((\w+)\))')


@dataclass(frozen=True)
class Source:
    """A CUDA translation unit with its compiler flags.

    NVRTC compiles it to a cubin, unless `folder` is None. In that case the text includes none of the package's headers,
    and nvcc builds it into a shared library.
    """

    name: str  # The name of the kernel, which has C linkage.
    text: str
    flags: tuple[str, ...]
    folder: Path | None  # This is searched for headers before CUTLASS's and CUDA's folders.
    skipped_headers: tuple[str, ...] = ()  # These headers are read as empty files.


@dataclass(frozen=True)
class Binary:
    """A compiled `Source`."""

    cubin: bytes
    report: str  # The verbose output of ptxas.
    library: bytes = b""  # The shared library with the cubin and its FFI handler, if nvcc built one.

    def registers(self, entry: str) -> int:
        """Returns how many registers each thread has when the kernel of that name starts."""
        pattern = rf"entry function '(?:_Z\w*)?{entry}(?:E\w*)?'.*?Used (\d+) registers"
        return int(re.findall(pattern, self.report, re.DOTALL)[0])

    @property
    def spilled_bytes(self) -> int:
        """Returns the bytes of spill stores that ptxas reports, summed over the cubin's functions."""
        return sum(map(int, re.findall(r"(\d+) bytes spill stores", self.report)))


_LOCKS: dict[Source, threading.Lock] = {}


def build(source: Source) -> Binary:
    """Returns the compiled kernel from this process's memory or from the cache on disk, or else compiles it.

    Threads that ask for the same source at once share one compilation.
    """
    with _LOCKS.setdefault(source, threading.Lock()):
        return _build(source)


@functools.cache
def _build(source: Source) -> Binary:
    cache = Cache.default()
    if source.folder is None:
        return _build_library(source, cache)
    if entry := cache.get(cache_key(source, toolchain.expected_nvrtc())):
        report, _, cubin = entry.partition(b"\0")
        return Binary(cubin, report.decode())
    binary = compile_source(source)
    cache.put(cache_key(source, toolchain.load_nvrtc()[1]), binary.report.encode() + b"\0" + binary.cubin)
    return binary


def library_key(source: Source) -> str:
    """Returns the cache key of a source that nvcc builds: a digest of its text, headers, flags and compilers."""
    headers = _hash_headers(_included(source.text.encode()), nvcc.folders(), ())
    compilers = [*map(nvcc.version, nvcc.find()), nvcc.FLAGS, source.flags]
    return hashlib.sha256(json.dumps([_ENTRY_VERSION, source.text, headers, compilers]).encode()).hexdigest()


def _build_library(source: Source, cache: Cache) -> Binary:
    if entry := cache.get(key := library_key(source)):
        size, report, rest = entry.split(b"\0", 2)
        return Binary(rest[: int(size)], report.decode(), rest[int(size) :])
    files, said = nvcc.compile_library(source.name, source.text, source.flags)
    cache.put(key, f"{len(files['cubin'])}\0{said}\0".encode() + files["cubin"] + files["so"])
    return Binary(files["cubin"], said, files["so"])


def threads() -> ThreadPoolExecutor:
    """Returns a new pool with a thread for each core. Compilations run in parallel, since NVRTC releases the GIL."""
    return ThreadPoolExecutor(len(os.sched_getaffinity(0)), "jax-cutlass")


def build_all(sources: Collection[Source]) -> None:
    """Compiles the sources in parallel, so that later calls of `build` return at once."""
    with threads() as pool:
        list(pool.map(build, sources))


def cache_key(source: Source, nvrtc: Path) -> str:
    """Returns a digest of everything that decides NVRTC's cubin. No path and no file time is part of it."""
    headers = _hash_headers(_included(source.text.encode()), _folders(source), source.skipped_headers)
    compiler = [toolchain.identify(nvrtc), _FLAGS, source.flags, source.skipped_headers]
    return hashlib.sha256(json.dumps([_ENTRY_VERSION, source.text, headers, compiler]).encode()).hexdigest()


def compile_source(source: Source) -> Binary:
    """Compiles the source with NVRTC, bypassing every cache."""
    return Binary(*_compile(source, "CUBIN"))


def ptx(source: Source) -> str:
    """Compiles the source again and returns its PTX, which the cache does not keep."""
    if source.folder is None:
        return nvcc.compile_library(source.name, source.text, source.flags)[0]["ptx"].decode()
    return _compile(source, "PTX")[0].rstrip(b"\0").decode()


def sass(binary: Binary) -> str:
    """Returns the cubin's disassembly by nvdisasm."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.cubin)
        file.flush()
        done = subprocess.run([toolchain.nvdisasm(), "--print-code", file.name], capture_output=True, text=True)
    if done.returncode:
        raise toolchain.ToolchainError(f"{done.args[0]} could not read the kernel: {done.stderr.strip()}")
    return done.stdout


def _compile(source: Source, form: Literal["CUBIN", "PTX"]) -> tuple[bytes, str]:
    """Runs NVRTC, and returns the code in that form with the log, which holds the report of ptxas."""
    nvrtc, _ = toolchain.load_nvrtc()
    flags = [os.fsencode(f) for f in (*_FLAGS, *source.flags, *(f"-I{f}" for f in _folders(source)))]
    skipped = [name.encode() for name in source.skipped_headers]
    status, program = nvrtc.nvrtcCreateProgram(
        source.text.encode(), b"kernel.cu", len(skipped), [b"\n"] * len(skipped), skipped
    )
    if status:
        raise CompileError(f"NVRTC could not start on {source.name}: {status!r}")
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        report = log.replace(b"\0", b"").decode(errors="replace")
        if not status:
            code = bytearray(getattr(nvrtc, f"nvrtcGet{form}Size")(program)[1])
            (status,) = getattr(nvrtc, f"nvrtcGet{form}")(program, code)
        if status:
            raise CompileError(f"NVRTC could not compile {source.name} ({status!r}):\n{report}")
        return bytes(code), report
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _folders(source: Source) -> tuple[str, ...]:
    return tuple(map(str, (source.folder, toolchain.cutlass_headers(), *toolchain.cuda_headers())))


def _included(text: bytes) -> tuple[str, ...]:
    """Returns the name of every header that the text includes, whatever preprocessor conditions surround it."""
    return tuple((path or b"cuda/std/" + name).decode() for path, name in _INCLUDE.findall(text))


@functools.cache
def _hash_headers(roots: tuple[str, ...], folders: tuple[str, ...], skipped: tuple[str, ...]) -> str:
    """Returns a digest of every header that `roots` can reach.

    Preprocessor conditions are ignored, so it covers a superset of what the compiler reads.
    """
    digest = hashlib.sha256()
    pending, resolved, read = [(name, folders[0]) for name in roots], set(skipped), set()
    while pending:
        name, beside = pending.pop()
        # A name can mean a file beside its includer, or the first of that name on the search path.
        paths = [f"{beside}/{name}"] if name not in skipped else []
        if name not in resolved:
            resolved.add(name)
            paths += [f"{folder}/{name}" for folder in folders]
        for path in map(os.path.normpath, filter(os.path.isfile, paths)):
            if path not in read:
                read.add(path)
                with open(path, "rb") as file:
                    text = file.read()
                digest.update(f"{name} {len(text)} ".encode() + text)
                pending += [(included, os.path.dirname(path)) for included in _included(text)]
    return digest.hexdigest()
