"""The conditions that CPU kernels share. Each returns None if it holds, or else the reason."""

import functools
from typing import Any

from jprim.core import checks
from jprim.core.call import Hook
from jprim.core.checks import Axes, Spec
from jprim.define import Op
from jprim.kernels.cpu import crossovers, library
from jprim.lowering.target import Target


def float32(**operands: Spec | None) -> str | None:
    """The kernels are loaded, and the operands that are present are float32."""
    return of_types(("float32",), **operands)


def floats(**operands: Spec | None) -> str | None:
    """Likewise, for a kernel that widens the half types as it loads them."""
    return of_types(("float32", "bfloat16", "float16"), **operands)


def of_types(names: tuple[str, ...], /, **operands: Spec | None) -> str | None:
    for name, x in checks.present(**operands).items():
        if x.dtype.name not in names:
            return f"{name} is {x.dtype}, and the kernel takes {' or '.join(names)}"
    return library.unavailable()


def last_axes(x: Spec, axis: Axes) -> str | None:
    """Rows along `axis` are contiguous."""
    axes = checks.axes(x, axis)
    if axes != tuple(range(x.ndim - len(axes), x.ndim)):
        return f"axis is {axis}, and the kernel works along the last axes"
    return None


def indexable(size: int) -> str | None:
    if size >= 2**31:
        return f"an indexed axis has size {size}, and the kernel takes 32-bit indices"
    return None


def large_enough(kernel: str) -> Hook:
    """The `wins` of a kernel whose gain follows the size of its first operand."""

    def wins(x: Spec, *_: Any, target: Target, **__: Any) -> str | None:
        return crossovers.reached(target, kernel, elements=x.size)

    return wins


def of_forward(predicate: Hook) -> Hook:
    """An op's predicate, for its gradient, whose arguments start with the cotangent."""
    return functools.wraps(predicate)(lambda grad, *args, **kwargs: predicate(*args, **kwargs))


def replace_calls(*ops: Op[..., Any]) -> None:
    """Says that XLA calls a routine for each of these ops, so that no kernel is too small."""
    for op in ops:
        op._definition.replaces_a_call = True
