import gc
import os
import shutil
import tempfile
import zlib
from importlib import metadata

gc.set_threshold(100_000)  # Tracing makes many objects, and collecting them as often as Python does is slow.

# Before JAX starts. Test processes share a GPU, and some tests need several CPU devices.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the workers fill the cores already
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
if not shutil.which("nvidia-smi"):  # on the CPU, tests spend their time compiling
    _flags = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
    if metadata.version("jaxlib").startswith("0.10."):  # later ones lack the older emitters, which take half as long
        _flags += " --xla_cpu_use_fusion_emitters=false"
    os.environ.setdefault("XLA_FLAGS", _flags)
    os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")  # tests/xla loads the CUDA plugin with no cuBLAS
for name in ("JAX_CUTLASS_ARCH", "JAX_CUTLASS_DISABLE", "JAX_CUTLASS_TUNING_FILE"):
    os.environ.pop(name, None)
if "JAX_CUTLASS_CACHE_DIR" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="jax-cutlass-tests-")
    os.environ["JAX_CUTLASS_CACHE_DIR"] = _cache.name

import emulator
import jax
import poison
import pytest
import shards

from jax_cutlass.attention import gain
from jax_cutlass.lowering.target import attached_gpu
from soak.any_gain import any_gain as taking_any_gain


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that are marked slow")
    parser.addoption("--thorough", action="store_true", help="also run the long tests that CI runs without a GPU")
    parser.addoption("--blackwell", action="store_true", help="also run the Blackwell builds, which fail without nvcc")
    parser.addoption("--frameworks", action="store_true", help="also run the tests that import other packages' models")
    parser.addoption("--require-xla", action="store_true", help="fail tests/xla where it would be skipped")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("slow") and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip(reason="runs only with --slow"))
        if item.get_closest_marker("thorough") and not (
            item.get_closest_marker("gpu") or config.getoption("--thorough")
        ):
            item.add_marker(pytest.mark.skip(reason="runs only with --thorough"))
        if item.get_closest_marker("blackwell") and not (config.getoption("--blackwell") or config.getoption("--slow")):
            item.add_marker(pytest.mark.skip(reason="runs only with --blackwell or --slow"))
        if item.get_closest_marker("frameworks") and not config.getoption("--frameworks"):
            item.add_marker(pytest.mark.skip(reason="runs only with --frameworks"))
    gpu = attached_gpu()
    for item in items:
        is_sampled = item.get_closest_marker("sampled") and not item.get_closest_marker("gpu")
        if is_sampled and zlib.crc32(item.name.encode()) % 3 and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip(reason="is not in the sample, and runs only with --slow"))
    if gpu is None or gpu.capability != 90:
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a Hopper GPU"))


@pytest.fixture(autouse=True)
def on_cpu_unless_marked(request):
    """Only tests marked `gpu` compute on a GPU, so the others mean the same on every machine."""
    with jax.default_device(None if request.node.get_closest_marker("gpu") else jax.devices("cpu")[0]):
        yield


@pytest.fixture(autouse=True)
def same_draws(request):
    """A module's `rng` gives each test the same numbers, whichever tests ran before it."""
    rng = getattr(request.module, "rng", None)
    state = rng and rng.bit_generator.state
    yield
    if rng:
        rng.bit_generator.state = state


@pytest.fixture
def sm90(monkeypatch):
    monkeypatch.setenv("JAX_CUTLASS_ARCH", "sm90")


@pytest.fixture
def x64():
    """For every thread, since the emulator runs in one of XLA's."""
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


@pytest.fixture
def any_gain():
    """`fuse` gives each product with an epilogue a kernel, however small it is."""
    with taking_any_gain():
        yield


@pytest.fixture
def any_size(monkeypatch, sm90):
    """`fuse` replaces each attention that it recognises, however small it is."""
    monkeypatch.setattr(gain, "why_slower", lambda *_: None)


@pytest.fixture(autouse=True)
def any_gain_on_a_gpu(request):
    if request.node.get_closest_marker("gpu"):
        request.getfixturevalue("any_gain")


@pytest.fixture
def emulated(monkeypatch, any_gain):
    """Kernels run on the emulator. The list holds each one that has been lowered."""
    jax.clear_caches()
    yield emulator.install(monkeypatch)
    jax.clear_caches()


@pytest.fixture
def launched(monkeypatch, any_gain):
    """Each shard runs its kernel's formula. The list holds their problems."""
    jax.clear_caches()
    yield shards.install(monkeypatch)
    jax.clear_caches()


@pytest.fixture
def poisoned(monkeypatch):
    poison.install(monkeypatch)


@pytest.fixture(params=["emulated", pytest.param("poisoned", marks=pytest.mark.gpu, id="gpu")])
def on_kernels(request):
    """Runs a test twice: on the emulator, and on the GPU. Its value is whether this is the GPU."""
    request.getfixturevalue(request.param)
    return request.param != "emulated"
