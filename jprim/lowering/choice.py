"""The choice between a kernel and the decomposition. Lowering and `explain` both ask here."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jprim import _compat
from jprim.core import checks, tracing
from jprim.core.call import Call, Hook, Kernel, pick
from jprim.lowering import batch
from jprim.lowering.target import Placement, target_of
from jprim.rules import residuals
from jprim.rules.gradients import RuleArguments

# The lowering platforms that each `platform=` of a kernel stands for.
PLATFORMS = {
    "cpu": ("cpu",),
    "gpu": ("cuda", "rocm"),
    "cuda": ("cuda",),
    "rocm": ("rocm",),
    "tpu": ("tpu",),
}

# A call costs a microsecond. It also parts XLA's fusions, and keeps it from compiling a small loop
# as one function. So a kernel stands in for plain JAX only if its arrays have this many elements.
FEWEST_ELEMENTS = 2**15

_SPLIT = "the program is split across devices"
_UNTRIED = "has not been timed on this hardware"


class Choice(NamedTuple):
    kernel: Kernel | None
    reason: str


def choose(call: Call, placement: Placement) -> Choice:
    """The kernel to run, or None for `lax`. Later kernels of an op are tried first."""
    mode, platforms = call.settings.implementation, placement.platforms
    kernels = _for_platforms(call.op.kernels, platforms)
    if not kernels:
        return Choice(None, f"it has no {' or '.join(platforms)} kernel")
    if mode == "decomposition":
        return Choice(None, 'implementation("decomposition") is set')
    if mode != "experimental" and all(kernel.experimental for kernel in kernels):
        return Choice(None, f'its kernel {_UNTRIED}: implementation("experimental") turns it on')

    reasons = []
    for kernel in (k for k in kernels if mode == "experimental" or not k.experimental):
        reason = _obstacle(call, placement)
        if reason is None and placement.partitioned:
            reason = _refusal_when_split(call, kernel, placement)
        elif reason is None:
            reason = _refusal(call, kernel, placement)
        if reason is None:
            return Choice(kernel, _why_chosen(call, kernel, placement))
        reasons.append(reason)
    reason = "; ".join(dict.fromkeys(reasons))
    _check_may_fall_back(call, reason)
    return Choice(None, reason)


def loses_to_plain_jax(call: Call, placement: Placement) -> str | None:
    """Why a call should not replace the user's own equations, or None if a kernel beats them."""
    if call.settings.implementation == "native" and _for_platforms(call.op.kernels, placement[0]):
        return None
    kernel, reason = choose(call, placement)
    if kernel is None:
        return reason
    if not (kernel.is_built_in and kernel.platform == "cpu") or call.op.replaces_a_call:
        return None
    is_small = sum(aval.size for aval in call.avals) < FEWEST_ELEMENTS
    size = "it is too small to repay a kernel's call" if is_small else None
    hook = call.op.beats_plain_jax
    return _ask(call, functools.partial(hook, size=size), placement) if hook else size


def in_lax(call: Call, placement: Placement) -> Callable[..., list[Any]]:
    """What runs where no kernel does: the last form that fits, or else the decomposition."""
    form = form_for(call, placement)
    return kernel_function(call, form) if form else call.expand


def form_for(call: Call, placement: Placement) -> Kernel | None:
    for form in _for_platforms(call.op.forms, placement.platforms):
        if not (_obstacle(call, placement) or _ask(call, form.fits, placement)):
            return form
    return None


def _for_platforms(kernels: list[Kernel], platforms: tuple[str, ...]) -> list[Kernel]:
    return [
        kernel
        for kernel in reversed(kernels)
        if kernel.platform is None or not set(platforms).isdisjoint(PLATFORMS[kernel.platform])
    ]


def runs_on_shard(call: Call, kernel: Kernel, placement: Placement, shards: int | None) -> bool:
    """Confirms a choice once XLA has cut the batch into `shards`, or something else (None)."""
    reason = refusal_on_shard(call, kernel, placement, shards)
    if reason:
        _check_may_fall_back(call, reason)
    return reason is None


def kernel_function(call: Call, kernel: Kernel) -> Callable[..., list[Any]]:
    """The kernel, as a traceable function from the call's flat operands to its flat outputs."""
    if call.mapped:
        return jax.vmap(kernel_function(call.mapped.example, kernel), call.mapped.in_axes)
    return functools.partial(_run_kernel, call, kernel)


def _why_chosen(call: Call, kernel: Kernel, placement: Placement) -> str:
    if call.settings.implementation == "native":
        reason = 'implementation("native") is set'
    elif kernel.experimental:
        reason = f'implementation("experimental") is set; the kernel {_UNTRIED}'
    elif kernel.wins is None:
        reason = "the kernel fits"
    elif _takes_target(call, kernel.wins) and (other := target_of(*placement.platforms).timed_on):
        reason = f"the kernel fits, and was timed only on {other}"
    else:
        reason = "the kernel fits and is faster"
    if placement.partitioned and not batch.explicit_mesh(call):
        return f"{reason}, provided that XLA splits nothing but the batch"
    return reason


def _check_may_fall_back(call: Call, reason: str) -> None:
    if call.settings.implementation == "native":
        raise ValueError(
            f'{call.op.name}: implementation("native") is set, but the kernel cannot run: '
            f'{reason}. Use implementation("auto") to fall back on the decomposition.'
        )


def _refusal(call: Call, kernel: Kernel, placement: Placement) -> str | None:
    wins = None if call.settings.implementation == "native" else kernel.wins
    return (
        _ask(call, kernel.fits, placement)
        or _ask(call, wins, placement)
        or _vmap_obstacle(call, kernel)
    )


def _refusal_when_split(call: Call, kernel: Kernel, placement: Placement) -> str | None:
    mesh, devices = batch.explicit_mesh(call), placement.devices
    if not devices or (mesh.auto_axes or mesh.manual_axes if mesh else not _compat.uses_shardy()):
        return f"{_SPLIT}, and XLA would gather the operands for a kernel"
    flags = batch.carriers(call, kernel.batch)
    if flags is None:
        return f"{_SPLIT}, and the kernel has no batch axis to be split along"
    is_coupled = isinstance(kernel.batch, batch.Coupled)
    if call.plain and not is_coupled and not all(pick(flags, call.hidden)):
        return f"{_SPLIT}, and a residual has no batch axis to be split along"
    if any(aval.size == 0 for aval in call.avals):
        return f"{_SPLIT}, and an array is empty"
    if mesh is None:
        # A guess, until `runs_on_shard` is told.
        guess = math.gcd(batch.batch_size(call, flags), devices)
        return refusal_on_shard(call, kernel, placement, guess)
    axes = batch.explicit_axes(call, flags)
    shards = None if axes is None else math.prod(mesh.shape[name] for name in axes)
    return refusal_on_shard(call, kernel, placement, shards)


def refusal_on_shard(
    call: Call, kernel: Kernel, placement: Placement, shards: int | None
) -> str | None:
    if shards is None:
        return f"{_SPLIT}, and not just into equal parts of the batch"
    return _refusal(batch.on_one_shard(call, kernel.batch, shards), kernel, placement)


def _run_kernel(call: Call, kernel: Kernel, *leaves: Any) -> list[Any]:
    convention, fn = call.convention, kernel.fn
    assert convention
    is_gradient = isinstance(convention, RuleArguments)
    if kernel.residuals and isinstance(convention, RuleArguments):
        fn = functools.partial(fn, residuals=convention.call.residuals_in(leaves))
    with call.settings.restored(), checks.naming(call.op.name):
        result, saved = convention.apply(fn, leaves), None
        if kernel.residuals and not is_gradient:
            if not (isinstance(result, (tuple, list)) and len(result) == 2):
                raise TypeError("with residuals=True, the kernel must return (result, residuals).")
            result, saved = result
        result = convention.collect(result)
        tracing.check_outputs(result, call.result_in(call.out_avals), "the kernel")
        if call.plain is None:
            return jax.tree.leaves(result)
        saved = saved if kernel.residuals else residuals.in_lax(call, leaves)
        tracing.check_outputs(saved, call.residuals_in(call.out_avals), "as residuals, the kernel")
    return jax.tree.leaves((result, saved))


def _obstacle(call: Call, placement: Placement) -> str | None:
    """What rules out every kernel."""
    sizes = (size for aval in call.avals for size in aval.shape)
    if (
        placement.export
        or len(placement.platforms) > 1
        or any(map(jax.export.is_symbolic_dim, sizes))
    ):
        return "an exported program must run without jprim"
    if call.example.convention is None:
        return "this gradient is computed through the op's body, not from saved values"
    return None


def _ask(call: Call, predicate: Hook | None, placement: Placement) -> str | None:
    if predicate is None:
        return None
    example = call.example
    assert example.convention
    if _takes_target(call, predicate):
        predicate = functools.partial(predicate, target=placement.target)
    with call.settings.restored():
        reason = example.convention.apply(predicate, example.specs)
    if reason is not None and not (isinstance(reason, str) and reason):
        raise TypeError(
            f"{call.op.name}: a kernel's predicate returned {reason!r}, "
            "but must return None, or a string that says why not."
        )
    return reason


def _takes_target(call: Call, predicate: Hook) -> bool:
    """Whether a predicate asks for the target, and does not mean an argument of the op's own."""
    body = call.original.op.body
    assert body
    parameter = inspect.signature(predicate).parameters.get("target")
    is_asked = parameter is not None and parameter.kind is parameter.KEYWORD_ONLY
    return is_asked and "target" not in inspect.signature(body).parameters


def _vmap_obstacle(call: Call, kernel: Kernel) -> str | None:
    if call.mapped:
        try:
            jax.eval_shape(kernel_function(call, kernel), *call.in_avals)
        except NotImplementedError:
            return "the kernel does not support vmap"
    return None
