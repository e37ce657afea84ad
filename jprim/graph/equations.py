"""What the passes need to know about JAX's own equations."""

import os
import sys
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax

from jprim import _compat
from jprim.core import jaxprs
from jprim.core.jaxprs import Equation, Jaxpr
from jprim.core.rewrite import all_equations

# What remat, scan and custom derivatives become under flags such as `jax_remat3`.
_HIJAX_WRAPPERS = ("CustomJVPTraced", "CustomVJPTraced", "RematTraced", "Scan3")
_CONTROL = ("cond", "custom_linear_solve", "scan", "shard_map", "while")
# The primitive of `passes/regions.py`.
REGION = "jprim_region"
# JAX's functions that are ops. A graph keeps their calls, for `raising/singles.py` to find.
WHOLE_FUNCTIONS = frozenset({"det", "inv", "median", "quantile", "slogdet", "solve"})

_FOUND = weakref.WeakKeyDictionary[Jaxpr, dict[Hashable, list[Equation]]]()


def in_same_context(first: Equation, second: Equation) -> bool:
    """Whether two equations have the same mesh, PRNG flags, device and XLA metadata."""
    return first.ctx is second.ctx or repr(first.ctx) == repr(second.ctx)


def is_plain_jit(equation: Equation) -> bool:
    """Whether an equation is a jit that means no more than the equations in it."""
    if equation.primitive.name != "jit":
        return False
    params = equation.params
    shardings = (*params["in_shardings"], *params["out_shardings"])
    inner = _compat.opened(params["jaxpr"]).eqns
    return (
        not any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)
        and not any((*params["in_layouts"], *params["out_layouts"]))
        and not params["compiler_options_kvs"]
        and (not inner or in_same_context(equation, inner[0]))
    )


def is_jaxs_own_jit(equation: Equation) -> bool:
    """Whether an equation is a plain call of one of JAX's functions, such as `jnp.where`."""
    return is_from(equation, "jax") and is_plain_jit(equation)


def is_from(equation: Equation, package: str) -> bool:
    """Whether an equation is a jit of one of that package's functions."""
    body = equation.params.get("jaxpr") if equation.primitive.name == "jit" else None
    return body is not None and _is_in(package, body)


def hides_its_lines(equation: Equation) -> bool:
    """Whether the equations that take its place are JAX's or jprim's, and not the user's."""
    name = equation.primitive.name
    return is_from(equation, "jax") or not (name == REGION or holds_plain_jax(equation))


def is_whole_function(equation: Equation) -> bool:
    is_named = equation.primitive.name == "jit" and equation.params["name"] in WHOLE_FUNCTIONS
    return is_named and is_jaxs_own_jit(equation)


def is_plain_call(equation: Equation) -> bool:
    """Whether an equation means no more than its body: a plain jit, or an earlier pass's region."""
    return equation.primitive.name == REGION or is_plain_jit(equation)


def is_region_or_jaxs_own_jit(equation: Equation) -> bool:
    return equation.primitive.name == REGION or is_jaxs_own_jit(equation)


def is_any_call(equation: Equation) -> bool:
    return equation.primitive.name in (REGION, *_compat.WRAPPERS)


def holds(equation: Equation, is_sought: Callable[[Equation], bool]) -> bool:
    """Whether its bodies have such an equation, at any depth. Each body is searched only once."""
    return any(_found_in(body, is_sought) for body in jaxprs.inner_jaxprs(equation))


def closed_over(equation: Equation) -> list[Any]:
    """The arrays that its bodies close over, at any depth."""
    found = (x for body in jaxprs.inner_jaxprs(equation) for x in _found_in(body, _closes_over))
    bodies = (body for x in (equation, *found) for body in jaxprs.inner_jaxprs(x))
    return [array for body in bodies for array in _compat.constants(body)]


def _closes_over(equation: Equation) -> bool:
    return any(len(_compat.constants(body)) for body in jaxprs.inner_jaxprs(equation))


def _found_in(body: Jaxpr, is_sought: Callable[[Equation], bool]) -> list[Equation]:
    searches = _FOUND.setdefault(body, {})
    if is_sought not in searches:
        searches[is_sought] = list(filter(is_sought, all_equations(body)))
    return searches[is_sought]


def body_of(equation: Equation) -> Jaxpr:
    return equation.params[_compat.WRAPPERS.get(equation.primitive.name, "jaxpr")]


def transparent_body(equation: Equation) -> Jaxpr | None:
    """The body of one of JAX's functions whose custom derivative is just that of the body."""
    if equation.primitive.name == "custom_jvp_call":
        body, name = (
            equation.params["call_jaxpr"],
            equation.params["jvp_jaxpr_fun"].debug_info.func_name,
        )
    elif "jvp_rule" in (hijax := _hijax_params(equation)):
        body, name = hijax["traced"].jaxpr, getattr(hijax["jvp_rule"], "__name__", None)
    else:
        return None
    is_known = name in ("_softmax_jvp", "_logsumexp_impl_jvp") and len(equation.outvars) == 1
    return body if is_known and _is_in("jax", body) else None


def holds_plain_jax(equation: Equation) -> bool:
    """Whether an equation's bodies could run an op. That of a Pallas kernel, say, could not."""
    name = equation.primitive.name
    if name in _compat.WRAPPERS or name in _CONTROL:
        return True
    return type(equation.params.get("_prim")).__name__ in _HIJAX_WRAPPERS


def _hijax_params(equation: Equation) -> dict[str, Any]:
    return getattr(equation.params.get("_prim"), "params", {})


def is_positional_sum(equation: Equation) -> bool:
    """Whether a psum is along axes of its operand alone, as vmap leaves it."""
    params = equation.params
    return params["axis_index_groups"] is None and all(type(x) is int for x in params["axes"])


def comparable_params(equation: Equation) -> Hashable:
    """The parameters, with a jaxpr as its text, and without a custom derivative's untraced rule."""
    if body := transparent_body(equation):
        return str(body)
    # JAX's derivative of erfc calls this function, whose rule is a new object on each trace.
    is_custom = equation.primitive.name == "custom_jvp_call"
    if is_custom and equation.params["jvp_jaxpr_fun"].debug_info.func_name == "_exp_neg_sq_jvp":
        return str(body_of(equation))
    return tuple(
        (name, str(value) if _compat.is_jaxpr(value) else value)
        for name, value in equation.params.items()
    )


def identity(equation: Equation) -> Hashable:
    """Equal only for equations that compute the same. A body's text would hide its constants."""
    body = transparent_body(equation)
    params = str(body) if body else tuple(equation.params.items())
    return equation.primitive, params, repr(equation.ctx)


def is_pick(equation: Equation) -> bool:
    """Whether a gather takes one element from each row, as `take_along_axis` does."""
    numbers, shape = equation.params["dimension_numbers"], equation.invars[0].aval.shape
    indexed = {*numbers.start_index_map, *numbers.operand_batching_dims}
    return (
        len(numbers.start_index_map) == 1
        and set(equation.params["slice_sizes"]) == {1}
        and all(axis in indexed or size == 1 for axis, size in enumerate(shape))
        and bool(numbers.operand_batching_dims)
    )


def _is_in(package: str, body: Jaxpr) -> bool:
    file = _compat.opened(body).debug_info.func_filename or ""
    return file.startswith(sys.modules[package].__path__[0] + os.sep)
