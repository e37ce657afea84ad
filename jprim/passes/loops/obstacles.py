"""What keeps an equation from being part of one kernel."""

import weakref
from typing import NamedTuple

from jprim import _compat
from jprim.core import jaxprs
from jprim.core.jaxprs import Equation, Jaxpr
from jprim.graph import equations
from jprim.passes.loops import one_kernel

_CONTAINERS = frozenset({"cond", "scan", "while", *_compat.WRAPPERS})
_FOUND = weakref.WeakKeyDictionary[Jaxpr, "Obstacle | None"]()


class Obstacle(NamedTuple):
    reason: str
    # The innermost equation that is the user's or a library's, and not JAX's or jprim's.
    equation: Equation


def of(equation: Equation) -> Obstacle | None:
    if not has_bodies(equation):
        reason = _refusal(equation)
        return Obstacle(reason, equation) if reason else None
    if found := next(filter(None, map(in_body, jaxprs.inner_jaxprs(equation))), None):
        return found._replace(equation=equation) if equations.hides_its_lines(equation) else found
    if equation.primitive.name == "jit" and not equations.is_plain_jit(equation):
        return Obstacle("a jitted function has options of its own", equation)
    if is_mapped_loop(equation) and max(x.aval.size for x in equation.outvars) > one_kernel.LARGEST:
        return Obstacle("each step of a mapped while_loop copies a large array", equation)
    return None


def in_body(body: Jaxpr) -> Obstacle | None:
    if body not in _FOUND:
        _FOUND[body] = next(filter(None, map(of, _compat.opened(body).eqns)), None)
    return _FOUND[body]


def has_bodies(equation: Equation) -> bool:
    return equation.primitive.name in _CONTAINERS


def is_mapped_loop(equation: Equation) -> bool:
    is_loop = equation.primitive.name == "while"
    return is_loop and bool(equation.params["cond_jaxpr"].out_avals[0].shape)


def _refusal(equation: Equation) -> str | None:
    name = equation.primitive.name
    if equation.effects or "callback" in name:
        return f"{name} has an effect, or calls Python"
    if "call" in equation.params and name.startswith("jprim"):
        return f"{name} runs a kernel"
    return one_kernel.refusal(equation)
