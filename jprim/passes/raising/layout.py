"""Following axes through a graph, so that a match does not depend on how arrays are laid out.

An axis is a row-major run of factors, and an axis of size 1 has none. Transposing, reshaping and
broadcasting only move factors about. Two arrays are indexed alike where they have the same factor.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
from jax import Array

from jprim.graph import Node, Value


class Mismatch(Exception):
    """The equations look like a pattern, but do not compute what its op does.

    One with a message is near enough to tell the user of.
    """


class Factor:
    """An index. It may later turn out to be another one, or a run of others."""

    __slots__ = ("parts", "size")

    def __init__(self, size: Any) -> None:
        self.size = size
        self.parts: Axis | None = None


Axis: TypeAlias = tuple[Factor, ...]
Layout: TypeAlias = list[Axis]

# Equations whose operands an op takes as they are, and whose axes its pattern checks by itself.
OPAQUE = frozenset({"conv_general_dilated", "gather", "reduce_window_max", "reduce_window_sum"})


def require(condition: Any, reason: str = "") -> None:
    if not condition:
        raise Mismatch(reason)


def new_layout(shape: Sequence[Any]) -> Layout:
    require(0 not in shape)
    return [() if size == 1 else (Factor(size),) for size in shape]


def merged(axes: Iterable[Axis]) -> Axis:
    """The factors of `axes` in order, as far as they are known now."""
    factors, pending = [], [factor for axis in axes for factor in axis][::-1]
    while pending:
        factor = pending.pop()
        if factor.parts:
            pending += factor.parts[::-1]
        else:
            factors.append(factor)
    return tuple(factors)


def settled(layout: Layout) -> Layout:
    return [merged([axis]) for axis in layout]


def size_of(axis: Axis) -> Any:
    return math.prod(factor.size for factor in axis)


def unify(first: Axis, second: Axis) -> None:
    """Records that two runs are the same index, and splits their factors until they line up."""
    first, second = merged([first]), merged([second])
    while first and second:
        a, b = first[0], second[0]
        if a is b:
            first, second = first[1:], second[1:]
            continue
        if a.size != b.size and a.size % b.size != 0:
            a, b = b, a
            require(a.size % b.size == 0)
        a.parts = (b,) if a.size == b.size else (b, Factor(a.size // b.size))
        first, second = merged([first]), merged([second])
    require(not first and not second)


def of_source(view: Value, layout: Layout) -> Layout:
    """The layout of a view's source."""
    assert view.node and view.source
    kind, shape = view.node.kind, view.source.shape
    if kind == "transpose":
        order = view.node.params["permutation"]
        return [layout[order.index(axis)] for axis in range(len(shape))]
    if kind == "dot_general":
        return of_inputs(view.node, layout)[0][view.node.inputs.index(view.source)]
    if kind == "broadcast_in_dim":
        layout = [layout[axis] for axis in view.node.params["broadcast_dimensions"]]
    elif kind in ("gather", "reshape", "squeeze"):
        reshaped = new_layout(shape)
        unify(merged(reshaped), merged(layout))
        return reshaped
    return _before_broadcast(shape, layout)


def of_inputs(node: Node, layout: Layout) -> tuple[list[Layout], Axis | None]:
    """The layouts of a node's inputs, and the factors that it reduces or counts along."""
    if node.kind in OPAQUE:
        return [new_layout(value.shape) for value in node.inputs], None
    if node.kind in ("reduce_max", "reduce_sum"):
        operand = _around(node.inputs[0], dict.fromkeys(node.params["axes"]), layout)
        return [operand], merged(operand[axis] for axis in node.params["axes"])
    if node.kind == "dot_general":
        return _of_product(node, layout)
    if node.kind == "pick":
        return _of_pick(node, layout)
    if node.kind == "iota":
        return [], layout[node.params["dimension"]]
    if node.kind == "random_bits":
        return [layout[: len(node.inputs[0].shape)]], None
    return [_before_broadcast(value.shape, layout) for value in node.inputs], None


def _of_product(node: Node, layout: Layout) -> tuple[list[Layout], Axis]:
    contracted, batch = node.params["dimension_numbers"]
    summed = new_layout([node.inputs[0].shape[axis] for axis in contracted[0]])
    shared, free = layout[: len(batch[0])], layout[len(batch[0]) :]
    operands = []
    for value, *axes in zip(node.inputs, contracted, batch, strict=True):
        known = dict(zip((*axes[0], *axes[1]), (*summed, *shared), strict=True))
        operands.append(_around(value, known, free))
        free = free[len(value.shape) - len(known) :]
    return operands, merged(summed)


def _of_pick(node: Node, layout: Layout) -> tuple[list[Layout], Axis]:
    numbers, operand = node.params["dimension_numbers"], new_layout(node.inputs[0].shape)
    indices = [axis for place, axis in enumerate(layout) if place not in numbers.offset_dims]
    pairs = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    for own, other in pairs:
        operand[own] = indices[other]
    return [operand, [*indices, ()]], operand[numbers.start_index_map[0]]


def _around(value: Value, placed: dict[int, Any], others: Layout) -> Layout:
    """A layout with the `placed` axes (new ones for None), and `others` in order between them."""
    rest = iter(others)
    return [
        (placed[axis] or new_layout([size])[0]) if axis in placed else next(rest)
        for axis, size in enumerate(value.shape)
    ]


def _before_broadcast(shape: Sequence[Any], layout: Layout) -> Layout:
    # A scalar has no axes to pair.
    return [() if size == 1 else axis for size, axis in zip(shape, layout, strict=False)]


def arranged(array: Array, old: Layout, new: Layout) -> Array:
    """`array` in another layout. It is repeated along the factors that it lacks."""
    have, want = merged(old), merged(new)
    require(set(have) <= set(want))
    if have != want:
        order = sorted(range(len(have)), key=lambda axis: want.index(have[axis]))
        array = array.reshape([factor.size for factor in have]).transpose(order)
        array = array.reshape([factor.size if factor in have else 1 for factor in want])
        array = jnp.broadcast_to(array, [factor.size for factor in want])
    return array.reshape([size_of(axis) for axis in new])
