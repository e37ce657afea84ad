"""`decompose`: expands ops into `lax`."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ParamSpec, TypeVar

from jax.extend.core import Primitive

from jprim import _compat, checks, settings
from jprim._compat import Equation, Jaxpr
from jprim.core import Call, call_of
from jprim.passes import walk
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

    >>> import jax, jprim
    >>> jaxpr = jax.make_jaxpr(decompose(jprim.sqrt))(jax.numpy.ones(2))
    >>> [eqn.primitive.name for eqn in jaxpr.eqns]
    ['sqrt']
    """
    with checks.naming("decompose"):
        if not callable(fn):
            raise TypeError(f"fn is {fn!r}, but must be a function.")
        selection = Selection.of(only, keep)
        allowed = None if primitives is None else _primitive_names(primitives)

    def replacement(
        equation: Equation, origin: Call | None = None
    ) -> Callable[..., Sequence[Any]] | None:
        """`origin` is the op whose decomposition the equation is part of."""
        call, name = call_of(equation), equation.primitive.name
        if call and selection(call):
            return functools.partial(expand, call.jaxpr, call)
        is_allowed = allowed is None or name in allowed
        # `jax.numpy` wraps its functions in jit, which is no part of what an op means.
        if name in _compat.WRAPPERS and (not is_allowed or (origin and name == "jit")):
            return functools.partial(expand, equation.params[_compat.WRAPPERS[name]], origin)
        if not (is_allowed or (call and selection.keeps(call))):
            source = f"the op {origin.op.name}" if origin else "the function itself"
            raise ValueError(
                f"decompose: the primitive {name}, from {source}, is not in primitives: "
                f"add it there{', or keep the op' if origin or call else ''}."
            )
        return None

    def expand(jaxpr: Jaxpr, origin: Call | None, *inputs: Any) -> list[Any]:
        return walk.rewrite(jaxpr, functools.partial(replacement, origin=origin), *inputs)

    @functools.wraps(fn, updated=())
    def decomposed(*args: P.args, **kwargs: P.kwargs) -> R:
        program = walk.trace(fn, args, kwargs)
        if _hides_an_op(program.jaxpr, selection):
            with settings.expanding(selection):
                program = walk.trace(fn, args, kwargs)
        if _hides_an_op(program.jaxpr, selection):
            raise ValueError(
                "decompose: an op lies in a hijax primitive that was traced beforehand."
            )
        if program.changes_arguments:
            raise ValueError(
                "decompose: fn changes its arguments in place, and the change would be lost: "
                "return the new state instead (for Flax NNX, use nnx.split and nnx.merge)."
            )
        return program.rebuild_result(expand(program.jaxpr, None, *program.inputs))

    return decomposed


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
        for outer in walk.equations(jaxpr)
        if _compat.is_hijax(outer)
        for inner in _compat.inner_jaxprs(outer)
        for equation in walk.equations(inner)
    )
