"""Reading, pruning and running jaxprs."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core as jex
from jax.interpreters import partial_eval

from jprim import _compat

Aval: TypeAlias = Any
Equation: TypeAlias = Any
# Open or closed: the two are one class from JAX 0.11.
Jaxpr: TypeAlias = Any


class Parts(NamedTuple):
    """A scan's operands, or its body's."""

    constants: list[Any]
    carried: list[Any]
    stacked: list[Any]

    @classmethod
    def of(cls, scan: Equation, items: Sequence[Any]) -> Self:
        constants, carried = _compat.scan_counts(scan)
        end = constants + carried
        return cls(list(items[:constants]), list(items[constants:end]), list(items[end:]))


def without_dead_code(jaxpr: Jaxpr) -> Jaxpr:
    return without_unused_inputs(jaxpr, keep_inputs=True)[0]


def without_unused_inputs(
    jaxpr: Jaxpr, keep_inputs: Any = False, used_outputs: Sequence[bool] | None = None
) -> tuple[Jaxpr, list[bool]]:
    """A closed jaxpr without its dead code, and which of its inputs it still takes.

    `keep_inputs` is one flag for all of them, or one for each.
    """
    body = _compat.opened(jaxpr)
    if not isinstance(keep_inputs, bool):
        keep_inputs = [*[False] * len(body.constvars), *keep_inputs]
    wanted = [True] * len(body.outvars) if used_outputs is None else used_outputs
    live, used_constants, used = partial_eval.dce_jaxpr_consts(body, wanted, keep_inputs)
    kept = [c for c, flag in zip(_compat.constants(jaxpr), used_constants, strict=True) if flag]
    return jex.ClosedJaxpr(live, kept), list(used)


def inner_jaxprs(equation: Equation) -> Iterator[Jaxpr]:
    """The jaxprs that an equation runs, including those that a hijax primitive keeps to itself."""
    hidden = getattr(equation.params.get("_prim"), "params", {})
    for value in (*equation.params.values(), *hidden.values()):
        for item in value if isinstance(value, tuple) else (value,):
            if _compat.is_jaxpr(item):
                yield item
            elif isinstance(item, jax.stages.Traced):
                yield item.jaxpr


def rebind(equation: Equation, operands: Sequence[Any], params: dict[str, Any]) -> list[Any]:
    """Applies an equation's primitive to new operands and parameters."""
    primitive = equation.primitive
    if any(inner_jaxprs(equation)):
        # A custom derivative's rule is handed these, and may index them with a tracer.
        operands = list(map(as_array, operands))
    outputs = primitive.bind(*operands, **primitive.get_bind_params(params))
    return list(outputs) if primitive.multiple_results else [outputs]


def evaluate(jaxpr: Jaxpr, *inputs: Any) -> list[Any]:
    closed = jaxpr if isinstance(jaxpr, jex.ClosedJaxpr) else jex.ClosedJaxpr(jaxpr, ())
    return list(jex.jaxpr_as_fun(closed)(*inputs))


def as_array(x: Any) -> Any:
    """A jaxpr's constant as the array that a jit call would have made of it."""
    return jnp.asarray(x) if isinstance(x, (np.ndarray, np.generic, int, float, complex)) else x


def as_weak_as(x: Any, aval: Aval) -> Any:
    """`x`, with a weak type only if `aval` has one."""
    is_weak = getattr(aval, "weak_type", None)
    if is_weak is None or jax.typeof(x).weak_type == is_weak:
        return x
    convert = jax.lax.convert_element_type_p
    return convert.bind(x, new_dtype=aval.dtype, weak_type=is_weak, sharding=None)
