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

_ENTRY_VERSION = 1
# NVRTC's own cache would start the driver, and would swallow the report of ptxas.
_FLAGS = ("-std=c++17", "-default-device", "-DNDEBUG", "-w", "--no-cache", "--ptxas-options=-v")
_INCLUDE = re.compile(rb'include[ \t]*(?:[<"]([\w./+-]+)[>"]|CUDA_STD_HEADER\((\w+)\))')


class CompileError(RuntimeError):
    """The compiler refused a kernel."""


@dataclass(frozen=True)
class Source:
    name: str  # of the kernel, which has C linkage
    text: str
    flags: tuple[str, ...]
    folder: Path | None  # searched for headers before CUTLASS's and CUDA's. A library's source is whole, and has none.
    skipped_headers: tuple[str, ...] = ()  # read as empty


@dataclass(frozen=True)
class Binary:
    cubin: bytes
    report: str  # what ptxas said
    library: bytes = b""  # that holds the cubin and its FFI handler

    def registers(self, entry: str) -> int:
        """Of each thread, when the kernel of that name starts."""
        return int(
            re.findall(rf"entry function '(?:_Z\w*)?{entry}(?:E\w*)?'.*?Used (\d+) registers", self.report, re.DOTALL)[
                0
            ]
        )

    @property
    def spilled_bytes(self) -> int:
        return sum(map(int, re.findall(r"(\d+) bytes spill stores", self.report)))


_LOCKS: dict[Source, threading.Lock] = {}


def build(source: Source) -> Binary:
    """The compiled kernel: from this process, from the cache on disk, or else from NVRTC."""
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
    """As `cache_key`."""
    headers = _hash_headers(_included(source.text.encode()), nvcc.folders(), ())
    compilers = [*map(nvcc.version, nvcc.find()), nvcc.FLAGS, source.flags]
    return hashlib.sha256(json.dumps([_ENTRY_VERSION, source.text, headers, compilers]).encode()).hexdigest()


def _build_library(source: Source, cache: Cache) -> Binary:
    if entry := cache.get(key := library_key(source)):
        size, report, rest = entry.split(b"\0", 2)
        return Binary(rest[: int(size)], report.decode(), rest[int(size) :])
    files, said = _compile_library(source)
    cache.put(key, f"{len(files['cubin'])}\0{said}\0".encode() + files["cubin"] + files["so"])
    return Binary(files["cubin"], said, files["so"])


def _compile_library(source: Source) -> tuple[dict[str, bytes], str]:
    files, said = nvcc.compile_library(source.name, source.text, source.flags)
    if not files:  # its messages about templates run to megabytes
        errors = [line[:400] for line in said.splitlines() if re.search("error|fatal", line)][:8]
        raise CompileError(f"nvcc could not compile {source.name}:\n" + ("\n".join(errors) or said[-2000:]))
    return files, said


def threads() -> ThreadPoolExecutor:
    """One for each core. NVRTC releases the GIL."""
    return ThreadPoolExecutor(len(os.sched_getaffinity(0)), "jax-cutlass")


def build_all(sources: Collection[Source]) -> None:
    """Makes later calls of `build` instant."""
    with threads() as pool:
        list(pool.map(build, sources))


def cache_key(source: Source, nvrtc: Path) -> str:
    """A digest of everything that decides the cubin. No path and no time is part of it."""
    headers = _hash_headers(_included(source.text.encode()), _folders(source), source.skipped_headers)
    compiler = [toolchain.identify(nvrtc), _FLAGS, source.flags, source.skipped_headers]
    return hashlib.sha256(json.dumps([_ENTRY_VERSION, source.text, headers, compiler]).encode()).hexdigest()


def compile_source(source: Source) -> Binary:
    return Binary(*_compile(source, "CUBIN"))


def ptx(source: Source) -> str:
    if source.folder is None:
        return _compile_library(source)[0]["ptx"].decode()
    return _compile(source, "PTX")[0].rstrip(b"\0").decode()


def sass(binary: Binary) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.cubin)
        file.flush()
        done = subprocess.run([toolchain.nvdisasm(), "--print-code", file.name], capture_output=True, text=True)
    if done.returncode:
        raise toolchain.ToolchainError(f"{done.args[0]} could not read the kernel: {done.stderr.strip()}")
    return done.stdout


def _compile(source: Source, form: Literal["CUBIN", "PTX"]) -> tuple[bytes, str]:
    """The code, and what ptxas said."""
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
    return tuple((path or b"cuda/std/" + name).decode() for path, name in _INCLUDE.findall(text))


@functools.cache
def _hash_headers(roots: tuple[str, ...], folders: tuple[str, ...], skipped: tuple[str, ...]) -> str:
    """Hashes every header that `roots` can reach. Conditions are ignored, so that is a superset."""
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
