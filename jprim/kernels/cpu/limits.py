"""The conditions that CPU kernels share. Each returns None if it holds, or else the reason."""

import numpy as np

from jprim import checks
from jprim.checks import Axes, Spec
from jprim.core import Hook
from jprim.kernels.cpu import library


def float32(**operands: Spec | None) -> str | None:
    """The kernels are loaded, and the operands that are present are float32."""
    for name, x in checks.present(**operands).items():
        if x.dtype != np.float32:
            return f"{name} is {x.dtype}, and the kernel takes float32"
    return library.unavailable()


def last_axes(x: Spec, axis: Axes) -> str | None:
    """Rows along `axis` are contiguous."""
    axes = checks.axes(x, axis)
    if axes != tuple(range(x.ndim - len(axes), x.ndim)):
        return f"axis is {axis}, and the kernel works along the last axes"
    return None


def at_least(elements: int, x: Spec) -> str | None:
    if x.size < elements:
        return f"below {elements} elements, XLA's fused code is as fast"
    return None


def of_forward(predicate: Hook) -> Hook:
    """An op's predicate, for its gradient, whose arguments start with the cotangent."""
    return lambda grad, *args, **kwargs: predicate(*args, **kwargs)
