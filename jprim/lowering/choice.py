"""The choice between a kernel and the decomposition. Lowering and `explain` both ask here."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self

import jax

from jprim import _compat
from jprim.core import checks, settings, tracing
from jprim.core.call import Call, Hook, Kernel
from jprim.lowering import batch

# The lowering platforms that each `platform=` of a kernel stands for.
PLATFORMS = {
    "cpu": ("cpu",),
    "gpu": ("cuda", "rocm"),
    "cuda": ("cuda",),
    "rocm": ("rocm",),
    "tpu": ("tpu",),
}

_SPLIT = "the program is split across devices"


class Target(NamedTuple):
    """What a call is compiled for.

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
        shardings = [leaf.sharding for leaf in concrete if getattr(leaf, "sharding", None)]
        devices = {device for sharding in shardings for device in _devices_of(sharding)}
        device = next(iter(devices), None) or _default_device()
        sizes = [jax.sharding.get_abstract_mesh().size, *(s.num_devices for s in shardings)]
        return cls((_lowering_platform(device),)).across(max(sizes))

    def across(self, devices: int) -> Self:
        """This target, for a program that runs on at least so many devices."""
        if devices < 2:
            return self
        return self._replace(partitioned=True, devices=max(devices, self.devices))


class Choice(NamedTuple):
    kernel: Kernel | None
    reason: str


def choose(call: Call, target: Target) -> Choice:
    """The kernel to run, or None for the decomposition. Later kernels of an op are tried first."""
    mode = call.settings.implementation
    kernels = [
        kernel
        for kernel in reversed(call.op.kernels)
        if any(platform in PLATFORMS[kernel.platform] for platform in target.platforms)
    ]
    if not kernels:
        return Choice(None, f"it has no {' or '.join(target.platforms)} kernel")
    if mode == "decomposition":
        return Choice(None, 'implementation("decomposition") is set')

    reasons = []
    for kernel in kernels:
        reason = _obstacle(call, target)
        if reason is None and target.partitioned:
            reason = _refusal_when_split(call, kernel, target.devices)
        elif reason is None:
            reason = _refusal(call, kernel)
        if reason is None:
            return Choice(kernel, _why_chosen(call, target))
        reasons.append(reason)
    reason = "; ".join(dict.fromkeys(reasons))
    _check_may_fall_back(call, reason)
    return Choice(None, reason)


def runs_on_shard(call: Call, kernel: Kernel, shards: int | None) -> bool:
    """Confirms a choice once XLA has cut the batch into `shards`, or something else (None)."""
    reason = _refusal_on_shard(call, kernel, shards)
    if reason:
        _check_may_fall_back(call, reason)
    return reason is None


def kernel_function(call: Call, kernel: Kernel) -> Callable[..., list[Any]]:
    """The kernel, as a traceable function from the call's flat operands to its flat outputs."""
    if call.mapped:
        return jax.vmap(kernel_function(call.mapped.example, kernel), call.mapped.in_axes)
    return functools.partial(_run_kernel, call, kernel)


def _why_chosen(call: Call, target: Target) -> str:
    is_forced = call.settings.implementation == "native"
    reason = 'implementation("native") is set' if is_forced else "the kernel fits and is faster"
    if target.partitioned and not batch.explicit_mesh(call):
        return f"{reason}, provided that XLA splits nothing but the batch"
    return reason


def _check_may_fall_back(call: Call, reason: str) -> None:
    if call.settings.implementation == "native":
        raise ValueError(
            f'{call.op.name}: implementation("native") is set, but the kernel cannot run: '
            f'{reason}. Use implementation("auto") to fall back on the decomposition.'
        )


def _refusal(call: Call, kernel: Kernel) -> str | None:
    wins = None if call.settings.implementation == "native" else kernel.wins
    return _ask(call, kernel.fits) or _vmap_obstacle(call, kernel) or _ask(call, wins)


def _refusal_when_split(call: Call, kernel: Kernel, devices: int) -> str | None:
    mesh = batch.explicit_mesh(call)
    if not devices or (mesh.auto_axes or mesh.manual_axes if mesh else not _compat.uses_shardy()):
        return f"{_SPLIT}, and XLA would gather the operands for a kernel"
    flags = batch.carriers(call, kernel.batch)
    if flags is None:
        return f"{_SPLIT}, and the kernel has no batch axis to be split along"
    if any(aval.size == 0 for aval in call.avals):
        return f"{_SPLIT}, and an array is empty"
    if mesh is None:
        # A guess, until `runs_on_shard` is told.
        return _refusal_on_shard(call, kernel, math.gcd(batch.batch_size(call, flags), devices))
    axes = batch.explicit_axes(call, flags)
    shards = None if axes is None else math.prod(mesh.shape[name] for name in axes)
    return _refusal_on_shard(call, kernel, shards)


def _refusal_on_shard(call: Call, kernel: Kernel, shards: int | None) -> str | None:
    if shards is None:
        return f"{_SPLIT}, and not just into equal parts of the batch"
    return _refusal(batch.on_one_shard(call, kernel.batch, shards), kernel)


def _run_kernel(call: Call, kernel: Kernel, *leaves: Any) -> list[Any]:
    assert call.convention
    with call.settings.restored(), checks.naming(call.op.name):
        outputs = call.convention.collect(call.convention.apply(kernel.fn, leaves))
        tracing.check_outputs(call, outputs, "the kernel")
    return jax.tree.leaves(outputs)


def _obstacle(call: Call, target: Target) -> str | None:
    """What rules out every kernel."""
    sizes = (size for aval in call.avals for size in aval.shape)
    if target.export or len(target.platforms) > 1 or any(map(jax.export.is_symbolic_dim, sizes)):
        return "an exported program must run without jprim"
    if call.example.convention is None:
        return "this gradient is computed through the op's body, not from saved values"
    return None


def _ask(call: Call, predicate: Hook | None) -> str | None:
    if predicate is None:
        return None
    example = call.example
    assert example.convention
    with call.settings.restored():
        reason = example.convention.apply(predicate, example.specs)
    if reason is not None and not (isinstance(reason, str) and reason):
        raise TypeError(
            f"{call.op.name}: a kernel's predicate returned {reason!r}, "
            "but must return None, or a string that says why not."
        )
    return reason


def _vmap_obstacle(call: Call, kernel: Kernel) -> str | None:
    if call.mapped:
        try:
            jax.eval_shape(kernel_function(call, kernel), *call.in_avals)
        except NotImplementedError:
            return "the kernel does not support vmap"
    return None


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
    return "rocm" if "rocm" in device.client.platform_version else "cuda"
