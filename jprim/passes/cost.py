"""Estimates of the arithmetic and the memory traffic in an op."""

import math
from typing import Any

from jprim import _compat
from jprim._compat import Equation, Jaxpr
from jprim.core import Call, call_of

# Primitives that move or relabel data, and do no arithmetic.
_FREE = {
    "broadcast_in_dim",
    "concatenate",
    "convert_element_type",
    "copy",
    "dynamic_slice",
    "dynamic_update_slice",
    "gather",
    "iota",
    "pad",
    "pvary",
    "reshape",
    "reshard",
    "rev",
    "slice",
    "split",
    "squeeze",
    "stop_gradient",
    "transpose",
}


def bytes_moved(call: Call) -> Any:
    """The size of the operands and the outputs."""
    return sum(aval.size * aval.dtype.itemsize for aval in (*call.in_avals, *call.out_avals))


def flops(call: Call) -> Any:
    """Operations in the decomposition: two per multiply-add of a product, else one per element."""
    return _jaxpr_flops(call.jaxpr)


def repetitions(equation: Equation) -> Any:
    """How often an equation runs its inner jaxprs. A while loop and a branch count once."""
    return equation.params["length"] if equation.primitive.name == "scan" else 1


def _jaxpr_flops(jaxpr: Jaxpr) -> Any:
    return sum(map(_equation_flops, _compat.opened(jaxpr).eqns))


def _equation_flops(equation: Equation) -> Any:
    name = equation.primitive.name
    if call := call_of(equation):
        return flops(call)
    if name in _FREE:
        return 0
    if name == "dot_general":
        (contracted, _), _ = equation.params["dimension_numbers"]
        depth = math.prod(equation.invars[0].aval.shape[axis] for axis in contracted)
        return 2 * depth * equation.outvars[0].aval.size
    if name == "conv_general_dilated":
        _, *summed = equation.params["dimension_numbers"].rhs_spec
        depth = math.prod(equation.invars[1].aval.shape[axis] for axis in summed)
        return 2 * depth * equation.outvars[0].aval.size
    if name.startswith("scatter"):
        return equation.invars[-1].aval.size
    if name.startswith("reduce_"):
        return equation.invars[0].aval.size
    if inner := list(_compat.inner_jaxprs(equation)):
        return repetitions(equation) * sum(map(_jaxpr_flops, inner))
    return sum(variable.aval.size for variable in equation.outvars)
