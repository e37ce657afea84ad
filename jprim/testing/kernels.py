"""The check of each kernel against the decomposition."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from jprim.core.call import Call, Definition, Kernel, call_of
from jprim.core.jaxprs import Equation
from jprim.lowering import choice
from jprim.lowering.target import Placement
from jprim.passes import walk
from jprim.testing.subject import ALONE, Subject, fresh
from jprim.testing.transformations import stack

Transformation = Callable[[Callable[..., Any]], Callable[..., Any]]


def check_kernels(subject: Subject) -> bool:
    """Tries every kernel that fits, of the op and of its gradient, whether or not it would win."""
    return _check(subject, "kernel")


def check_forms(subject: Subject) -> bool:
    """Tries every form that fits. They are `lax`, so those of any platform run here."""
    return _check(subject, "form")


def _check(subject: Subject, kind: str) -> bool:
    ran, faults = _try_kernels(subject, kind, fresh, subject.arrays, "")
    if ran and not faults and "vmap" not in subject.skipped:
        batch = [stack(parts, 0) for parts in zip(subject.arrays, subject.varied(1), strict=True)]
        _, faults = _try_kernels(subject, kind, jax.vmap, batch, " under vmap")
    if faults:
        raise AssertionError("\n".join(faults))
    return ran


def _try_kernels(
    subject: Subject, kind: str, transformed: Transformation, arrays: Sequence[Any], where: str
) -> tuple[bool, list[str]]:
    """Whether any kernel fits, and what is wrong with each that does."""

    def results(definition: Definition) -> Callable[..., Any]:
        def evaluate(*a: Any) -> tuple[Any, Any, Any]:
            alone = subject.lone_gradients(*a) if definition.parent else ()
            return subject.outputs(*a), subject.gradients(*a), alone

        return transformed(evaluate)

    faults, trials = [], []
    for definition, kernel in _kernels(subject.definition, kind):
        label = f"{definition.name}'s {kind} {getattr(kernel.fn, '__name__', kernel.fn)}{where}"
        try:
            if program := _with_kernel(results(definition), arrays, definition, kernel):
                trials.append((label, jax.block_until_ready(jax.jit(program)(*arrays))))
        except Exception as error:
            faults.append(f"{label} raises {type(error).__name__}: {error}")
    if not trials:
        return bool(faults), faults

    wanted, wanted_gradients, _ = jax.jit(results(subject.definition))(*arrays)
    for label, (outputs, gradients, alone) in trials:
        context = f"from the decomposition with {label}"
        try:
            subject.compare_outputs(outputs, wanted, context)
            subject.compare_gradients(gradients, wanted_gradients, context)
            subject.compare_gradients(alone, wanted_gradients, f"{context} {ALONE}")
        except AssertionError as error:
            faults.append(str(error))
    return True, faults


def _kernels(op: Definition, kind: str) -> Iterator[tuple[Definition, Kernel]]:
    for definition in (op, op.derived("grad")):
        for kernel in definition.kernels if kind == "kernel" else definition.forms:
            yield definition, kernel


def _with_kernel(
    fn: Callable[..., Any], arrays: Sequence[Any], definition: Definition, kernel: Kernel
) -> Callable[..., Any] | None:
    """`fn` with this one kernel in it, or None if the kernel does not fit."""
    jaxpr, result = jax.make_jaxpr(fn, return_shape=True)(*arrays)
    placement = Placement(Placement.of_arrays(arrays).platforms)
    if kernel in definition.forms and kernel.platform:
        placement = Placement(choice.PLATFORMS[kernel.platform][:1])
    alone = copy.copy(definition)
    alone.kernels = [kernel._replace(wins=None, experimental=False)]

    def fits(call: Call) -> bool:
        settings = dataclasses.replace(call.settings, implementation="auto")
        trial = dataclasses.replace(call, op=alone, settings=settings, _memo={})
        return choice.choose(trial, placement).kernel is not None

    def replacement(equation: Equation) -> Callable[..., list[Any]] | None:
        call = call_of(equation)
        if call and call.op is definition and fits(call):
            return choice.kernel_function(call, kernel)
        return None

    if not any(map(replacement, walk.equations(jaxpr))):
        return None
    structure = jax.tree.structure(result)
    return lambda *a: jax.tree.unflatten(structure, walk.rewrite(jaxpr, replacement, *a))
