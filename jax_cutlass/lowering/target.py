"""Finds the GPU that a program is being lowered for."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.extend import core
from jax.sharding import AbstractMesh, Mesh, NamedSharding, Sharding

from jax_cutlass.ir.program import equations
from jax_cutlass.plan import gpu_models
from jax_cutlass.plan.arch import HOPPER, Gpu, parse_capability
from jax_cutlass.runtime import driver, environment


@dataclass(frozen=True)
class Target:
    """The GPU and the mesh that a program is lowered for. `why_none` gives the reason when there is no GPU."""

    gpu: Gpu | None
    why_none: str = "there is no CUDA GPU, and JAX_CUTLASS_ARCH names none"
    shards: int = 1  # XLA is to split the program between so many devices.
    mesh: AbstractMesh | None = None  # The mesh of those devices, if the program has one.
    exporting: bool = False

    @property
    def partitioned(self) -> bool:
        return self.shards > 1

    @property
    def allows_rewrites(self) -> bool:
        """Whether products may be divided, merged or given sums where an estimate favours that, as on one Hopper GPU.

        Under batch invariance, an estimate would make the order of summation depend on the count of rows.
        """
        is_hopper = self.gpu is not None and self.gpu.capability == HOPPER
        return is_hopper and not (self.partitioned or environment.batch_invariant() or environment.disabled())


@dataclass(frozen=True)
class Destination:
    """Where a program is to run: on these devices, or else on the model of GPU that an abstract mesh names."""

    devices: tuple[Any, ...] = ()
    abstract_device: Any = None

    @classmethod
    def of(cls, places: Iterable[Any]) -> "Destination":
        """Returns the destination that some shardings and meshes give a program. Other values are ignored."""
        devices: tuple[Any, ...] = ()
        abstract_device = None
        for place in places:
            place = place.mesh if isinstance(place, NamedSharding) else place
            if isinstance(place, AbstractMesh):
                abstract_device = abstract_device or place.abstract_device
            elif isinstance(place, Mesh) and not place.empty:
                devices = devices or tuple(place.devices.flat)
            elif isinstance(place, Sharding):
                devices = devices or tuple(place.device_set)
        return cls(devices, abstract_device)

    def or_default(self) -> "Destination":
        """Returns the destination, or JAX's default device if it names nothing."""
        default = jax.default_device.value
        return Destination((default,)) if self == Destination() and isinstance(default, jax.Device) else self


def named_places(jaxpr: core.Jaxpr) -> Iterator[Any]:
    """Yields the shardings and meshes that a program's equations name, among other values."""
    names = "sharding", "in_shardings", "out_shardings", "devices", "mesh"
    for equation in equations([jaxpr]):
        yield from jax.tree.leaves([equation.params.get(name) for name in names])


def attached_devices() -> list[Any]:
    """Returns the CUDA GPUs of this process. This starts JAX's back ends."""
    try:
        return jax.local_devices(backend="cuda")
    except RuntimeError:
        return []


def attached_device() -> Any:
    """Returns JAX's default device if that is a CUDA GPU, or else its first CUDA GPU, or None."""
    devices, default = attached_devices(), jax.default_device.value
    return default if default in devices else next(iter(devices), None)


def attached_gpu() -> Gpu | None:
    device = attached_device()
    return device and _gpu_of(device)


def _gpu_of(device: Any) -> Gpu | None:
    """Describes a CUDA device, which may belong to another host or to an ahead-of-time topology."""
    capability = str(getattr(device, "compute_capability", "")).replace(".", "")
    if not capability.isdigit():  # A CPU has no capability, and those of AMD's GPUs are names.
        return None
    twin = _attached_twin(device.device_kind)
    ratio = twin and driver.double_ratio(twin.local_hardware_id)
    return Gpu(int(capability), device.core_count, device.device_kind, ratio)


def _attached_twin(model: str) -> Any:
    """Returns a GPU of this process that is of that model, for which the driver can be asked, or None."""
    return next((device for device in attached_devices() if device.device_kind == model), None)


@functools.lru_cache(maxsize=64)
def distinct_gpus(devices: tuple[Any, ...]) -> frozenset[Gpu]:
    """Returns the kinds of CUDA GPU among some devices."""
    return frozenset(filter(None, map(_gpu_of, devices)))


def find_gpu(arch: str | None = None) -> Gpu | None:
    """Returns the architecture that `arch` or JAX_CUTLASS_ARCH names, or else the attached GPU."""
    return find_target(Destination(), arch).gpu


def find_target(destination: Destination, arch: str | None = None) -> Target:
    """Returns the GPU whose kernels a program gets, or the reason why there is none.

    That is the GPU on which the program is placed. A program that is placed on none, such as one that is exported for
    CUDA from the CPU, gets the attached GPU. `arch`, or else JAX_CUTLASS_ARCH, overrides the architecture.
    """
    gpus, model = list(distinct_gpus(destination.devices)), None
    if not gpus:
        model = _gpu_model(destination.abstract_device)
        gpu = _described_gpu(model, destination.abstract_device.num_cores) if model else attached_gpu()
        gpus = [gpu] if gpu else []
    if (capability := _named_capability(arch)) is not None:
        return Target(_weakest([gpu for gpu in gpus if gpu.capability == capability] or [Gpu.typical(capability)]))
    if len(capabilities := sorted({gpu.capability for gpu in gpus})) > 1:
        names = " and ".join(f"sm{capability}" for capability in capabilities)
        return Target(None, f"its devices are of different architectures, {names}, and a kernel is built for one")
    if gpus:
        return Target(_weakest(gpus))
    if model:
        return Target(None, f"its abstract mesh is for {model!r}, and JAX_CUTLASS_ARCH does not name its architecture")
    return Target(None)


def _named_capability(arch: str | None) -> int | None:
    """Returns the compute capability that `arch` or else JAX_CUTLASS_ARCH names, or None if neither is set."""
    if arch is not None:
        return parse_capability(arch, "arch")
    name = environment.arch()
    return parse_capability(name, "JAX_CUTLASS_ARCH") if name else None


def _gpu_model(abstract_device: Any) -> str | None:
    """Returns the model that an abstract mesh names, if that is a GPU's. In jax 0.10.0 it has no platform."""
    if abstract_device is None or abstract_device.device_kind == "cpu":
        return None
    return abstract_device.device_kind if getattr(abstract_device, "platform", "gpu") in ("gpu", "cuda") else None


def _described_gpu(model: str, multiprocessors: int | None) -> Gpu | None:
    """Returns the GPU of that model, or None if it is neither attached nor known by its name."""
    if twin := _attached_twin(model):
        gpu = _gpu_of(twin)
    else:
        capability = gpu_models.capability_of(model)
        gpu = replace(Gpu.typical(capability), model=model) if capability else None
    return gpu and replace(gpu, multiprocessors=multiprocessors or gpu.multiprocessors)


def _weakest(gpus: Sequence[Gpu]) -> Gpu:
    """Returns the GPU that the others will wait for. GPUs of one architecture share the kernels planned for it."""
    return min(gpus, key=lambda gpu: (gpu.multiprocessors, -gpu.slowdown_of_doubles, gpu.model))
