"""What is known of a value when its node is made: whether it is a constant, or a view."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jprim.core.jaxprs import Aval, Equation
from jprim.graph import equations
from jprim.graph.nodes import Node, Value

# The types that ops are raised in.
FLOATS = frozenset(map(np.dtype, (jnp.bfloat16, np.float16, np.float32, np.float64)))

LAYOUTS = frozenset({"broadcast_in_dim", "copy", "reshape", "squeeze", "transpose"})
_KEEP_A_CONSTANT = LAYOUTS | {
    "convert_element_type",
    "dynamic_slice",
    "pvary",
    "reshard",
    "slice",
    "stop_gradient",
}
# These cost about as much as reading their result back would.
CHEAP = _KEEP_A_CONSTANT | {
    *("add", "add_any", "div", "integer_pow", "max", "min", "mul", "neg", "square", "sub"),
    *("and", "eq", "ge", "gt", "le", "lt", "ne", "not", "or", "select_n"),
    *("concatenate", "iota", "pad", "rev", "split"),
}
PRODUCTS = frozenset({"conv_general_dilated", "dot_general"})
_FOLDS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "div": np.divide,
    "gt": np.greater,
    "lt": np.less,
    "mul": np.multiply,
    "neg": np.negative,
    "sqrt": np.sqrt,
    "sub": np.subtract,
}
# A constant that leaves the other operand as it is, and the places where it does.
_NEUTRAL = {
    "add": (0, (0, 1)),
    "and": (True, (0, 1)),
    "div": (1, (1,)),
    "max": (-np.inf, (0, 1)),
    "mul": (1, (0, 1)),
    "sub": (0, (1,)),
}


def rounded(number: Any, dtype: Any) -> Any:
    with np.errstate(all="ignore"):
        return np.asarray(number).astype(dtype)[()]


def holds(wide: Any, narrow: Any) -> bool:
    """Whether the float type `wide` has every value of `narrow`."""
    return bool(wide == narrow or wide.itemsize > narrow.itemsize)


def _is_number_type(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and (dtype in FLOATS or dtype.kind in "biu")


def given(aval: Aval, array: Any) -> Value:
    value = Value(aval, given=array)
    is_readable = isinstance(array, (int, float)) or not (
        isinstance(array, jax.core.Tracer) or is_reference(aval)
    )
    if is_readable and _is_number_type(value.dtype) and value.shape == ():
        value.constant = rounded(array, value.dtype)
    return value


def kind_of(equation: Equation, inputs: Sequence[Value]) -> str:
    name = equation.primitive.name
    # vmap turns a collective into a sum along an axis of the array.
    if name == "psum" and len(inputs) == 1 and equations.is_positional_sum(equation):
        return "reduce_sum"
    if name == "gather" and equations.is_pick(equation):
        return "pick"
    return "mean" if name in ("div", "mul") and _is_mean(name, inputs) else name


def _is_mean(name: str, inputs: Sequence[Value]) -> bool:
    total, number = inputs if name == "div" or inputs[0].constant is None else inputs[::-1]
    if number.constant is None or total.base.node is None or total.base.kind != "reduce_sum":
        return False
    node = total.base.node
    count = math.prod(node.inputs[0].shape[axis] for axis in node.params["axes"])
    if not isinstance(count, int) or count == 0:
        return False
    return bool(number.constant == rounded(count if name == "div" else 1 / count, number.dtype))


def constant_of(node: Node, dtype: Any) -> Any:
    numbers = [value.constant for value in node.inputs]
    if not numbers or any(number is None for number in numbers) or not _is_number_type(dtype):
        return None
    if node.kind in _KEEP_A_CONSTANT:
        # NumPy and XLA disagree on a float that is out of an integer's range.
        is_truncated = node.inputs[0].dtype in FLOATS and dtype.kind in "iu"
        return None if is_truncated and numbers[0] not in (0, 1) else rounded(numbers[0], dtype)
    if node.kind == "select_n":
        return numbers[1 + int(numbers[0])] if isinstance(numbers[0], np.bool_) else None
    if node.kind in _FOLDS and (node.inputs[0].dtype in FLOATS or node.kind in ("add", "lt")):
        with np.errstate(all="ignore"):
            return rounded(_FOLDS[node.kind](*numbers), dtype)
    return None


def source_of(node: Node, output: Value) -> Value | None:
    kind, inputs = node.kind, node.inputs
    if kind in LAYOUTS:
        is_permuted = kind == "reshape" and node.params["dimensions"] is not None
        return None if is_permuted else inputs[0]
    if kind == "gather" and inputs[1].constant == 0 and _only_drops_ones(node):
        return inputs[0]
    if kind == "convert_element_type" and {inputs[0].dtype, output.dtype} <= FLOATS:
        return inputs[0]
    # A checkpoint marks what it saves by rounding that to its own type.
    if kind == "reduce_precision" and output.dtype in FLOATS:
        limits, bits = jnp.finfo(output.dtype), node.params
        is_exact = (bits["exponent_bits"], bits["mantissa_bits"]) == (limits.nexp, limits.nmant)
        return inputs[0] if is_exact else None
    # The transpose of pvary is a sum across devices, but a mask has no gradient.
    if kind == "pvary" and output.dtype == np.bool_:
        return inputs[0]
    if kind == "select_n" and isinstance(inputs[0].constant, np.bool_):
        return inputs[1 + int(inputs[0].constant)]
    if kind == "dot_general" and not node.params["dimension_numbers"][0][0]:
        # Nothing is summed, so this is a product of elements.
        is_cast = any(x.constant is None and x.dtype != output.dtype for x in inputs)
        kind = kind if is_cast else "mul"
    if kind in _NEUTRAL and (output.dtype == np.bool_ if kind == "and" else output.dtype in FLOATS):
        neutral, places = _NEUTRAL[kind]
        for place in places:
            if inputs[place].constant == neutral:
                return inputs[1 - place]
    return None


def is_reference(aval: Aval) -> bool:
    return isinstance(aval, jax.ref.AbstractRef)


def _only_drops_ones(gather: Node) -> bool:
    """Whether a gather at index 0 gives its whole operand, as `take(0)` on an axis of 1 does."""
    operand, indices = gather.inputs
    return gather.params["slice_sizes"] == operand.shape and math.prod(indices.shape[:-1]) == 1
