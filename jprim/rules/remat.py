"""Checkpoint policies: one that saves products saves the ops that are made of them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jax import ad_checkpoint

from jprim import _compat
from jprim.core import jaxprs
from jprim.core.call import call_of
from jprim.core.jaxprs import Equation, Jaxpr
from jprim.core.rewrite import rewrite_of


def split(
    policy: Callable[..., Any], unknown: Sequence[bool], at_hand: Sequence[bool], equation: Equation
) -> tuple[Any, ...]:
    """Says whether an equation runs in the forward pass, in the backward pass, or in both.

    Returns the equation or None for each pass, which outputs are unknown in the first and at hand
    in the second, and the operands that must be saved for it.
    """
    outputs = len(equation.outvars)
    if not any(unknown) and _is_saved(policy, equation):
        return equation, None, [False] * outputs, [False] * outputs, []
    saved = [x for x, flag in zip(equation.invars, at_hand, strict=True) if not flag]
    return (
        None if any(unknown) else equation,
        equation,
        [any(unknown)] * outputs,
        [True] * outputs,
        saved,
    )


def _is_saved(policy: Callable[..., Any], equation: Equation) -> bool:
    call = equation.params["call"]
    body = (getattr(call, "plain", None) or call).jaxpr
    return any(saves(policy, asked) for asked in (equation, *_products(body)))


def saves(policy: Callable[..., Any], equation: Equation) -> bool:
    answer = policy(equation.primitive, *(x.aval for x in equation.invars), **equation.params)
    return answer is True or answer is ad_checkpoint.Saveable


def _products(jaxpr: Jaxpr) -> Iterator[Equation]:
    for equation in _compat.opened(jaxpr).eqns:
        if equation.primitive.name in ("dot_general", "conv_general_dilated"):
            yield equation
        call = call_of(equation) or rewrite_of(equation)
        for inner in [call.jaxpr] if call else jaxprs.inner_jaxprs(equation):
            yield from _products(inner)
