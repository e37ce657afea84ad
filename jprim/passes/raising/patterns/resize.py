"""`jax.image.resize`.

Its weights and indices depend on no operand, only on the sizes. So they are compared, equation by
equation, with those that it gives for the same sizes.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jprim.graph import Graph, Node, Value
from jprim.lowering import choice
from jprim.ops import _taps
from jprim.ops.resize import resize
from jprim.passes.raising.layout import Layout, require
from jprim.passes.raising.match import Match
from jprim.passes.raising.pattern import Hole, either, named, parameter, replaces


def _table_of(old: int, new: int, method: str, antialias: bool = True) -> Value:
    """The weights or the indices with which JAX resizes one axis."""
    require(isinstance(old, int) and isinstance(new, int) and old != new)
    vector = jax.ShapeDtypeStruct((old,), jnp.result_type(float))
    graph = Graph(jax.make_jaxpr(lambda x: jax.image.resize(x, (new,), method, antialias))(vector))
    (last,) = (node for node in graph.nodes if node.kind in ("dot_general", "gather"))
    return next(x.base for x in last.inputs if x.base is not graph.inputs[0])


def _is_computed_as(wanted: Value, found: Value) -> bool:
    if wanted.constant is not None or found.constant is not None:
        return bool(wanted.constant == found.constant)
    if wanted.node is None or found.node is None or wanted.kind != found.kind:
        return False
    inputs = map(_is_computed_as, wanted.node.inputs, found.node.inputs)
    return wanted.node.operation == found.node.operation and all(inputs)


def _linear(x: Array, rows: Array, columns: Array, is_row: Array, is_column: Array) -> Array:
    def along_first(image: Array, weights: Array, is_inside: Array) -> Array:
        weights = named("weights", jnp.where(is_inside, weights, 0.0))
        return jnp.tensordot(image, weights, (1, 0))

    once = along_first(x, rows, is_row)
    return either(along_first(once, columns, is_column), once)


@replaces(
    _linear,
    "abs",
    x="bhw",
    rows="hp",
    columns="wq",
    is_row=parameter("hp", bool),
    is_column=parameter("wq", bool),
)
def resize_linear(match: Match) -> tuple[Array, Layout]:
    layout, x = list(match.operands["x"].layout), match.array("x")
    shape, antialiased = list(x.shape), {True, False}
    for weights, axes in match.inner["weights"]:
        require(len(axes) == 2)
        (old, new), (old_size, new_size) = axes, weights.shape
        require(old and old in layout)
        fitting = {
            flag
            for flag in (True, False)
            if _is_computed_as(_table_of(old_size, new_size, "linear", flag), weights)
        }
        # Enlarging is the same either way.
        antialiased &= fitting if new_size < old_size else {True, False}
        require(fitting and antialiased)
        axis = layout.index(old)
        layout[axis], shape[axis] = new, new_size
    # Going down, the gradient of the op's many taps is slower than JAX's product.
    if all(new is old or new >= old for old, new in zip(x.shape, shape, strict=True)):
        _wins_on_a_cpu(match)
    return resize(x, shape, "linear", max(antialiased)), layout


def _nearest(x: Array, rows: Array, columns: Array) -> Array:
    def along_first(image: Array, indices: Array) -> Array:
        whole_rows = lax.GatherDimensionNumbers((1,), (0,), (0,))
        return lax.gather(image, indices[:, None], whole_rows, (1, image.shape[1]))

    once = along_first(x, rows)
    return either(along_first(once, columns), once)


@replaces(_nearest, "floor", x="ab", rows=Hole("p", int), columns=Hole("q", int))
def resize_nearest(match: Match) -> tuple[Array, Layout]:
    gathers = match.inner["gather"]
    last, first = gathers[0], gathers[-1]
    require(last is first or last.node.inputs[0] is first.value)
    require(len({_resized_axis(gather.node) for gather in gathers}) == len(gathers))
    _wins_on_a_cpu(match)
    return resize(match.as_input("x", first.node), last.value.shape, "nearest"), last.layout


def _wins_on_a_cpu(match: Match) -> None:
    """The op has no kernel, but reads a few taps where JAX multiplies by a matrix or scatters."""
    size = match.result.value.aval.size + match.operands["x"].value.aval.size
    if type(size) is int and size >= choice.FEWEST_ELEMENTS:
        match.wins_on = ("cpu",)


def _resized_axis(gather: Node) -> int:
    (image, indices), numbers = gather.inputs, gather.params["dimension_numbers"]
    require(len(numbers.start_index_map) == 1 and len(indices.shape) == 2)
    (axis,), shape = numbers.start_index_map, image.shape
    others = tuple(other for other in range(len(shape)) if other != axis)
    require(numbers == lax.GatherDimensionNumbers(others, (axis,), (axis,)))
    require(gather.params["slice_sizes"] == (*shape[:axis], 1, *shape[axis + 1 :]))
    old, new = shape[axis], indices.shape[0]
    require(_is_computed_as(_table_of(old, new, "nearest"), indices.base))
    require(_is_exact(old, new), "float32 may round some of its centres into the next element")
    return axis


def _is_exact(old: int, new: int) -> bool:
    """Whether JAX's formula gives the op's indices, in whichever order XLA multiplies it out."""
    centres, m, n = np.arange(new, dtype=np.float32) + 0.5, np.float32(old), np.float32(new)
    orders = centres * m / n, centres * m * (1 / n), centres * (m * (1 / n))
    return bool((np.floor(orders) == _taps.nearest(old, new).starts).all())
