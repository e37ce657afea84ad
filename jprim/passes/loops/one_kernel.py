"""Has XLA compile some equations as one function for the CPU. It leans on XLA's inner workings.

Otherwise XLA calls each of its fusions in turn, at 50 to 100 ns each. JAX 0.10.2 fails to compile
such a function if it holds what needs XLA's run time, so `refusal` must know all of that.
"""

import functools
import math
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from jprim.core import jaxprs
from jprim.core.call import pick
from jprim.core.jaxprs import Equation, Parts
from jprim.graph import Graph, Node, Value
from jprim.graph.sharing import by_equation

NAME = "jprim_one_kernel"
# Beside more elements a call costs nothing. And from 4096, XLA hands a reduction to a library.
LARGEST = 2**11
# XLA writes its own code for the product of a matrix with a vector.
_LARGEST_MATRIX = 2**14

# These work on a window of their first operand, in place.
WINDOWS = frozenset({"dynamic_slice", "dynamic_update_slice", "gather", "slice"})
# Each of these is one plain instruction. Any other primitive is lowered, to see what it becomes.
_PLAIN = WINDOWS | {
    *("abs", "add", "add_any", "div", "integer_pow", "max", "min", "mul", "neg", "square", "sub"),
    *("and", "eq", "ge", "gt", "le", "lt", "ne", "not", "or", "select_n", "xor"),
    *("shift_left", "shift_right_arithmetic", "shift_right_logical", "bitcast_convert_type"),
    *("broadcast_in_dim", "concatenate", "convert_element_type", "copy", "iota", "pad", "reshape"),
    *("rev", "split", "squeeze", "stack", "stop_gradient", "transpose", "unstack"),
    *("argmax", "argmin", "reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_sum"),
    *("random_unwrap", "random_wrap", "xla_metadata_value"),
}
_NEEDS_RUN_TIME = re.compile(
    r"hlo\.(custom_call|sort|top_k|\w*scatter|fft|convolution|\w*dot\w*|cholesky|triangular_solve"
    r"|rng\w*|all_\w+|collective_\w+|\w+_id|\w+feed|send|recv)\b"
)
_SIZES = re.compile(r"tensor<((?:\d+x)+)")
# With these flags XLA may hand any instruction to a library.
_LIBRARY_FLAGS = re.compile("xla_cpu_.*(ynn|xnn|onednn|acl)")


def call(graph: Graph, *operands: Any) -> list[Any]:
    """`graph(*operands)` as one function. `refusal` must have passed each of its equations."""
    # XLA aborts if it finds that the function has no use for an operand. So none may be seen to be
    # a constant, and each is returned too: all but a large one that is updated in place.
    updated = {_before_updates(y) for y in graph.outputs if y.aval.size > LARGEST}
    returned = [x not in updated for x in graph.inputs]

    def kernel(*operands: Any) -> tuple[list[Any], list[Any]]:
        return graph(*operands), list(map(lax.optimization_barrier, pick(operands, returned)))

    hidden = list(map(lax.optimization_barrier, operands))
    return _marked_call(kernel, NAME, hidden, xla_cpu_small_call="true")


def call_apart(graph: Graph, *operands: Any) -> list[Any]:
    """`graph(*operands)`, which XLA computes once. It would otherwise fuse it into each user."""
    return _marked_call(lambda *operands: (graph(*operands), []), "jprim_apart", operands)


def _marked_call(
    fn: Callable[..., Any], name: str, operands: Sequence[Any], **marks: str
) -> list[Any]:
    def marked(y: Any) -> Any:
        # The marks go on what computes an array. jit passes some by, and those are not its own.
        is_own = isinstance(y, jax.core.Tracer) and not any(y is x for x in operands)
        return set_xla_metadata(y, inlineable="false", **marks) if is_own else y

    fn.__name__ = name
    return list(map(marked, jax.jit(fn)(*operands)[0]))


def _before_updates(y: Value) -> Value | None:
    """The input that `y` is, but for some windows, whichever branches and steps are taken."""
    while node := y.node:
        if node.kind == "dynamic_update_slice":
            y = node.inputs[0]
            continue
        place = node.outputs.index(y)
        # A loop may take no step.
        origins: set[Value | None] = set(_carried(node)[place : place + 1])
        if node.kind == "scan" and not origins:
            return None
        inner = jaxprs.inner_jaxprs(node.equation)
        for body in map(Graph, [node.params["body_jaxpr"]] if node.kind == "while" else inner):
            # A body takes the last of its equation's operands.
            operands = dict(zip(reversed(body.inputs), reversed(node.inputs), strict=False))
            own = _before_updates(body.outputs[place])
            origins.add(operands.get(own) if own else None)
        if len(origins) != 1 or (origin := origins.pop()) is None:
            return None
        y = origin
    return y


def _carried(node: Node) -> list[Value]:
    if node.kind == "scan":
        return Parts.of(node.equation, node.inputs).carried
    return node.inputs[-len(node.outputs) :] if node.kind == "while" else []


def is_available() -> bool:
    return not _LIBRARY_FLAGS.search(os.environ.get("XLA_FLAGS", ""))


def refusal(equation: Equation) -> str | None:
    """Why an equation without a body is not to be part of one function."""
    name, atoms = equation.primitive.name, [*equation.invars, *equation.outvars]
    if not all(_is_ordinary(x.aval) for x in atoms):
        return f"{name} has a type that is not compiled that way"
    if name == "dot_general":
        return None if is_by_vector(equation) else "a matrix product goes to a library"
    if name in WINDOWS:
        atoms = equation.invars[1:] if name == "dynamic_update_slice" else atoms[1:]
    if (size := max((x.aval.size for x in atoms), default=0)) > LARGEST:
        return f"{name} has {size} elements, enough for a kernel of its own"
    return None if name in _PLAIN else _refusal_when_lowered(equation)


def is_by_vector(product: Equation) -> bool:
    """Whether a `dot_general` multiplies a vector by another, or by a small matrix."""
    (summed, _), (batch, _) = product.params["dimension_numbers"]
    small, large = sorted((x.aval for x in product.invars), key=lambda aval: aval.ndim)
    types = {small.dtype, large.dtype, product.outvars[0].aval.dtype}
    is_float = types in ({jnp.dtype("float32")}, {jnp.dtype("float64")})
    is_plain = not isinstance(product.params["precision"], lax.DotAlgorithmPreset)
    is_small = max(large.shape, default=1) <= LARGEST and large.size <= _LARGEST_MATRIX
    is_vector = small.ndim == len(summed) == 1 and large.ndim <= 2 and not batch
    return is_float and is_plain and is_small and is_vector


def _is_ordinary(aval: Any) -> bool:
    if not isinstance(aval, jax.core.ShapedArray) or any(type(n) is not int for n in aval.shape):
        return False
    return not re.match(r"float[468]_|u?int[124]$", str(aval.dtype))


@by_equation
def _refusal_when_lowered(equation: Equation) -> str | None:
    fn = functools.partial(jaxprs.rebind, equation, params=equation.params)
    avals = [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in equation.invars]
    refused = f"{equation.primitive.name} is a call of its own"
    try:
        text = jax.jit(fn).trace(avals).lower(lowering_platforms=("cpu",)).as_text()
    except Exception:
        # It may be dead, or on another platform's branch. If not, JAX will raise this again.
        return refused
    sizes = (math.prod(map(int, x.split("x")[:-1])) for x in _SIZES.findall(text))
    return refused if _NEEDS_RUN_TIME.search(text) or max(sizes, default=0) >= 2 * LARGEST else None
