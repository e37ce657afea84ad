"""Dense layers and embedding look-ups."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jprim.graph import Node, Value
from jprim.ops import indexing, linear_algebra
from jprim.passes.raising.layout import Axis, Layout, merged, of_source, require
from jprim.passes.raising.match import Match, Placed
from jprim.passes.raising.pattern import Hole, either, parameter, replaces

# Enough for any activation.
_MOST_ELEMENTWISE_STEPS = 16
_FEWEST_WEIGHTS = 64


def precision_of(product: Node, *operands: Array | None) -> Any:
    """The precision with which an op on `operands` multiplies as `product` does."""
    # A product of half types must not become a wide one, which misses the matrix units.
    dtype = jnp.result_type(*(x for x in operands if x is not None))
    require(
        dtype.itemsize <= max(value.dtype.itemsize for value in product.inputs),
        "its result is wider than its operands",
    )
    return product.params["precision"]


def keep_if_thin(match: Match, weights: Any) -> None:
    """XLA fuses a product with very few weights into the loops around it, and no kernel can."""
    if type(weights) is int and weights < _FEWEST_WEIGHTS:
        match.wins_on = ()


def _linear(x: Array, kernel: Array, bias: Array) -> Array:
    y = lax.dot(x, kernel)
    return either(y + bias, y)


@replaces(_linear, "dot_general", x="bi", kernel="io", bias=parameter("o"))
def linear(match: Match) -> tuple[Array, Layout]:
    x, kernel = match.operands["x"], match.operands["kernel"]
    features, outputs = merged(match.part("x", "i")), merged(match.part("kernel", "o"))
    product = match.inner["dot_general"][0].node
    # An inner or an outer product is no layer. Nor is a kernel's gradient, which sums over rows.
    require(product.outputs[0].shape and product.params["dimension_numbers"][0][0])
    require(any(_ends_with(operand, features) for operand in (x, kernel)))
    # The product is symmetric: without a bias to tell, the kernel is what less work went into.
    is_weights = product.inputs[1].base is kernel.value.base and _is_from_storage(kernel.value)
    if not ((outputs and "bias" in match.operands) or is_weights):
        require(_effort(kernel) <= _effort(x))
        if _effort(kernel) == _effort(x) and _has_batch_last(product):
            require(product.inputs[0].base is kernel.value.base)

    rows = [axis for axis in x.layout if not axis or set(axis) - set(features)]
    rows = [tuple(factor for factor in axis if factor not in features) for axis in rows]
    # A kernel that is stored as [out, in] is read that way, and not copied.
    transposed = bool(features and outputs) and as_stored(kernel) == (*outputs, *features)
    operands = (
        match.whole("x", [*rows, features]),
        match.whole("kernel", [outputs, features] if transposed else [features, outputs]),
        match.whole("bias", [outputs]),
    )
    precision = precision_of(product, *operands)
    if isinstance(precision, tuple) and product.inputs[0].base is not x.value.base:
        precision = precision[::-1]
    keep_if_thin(match, operands[1].size)
    y = linear_algebra.linear(*operands, precision=precision, transposed=transposed)
    return y, [*rows, outputs]


def as_stored(operand: Placed) -> Axis:
    """The factors of an operand before its transposes, which XLA cancels against the op's."""
    value, layout = operand
    while value.source and value.kind in ("convert_element_type", "squeeze", "transpose"):
        value, layout = value.source, of_source(value, layout)
    return merged(layout)


def _ends_with(operand: Placed, factors: Axis) -> bool:
    return set(operand.factors[len(operand.factors) - len(factors) :]) == set(factors)


def _is_from_storage(value: Value) -> bool:
    """Whether a matrix is only cut from inputs, joined from them, or scaled from their integers."""
    node = value.base.node
    if node is None or len(value.base.shape) != 2:
        return False
    if node.kind == "mul":
        return any(x.base.kind == "convert_element_type" for x in node.inputs)
    is_joined = node.kind in ("concatenate", "slice", "split", "convert_element_type")
    return is_joined and len(value.views()) == 1 and all(x.base.node is None for x in node.inputs)


def _effort(operand: Placed) -> tuple[int, bool]:
    node = operand.value.base.node
    return node.depth if node else 0, len(operand.layout) != 2


def _has_batch_last(product: Node) -> bool:
    """Whether a product is `vmap` of `kernel @ x`, which gives [outputs, batch].

    That is told by what follows the elementwise steps: a transpose, or a sum over the outputs.
    """
    (result,) = product.outputs
    if len(result.shape) != 2 or product.params["dimension_numbers"][0] != ((1,), (1,)):
        return False
    for _ in range(_MOST_ELEMENTWISE_STEPS):
        for user in result.live_users:
            if user.kind == "transpose":
                return True
            if user.kind == "dot_general":
                return bool(user.params["dimension_numbers"][0][user.inputs.index(result)] == (0,))
        later = (x for user in result.live_users for x in user.outputs)
        if not (alike := [x for x in later if (x.shape, x.dtype) == (result.shape, result.dtype)]):
            break
        result = alike[-1]
    return False


def _batched(a: Array, b: Array) -> Array:
    return lax.dot_general(a, b, (([2], [1]), ([0], [0])))


@replaces(_batched, "dot_general", a="emk", b="ekn")
def matmul(match: Match) -> tuple[Array, Layout]:
    """A dense layer for each expert, or for each member of an ensemble."""
    batch, rows, depth = (match.part("a", letter) for letter in "emk")
    inner, columns = merged(depth), merged(match.part("b", "n"))
    # Other products would need copies that XLA's own does without, as attention's two would.
    wanted = [*batch, merged(rows), inner], [*batch, inner, columns]
    require(batch and rows and inner and columns and match.operands["b"].value.base.node is None)
    require([match.operands[name].factors for name in "ab"] == list(map(merged, wanted)))
    a, b = (match.array(name, layout) for name, layout in zip("ab", wanted, strict=True))
    product = match.inner["dot_general"][0].node
    precision = precision_of(product, a, b)
    require(not isinstance(precision, tuple) or precision[0] == precision[1])
    return linear_algebra.matmul(a, b, precision=precision), [*batch, merged(rows), columns]


def _embedding(table: Array, ids: Array) -> Array:
    whole_rows = lax.GatherDimensionNumbers((1,), (0,), (0,))
    return lax.gather(table, ids[:, None], whole_rows, (1, table.shape[1]))


@replaces(_embedding, "gather", table="vf", ids=Hole("b", int))
def embedding(match: Match) -> tuple[Array, Layout]:
    """A gather of whole rows. Where the program wraps negative ids, it has done so by now."""
    (rows,) = match.inner["gather"]
    params = rows.node.params
    table, starts = match.as_input("table", rows.node), match.as_input("ids", rows.node, 1)
    numbers, mode = params["dimension_numbers"], params["mode"]
    require(table.ndim == 2 and params["slice_sizes"] == (1, table.shape[1]))
    require(not numbers.operand_batching_dims and 1 not in numbers.collapsed_slice_dims)
    # A start along the features, as a mapped `dynamic_slice` has, is clipped to 0.
    is_clipped = mode == lax.GatherScatterMode.CLIP
    require(numbers.start_index_map == (0,) or (numbers.start_index_map == (0, 1) and is_clipped))
    features = rows.layout[numbers.offset_dims[-1]]
    layout = [axis for place, axis in enumerate(rows.layout) if place not in numbers.offset_dims]

    ids = lax.squeeze(lax.slice_in_dim(starts, 0, 1, axis=starts.ndim - 1), [starts.ndim - 1])
    if mode == lax.GatherScatterMode.FILL_OR_DROP:
        require(params["fill_value"] is None or params["fill_value"] != params["fill_value"])
        return indexing.embedding(ids, table), [*layout, features]
    require(is_clipped or mode == lax.GatherScatterMode.PROMISE_IN_BOUNDS)
    clipped = jnp.clip(ids, 0, min(table.shape[0] - 1, jnp.iinfo(ids.dtype).max))
    y = indexing.embedding(clipped, table)
    if not is_clipped:
        y = _with_gradient_where((ids == clipped)[..., None], y)
    return y, [*layout, features]


@jax.custom_jvp
def _with_gradient_where(is_in_range: Array, rows: Array) -> Array:
    """Keeps every tangent but only some gradients, as indexing does for the ids that it clamps."""
    return rows


@_with_gradient_where.defjvp
def _with_gradient_where_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    # Of JAX's linear functions with a transpose of one's own, only this one has a rule for vmap.
    tangent = lax.custom_linear_solve(
        lambda rows: rows,
        tangents[1],
        solve=lambda _, tangent: tangent,
        transpose_solve=lambda _, cotangent: jnp.where(primals[0], cotangent, 0),
    )
    return _with_gradient_where(*primals), tangent
