"""What the matcher needs to know about JAX's own equations."""

import os
from collections.abc import Hashable
from typing import Any

import jax

from jprim import _compat
from jprim.core.jaxprs import Equation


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
    """Whether a jit equation is one of JAX's functions, such as `jnp.where`."""
    return _is_in_jax(_compat.opened(equation.params["jaxpr"]).debug_info)


def is_softmax_call(equation: Equation) -> bool:
    """Whether an equation is `jax.nn.softmax` with its own derivative rule, as in JAX 0.12."""
    if equation.primitive.name != "custom_jvp_call":
        return False
    rule = equation.params["jvp_jaxpr_fun"].debug_info
    return rule.func_name == "_softmax_jvp" and _is_in_jax(rule)


def is_positional_sum(equation: Equation) -> bool:
    """Whether a psum is along axes of its operand alone, as vmap leaves it."""
    params = equation.params
    return params["axis_index_groups"] is None and all(type(x) is int for x in params["axes"])


def comparable_params(equation: Equation) -> Hashable:
    """The parameters, with a jaxpr as its text, and without a custom derivative's untraced rule."""
    return tuple(
        (name, str(value) if _compat.is_jaxpr(value) else value)
        for name, value in equation.params.items()
        if name != "jvp_jaxpr_fun"
    )


def _is_in_jax(debug_info: Any) -> bool:
    return bool((debug_info.func_filename or "").startswith(os.path.dirname(jax.__file__) + os.sep))
