"""Builds CUDA source into a shared library by nvcc. The rest of the package needs neither it nor a host compiler."""

import functools
import logging
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import jax

from jax_cutlass.runtime import environment, toolchain

FLAGS = ("-std=c++17", "-O2", "-DNDEBUG", "-w", "--expt-relaxed-constexpr", "--ptxas-options=-v")
# Each library has a CUDA runtime and CUTLASS's statics to itself.
_LINKING = ("-shared", "-Xcompiler=-fPIC,-fvisibility=hidden", "-Xlinker=--exclude-libs,ALL")
_NEEDS = "Kernels of the collective family are built by nvcc"
_log = logging.getLogger("jax_cutlass")


class Compilers(NamedTuple):
    nvcc: str
    host: str


def find() -> Compilers:
    """Returns an nvcc of CUDA 13 and a host compiler, or raises a ToolchainError that says what to install.

    A toolkit that the user named comes first, then the PATH and the usual toolkit folder, and a wheel's nvcc last.
    """
    if toolchain.cuda_major() != 13:
        raise toolchain.ToolchainError(
            f"{_NEEDS} 13, and this environment is for CUDA {toolchain.cuda_major()}. Install the `cuda13` and "
            "`collective13` extras of jax-cutlass in place of that one's."
        )
    *named, usual = (root / "bin" for root in environment.toolkits())
    folders = [*named, None, usual, *(root / "bin" for root in toolchain.wheel_roots())]
    found = dict.fromkeys(filter(None, (shutil.which("nvcc", path=folder) for folder in folders)))
    if (nvcc := next((each for each in found if release(each).startswith("13.")), None)) is None:
        others = "".join(f" {each} is release {release(each)}." for each in found)
        raise toolchain.ToolchainError(
            f"{_NEEDS} 13, which was not found on the PATH or in {', '.join(str(x) for x in folders if x)}.{others} "
            "Install the `collective13` extra of jax-cutlass, or a CUDA 13 toolkit, which CUDA_HOME can name."
        )
    names = [chosen] if (chosen := environment.host_compiler()) else ["g++", "clang++"]
    if (host := next(filter(None, map(shutil.which, names)), None)) is None:
        raise toolchain.ToolchainError(
            f"{_NEEDS}, which needs a C++ compiler for the host, and {' or '.join(names)} was not found. Install "
            "g++, as by `apt install g++`, or name one in NVCC_CCBIN."
        )
    return Compilers(nvcc, host)


@functools.cache
def version(program: str) -> str:
    """Returns the whole output of `program --version`."""
    done = subprocess.run([program, "--version"], capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise toolchain.ToolchainError(f"{_NEEDS}, and `{program} --version` failed: {done.stderr.strip()}")
    return done.stdout


def release(nvcc: str) -> str:
    """Returns nvcc's release number, such as "13.0", or "unknown"."""
    match = re.search(r"release ([\d.]+)", version(nvcc))
    return match[1] if match else "unknown"


def folders() -> tuple[str, ...]:
    """Returns the include folders of CUTLASS, CCCL and XLA's FFI.

    nvcc finds the CUDA runtime's headers itself, but its own CCCL may be too new for CUTLASS.
    """
    return tuple(map(str, (toolchain.cutlass_headers(), toolchain.cuda_headers()[1], jax.ffi.include_dir())))


def compile_library(name: str, text: str, flags: tuple[str, ...]) -> tuple[dict[str, bytes], str]:
    """Runs nvcc, and returns its "so", "cubin" and "ptx" files by suffix, with its output.

    If nvcc refuses the source, this raises a CompileError with its first errors.
    """
    nvcc, host = find()
    _log.warning("jax_cutlass: compiling %s with nvcc. That takes about a minute, and the result is cached.", name)
    with tempfile.TemporaryDirectory(prefix="jax-cutlass-") as folder:
        Path(folder, "kernel.cu").write_text(text)
        wheel_libraries = Path(nvcc).resolve().parent.parent / "lib"  # nvcc itself looks only in lib64.
        paths = [*(f"-I{each}" for each in folders()), f"-L{wheel_libraries}", f"-ccbin={host}"]
        command = [nvcc, *FLAGS, *flags, *_LINKING, *paths, "--keep", "kernel.cu", "-o", "kernel.so"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
        said = done.stdout + done.stderr
        if done.returncode:  # Only the first errors are kept, since nvcc's messages about templates run to megabytes.
            errors = [line[:400] for line in said.splitlines() if re.search("error|fatal", line)][:8]
            raise toolchain.CompileError(f"nvcc could not compile {name}:\n" + ("\n".join(errors) or said[-2000:]))
        # The device linker leaves a cubin too, which is all but empty.
        files = {x: max(map(Path.read_bytes, Path(folder).glob(f"*.{x}")), key=len) for x in ("so", "cubin", "ptx")}
        return files, said
