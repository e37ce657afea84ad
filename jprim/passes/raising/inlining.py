"""Which jitted functions are put in line, so that a pattern may span them.

One that is large and called many times stays a call, and is raised once.
"""

import collections
from collections.abc import Hashable

from jprim import _compat
from jprim.core.jaxprs import Equation, Jaxpr
from jprim.graph import equations
from jprim.graph.graph import Inlines

# A function of no more equations is always put in line. So is one whose repeats add no more.
_SMALL, _MOST_REPEATED = 16, 400


def within_budget(jaxpr: Jaxpr) -> Inlines:
    calls: dict[int, list[Equation]] = collections.defaultdict(list)
    sizes: dict[int, int] = {}

    def size_of(body: Jaxpr) -> int:
        if id(body) not in sizes:
            inner = list(filter(equations.is_plain_call, _compat.opened(body).eqns))
            for call in inner:
                calls[id(equations.body_of(call))].append(call)
            own = len(_compat.opened(body).eqns) - len(inner)
            sizes[id(body)] = own + sum(size_of(equations.body_of(call)) for call in inner)
        return sizes[id(body)]

    size_of(jaxpr)
    kept = {
        _function(repeats[0])
        for body, repeats in calls.items()
        if sizes[body] > _SMALL and (len(repeats) - 1) * sizes[body] > _MOST_REPEATED
    }

    def inlines(equation: Equation) -> bool:
        if not equations.is_plain_jit(equation):
            return equations.is_plain_call(equation)
        return _function(equation) not in kept or equations.is_jaxs_own_jit(equation)

    return inlines


def _function(call: Equation) -> Hashable:
    """The same for a function's forward and backward passes, which are paired or inlined alike."""
    return call.params.get("name"), _compat.opened(equations.body_of(call)).debug_info.func_src_info
