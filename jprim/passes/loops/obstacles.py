"""What keeps an equation from being part of one kernel, once its small parts are put in line."""

import functools
import weakref
from typing import NamedTuple

import jax

from jprim import _compat
from jprim.core import jaxprs, settings
from jprim.core.call import call_of
from jprim.core.jaxprs import Equation, Jaxpr
from jprim.core.rewrite import rewrite_of
from jprim.graph import equations, foreign
from jprim.graph.sharing import by_equation
from jprim.lowering import choice
from jprim.lowering.target import Placement
from jprim.passes.derivatives import Function
from jprim.passes.loops import inline_forms, one_kernel
from jprim.passes.raising.singles import Single

_CPU = Placement(("cpu",))
_CONTAINERS = frozenset({"cond", "scan", "while", *_compat.WRAPPERS})
_FOUND = weakref.WeakKeyDictionary[Jaxpr, "Obstacle | None"]()


class Obstacle(NamedTuple):
    reason: str
    # The innermost equation that is the user's or a library's, and not JAX's or jprim's.
    equation: Equation


def of(equation: Equation) -> Obstacle | None:
    if equation.effects and not has_bodies(equation):
        return Obstacle(f"{equation.primitive.name} has an effect", equation)
    if (body := replacement(equation)) is not None:
        found = in_body(body)
        return found and found._replace(equation=equation)
    if has_bodies(equation):
        found = next(filter(None, map(in_body, jaxprs.inner_jaxprs(equation))), None)
        is_jaxs = found and equations.is_jaxs_own_jit(equation)
        return (
            found._replace(equation=equation) if found and is_jaxs else found or _outside(equation)
        )
    call = call_of(equation)
    reason = f"{call.op.name} runs a kernel" if call else one_kernel.refusal(equation)
    return Obstacle(reason, equation) if reason else None


def in_body(body: Jaxpr) -> Obstacle | None:
    if body not in _FOUND:
        _FOUND[body] = next(filter(None, map(of, _compat.opened(body).eqns)), None)
    return _FOUND[body]


def has_bodies(equation: Equation) -> bool:
    return equation.primitive.name in _CONTAINERS


def _outside(equation: Equation) -> Obstacle | None:
    """A loop or a call may do more than run its body."""
    name = equation.primitive.name
    if name == "jit" and not equations.is_plain_jit(equation):
        return Obstacle("a jitted function has options of its own", equation)
    is_mapped = name == "while" and equation.params["cond_jaxpr"].out_avals[0].shape
    if is_mapped and max(x.aval.size for x in equation.outvars) > one_kernel.LARGEST:
        return Obstacle("each step of a mapped while_loop copies a large array", equation)
    return None


def replacement(equation: Equation) -> Jaxpr | None:
    """What an equation becomes on one CPU, inside a small loop. None if it stays as it is."""
    is_replaced = equation.primitive.name in (*inline_forms.FORMS, "custom_linear_solve")
    if is_replaced or "call" in equation.params or foreign.implementation(equation):
        return _replacement(equation)
    return None


@by_equation
def _replacement(equation: Equation) -> Jaxpr | None:
    rewrite, call = rewrite_of(equation), call_of(equation)
    # A kernel beats XLA's own call, but inline code has no call at all.
    if isinstance(rewrite, Single) and in_body(rewrite.written) is None:
        return rewrite.written
    if call and call.op.replaces_a_call and call.settings.is_automatic and not in_body(call.jaxpr):
        return call.jaxpr
    if rewrite:
        return rewrite.written if rewrite.is_transparent else rewrite.version_for(_CPU)
    avals = [x.aval for x in equation.invars]
    if not all(type(size) is int for aval in avals for size in getattr(aval, "shape", [None])):
        return None
    with equation.ctx.manager, settings.default_semantics(), jax.disable_jit(False):
        fn = _function(equation)
        return fn and jaxprs.without_dead_code(jax.make_jaxpr(lambda *xs: fn(*xs))(*avals))


def _function(equation: Equation) -> Function | None:
    if call := call_of(equation):
        return None if choice.choose(call, _CPU).kernel else choice.in_lax(call, _CPU)
    if form := inline_forms.FORMS.get(equation.primitive.name):
        return form(equation)
    if equation.primitive.name == "custom_linear_solve":
        return functools.partial(_solve, equation)
    return foreign.implementation(equation)


def _solve(equation: Equation, *operands: jax.Array) -> list[jax.Array]:
    """Of the four bodies of a `custom_linear_solve`, only the third runs. Each has its operands."""
    counts = equation.params["const_lengths"]
    own = operands[sum(counts[:2]) : sum(counts[:3])]
    return jaxprs.evaluate(equation.params["jaxprs"].solve, *own, *operands[sum(counts) :])
