"""Shape arithmetic on plain tuples.

A size is an int, a `jax.export` symbol, or unknown: -1 or None going in, None coming out. Only
what is provably wrong is rejected, with a ValueError.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import jax
from jax.extend.core import InconclusiveDimensionOperation

__all__ = [
    "align",
    "broadcast",
    "broadcast_matrices",
    "diagonal_stride",
    "equal",
    "extend_rank",
    "flatten_2d",
    "linear",
    "permute",
    "reduce_axes",
    "repeats",
    "split_at",
    "trim_trailing_ones",
]

Size: TypeAlias = Any
Shape: TypeAlias = tuple[Size, ...]

# Paddle's fully connected layer can store its weight with this many spare rows and columns.
_WEIGHT_PADDING = 4


def broadcast(*shapes: Sequence[Size]) -> Shape:
    """The shape that NumPy's broadcasting gives.

    Unknown with 1 is unknown, and with any other size is that size.

    >>> broadcast((8, 1, None), (3, 1))
    (8, 3, None)
    """
    given = [_shape(shape) for shape in shapes]
    rank = max(map(len, given), default=0)
    columns = list(zip(*(extend_rank(shape, rank) for shape in given), strict=True))
    for axis, sizes in enumerate(columns):
        for a, b in itertools.combinations(sizes, 2):
            if _differ(a, b) and _differ(a, 1) and _differ(b, 1):
                raise ValueError(
                    f"shapes {' and '.join(map(str, given))} do not broadcast: along axis "
                    f"{axis - rank}, sizes {a} and {b} must be equal, or one of them 1."
                )
    return tuple(functools.reduce(_broadcast_size, sizes) for sizes in columns)


def align(
    x: Sequence[Size], y: Sequence[Size], *, axis: int | None = None
) -> tuple[Shape, Shape, Shape]:
    """Pads `x` and `y` with ones to one rank, and returns them with their broadcast shape.

    With `axis` None or -1 the last axes line up. Otherwise the shape of lower rank starts at
    `axis` of the other, and its trailing ones may overhang.

    >>> align((2, 3, 4), (3,), axis=1)
    ((2, 3, 4), (1, 3, 1), (2, 3, 4))
    """
    x, y = _shape(x), _shape(y)
    rank = max(len(x), len(y))
    start = -1 if axis is None else _integer("axis", axis)
    if not -1 <= start <= rank:
        raise ValueError(
            f"axis is {axis}, but must be None, -1 or from 0 to {rank} for shapes {x} and {y}."
        )
    if start == -1 or x == y:
        return extend_rank(x, rank), extend_rank(y, rank), broadcast(x, y)

    moves_x = (len(x), len(trim_trailing_ones(x))) < (len(y), len(trim_trailing_ones(y)))
    moved, fixed = (x, y) if moves_x else (y, x)
    placed = (1,) * start + moved + (1,) * rank
    if any(_differ(size, 1) for size in placed[rank:]):
        raise ValueError(f"shape {moved} does not fit in {fixed} from axis {axis}: lower the axis.")
    x, y = (placed[:rank], y) if moves_x else (x, placed[:rank])
    try:
        return x, y, broadcast(x, y)
    except ValueError as error:
        raise ValueError(f"with {moved} placed at axis {axis}, {error}") from None


def extend_rank(shape: Sequence[Size], rank: int) -> Shape:
    """Puts ones in front of `shape` until it has `rank` axes.

    >>> extend_rank((3, 4), 4)
    (1, 1, 3, 4)
    """
    shape = _shape(shape)
    if _integer("rank", rank) < len(shape):
        raise ValueError(f"rank is {rank}, but must be at least {len(shape)} for shape {shape}.")
    return (1,) * (rank - len(shape)) + shape


def trim_trailing_ones(shape: Sequence[Size]) -> Shape:
    """Drops the ones at the end of `shape`.

    >>> trim_trailing_ones((1, 3, 1, 1))
    (1, 3)
    """
    shape = _shape(shape)
    while shape and shape[-1] == 1:
        shape = shape[:-1]
    return shape


def equal(x: Sequence[Size], y: Sequence[Size]) -> bool:
    """Whether two shapes have the same rank and sizes. Unknown equals only unknown.

    >>> equal((2, -1), [2, None]), equal((2, 3), (2, None))
    (True, False)
    """
    return _shape(x) == _shape(y)


def repeats(shape: Sequence[Size], target: Sequence[Size]) -> Shape:
    """How often `shape` is repeated along each axis to broadcast it to `target`.

    >>> repeats((3, 1), (2, 3, 4))
    (2, 1, 4)
    """

    def count(size: Size, wanted: Size) -> Size:
        if size == 1:
            return wanted
        is_settled = _differ(size, 1) or wanted == 1 or (size is not None and size == wanted)
        return 1 if is_settled else None

    return tuple(itertools.starmap(count, _broadcast_pairs(shape, target)))


def reduce_axes(shape: Sequence[Size], target: Sequence[Size]) -> tuple[int, ...]:
    """The axes of `shape` to sum over, to undo a broadcast from `target`.

    >>> reduce_axes((2, 3, 4), (3, 1))
    (0, 2)
    """
    pairs = _broadcast_pairs(target, shape)
    added = len(shape) - len(target)
    return tuple(
        axis for axis, (kept, size) in enumerate(pairs) if axis < added or (kept == 1 and size != 1)
    )


def split_at(shape: Sequence[Size], axis: int, count: int = 1) -> tuple[Size, Size, Size]:
    """The numbers of elements before, in and after the `count` axes that start at `axis`.

    >>> split_at((2, 3, 4, 5), 1, count=2)
    (2, 12, 5)
    """
    shape = _shape(shape)
    start = _boundary(axis, shape)
    stop = start + _integer("count", count)
    if not start <= stop <= len(shape):
        raise ValueError(f"shape {shape} does not have {count} axes from axis {axis} on.")
    return _product(shape[:start]), _product(shape[start:stop]), _product(shape[stop:])


def broadcast_matrices(x: Sequence[Size], y: Sequence[Size]) -> tuple[Shape, Shape]:
    """Broadcasts the batch axes of two stacks of matrices, and leaves the last two axes alone.

    >>> broadcast_matrices((5, 1, 2, 2), (3, 2, 7))
    ((5, 3, 2, 2), (5, 3, 2, 7))
    """
    x, y = _shape(x), _shape(y)
    if min(len(x), len(y)) < 2:
        raise ValueError(f"shapes {x} and {y} must both have at least 2 axes to be matrices.")
    batch = broadcast(x[:-2], y[:-2])
    return batch + x[-2:], batch + y[-2:]


def diagonal_stride(shape: Sequence[Size]) -> Size:
    """The distance between neighbours on the main diagonal: the sum of the row-major strides.

    >>> diagonal_stride((3, 3, 3))
    13
    """
    shape = _shape(shape)
    strides = [_product(shape[axis + 1 :]) for axis in range(len(shape))]
    return None if any(stride is None for stride in strides) else sum(strides)


def permute(shape: Sequence[Size], axes: Sequence[int]) -> Shape:
    """The shape after a transposition by `axes`.

    >>> permute((2, 3, 4), (2, 0, 1))
    (4, 2, 3)
    """
    shape = _shape(shape)
    order = [_boundary(axis, shape) for axis in axes]
    if sorted(order) != list(range(len(shape))):
        raise ValueError(f"axes is {tuple(axes)}, but must name each axis of shape {shape} once.")
    return tuple(shape[axis] for axis in order)


def flatten_2d(shape: Sequence[Size], axis: int) -> tuple[Size, Size]:
    """The matrix whose rows are the axes before `axis`, and whose columns are the rest.

    >>> flatten_2d((2, 3, 4), 1)
    (2, 12)
    """
    rows, _, columns = split_at(shape, axis, count=0)
    return rows, columns


def linear(
    x: Sequence[Size], weight: Sequence[Size], *, axis: int = -1, padded: bool = False
) -> Shape:
    """The output of a fully connected layer over the axes of `x` from `axis` on.

    `weight` is [in, out]. With `padded` it has four spare rows and four spare columns.

    >>> linear((2, 3, 4), (12, 5), axis=1)
    (2, 5)
    """
    x, weight = _shape(x), _shape(weight)
    if len(weight) != 2:
        raise ValueError(f"weight has shape {weight}, but must be a matrix: [in, out].")
    spare = _WEIGHT_PADDING if padded else 0
    if any(size is not None and _provably(operator.lt, size, spare) for size in weight):
        raise ValueError(f"weight has shape {weight}, too small to be padded by {spare}.")
    fan_in, fan_out = (None if size is None else size - spare for size in weight)
    start = _boundary(axis, x)
    if start == len(x):
        raise ValueError(f"axis is {axis}, which leaves x of shape {x} no axis to contract.")
    features = _product(x[start:])
    if _differ(features, fan_in):
        raise ValueError(
            f"weight of shape {weight} takes {fan_in} features, "
            f"but x of shape {x} has {features} from axis {axis} on."
        )
    return (*x[:start], fan_out)


def _shape(shape: Sequence[Size]) -> Shape:
    def parse(size: Size) -> Size:
        if size is None or jax.export.is_symbolic_dim(size):
            return size
        size = _integer(f"a size in shape {tuple(shape)}", size)
        if size < -1:
            raise ValueError(f"shape {tuple(shape)} has size {size}: write -1 or None for unknown.")
        return None if size == -1 else size

    if not isinstance(shape, Iterable):
        raise ValueError(f"shape is {shape!r}, but must be a sequence of sizes.")
    return tuple(map(parse, shape))


def _integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise ValueError(f"{name} is {value!r}, but must be an integer.")
    return operator.index(value)


def _boundary(axis: int, shape: Shape) -> int:
    """`axis` as a position between axes, from 0 to the rank."""
    position = _integer("axis", axis)
    if abs(position) > len(shape):
        raise ValueError(f"axis is {axis}, which is out of range for shape {shape}.")
    return position + len(shape) if position < 0 else position


def _provably(compare: Callable[[Size, Size], Any], a: Size, b: Size) -> bool:
    try:
        return bool(compare(a, b))
    except InconclusiveDimensionOperation:
        return False


def _differ(a: Size, b: Size) -> bool:
    """Whether two sizes differ whatever the unknowns and symbols turn out to be."""
    if a is None or b is None:
        return False
    return _provably(operator.lt, a, b) or _provably(operator.gt, a, b)


def _broadcast_size(a: Size, b: Size) -> Size:
    if a == 1 or (a is None and b != 1):
        return b
    if b == 1 or b is None or a == b:
        return a
    # One is a symbol, which may be 1 or equal to the other.
    for size in sorted((a, b), key=jax.export.is_symbolic_dim):
        if _differ(size, 1):
            return size
    both_positive = _provably(operator.ge, a, 1) and _provably(operator.ge, b, 1)
    return jax.core.max_dim(a, b) if both_positive else None


def _broadcast_pairs(shape: Sequence[Size], target: Sequence[Size]) -> list[tuple[Size, Size]]:
    """The sizes of `shape` beside those of `target`, to which it must broadcast."""
    shape, target = _shape(shape), _shape(target)
    if len(shape) <= len(target):
        pairs = list(zip(extend_rank(shape, len(target)), target, strict=True))
        if not any(_differ(size, wanted) and _differ(size, 1) for size, wanted in pairs):
            return pairs
    raise ValueError(f"shape {shape} does not broadcast to {target}.")


def _product(sizes: Shape) -> Size:
    if any(size == 0 for size in sizes):
        return 0
    return None if any(size is None for size in sizes) else math.prod(sizes)
