"""Finds NVRTC and the headers that kernels include."""

import ctypes
import functools
import hashlib
import importlib.util
import shutil
import threading
from pathlib import Path
from typing import Any

from jax_cutlass.runtime import environment

_INSTALL = "Install the `compile13` extra of jax-cutlass, or `cuda13` to get JAX's CUDA plugin with it."
_LOADING = threading.Lock()


class ToolchainError(RuntimeError):
    """Something that compiling needs is not installed."""


def _package_folders(name: str) -> list[Path]:
    spec = importlib.util.find_spec(name)  # without importing it
    return [Path(folder) for folder in spec.submodule_search_locations or ()] if spec else []


def wheel_roots() -> list[Path]:
    return [folder / "cu13" for folder in _package_folders("nvidia")]


def cutlass_headers() -> Path:
    for folder in _package_folders("cutlass_library"):
        if (folder / "source/include/cutlass/cutlass.h").is_file():
            return folder / "source/include"
    raise ToolchainError("CUTLASS's headers were not found. Run `pip install 'nvidia-cutlass==4.2.*'`.")


def cuda_headers() -> tuple[Path, Path]:
    """The folders of the CUDA runtime's headers and of CCCL's: from wheels, or else from a toolkit."""
    roots = wheel_roots() + environment.toolkits()
    needed = ("cuda_runtime_api.h", "crt/host_defines.h", "cccl/cuda/std/cstdint")
    for root in roots:
        if all((root / "include" / header).is_file() for header in needed):
            return root / "include", root / "include/cccl"
    raise ToolchainError(f"CUDA 13's headers were not found in {', '.join(map(str, roots))}. {_INSTALL}")


def nvdisasm() -> str:
    folders = [root / "bin" for root in wheel_roots() + environment.toolkits()]
    for found in (*(shutil.which("nvdisasm", path=folder) for folder in folders), shutil.which("nvdisasm")):
        if found:
            return found
    raise ToolchainError(f"nvdisasm was not found in {', '.join(map(str, folders))} or on the PATH. {_INSTALL}")


@functools.cache
def load_nvrtc() -> tuple[Any, Path]:
    """NVRTC's bindings, and the library behind them."""
    try:
        with _LOADING:
            from cuda import pathfinder
            from cuda.bindings import nvrtc

            library = Path(str(pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path))
            # NVRTC 13.0 opens this by name alone. pathfinder skips it where JAX's plugin has loaded NVRTC already.
            _, major, minor = nvrtc.nvrtcVersion()
            if (builtins := library.with_name(f"libnvrtc-builtins.so.{major}.{minor}")).is_file():
                ctypes.CDLL(str(builtins))
        return nvrtc, library
    except (ImportError, OSError, RuntimeError) as error:
        raise ToolchainError(f"NVRTC could not be loaded: {error}\n{_INSTALL}") from error


def expected_nvrtc() -> Path:
    """The library that `load_nvrtc` should find. Loading it takes far longer than a cache hit does."""
    if not load_nvrtc.cache_info().currsize:
        for root in wheel_roots():
            if (root / "lib/libnvrtc.so.13").is_file():
                return root / "lib/libnvrtc.so.13"
    return load_nvrtc()[1]


def identify(library: Path) -> str:
    """Tells builds of a library apart, patch releases too, without reading all of it."""
    with library.open("rb") as file:
        head = file.read(1 << 16)  # holds the ELF program headers and the build ID
    return f"{library.stat().st_size}-{hashlib.sha256(head).hexdigest()}"
