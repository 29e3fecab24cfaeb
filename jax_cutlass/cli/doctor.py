"""Implements `jax-cutlass doctor`, with a check for each thing that compiling and running a kernel needs."""

import ctypes
import tempfile
import time
from collections.abc import Callable
from importlib import metadata
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import typer

from jax_cutlass.api.explain import explain
from jax_cutlass.api.gemm import gemm
from jax_cutlass.lowering.dispatch import NATIVE
from jax_cutlass.lowering.target import attached_device, attached_gpu, find_gpu
from jax_cutlass.plan import tuning_file
from jax_cutlass.plan.arch import ARCHITECTURES, HOPPER, NAMES
from jax_cutlass.runtime import environment, nvcc, toolchain
from jax_cutlass.runtime.cache import Cache

# Each major version of CUDA maps to the CUDA version that the driver must support, and the first driver that does.
# The launcher calls cuStreamGetCaptureInfo_v3, which came with 12.3.
_DRIVERS = {12: ((12, 3), 545), 13: ((13, 0), 580)}


class Finding(NamedTuple):
    """The result of one check: what was found, and what the user can do about it."""

    status: Literal["ok", "note", "FAIL"]  # A note means that results are still right.
    text: str
    fix: str = ""


def _versions() -> Finding:
    names = ("jax-cutlass", "jax", "jaxlib")
    return Finding("ok", ", ".join(f"{name} {metadata.version(name)}" for name in names))


def _settings() -> Finding:
    if environment.disabled():
        return Finding("note", "JAX_CUTLASS_DISABLE is set, so everything runs in XLA", "Unset it to run kernels.")
    if environment.arch():
        return Finding("ok", f"JAX_CUTLASS_ARCH lowers for {find_gpu()}")
    return Finding("ok", "the defaults")


def _driver_version() -> tuple[int, int] | None:
    """Returns the newest CUDA version that the driver supports, or None if there is no driver."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return version.value // 1000, version.value % 1000 // 10


def _driver() -> Finding:
    version, (needed, driver) = _driver_version(), _DRIVERS[toolchain.cuda_major()]
    fix = f"To run kernels, install NVIDIA's driver {driver} or later."
    if version is None:
        return Finding("note", "libcuda.so.1 was not found", fix)
    text = "supports CUDA {}.{}".format(*version)
    if version >= needed:
        return Finding("ok", text)
    if version >= _DRIVERS[12][0]:
        fix += " Or keep this one, and install the `cuda12` extra in a new environment."
    return Finding("FAIL", "{}, and kernels need {}.{}".format(text, *needed), fix)


def _gpu() -> Finding:
    gpu = attached_gpu()
    if gpu is None:
        extra = f"cuda{toolchain.fitting_major()}"
        fix = f"If this machine has one, install the `{extra}` extra, and check JAX_PLATFORMS and CUDA_VISIBLE_DEVICES."
        return Finding("note", f"JAX sees no CUDA GPU, so XLA computes on the {jax.default_backend()}", fix)
    text = f"{gpu.model}, {gpu}"
    if gpu.capability not in ARCHITECTURES:
        return Finding("note", f"{text}. Kernels exist for {NAMES}, so XLA computes here")
    if gpu.capability != HOPPER:
        return Finding("note", f"{text}. Its kernels have been compiled for it, but run only on an H100")
    return Finding("ok", text)


def _nvrtc() -> Finding:
    nvrtc, library = toolchain.load_nvrtc()
    _, major, minor = nvrtc.nvrtcVersion()
    text = f"{major}.{minor}, {library}"
    if major == 12:
        return Finding("note", f"{text}. Kernels compile with CUDA 12, but have run only with 13")
    return Finding("ok", text)


def _nvcc() -> Finding:
    try:
        compilers = nvcc.find()
    except toolchain.ToolchainError as error:
        return Finding("note", "only the collective family needs it", str(error))
    return Finding("ok", f"{nvcc.release(compilers.nvcc)}, {compilers.nvcc}, with {compilers.host}")


def _native() -> Finding:
    """Reports whether a Blackwell GPU's own MMA instructions are in use, which only collective kernels issue."""
    gpu = find_gpu()
    architecture = ARCHITECTURES.get(gpu.capability) if gpu else None
    if not (gpu and architecture and architecture.microscales):
        return Finding("ok", "the collective family runs only when asked for")
    entries = tuning_file.read(environment.tuning_file()).values()
    if count := sum(x.gpu == gpu.model and x.collective and x.problem.startswith(("gemm", "gated")) for x in entries):
        return Finding("ok", f"{count} problems have been tuned with the collective family")
    lacking = "large products run in XLA" if architecture.has_faster_units else "NVFP4 and MXFP8 are decoded first"
    return Finding(
        "note", f"only collective kernels use sm{gpu.capability}'s own matrix instructions, so {lacking}", NATIVE
    )


def _cache() -> Finding:
    cache = Cache.default()
    try:
        cache.folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=cache.folder, buffering=0) as probe:
            probe.write(b"\0")
    except OSError as error:
        return Finding(
            "note", f"{cache.folder} cannot be written: {error}", "Set JAX_CUTLASS_CACHE_DIR to a writable folder."
        )
    sizes = [status.st_size for _, status in cache.entries()]
    return Finding(
        "ok", f"{cache.folder}, {len(sizes)} kernels, {sum(sizes) / 2**20:.1f} of {cache.capacity / 2**20:g} MiB"
    )


def _tuning() -> Finding:
    path, gpu = environment.tuning_file(), attached_gpu()
    entries = tuning_file.read(path)
    if not path.exists():
        return Finding("ok", f"{path} does not exist, so the heuristic chooses")
    own = sum(gpu is not None and model == gpu.model for model, _ in entries)
    return Finding("ok", f"{path}, {len(entries)} entries, {own} of them for this GPU")


def _kernel() -> Finding:
    """Compiles a small GEMM, and checks its result if a GPU of that architecture is attached."""
    if environment.disabled():
        return Finding("note", "not tried")

    def square(x: jax.Array) -> jax.Array:
        return gemm(x, x, implementation="cutlass")

    x, start = jnp.ones((256, 256), jnp.bfloat16), time.perf_counter()
    gpu = find_gpu()
    capability = gpu.capability if gpu and gpu.capability in ARCHITECTURES else HOPPER
    explain(square, x, arch=f"sm{capability}", compile=True)
    built = f"built for sm{capability} in {time.perf_counter() - start:.1f} s"
    gpu = attached_gpu()
    if gpu is None or gpu.capability != capability:
        return Finding("ok", f"{built}, and not run")
    if not (square(jax.device_put(x, attached_device())) == len(x)).all():
        return Finding("FAIL", f"{built}, and gave a wrong result", "Set JAX_CUTLASS_DISABLE=1, and report this.")
    return Finding("ok", f"{built}, and gave the right result")


_CHECKS: dict[str, Callable[[], Finding]] = {
    "versions": _versions,
    "settings": _settings,
    "driver": _driver,
    "GPU": _gpu,
    "NVRTC": _nvrtc,
    "CUTLASS": lambda: Finding("ok", f"headers in {toolchain.cutlass_headers()}"),
    "CUDA": lambda: Finding("ok", f"headers in {toolchain.cuda_headers()[0]}"),
    "nvcc": _nvcc,
    "cache": _cache,
    "tuning": _tuning,
    "native": _native,
    "kernel": _kernel,
}


def doctor() -> None:
    """Say what was found, and how to fix what was not. Exits with 1 if anything is marked FAIL."""
    failed = False
    for name, check in _CHECKS.items():
        try:
            finding = check()
        except Exception as error:  # The library's errors say how to fix them, and the other checks still count.
            finding = Finding("FAIL", str(error))
        typer.echo(f"{finding.status:<5} {name:<9} {finding.text}")
        if finding.fix:
            typer.echo(f"{'':<15} {finding.fix}")
        failed |= finding.status == "FAIL"
    raise typer.Exit(int(failed))
