"""What a call is compiled for."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self

import jax

from jprim.core import settings


class Target(NamedTuple):
    """The hardware, as a predicate with a keyword-only parameter `target` is told it.

    Attributes:
        platform: "cpu", "cuda", "rocm" or "tpu".
        instruction_set: On a CPU, that of jprim's kernels, as `load_kernels` returns it.
        timed_on: The instruction set whose timings decide for this one, if it has none itself.
        partitioned: Whether XLA may split the program across devices.
    """

    platform: str
    instruction_set: str | None = None
    timed_on: str | None = None
    partitioned: bool = False


# A platform's kernels add the function that says more of its hardware than its name.
DESCRIBERS: dict[str, Callable[[], Target]] = {}


def target_of(platform: str) -> Target:
    return DESCRIBERS[platform]() if platform in DESCRIBERS else Target(platform)


class Placement(NamedTuple):
    """Where and how a call is compiled.

    Attributes:
        platforms: JAX's names for them.
        partitioned: Whether XLA may split the call across devices.
        devices: If so, over how many a kernel can be spread; 0 where none can.
        export: Whether `jax.export` is lowering it.
    """

    platforms: tuple[str, ...]
    partitioned: bool = False
    devices: int = 0
    export: bool = False

    @classmethod
    def of_arrays(cls, leaves: Iterable[Any]) -> Self:
        """Where `jax.jit` would run a function of these arrays or ShapeDtypeStructs."""
        concrete = (leaf for leaf in leaves if not isinstance(leaf, jax.core.Tracer))
        # jit moves an array that is not committed to its device to where the program runs.
        placed = (leaf for leaf in concrete if getattr(leaf, "committed", True))
        shardings = [leaf.sharding for leaf in placed if getattr(leaf, "sharding", None)]
        devices = {device for sharding in shardings for device in _devices_of(sharding)}
        mesh = jax.sharding.get_abstract_mesh()
        device = next(iter(devices), None) or mesh.abstract_device or _default_device()
        sizes = [mesh.size, *(s.num_devices for s in shardings)]
        return cls((_lowering_platform(device),)).across(max(sizes))

    @classmethod
    def expected(cls) -> Self:
        """Where the program that is being traced seems bound. Only lowering knows for sure."""
        mesh = jax.sharding.get_abstract_mesh()
        sizes = (size for name, size in mesh.shape.items() if name not in mesh.manual_axes)
        return cls((_lowering_platform(_default_device()),)).across(math.prod(sizes))

    @property
    def target(self) -> Target:
        return target_of(self.platforms[0])._replace(partitioned=self.partitioned)

    @property
    def is_one_cpu(self) -> bool:
        """Whether the whole call runs here, where kernels can be called as they are."""
        return self.platforms == ("cpu",) and not (self.partitioned or self.export)

    def across(self, devices: int) -> Self:
        """This placement, for a program that runs on at least so many devices."""
        if devices < 2:
            return self
        return self._replace(partitioned=True, devices=max(devices, self.devices))


def _devices_of(sharding: Any) -> set[Any]:
    """The devices of a sharding, which has none if its mesh is abstract."""
    is_abstract = isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh)
    return set() if is_abstract else sharding.device_set


def _default_device() -> Any:
    chosen = settings.jax_flag("jax_default_device")
    return (
        jax.local_devices(backend=chosen)[0]
        if chosen is None or isinstance(chosen, str)
        else chosen
    )


def _lowering_platform(device: Any) -> str:
    """The name under which `device` is lowered for: "cuda" or "rocm" where JAX says "gpu"."""
    if device.platform != "gpu":
        return str(device.platform)
    return "rocm" if "AMD" in device.device_kind else "cuda"
