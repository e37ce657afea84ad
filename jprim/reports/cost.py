"""Estimates of the arithmetic and the memory traffic in an op.

They describe the op's maths. Neither a kernel, nor the code that keeps a decomposition from
overflowing, changes them.
"""

import functools
import math
from collections.abc import Iterable
from typing import Any

import jax

from jprim import _compat
from jprim.core import jaxprs
from jprim.core.call import Call, Cost, call_of, pick, spec_of
from jprim.core.jaxprs import Aval, Equation, Jaxpr
from jprim.graph import PRODUCTS
from jprim.ops._costs import GUARD_SCOPE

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


def size_in_bytes(avals: Iterable[Aval]) -> Any:
    return sum(aval.size * aval.dtype.itemsize for aval in avals)


def bytes_moved(call: Call) -> Any:
    """The size of the operands and the outputs, unless the op says that it reads less."""
    declared = _declared(call)
    if declared and declared.bytes is not None and call.op.parent is None:
        return declared.bytes
    return size_in_bytes(pick(call.avals, (not flag for flag in call.hidden)))


def _declared(call: Call) -> Cost | None:
    """What the op's rule says of the call that this one is a vmap or a derivative of."""
    if call.mapped:
        one, examples = _declared(call.mapped.example), call.out_avals[0].shape[0]
        return one and Cost(*(None if amount is None else examples * amount for amount in one))
    if call.derivation:
        return _declared(call.derivation.primal)
    if call.op.cost is None:
        return None
    assert call.convention
    result = call.result_in([spec_of(aval) for aval in call.out_avals])
    cost = call.convention.apply(functools.partial(call.op.cost, result), call.specs)
    if not isinstance(cost, Cost):
        raise TypeError(f"{call.op.name}: the cost rule returned {cost!r}, but must return a Cost.")
    return cost


def product_flops(equation: Equation) -> Any:
    """Two for each multiply-add in the matrix products and convolutions of an equation."""
    name = equation.primitive.name
    if GUARD_SCOPE in str(equation.source_info.name_stack):
        return 0
    if name == "dot_general":
        (contracted, _), _ = equation.params["dimension_numbers"]
        depth = math.prod(equation.invars[0].aval.shape[axis] for axis in contracted)
        return 2 * depth * equation.outvars[0].aval.size
    if name == "conv_general_dilated":
        return 2 * _convolution_multiply_adds(equation)
    return repetitions(equation) * sum(map(product_flops, _equations_in(equation)))


def other_flops(equation: Equation) -> Any:
    """The rest of the arithmetic: by an op's cost rule, or else one per element computed."""
    name, call = equation.primitive.name, call_of(equation)
    if call and (declared := _declared(call)):
        order = len(call.op.lineage()) - 1
        return declared.gradient_flops * 2 ** (order - 1) if order else declared.flops
    if name in _FREE or name in PRODUCTS:
        return 0
    if name.startswith("scatter"):
        return equation.invars[-1].aval.size
    if name.startswith("reduce_"):
        return equation.invars[0].aval.size
    if call or any(jaxprs.inner_jaxprs(equation)):
        return repetitions(equation) * sum(map(other_flops, _equations_in(equation)))
    return sum(variable.aval.size for variable in equation.outvars)


def repetitions(equation: Equation) -> Any:
    """How often an equation runs its inner jaxprs. A while loop and a branch count once."""
    if equation.primitive.name == "shard_map":
        return _shard_count(equation)
    if equation.primitive.name == "scan":
        return equation.params["length"]
    # Under `jax_scan3` a scan is a hijax primitive.
    return getattr(equation.params.get("_prim"), "params", {}).get("length", 1)


def _equations_in(equation: Equation) -> list[Equation]:
    call = call_of(equation)
    bodies: Iterable[Jaxpr] = (
        [(call.plain or call).jaxpr] if call else jaxprs.inner_jaxprs(equation)
    )
    return [inner for jaxpr in bodies for inner in _compat.opened(jaxpr).eqns]


def _convolution_multiply_adds(equation: Equation) -> Any:
    """The whole kernel at each position, as PyTorch counts it.

    A gradient does the work of its convolution, and the zeros that are put between and around the
    elements of an input do not count.
    """
    (data, kernel), (result,) = (
        [variable.aval.shape for variable in side] for side in (equation.invars, equation.outvars)
    )
    data_axes, kernel_axes, result_axes = equation.params["dimension_numbers"]
    # The batch is first as usual, but the kernel's inputs and outputs have changed places.
    is_transposed = data_axes[0] == 0 and kernel_axes[0] not in (0, len(kernel) - 1)
    # The sum runs over the batch, and the result's positions are the taps.
    is_kernel_gradient = data_axes[1] == 0
    count = result[result_axes[0]] * kernel[kernel_axes[0]] * kernel[kernel_axes[1]]
    spatial = zip(data_axes[2:], kernel_axes[2:], result_axes[2:], strict=True)
    for (i, j, k), dilation in zip(spatial, equation.params["lhs_dilation"], strict=True):
        if dilation > 1:
            count *= data[i] * (result[k] if is_kernel_gradient else kernel[j])
        elif is_transposed:
            count *= jax.core.min_dim(data[i], result[k]) * kernel[j]
        else:
            count *= result[k] * kernel[j]
    return count


def _shard_count(equation: Equation) -> int:
    """On how many shards a shard_map equation runs its body."""
    return math.prod(
        equation.params["mesh"].shape[name] for name in _compat.newly_manual_axes(equation)
    )
