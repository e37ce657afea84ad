"""`decompose`: expands ops into `lax`."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar

import jax
from jax.extend.core import Primitive, jaxpr_as_fun

from jprim import _compat
from jprim.core import checks, jaxprs, settings
from jprim.core.call import Call, call_of
from jprim.core.jaxprs import Equation, Jaxpr
from jprim.core.rewrite import all_equations, rewrite_of
from jprim.graph import bodies
from jprim.passes import tracing
from jprim.passes.raising.raised import Raised
from jprim.passes.selection import Ops, Selection

P = ParamSpec("P")
R = TypeVar("R")


def decompose(
    fn: Callable[P, R],
    *,
    only: Ops | None = None,
    keep: Ops = (),
    primitives: Iterable[str | Primitive] | None = None,
) -> Callable[P, R]:
    """Returns `fn` with its ops expanded into `lax`, inside jit, scan, cond and the like too.

    Only the arrays among the arguments are traced. Apply `decompose` outside `jax.grad`: inside it,
    the ops in a custom derivative rule are traced later, and stay whole.

    Args:
        fn: A function that JAX can trace.
        only: The ops to expand, by name or by op; by default all. A name covers its derivatives.
        keep: Ops to leave whole. This wins over `only`.
        primitives: A back end's allowed primitives, by name or by primitive. Wrappers that are not
            among them, such as jit, are inlined. Anything else outside them, but for the ops in
            `keep`, raises ValueError.

    >>> import jprim
    >>> jaxpr = jax.make_jaxpr(decompose(jprim.sqrt))(jax.numpy.ones(2))
    >>> [eqn.primitive.name for eqn in jaxpr.eqns]
    ['sqrt']
    """
    with checks.naming("decompose"):
        if not callable(fn):
            raise TypeError(f"fn is {fn!r}, but must be a function.")
        selection = Selection.of(only, keep)
        allowed = None if primitives is None else _primitive_names(primitives)

    @functools.wraps(fn, updated=())
    def decomposed(*args: P.args, **kwargs: P.kwargs) -> R:
        program = tracing.trace(fn, args, kwargs)
        if _hides_an_op(program.jaxpr, selection):
            with settings.expanding(selection):
                program = tracing.trace(fn, args, kwargs)
        if _hides_an_op(program.jaxpr, selection):
            raise ValueError(
                "decompose: an op lies in a hijax primitive that was traced beforehand."
            )
        if program.changes_arguments:
            raise ValueError(
                "decompose: fn changes its arguments in place, and the change would be lost: "
                "return the new state instead (for Flax NNX, use nnx.split and nnx.merge)."
            )
        return program.rebuild_result(_Expansion(selection, allowed).run(program))

    return decomposed


class _Expansion:
    """One run of `decompose` over a program."""

    def __init__(self, selection: Selection, allowed: frozenset[str] | None) -> None:
        self.selection, self.allowed = selection, allowed
        # For each primitive, the first op whose decomposition used it.
        self.origins: dict[str, str] = {}

    def run(self, program: tracing.Program) -> list[Any]:
        expanded = functools.partial(self._expand, program.jaxpr, None)
        calls = (x.params.get("call") for x in all_equations(program.jaxpr))
        has_residuals = any(isinstance(x, Raised) or getattr(x, "plain", None) for x in calls)
        if self.allowed is None and not has_residuals:
            return expanded(*program.inputs)
        # Inlining folds some equations away, so it is the result that is checked.
        jaxpr = jax.make_jaxpr(expanded)(*program.inputs)
        if has_residuals:
            # Only a gradient that stays whole reads them.
            jaxpr = jaxprs.without_dead_code(jaxpr)
        for equation in all_equations(jaxpr):
            self._check(equation)
        return jaxpr_as_fun(jaxpr)(*program.inputs)

    def _expand(self, jaxpr: Jaxpr, origin: Call | None, *inputs: Any) -> list[Any]:
        """`origin` is the op that `jaxpr` is part of."""
        return bodies.substituted(jaxpr, functools.partial(self._replacement, origin), *inputs)

    def _replacement(self, origin: Call | None, equation: Equation) -> Callable[..., Any] | None:
        call, name = call_of(equation), equation.primitive.name
        if call and self.selection(call):
            return functools.partial(self._expand, call.jaxpr, call)
        if (rewrite := rewrite_of(equation)) and not self._keeps(equation):
            return functools.partial(self._expand, rewrite.shown, origin)
        # `jax.numpy` wraps its functions in jit, which is no part of what an op means.
        if name in _compat.WRAPPERS and (not self._allows(name) or (origin and name == "jit")):
            return functools.partial(self._expand, equation.params[_compat.WRAPPERS[name]], origin)
        if origin:
            self.origins.setdefault(name, origin.op.name)
        return None

    def _keeps(self, equation: Equation) -> bool:
        """Whether an equation is a raised op that stays whole."""
        rewrite = rewrite_of(equation)
        return isinstance(rewrite, Raised) and not any(map(self.selection, rewrite.calls))

    def _allows(self, name: str) -> bool:
        return self.allowed is None or name in self.allowed

    def _check(self, equation: Equation) -> None:
        call, name = call_of(equation), equation.primitive.name
        if not (
            self._allows(name) or rewrite_of(equation) or (call and self.selection.keeps(call))
        ):
            origin = self.origins.get(name)
            source = f"the op {origin}" if origin else "the function itself"
            raise ValueError(
                f"decompose: the primitive {name}, from {source}, is not in primitives: "
                f"add it there{', or keep the op' if origin or call else ''}."
            )


def _primitive_names(primitives: Any) -> frozenset[str]:
    items = [primitives] if isinstance(primitives, (str, Primitive)) else primitives
    names: list[Any] = [getattr(getattr(item, "primitive", item), "name", item) for item in items]
    for name in names:
        if not isinstance(name, str):
            raise ValueError(f"primitives holds {name!r}, but must hold primitives or their names.")
    return frozenset(names)


def _hides_an_op(jaxpr: Jaxpr, selection: Selection) -> bool:
    """Whether a chosen op is inside a hijax primitive, whose jaxpr cannot be replaced."""
    return any(
        (call := call_of(equation)) and selection(call)
        for outer in all_equations(jaxpr)
        if _is_hijax(outer)
        for inner in jaxprs.inner_jaxprs(outer)
        for equation in all_equations(inner)
    )


def _is_hijax(equation: Equation) -> bool:
    return "_prim" in equation.params
