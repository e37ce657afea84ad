"""Differentiates a rewrite: as written in forward mode, and as two halves in reverse mode.

A jvp rule cannot tell which mode it serves. So it binds one equation, which computes outputs and
tangents as written. If JAX comes to separate the two, as it does for reverse mode, that equation
gives way to the rewrite's own halves.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, partial_eval

from jprim import _compat
from jprim.core import dtypes, jaxprs
from jprim.core.call import Flags, avals_of, pick, spread
from jprim.core.jaxprs import Aval, Equation, Jaxpr
from jprim.core.rewrite import Rewrite, all_equations
from jprim.define import register_rules
from jprim.graph import Graph
from jprim.graph.graph import traced
from jprim.rules import remat

# Takes and gives flat arrays.
Function: TypeAlias = Callable[..., Sequence[Any]]


def float_outputs(jaxpr: Jaxpr) -> Flags:
    return tuple(dtypes.is_inexact(aval.dtype) for aval in jaxpr.out_avals)


def differentiated(jaxpr: Jaxpr, perturbed: Flags, in_halves: bool) -> Function:
    """From the inputs and the `perturbed` ones' tangents, to the outputs and the floats' ones."""

    def both(*arrays: Any) -> list[Any]:
        primals, tangents = arrays[: len(perturbed)], arrays[len(perturbed) :]

        def fn(*varied: Any) -> tuple[list[Any], list[Any]]:
            outputs = jaxprs.evaluate(jaxpr, *spread(varied, perturbed, primals))
            return pick(outputs, float_outputs(jaxpr)), outputs

        if in_halves:
            _, linear, outputs = jax.linearize(fn, *pick(primals, perturbed), has_aux=True)
            return [*outputs, *linear(*tangents)]
        _, changes, outputs = jax.jvp(fn, tuple(pick(primals, perturbed)), tangents, has_aux=True)
        return [*outputs, *changes]

    return both


def transposed(jaxpr: Jaxpr, linear: Flags, reached: Flags) -> Function:
    """From the `reached` outputs' cotangents and the other inputs, to the `linear` inputs' ones."""

    def transpose(*arrays: Any) -> list[Any]:
        known = spread(arrays[sum(reached) :], [not flag for flag in linear])

        def fn(*varied: Any) -> list[Any]:
            return pick(jaxprs.evaluate(jaxpr, *spread(varied, linear, known)), reached)

        cotangents = list(arrays[: sum(reached)])
        return list(jax.linear_transpose(fn, *pick(jaxpr.in_avals, linear))(cotangents))

    return transpose


def jvp_rule(
    rewrite: Rewrite,
    primals: Sequence[Any],
    tangents: Sequence[Any],
    halves: Callable[[Flags], Function] | None = None,
    again: Callable[[Graph], Graph] | None = None,
) -> Any:
    """`halves` gives what `differentiated` does. Without it, the rewrite is differentiated away.

    `again` is a pass for the equations of forward mode.
    """
    perturbed = tuple(type(x) is not ad.Zero and x.dtype != jax.dtypes.float0 for x in tangents)
    inputs = [*primals, *pick(tangents, perturbed)]
    zeros = [ad.Zero(aval.to_tangent_aval()) for aval in rewrite.out_avals]
    if not any(perturbed):
        return rewrite.bind(*primals), zeros
    is_float = float_outputs(rewrite.written)
    if halves and any(map(is_unknown, tangents)):
        results = halves(perturbed)(*inputs)
        pairs = zip(results[len(zeros) :], pick(zeros, is_float), strict=True)
        # What depends on no tangent is zero, and code further on may have no derivative.
        changes = [change if is_unknown(change) else zero for change, zero in pairs]
        return results[: len(zeros)], spread(changes, is_float, zeros)

    avals = avals_of(inputs)
    whole = rewrite.memoized(
        ("jvp", perturbed, avals),
        lambda: _ForwardMode(rewrite, perturbed, avals, halves and halves(perturbed), again),
    )
    results = (whole.bind if halves else whole.expand)(*inputs)
    triples = zip(results[len(zeros) :], whole.are_zero, pick(zeros, is_float), strict=True)
    changes = [zero if is_zero else change for change, is_zero, zero in triples]
    return results[: len(zeros)], spread(changes, is_float, zeros)


def is_unknown(x: Any) -> bool:
    """Whether JAX is separating `x` from what is known, as it does tangents in reverse mode."""
    return isinstance(x, partial_eval.JaxprTracer) and not x.is_known()


def transpose_rule(
    cotangents: Sequence[Any],
    operands: Sequence[Any],
    transpose: Callable[[Flags, Flags], Function],
) -> list[Any]:
    """`transpose` gives what `transposed` does."""
    linear = tuple(map(ad.is_undefined_primal, operands))
    reached = tuple(type(x) is not ad.Zero for x in cotangents)
    if not any(reached):
        return [None] * len(operands)
    known = pick(operands, (not flag for flag in linear))
    return spread(transpose(linear, reached)(*pick(cotangents, reached), *known), linear)


def mapped(jaxpr: Jaxpr, axes: Sequence[Any], avals: Sequence[Aval]) -> tuple[Jaxpr, list[Any]]:
    """`jaxpr` under vmap, and where each of its outputs comes to have the mapped axis."""
    places = (None, *range(1 + max(aval.ndim for aval in jaxpr.out_avals)))
    found: list[Any] = []

    def by_place(*inputs: Any) -> tuple[list[Any], ...]:
        outputs = jaxprs.evaluate(jaxpr, *inputs)
        found.extend(map(_compat.mapped_axis, outputs))
        return tuple(pick(outputs, (axis == place for axis in found)) for place in places)

    def in_order(*inputs: Any) -> list[Any]:
        groups = map(iter, jax.vmap(by_place, tuple(axes), places)(*inputs))
        outputs = dict(zip(places, groups, strict=True))
        return [next(outputs[axis]) for axis in found]

    return jax.make_jaxpr(in_order)(*avals), found


class _ForwardMode(Rewrite):
    """The outputs and tangents of a rewrite. Any transformation but the separation dissolves it."""

    def __init__(
        self,
        primal: Rewrite,
        perturbed: Flags,
        avals: Sequence[Aval],
        halves: Function | None,
        again: Callable[[Graph], Graph] | None,
    ) -> None:
        whole = differentiated(primal.written, perturbed, in_halves=False)
        super().__init__(_FORWARD_MODE, jax.make_jaxpr(whole)(*avals))
        self.primal, self.halves, self.again = primal, halves or self.expand, again
        tangents = Graph(self.written).outputs[len(primal.out_avals) :]
        self.are_zero = [x.constant is not None for x in tangents]

    @functools.cached_property
    def rewritten(self) -> Jaxpr:
        return jax.make_jaxpr(self.halves)(*self.in_avals)

    @property
    def shown(self) -> Jaxpr:
        return self.written if self.primal.shown is self.primal.written else self.rewritten

    def version_for(self, placement: Any) -> Jaxpr:
        again = self.again
        if again is None or not placement.is_one_cpu:
            return super().version_for(placement)
        return self.memoized("again", lambda: again(traced(self.expand, self.in_avals)).jaxpr())

    def refusal(self, placement: Any) -> str:
        return "it is differentiated in forward mode, which has no kernels"

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        return jvp_rule(self, primals, tangents)

    def transpose(self, cotangents: Sequence[Any], *operands: Any) -> list[Any]:
        return transpose_rule(cotangents, operands, functools.partial(transposed, self.written))

    def batch(self, axis_data: Any, operands: Sequence[Any], axes: Sequence[Any]) -> Any:
        if all(axis is None for axis in axes):
            return self.bind(*operands), [None] * len(self.out_avals)
        jaxpr, places = mapped(self.written, axes, avals_of(operands))
        return jaxprs.evaluate(jaxpr, *operands), places


def _separate(trace: Any, *tracers: Any, call: _ForwardMode, **_: Any) -> Sequence[Any]:
    with jax.extend.core.set_current_trace(trace):
        return call.halves(*tracers)


def _separate_in_checkpoint(
    policy: Callable[..., Any],
    unknown: Sequence[bool],
    available: Sequence[bool],
    equation: Equation,
) -> Any:
    """Has JAX's rule for a jit call take the halves apart, and apply the policy to each."""
    call: _ForwardMode = equation.params["call"]
    # An equation is saved whole or not at all, so a policy for its parts needs them as written.
    is_picked_apart = call.primal.hides_residuals() and any(
        remat.saves(policy, part) for part in all_equations(call.primal.written)
    )
    fn = call.expand if is_picked_apart else call.halves
    with equation.ctx.manager, jax.disable_jit(False):
        jaxpr = jax.make_jaxpr(jax.jit(lambda *inputs: fn(*inputs)))(*call.in_avals)
    (jit,) = _compat.opened(jaxpr).eqns
    jit = jit.replace(invars=equation.invars, outvars=equation.outvars)
    rule = partial_eval.partial_eval_jaxpr_custom_rules[jit.primitive]
    return rule(policy, unknown, available, jit)


_FORWARD_MODE = Primitive("jprim_jvp")
register_rules(_FORWARD_MODE)
partial_eval.custom_partial_eval_rules[_FORWARD_MODE] = _separate
partial_eval.partial_eval_jaxpr_custom_rules[_FORWARD_MODE] = _separate_in_checkpoint
