"""The check of each kernel and form against the decomposition."""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from jprim.core.call import Call, Definition, Kernel, call_of
from jprim.core.jaxprs import Equation, Jaxpr
from jprim.core.rewrite import all_equations
from jprim.graph import bodies
from jprim.lowering import choice
from jprim.lowering.target import Placement
from jprim.testing.subject import ALONE, Subject, fresh
from jprim.testing.transformations import stack

Transformation = Callable[[Callable[..., Any]], Callable[..., Any]]


class _Candidate(NamedTuple):
    """A kernel or a form, of the op or of its gradient."""

    definition: Definition
    kind: str
    kernel: Kernel

    def __str__(self) -> str:
        fn = self.kernel.fn
        return f"{self.definition.name}'s {self.kind} {getattr(fn, '__name__', fn)}"

    def fits(self, call: Call, placement: Placement) -> bool:
        if call.op is not self.definition:
            return False
        if self.kind == "form" and self.kernel.platform:
            placement = Placement(choice.PLATFORMS[self.kernel.platform][:1])
        alone = copy.copy(self.definition)
        alone.kernels = [self.kernel._replace(wins=None, experimental=False)]
        settings = dataclasses.replace(call.settings, implementation="auto")
        trial = dataclasses.replace(call, op=alone, settings=settings, _memo={})
        return choice.choose(trial, placement).kernel is not None


Trial = tuple[_Candidate, ...]


def check_kernels(subject: Subject) -> bool:
    """Tries every kernel that fits, of the op and of its gradient, whether or not it would win."""
    return _check(subject, "kernel")


def check_forms(subject: Subject) -> bool:
    """Tries every form that fits. They are `lax`, so those of any platform run here."""
    return _check(subject, "form")


def _check(subject: Subject, kind: str) -> bool:
    op = subject.definition
    forward, backward = _candidates(op), _candidates(op.derived("grad"))
    alone = [(one,) for one in (*forward, *backward) if one.kind == kind]
    ran, faults = _try(subject, alone, fresh, subject.arrays, "")
    if ran and not faults:
        # Wrong residuals show only where something reads them.
        pairs = [
            (saver, reader)
            for saver, reader in itertools.product(forward, backward)
            if saver.kind == kind and saver.kernel.residuals and reader.kernel.residuals
        ]
        _, faults = _try(subject, pairs, fresh, subject.arrays, "")
    if ran and not faults and "vmap" not in subject.skipped:
        batch = [stack(parts, 0) for parts in zip(subject.arrays, subject.varied(1), strict=True)]
        _, faults = _try(subject, alone, jax.vmap, batch, " under vmap")
    if faults:
        raise AssertionError("\n".join(faults))
    return ran


def _candidates(definition: Definition) -> list[_Candidate]:
    kinds = {"kernel": definition.kernels, "form": definition.forms}
    return [_Candidate(definition, kind, one) for kind, given in kinds.items() for one in given]


def _try(
    subject: Subject,
    trials: Sequence[Trial],
    transformed: Transformation,
    arrays: Sequence[Any],
    where: str,
) -> tuple[bool, list[str]]:
    """Whether any trial fits, and what is wrong with each that does."""

    def run(trial: Trial) -> Any:
        def evaluate(*a: Any) -> tuple[Any, Any, Any]:
            is_gradient = any(one.definition.parent for one in trial)
            alone = subject.lone_gradients(*a) if is_gradient else ()
            return subject.outputs(*a), subject.gradients(*a), alone

        program = _with_only(trial, subject.definition, transformed(evaluate), arrays)
        return program and jax.block_until_ready(jax.jit(program)(*arrays))

    faults, results = [], []
    for trial in trials:
        label = " and ".join(map(str, trial)) + where
        try:
            if result := run(trial):
                results.append((label, result))
        except Exception as error:
            faults.append(f"{label} raises {type(error).__name__}: {error}")
    if not results:
        return bool(faults), faults

    wanted, wanted_gradients, _ = run(())
    for label, (outputs, gradients, alone) in results:
        context = f"from the decomposition with {label}"
        try:
            subject.compare_outputs(outputs, wanted, context)
            subject.compare_gradients(gradients, wanted_gradients, context)
            subject.compare_gradients(alone, wanted_gradients, f"{context} {ALONE}")
        except AssertionError as error:
            faults.append(str(error))
    return True, faults


def _with_only(
    trial: Trial, op: Definition, fn: Callable[..., Any], arrays: Sequence[Any]
) -> Callable[..., Any] | None:
    """`fn` with these in it, and otherwise the op's body and rule. None if one does not fit."""
    jaxpr, result = jax.make_jaxpr(fn, return_shape=True)(*arrays)
    placement = Placement(Placement.of_arrays(arrays).platforms)
    if not all(any(one.fits(call, placement) for call in _calls(jaxpr)) for one in trial):
        return None

    def replacement(equation: Equation) -> Callable[..., list[Any]] | None:
        call = call_of(equation)
        if call is None or op not in (call.op, call.op.parent):
            return None
        chosen = next((one for one in trial if one.fits(call, placement)), None)
        return choice.kernel_function(call, chosen.kernel) if chosen else call.expand

    structure = jax.tree.structure(result)
    return lambda *a: jax.tree.unflatten(structure, bodies.substituted(jaxpr, replacement, *a))


def _calls(jaxpr: Jaxpr) -> list[Call]:
    return list(filter(None, map(call_of, all_equations(jaxpr))))
