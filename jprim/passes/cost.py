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
from jprim.core.arguments import Arguments
from jprim.core.call import Call, call_of
from jprim.core.jaxprs import Aval, Equation, Jaxpr

PRODUCTS = ("dot_general", "conv_general_dilated")

_BIASED = "linear conv1d conv2d conv3d"
_POOLS = "avg_pool1d avg_pool2d avg_pool3d max_pool1d max_pool2d max_pool3d"
_LOOK_UPS = "embedding index_sample index_select"

# The operations outside products in the textbook formula of each built-in op and of its derivative,
# for each of its `_elements`. A function such as exp is one operation.
OPERATIONS = {
    name: counts
    for names, counts in {
        "flatten squeeze stack unsqueeze unstack matmul vecdot": (0, 0),
        _LOOK_UPS: (0, 1),
        "add add_n subtract any equal_all heaviside masked_fill mean one_hot relu": (1, 1),
        f"{_BIASED} {_POOLS} adaptive_avg_pool2d": (1, 1),
        "multiply square sqrt": (1, 2),
        "divide reciprocal rsqrt": (1, 3),
        "clip dropout leaky_relu relu6 squared_l2_norm": (2, 2),
        "addmm elu lerp p_norm rope soft_sign": (3, 3),
        "cross": (3, 6),
        "cross_entropy hard_sigmoid kl_div log_softmax sigmoid": (4, 3),
        "rms_norm": (4, 8),
        "softmax": (5, 4),
        "hard_swish huber_loss silu": (5, 6),
        "swiglu": (6, 9),
        "dot_product_attention": (6, 11),
        "bce_loss log_loss sigmoid_cross_entropy_with_logits": (7, 6),
        "batch_norm group_norm instance_norm layer_norm": (7, 12),
        "gelu": (8, 14),
    }.items()
    for name in names.split()
}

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
    """The size of the operands and the outputs. Of a table, only what is looked up counts."""
    if call.op.name in _LOOK_UPS.split():
        indices = call.in_avals[0 if call.op.name == "embedding" else 1]
        return size_in_bytes([indices, *call.out_avals, *call.out_avals])
    return size_in_bytes(call.avals)


def product_flops(equation: Equation) -> Any:
    """Two for each multiply-add in the matrix products and convolutions of an equation."""
    name = equation.primitive.name
    if name == "dot_general":
        (contracted, _), _ = equation.params["dimension_numbers"]
        depth = math.prod(equation.invars[0].aval.shape[axis] for axis in contracted)
        return 2 * depth * equation.outvars[0].aval.size
    if name == "conv_general_dilated":
        return 2 * _convolution_multiply_adds(equation)
    return repetitions(equation) * sum(map(product_flops, _equations_in(equation)))


def other_flops(equation: Equation) -> Any:
    """The rest of the arithmetic: by formula in a built-in op, or else one per element computed."""
    name, call = equation.primitive.name, call_of(equation)
    if call and call.original.op.name in OPERATIONS:
        forward, backward = OPERATIONS[call.original.op.name]
        order = len(call.op.lineage()) - 1
        return _elements(call) * (backward * 2 ** (order - 1) if order else forward)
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
    return equation.params["length"] if equation.primitive.name == "scan" else 1


def _equations_in(equation: Equation) -> list[Equation]:
    call = call_of(equation)
    bodies: Iterable[Jaxpr] = [call.jaxpr] if call else jaxprs.inner_jaxprs(equation)
    return [inner for jaxpr in bodies for inner in _compat.opened(jaxpr).eqns]


def _convolution_multiply_adds(equation: Equation) -> Any:
    """The whole kernel at each position, as PyTorch counts it.

    An input gradient does the work of its convolution: its positions are those of its input,
    without the zeros that it puts between and around them.
    """
    (data, kernel), (result,) = (
        [variable.aval.shape for variable in side] for side in (equation.invars, equation.outvars)
    )
    data_axes, kernel_axes, result_axes = equation.params["dimension_numbers"]
    # The batch is first as usual, but the kernel's inputs and outputs have changed places.
    is_transposed = data_axes[0] == 0 and kernel_axes[0] not in (0, len(kernel) - 1)
    positions = result[result_axes[0]]
    for inputs, outputs, dilation in zip(
        data_axes[2:], result_axes[2:], equation.params["lhs_dilation"], strict=True
    ):
        if dilation > 1:
            positions *= data[inputs]
        elif is_transposed:
            positions *= jax.core.min_dim(data[inputs], result[outputs])
        else:
            positions *= result[outputs]
    return positions * math.prod(kernel)


def _elements(call: Call) -> Any:
    """How many times a built-in op applies its formula."""
    if call.mapped:
        return call.out_avals[0].shape[0] * _elements(call.mapped.example)
    if call.derivation:
        return _elements(call.derivation.primal)
    arguments, name, output = call.convention, call.op.name, call.out_avals[0]
    assert isinstance(arguments, Arguments)
    operands = dict(zip(arguments.leaf_names, call.in_avals, strict=True))
    if name in _BIASED.split():
        return output.size if "bias" in operands else 0
    if name in _POOLS.split():
        window, rank = arguments.options["window"], int(name[-2])
        return output.size * int(math.prod(window) if isinstance(window, tuple) else window**rank)
    if name == "dot_product_attention":
        return math.prod(output.shape[:-1]) * operands["key"].shape[-3]
    if name == "add_n":
        return output.size * (len(call.in_avals) - 1)
    if name in (*_LOOK_UPS.split(), "addmm"):
        return output.size
    if name == "dropout" and not arguments.options["training"]:
        return 0
    return functools.reduce(jax.core.max_dim, (aval.size for aval in call.avals))


def _shard_count(equation: Equation) -> int:
    """On how many shards a shard_map equation runs its body."""
    return math.prod(
        equation.params["mesh"].shape[name] for name in _compat.newly_manual_axes(equation)
    )
