"""What the kernels that work along rows share. A row runs along some neighbouring axes."""

import math
from typing import Any, NamedTuple, Self

import numpy as np
from jax import Array

from jprim.core import checks
from jprim.core.checks import Axes, Spec
from jprim.kernels.cpu import crossovers, limits
from jprim.lowering.target import Target


class Rows(NamedTuple):
    """An array's axes before its rows, the length of a row, and the axes after."""

    before: tuple[int, ...]
    length: int
    after: tuple[int, ...]

    @classmethod
    def of(cls, x: Array | Spec, axis: Axes) -> Self:
        axes = checks.axes(x, axis)
        begin, end = (axes[0], axes[-1] + 1) if axes else (x.ndim, x.ndim)
        return cls(x.shape[:begin], math.prod(x.shape[begin:end]), x.shape[end:])

    @property
    def inner(self) -> np.int64:
        """How far apart the elements of a row lie."""
        return np.int64(math.prod(self.after))

    def counted(self, x: Array) -> Array:
        """`x` in the shape from which a kernel counts its rows. No element moves."""
        return x.reshape(*self.before, *self.after, self.length)


def fit(x: Spec, *_: Any, axis: Axes, **__: Any) -> str | None:
    axes = checks.axes(x, axis)
    if axes and axes[-1] - axes[0] >= len(axes):
        return f"axis is {axis}, and the kernel works along neighbouring axes"
    return (x.size == 0 and limits.last_axes(x, axis)) or limits.floats(x=x)


def win(kernel: str, x: Spec, axis: Axes, target: Target) -> str | None:
    inner = Rows.of(x, axis).inner
    reason = crossovers.reached(target, kernel, elements=x.size)
    return reason or (
        None if inner == 1 else crossovers.reached(target, "strided", neighbours=inner)
    )
