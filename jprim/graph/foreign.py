"""The primitives of Equinox and of the libraries that are built on it, such as diffrax."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from jprim.core.jaxprs import Equation

# Under vmap, Equinox wraps some primitives in this one, whose `impl` maps theirs.
_MAPPED = "vprim"
# These two do more when they are lowered than their implementations say.
_OPAQUE = ("noinline", "announce_jaxpr")


def is_lineax_solve(equation: Equation) -> bool:
    primitive, params = equation.primitive, equation.params
    while primitive.name == _MAPPED:
        primitive, params = params["prim"], dict(params["params"])
    return bool(primitive.name == "linear_solve")


def implementation(equation: Equation) -> Callable[..., list[Any]] | None:
    """Plain JAX for such an equation, from Equinox's own table. It has no derivative rules."""
    table = getattr(sys.modules.get("equinox.internal"), "primitive_finalisations", {})
    primitive = equation.primitive
    if primitive.name == _MAPPED and is_lineax_solve(equation):
        return lambda *operands: list(primitive.impl(*operands, **equation.params))
    # The table has a few of JAX's primitives too, under other conventions.
    if not isinstance(table.get(primitive), functools.partial) or primitive.name in _OPAQUE:
        return None

    def run(*operands: Any) -> list[Any]:
        results = table[primitive](*operands, **equation.params)
        return list(results) if primitive.multiple_results else [results]

    return run
