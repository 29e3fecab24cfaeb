"""Which GPU a program gets kernels for. CPU devices play the GPUs of a machine that has several models."""

import functools
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from support import BF16, F32, spec

import jax_cutlass as jc
from jax_cutlass.backends import kernels
from jax_cutlass.fusion.functions import Function
from jax_cutlass.lowering import target
from jax_cutlass.lowering.dispatch import Unsupported
from jax_cutlass.plan import gpu_models
from jax_cutlass.plan.arch import ARCHITECTURES, Gpu
from jax_cutlass.runtime import driver, ffi, jax_internals
from jax_cutlass.tuning import bench, discovery

H100, PCIE = Gpu(90, 132, "NVIDIA H100 80GB HBM3", 2), Gpu(90, 114, "NVIDIA H100 PCIe", 2)
A100, H20 = Gpu(80, 108, "NVIDIA A100-SXM4-80GB", 2), Gpu(90, 78, "NVIDIA H20", 64)
MACHINE = H100, H100, A100, A100, PCIE, H100, H20, H20
gemm = functools.partial(jc.gemm, implementation="cutlass")


def mark(gpu):
    return f"sm{gpu.capability}_{gpu.multiprocessors}"


@pytest.fixture
def marked(monkeypatch):
    """Each kernel lowers to a call that names its GPU, so nothing is compiled."""
    planned, emit = [], kernels.emit

    def launch(source, recipe, operands, results, aliases, steady):
        return jax.ffi.ffi_call(mark(planned[-1].gpu), list(results))(*operands)

    monkeypatch.setattr(kernels, "emit", lambda kernel: planned.append(kernel) or emit(kernel))
    monkeypatch.setattr(ffi, "launch", launch)
    monkeypatch.setattr("jax_cutlass.runtime.compiler.build_all", lambda sources: None)


@pytest.fixture
def devices(monkeypatch, marked):
    """The devices that play the GPUs of MACHINE."""
    cpus = jax.devices("cpu")
    monkeypatch.setattr(target, "_gpu_of", dict(zip(cpus, MACHINE)).get)
    monkeypatch.setattr(target, "attached_devices", lambda: cpus)
    target.distinct_gpus.cache_clear()
    yield cpus
    target.distinct_gpus.cache_clear()


def gpus_in(text):
    return {gpu for gpu in MACHINE if f"@{mark(gpu)}(" in text}


def gpus_of(jitted, *args):
    return gpus_in(jitted.trace(*args).lower(lowering_platforms=("cuda",)).as_text())


def on(place):
    return jax.device_put(np.zeros((512, 512), BF16), place)


def rows_over(devices, kind=AxisType.Explicit):
    return NamedSharding(Mesh(devices, ("rows",), axis_types=(kind,)), P("rows"))


def square(x):
    return gemm(x, x, trans_b=True)


def test_one_function_gets_the_kernels_of_each_device_that_its_argument_is_committed_to(devices):
    jitted = jax.jit(lambda x: square(x))
    for index in (0, 2, 4, 1, 3, 0):
        assert gpus_of(jitted, on(devices[index])) == {MACHINE[index]}
        assert jc.explain(square, on(devices[index])).target == str(MACHINE[index])


def test_devices_of_one_model_share_a_lowering(devices):
    jitted = jax.jit(lambda x: square(x))
    modules = [jitted.trace(on(devices[i])).lower(lowering_platforms=("cuda",)).compiler_ir() for i in (0, 2, 3)]
    assert modules[0] is not modules[1] and modules[1] is modules[2]


def test_an_uncommitted_argument_follows_the_default_device(devices):
    jitted, x = jax.jit(lambda x: square(x)), jax.numpy.zeros((512, 512), BF16)
    allowed = [jax.export.DisabledSafetyCheck.custom_call(mark(gpu)) for gpu in MACHINE]
    for index in (2, 0, 4):
        with jax.default_device(devices[index]):
            assert gpus_of(jitted, x) == {MACHINE[index]}
            assert jc.explain(square, x).target == str(MACHINE[index])
            exported = jax.export.export(jitted, platforms=["cuda"], disabled_checks=allowed)(x)
            assert gpus_in(exported.mlir_module()) == {MACHINE[index]}


@pytest.mark.parametrize("manual", [False, True], ids=["explicit", "shard_map"])
def test_a_mesh_gets_the_kernels_of_its_weakest_gpu_and_none_if_architectures_differ(devices, manual):
    def layer(x):
        product = lambda x: jc.gemm(x, jax.numpy.ones((512, 512), BF16), activation="gelu")
        return jax.shard_map(product, out_specs=P("rows"))(x) if manual else product(x)

    jitted = jax.jit(layer)
    for indices, wanted in [((0, 1), {H100}), ((2, 3), {A100}), ((0, 4), {PCIE}), ((0, 2), set()), ((1, 0), {H100})]:
        sharding = rows_over([devices[i] for i in indices])
        with jax.set_mesh(sharding.mesh):
            assert gpus_of(jitted, on(sharding)) == wanted


def test_unlike_architectures_are_given_as_the_reason(devices):
    x, reason = on(rows_over(devices[1:3], AxisType.Auto)), "different architectures, sm80 and sm90"
    assert reason in jc.explain(jc.gemm, x, x).operations[0].reason
    with pytest.raises(Unsupported, match=reason):
        gpus_of(jax.jit(lambda x: square(x)), x)


def test_jax_cutlass_arch_overrides_the_architecture_but_keeps_a_gpu_that_has_it(devices, sm90):
    assert gpus_of(jax.jit(lambda x: square(x)), on(devices[2])) == {H100}
    assert gpus_of(jax.jit(lambda x: square(x)), on(devices[4])) == {PCIE}


def test_without_the_whole_program_unlike_gpus_run_xla(devices, monkeypatch):
    pxla = jax_internals._pxla
    monkeypatch.setattr(pxla, "lower_sharding_computation", pxla.lower_sharding_computation.__wrapped__)
    assert gpus_of(jax.jit(lambda x: jc.gemm(x, x, activation="gelu")), on(devices[0])) == set()


def test_autotune_measures_on_the_gpu_of_the_arguments(devices):
    with bench.where_placed(Function(square, [on(devices[3])])):
        assert bench.require_gpu() == A100


def abstract(model, cores):
    fields = {"platform": "cuda"} if "platform" in AbstractDevice.__dataclass_fields__ else {}
    mesh = AbstractMesh((2,), ("rows",), (AxisType.Explicit,), abstract_device=AbstractDevice(model, cores, **fields))
    return jax.ShapeDtypeStruct((512, 512), BF16, sharding=NamedSharding(mesh, P()))


def test_an_abstract_mesh_names_its_gpu(marked):
    jitted = jax.jit(lambda x: jc.gemm(x, x, activation="gelu"))
    for gpu in (PCIE, A100):
        assert gpus_of(jitted, abstract(gpu.model, gpu.multiprocessors)) == {gpu}
        assert jc.explain(jitted, abstract(gpu.model, gpu.multiprocessors)).target == str(gpu)
    assert gpus_of(jitted, abstract("Tesla T4", 40)) == set()
    assert "is for 'Tesla T4'" in jc.explain(jitted, abstract("Tesla T4", 40)).operations[0].reason


@pytest.mark.parametrize(
    "capability, models",
    [
        (80, ["A100-SXM4-40GB", "A800 80GB PCIe", "A30"]),
        (86, ["A10G", "A40", "RTX A6000", "RTX A2000 12GB", "GeForce RTX 3090 Ti"]),
        (89, ["L4", "L40S", "RTX 6000 Ada Generation", "RTX 5000 Ada Generation", "GeForce RTX 4090 D"]),
        (90, ["H100 NVL", "H200", "GH200 480GB", "H20-3e", "H800 PCIe"]),
        (100, ["B200", "GB200"]),
        (120, ["GeForce RTX 5090", "RTX PRO 6000 Blackwell Server Edition"]),
        (None, ["Quadro RTX 5000", "GeForce RTX 2080 Ti", "B300", "GB10"]),
    ],
)
def test_a_models_name_gives_its_architecture(capability, models):
    assert [gpu_models.capability_of(f"NVIDIA {model}") for model in models] == [capability] * len(models)


@pytest.mark.parametrize(
    "gpu, unit",
    [
        (H100, "double"),
        (Gpu.typical(90), "double"),
        (Gpu(90, 132, "NVIDIA H200"), "double"),
        (A100, "double"),
        (Gpu(90, 132, "a model of the future", 32), "simt"),
        (Gpu(90, 78, "NVIDIA H20"), "simt"),
        (Gpu(90, 132, "NVIDIA H800"), "simt"),
    ],
    ids=lambda value: getattr(value, "model", value),
)
@pytest.mark.parametrize("dtype", [F32, "complex64"])
def test_full_precision_uses_float64_units_only_where_they_are_fast(gpu, unit, dtype):
    highest, args = functools.partial(gemm, precision="highest"), [spec(512, 512, dtype=dtype)] * 2
    (kernel,), (usual,) = (discovery.kernels_of(highest, args, each) for each in (gpu, Gpu.typical(90)))
    assert kernel.problem.math.unit == unit
    assert kernel.key == usual.key
    assert (gpu.architecture is ARCHITECTURES[gpu.capability]) == (unit == "double")


def test_the_listed_configs_are_those_of_the_attached_gpus_units(monkeypatch):
    monkeypatch.setattr(target, "attached_gpu", lambda: None)
    widened = jc.configs("sm90", F32, precision="highest")
    monkeypatch.setattr(target, "attached_gpu", lambda: H20)
    assert set(jc.configs("sm90", F32, precision="highest")) > set(widened)


@pytest.mark.parametrize("status, ratio", [(0, 32), (1, None)])
def test_the_driver_is_asked_about_an_attached_gpu_of_the_same_model(monkeypatch, status, ratio):
    from cuda.bindings import driver as real

    answers = {(real.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO, 3): 32}
    monkeypatch.setattr(real, "cuDeviceGet", lambda ordinal: (real.CUresult(0), ordinal))
    monkeypatch.setattr(real, "cuDeviceGetAttribute", lambda *key: (real.CUresult(status), answers[key]))
    monkeypatch.setattr(driver, "double_ratio", driver.double_ratio.__wrapped__)
    device = SimpleNamespace(compute_capability="9.0", core_count=60, device_kind="new", local_hardware_id=3)
    monkeypatch.setattr(target, "attached_devices", lambda: [device])
    assert target.attached_gpu() == Gpu(90, 60, "new", ratio)


@pytest.mark.gpu
def test_the_driver_gives_the_ratio_of_a_real_gpu():
    gpu = target.attached_gpu()
    assert gpu.double_ratio is not None
    assert (gpu.double_ratio > 2) == (gpu_models.double_ratio_of(gpu.model) is not None)
