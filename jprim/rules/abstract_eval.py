"""The types of an equation's outputs."""

from collections.abc import Sequence
from typing import Any

import jax

from jprim.core.call import Call
from jprim.core.jaxprs import Aval
from jprim.core.rewrite import Rewrite


def abstract_eval(*avals: Aval, call: Call | Rewrite, **_: Any) -> Sequence[Aval]:
    """The decomposition's output types, which carry weak types, shardings and memory spaces."""
    if avals == call.in_avals:
        return call.out_avals
    # JAX may replay an equation on operands that differ in weakness or sharding.
    return call.memoized(avals, lambda: jax.make_jaxpr(call.expand)(*avals).out_avals)
