"""Finds NVRTC and the headers that kernels include, of CUDA 12 or 13."""

import ctypes
import functools
import hashlib
import importlib.util
import shutil
import threading
from importlib import metadata
from pathlib import Path
from typing import Any

from jax_cutlass.runtime import environment

_OLDEST_NVRTC = (12, 9)  # Earlier ones serialise the wgmma of most Hopper kernels, and 12.6 lacks Blackwell.
# These are the wheels' folders in the package `nvidia`. CUDA 12's wheels have a folder each. None of them has nvdisasm,
# so that of CUDA 13 reads their kernels.
_WHEELS = {12: ("cuda_nvrtc", "cuda_runtime", "cuda_cccl", "cuda_nvcc", "cu13"), 13: ("cu13",)}
_LOADING = threading.Lock()


class ToolchainError(RuntimeError):
    """Raised when something that compiling needs is not installed."""


class CompileError(RuntimeError):
    """Raised when NVRTC or nvcc refuses a kernel."""


def _package_folders(name: str) -> list[Path]:
    """Returns the folders of an installed package without importing it, or none if it is missing."""
    spec = importlib.util.find_spec(name)
    return [Path(folder) for folder in spec.submodule_search_locations or ()] if spec else []


@functools.cache
def cuda_major() -> int:
    """Returns the major version of the CUDA that compiles kernels: that of cuda-bindings, which each extra pins."""
    return int(metadata.version("cuda-bindings").partition(".")[0])


def fitting_major() -> int:
    """Returns the CUDA version of the extras to recommend: that of JAX's plugin, or else that of cuda-bindings."""
    plugins = [major for major in _WHEELS if importlib.util.find_spec(f"jax_cuda{major}_plugin")]
    return plugins[0] if len(plugins) == 1 else cuda_major()


def _install() -> str:
    """Returns the sentence of an error message that says which extra to install."""
    major = fitting_major()
    return f"Install the `compile{major}` extra of jax-cutlass, or `cuda{major}` to get JAX's CUDA plugin with it."


def wheel_roots() -> list[Path]:
    """Returns the folders in which NVIDIA's wheels would put this CUDA's `bin`, `lib` and `include`."""
    return [folder / name for folder in _package_folders("nvidia") for name in _WHEELS[cuda_major()]]


def cutlass_headers() -> Path:
    for folder in _package_folders("cutlass_library"):
        if (folder / "source/include/cutlass/cutlass.h").is_file():
            return folder / "source/include"
    raise ToolchainError("CUTLASS's headers were not found. Run `pip install 'nvidia-cutlass==4.2.*'`.")


def cuda_headers() -> tuple[Path, ...]:
    """Returns CUDA's include folders, with the runtime's first and CCCL's second.

    They all come from wheels, or else all from one toolkit.
    """
    cccl = "include" if cuda_major() == 12 else "include/cccl"
    needed = {"cuda_runtime_api.h": "include", "cuda/std/cstdint": cccl, "crt/host_defines.h": "include"}
    wheels, toolkits = wheel_roots(), environment.toolkits()
    for roots in (wheels, *([toolkit] for toolkit in toolkits)):
        found = [[root / x for root in roots if (root / x / header).is_file()] for header, x in needed.items()]
        if all(found):
            return tuple(dict.fromkeys(folders[0] for folders in found))
    searched = ", ".join(map(str, wheels + toolkits))
    raise ToolchainError(f"CUDA {cuda_major()}'s headers were not found in {searched}. {_install()}")


def nvdisasm() -> str:
    folders = [root / "bin" for root in wheel_roots() + environment.toolkits()]
    for found in (*(shutil.which("nvdisasm", path=folder) for folder in folders), shutil.which("nvdisasm")):
        if found:
            return found
    raise ToolchainError(f"nvdisasm was not found in {', '.join(map(str, folders))} or on the PATH. {_install()}")


def _wheel_nvrtc() -> Path | None:
    return next(filter(Path.is_file, (root / f"lib/libnvrtc.so.{cuda_major()}" for root in wheel_roots())), None)


@functools.cache
def load_nvrtc() -> tuple[Any, Path]:
    """Loads NVRTC, checks its version, and returns its Python bindings and the path of its library."""
    try:
        with _LOADING:
            from cuda import pathfinder
            from cuda.bindings import nvrtc

            if wheel := _wheel_nvrtc():  # pathfinder takes an NVRTC that is loaded, and otherwise the newest.
                ctypes.CDLL(str(wheel))
            library = Path(str(pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path))
            # NVRTC 13.0 opens this by name alone. pathfinder skips it where NVRTC is loaded already.
            _, major, minor = nvrtc.nvrtcVersion()
            if (builtins := library.with_name(f"libnvrtc-builtins.so.{major}.{minor}")).is_file():
                ctypes.CDLL(str(builtins))
    except (ImportError, OSError, RuntimeError) as error:
        raise ToolchainError(f"NVRTC could not be loaded: {error}\n{_install()}") from error
    found = f"{library} is NVRTC {major}.{minor}"
    if major != cuda_major():
        # JAX's plugin loads the NVRTC of every wheel, and then the bindings take the newest.
        fix = "The two cannot share a process: run `pip uninstall nvidia-cuda-nvrtc`." if wheel else _install()
        raise ToolchainError(f"{found}, and cuda-bindings is for CUDA {cuda_major()}. {fix}")
    if (major, minor) < _OLDEST_NVRTC:
        raise ToolchainError(f"{found}, and kernels need {'.'.join(map(str, _OLDEST_NVRTC))} or later. {_install()}")
    return nvrtc, library


def expected_nvrtc() -> Path:
    """Returns the path that `load_nvrtc` should find, without loading NVRTC if a wheel has it.

    Loading takes far longer than a cache hit does.
    """
    if not load_nvrtc.cache_info().currsize and (wheel := _wheel_nvrtc()):
        return wheel
    return load_nvrtc()[1]


def identify(library: Path) -> str:
    """Returns a fingerprint that tells builds of a library apart, patch releases too, without reading all of it."""
    with library.open("rb") as file:
        head = file.read(1 << 16)  # This holds the ELF program headers and the build ID.
    return f"{library.stat().st_size}-{hashlib.sha256(head).hexdigest()}"
