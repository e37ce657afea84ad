"""A box is a start and a stop along each axis of an array."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from jax import Array, lax

Box: TypeAlias = tuple[tuple[int, int], ...]


def whole(shape: Sequence[int]) -> Box:
    return tuple((0, size) for size in shape)


def shape(box: Box) -> tuple[int, ...]:
    return tuple(max(stop - start, 0) for start, stop in box)


def corner(box: Box) -> tuple[int, ...]:
    return tuple(start for start, _ in box)


def overlap(first: Box, second: Box) -> Box:
    return tuple((max(a[0], b[0]), min(a[1], b[1])) for a, b in zip(first, second, strict=True))


def moved(box: Box, shift: Sequence[int]) -> Box:
    return tuple((start + by, stop + by) for (start, stop), by in zip(box, shift, strict=True))


def unbroadcast(box: Box, sizes: Sequence[int]) -> Box:
    """What an array of these sizes, or a scalar, has of a box that it is broadcast to."""
    return tuple((0, 1) if size == 1 else span for span, size in zip(box, sizes, strict=False))


def added(first: Sequence[int], second: Sequence[int]) -> tuple[int, ...]:
    return tuple(a + b for a, b in zip(first, second, strict=True))


def negated(shift: Sequence[int]) -> tuple[int, ...]:
    return tuple(-by for by in shift)


def along(shift: Sequence[int], axis: int, by: int) -> tuple[int, ...]:
    return (*shift[:axis], by, *shift[axis + 1 :])


def cut(x: Any, box: Box) -> Any:
    is_whole = shape(box) == np.shape(x)
    return x if is_whole else lax.slice(x, corner(box), [stop for _, stop in box])


def written(x: Array, update: Array, box: Box) -> Array:
    start = [np.int32(index) for index in corner(box)]
    return lax.dynamic_update_slice(x, update, start, allow_negative_indices=False)
