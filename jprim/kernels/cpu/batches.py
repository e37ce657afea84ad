"""The `batch` rules of the kernels: which operands have the batch as their first axis."""

from typing import Any

from jprim import shapes
from jprim.core import checks
from jprim.core.call import Hook
from jprim.core.checks import Axes, Spec


def elementwise(x: Spec, *_: Any, **__: Any) -> set[str] | None:
    return {"x"} if x.ndim else None


def rows(x: Spec, *_: Any, axis: Axes, **__: Any) -> set[str] | None:
    """For an op that works along `axis`."""
    return None if 0 in checks.axes(x, axis) else elementwise(x)


def images(rank: int) -> Hook:
    """For an op on `rank` spatial axes and the channels."""
    return lambda x, *_, **__: {"x"} if x.ndim > rank + 1 else None


def masked_rows(x: Spec, axis: Axes, where: Spec | None) -> set[str] | None:
    return rows(x, axis=axis) and following(x, x=x, where=where)


def broadcast(x: Spec, y: Spec, *, axis: int | None) -> set[str] | None:
    *aligned, out = shapes.align(x.shape, y.shape, axis=axis)
    pairs = zip(("x", "y"), (x, y), aligned, strict=True)
    return {name for name, a, shape in pairs if a.ndim and a.shape[:1] == shape[:1] == out[:1]}


def following(leader: Spec, /, **operands: Spec | None) -> set[str]:
    """The operands that are not broadcast along the first axis of `leader`."""
    present = checks.present(**operands).items()
    return {name for name, x in present if (x.ndim, x.shape[:1]) == (leader.ndim, leader.shape[:1])}
