"""The choice between a kernel and the decomposition. Lowering and `explain` both ask here."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self

import jax

from jprim import _compat, checks, tracing
from jprim.core import Call, Hook, Kernel

# The lowering platforms that each `platform=` of a kernel stands for.
PLATFORMS = {
    "cpu": ("cpu",),
    "gpu": ("cuda", "rocm"),
    "cuda": ("cuda",),
    "rocm": ("rocm",),
    "tpu": ("tpu",),
}


class Target(NamedTuple):
    """What a call is compiled for."""

    platforms: tuple[str, ...]
    partitioned: bool = False
    export: bool = False

    @classmethod
    def of_arrays(cls, leaves: Iterable[Any]) -> Self:
        """Where `jax.jit` would run a function of these arrays or ShapeDtypeStructs."""
        concrete = (leaf for leaf in leaves if not isinstance(leaf, jax.core.Tracer))
        shardings = [leaf.sharding for leaf in concrete if getattr(leaf, "sharding", None)]
        devices = {device for sharding in shardings for device in _compat.devices_of(sharding)}
        device = next(iter(devices), None) or _compat.default_device()
        sizes = [jax.sharding.get_abstract_mesh().size, *(s.num_devices for s in shardings)]
        return cls((_compat.lowering_platform(device),), partitioned=max(sizes) > 1)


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
        reason = _obstacle(call, target) or _ask(call, kernel.fits) or _vmap_obstacle(call, kernel)
        if reason is None and mode == "native":
            return Choice(kernel, 'implementation("native") is set')
        reason = reason or _ask(call, kernel.wins)
        if reason is None:
            return Choice(kernel, "the kernel fits and is faster")
        reasons.append(reason)
    reason = "; ".join(dict.fromkeys(reasons))
    if mode == "native":
        raise ValueError(
            f'{call.op.name}: implementation("native") is set, but the kernel cannot run: '
            f'{reason}. Use implementation("auto") to fall back on the decomposition.'
        )
    return Choice(None, reason)


def chosen_function(call: Call, target: Target) -> Callable[..., list[Any]]:
    """A traceable function from the call's flat operands to its flat outputs."""
    kernel, _ = choose(call, target)
    return call.expand if kernel is None else _kernel_function(call, kernel)


def _kernel_function(call: Call, kernel: Kernel) -> Callable[..., list[Any]]:
    if call.mapped:
        return jax.vmap(_kernel_function(call.mapped.example, kernel), call.mapped.in_axes)
    return functools.partial(_run_kernel, call, kernel)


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
    if target.partitioned:
        return "the program is split across devices, and XLA would gather the operands for a kernel"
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
            jax.eval_shape(_kernel_function(call, kernel), *call.in_avals)
        except NotImplementedError:
            return "the kernel does not support vmap"
    return None
