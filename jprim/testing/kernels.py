"""The check of each kernel against the decomposition."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from jprim._compat import Equation, Jaxpr
from jprim.core import Call, Definition, Kernel, call_of
from jprim.lowering import choice
from jprim.passes import walk
from jprim.testing.subject import Subject, fresh
from jprim.testing.transformations import stack


def check_kernels(subject: Subject) -> bool:
    """Tries every kernel that fits, of the op and of its gradient, whether or not it would win."""

    def evaluate(*arrays: Any) -> tuple[Any, Any]:
        return subject.outputs(*arrays), subject.gradients(*arrays)

    ran, faults = _try_kernels(subject, evaluate, subject.arrays, "")
    if ran and not faults and "vmap" not in subject.skipped:
        batch = [stack(parts, 0) for parts in zip(subject.arrays, subject.varied(1), strict=True)]
        _, faults = _try_kernels(subject, jax.vmap(evaluate), batch, " under vmap")
    if faults:
        raise AssertionError("\n".join(faults))
    return ran


def _try_kernels(
    subject: Subject, evaluate: Callable[..., Any], arrays: Sequence[Any], where: str
) -> tuple[bool, list[str]]:
    """Whether any kernel fits, and what is wrong with each that does."""
    jaxpr, result = jax.make_jaxpr(fresh(evaluate), return_shape=True)(*arrays)
    target = choice.Target.of_arrays(arrays)
    faults, programs = [], {}
    for definition, kernel in _kernels(subject.definition):
        label = f"{definition.name}'s kernel {getattr(kernel.fn, '__name__', kernel.fn)}{where}"
        try:
            if program := _with_kernel(jaxpr, definition, kernel, target):
                jax.eval_shape(program, *arrays)
                programs[label, kernel] = program
        except Exception as error:
            faults.append(f"{label} raises {type(error).__name__}: {error}")
    if not programs:
        return bool(faults), faults

    wanted, *results = jax.jit(lambda *a: [fn(*a) for fn in (evaluate, *programs.values())])(
        *arrays
    )
    for (label, _), leaves in zip(programs, results, strict=True):
        outputs, gradients = jax.tree.unflatten(jax.tree.structure(result), leaves)
        try:
            subject.compare_outputs(outputs, wanted[0], f"from the decomposition with {label}")
            subject.compare_gradients(gradients, wanted[1], f"from the decomposition with {label}")
        except AssertionError as error:
            faults.append(str(error))
    return True, faults


def _kernels(op: Definition) -> Iterator[tuple[Definition, Kernel]]:
    for definition in (op, op.derived("grad")):
        for kernel in definition.kernels:
            yield definition, kernel


def _with_kernel(
    jaxpr: Jaxpr, definition: Definition, kernel: Kernel, target: choice.Target
) -> Callable[..., list[Any]] | None:
    """The program with this one kernel in it, or None if the kernel does not fit."""
    alone = copy.copy(definition)
    alone.kernels = [kernel._replace(wins=None)]

    def trial(call: Call) -> Call:
        settings = dataclasses.replace(call.settings, implementation="auto")
        return dataclasses.replace(call, op=alone, settings=settings, _memo={})

    def replacement(equation: Equation) -> Callable[..., list[Any]] | None:
        call = call_of(equation)
        if call and call.op is definition and choice.choose(trial(call), target).kernel:
            return choice.kernel_function(call, kernel)
        return None

    if not any(map(replacement, walk.equations(jaxpr))):
        return None
    return lambda *arrays: walk.rewrite(jaxpr, replacement, *arrays)
