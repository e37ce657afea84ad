"""`check_op`: puts an op through the checks that the built-in ones pass."""

import contextlib
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from jprim.core import checks
from jprim.core.settings import implementation
from jprim.define import Op
from jprim.shapes import Shape
from jprim.testing import derivatives, kernels, transformations
from jprim.testing.subject import Subject, error_in

__all__ = ["check_op"]

# Each returns whether the op had anything for it to check, and raises if it finds a fault.
_CHECKS: dict[str, Callable[[Subject], bool]] = {
    "shape": transformations.check_shape,
    "values": transformations.check_values,
    "gradients": derivatives.check_gradients,
    "higher_order": derivatives.check_higher_order,
    "vmap": transformations.check_vmap,
    "export": transformations.check_export,
    "kernel": kernels.check_kernels,
    "form": kernels.check_forms,
}


def check_op(
    op: Op[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    reference: Callable[..., Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    skip: Iterable[str] = (),
    symbolic_shapes: Sequence[Shape] | None = None,
) -> list[str]:
    """Checks `op(*args, **kwargs)`, and raises one AssertionError that lists every failed check.

    The checks are "shape", "values", "gradients", "higher_order", "vmap", "export", "kernel" and
    "form". Give small arrays of random values, away from any kink, with a different size on each
    axis.

    Args:
        op: An op, made with `jprim.op`.
        args: Its positional arguments, as a tuple.
        kwargs: Its keyword arguments.
        reference: The same function written another way, with the op's signature. It is given
            NumPy arrays, whose floats are float64.
        rtol: The relative tolerance. By default it follows the narrowest float type in the call.
        atol: The absolute tolerance. By default it is the default `rtol` times the largest
            expected value. Where terms cancel, it grows with them, up to the size of the outputs
            or 1.
        skip: The names of checks to leave out.
        symbolic_shapes: The shape to export each array of `args` and `kwargs` with, in the order of
            `jax.tree.leaves`, from `jax.export.symbolic_shape`. By default every size is a symbol
            that can be one, and equal sizes are the same symbol.

    Returns:
        The names of the checks that ran. One that has nothing to check is not among them, such as
        "kernel" where no kernel fits the arguments.

    >>> import jprim, numpy as np
    >>> x = np.float32([0.5, 2.0, 9.0])
    >>> check_op(jprim.sqrt, (x,), reference=np.sqrt, skip=("vmap", "export"))
    ['shape', 'values', 'gradients', 'higher_order']
    """
    skipped = frozenset([skip] if isinstance(skip, str) else skip)
    with checks.naming("check_op"):
        if not isinstance(op, Op):
            raise TypeError(f"op is {op!r:.80}, but must be an op: decorate it with jprim.op.")
        if not isinstance(args, (tuple, list)):
            raise TypeError(f"args is a {type(args).__name__}, but must be a tuple: pass (x,).")
        for name in skipped:
            checks.one_of(_CHECKS, **{"a name in skip": name})
        checks.number(0, **{k: v for k, v in {"rtol": rtol, "atol": atol}.items() if v is not None})
        subject = Subject(op, args, kwargs or {}, reference, rtol, atol, skipped, symbolic_shapes)

    ran, failures = [], {}
    # With kernels and a faulty shape rule out of the way, a fault fails only its own checks.
    with implementation("decomposition"), contextlib.ExitStack() as stack:
        if rule_fault := error_in(subject.outputs, subject.arrays):
            stack.enter_context(subject.without_shape_rule())
            # If the body cannot be traced either, the arguments are wrong.
            if "shape" in skipped or error_in(subject.outputs, subject.arrays):
                raise rule_fault
        if reference:
            # Its own error would otherwise be reported as a fault of the op, by every check.
            subject.referred(*subject.arrays)
        for name, check in _CHECKS.items():
            if name in skipped:
                continue
            try:
                if name == "shape" and rule_fault:
                    raise rule_fault
                if check(subject):
                    ran.append(name)
            except Exception as error:
                failures[name] = error
    if failures:
        raise AssertionError(_report(op.name, failures)) from ExceptionGroup(
            "the failed checks", list(failures.values())
        )
    return ran


def _report(op_name: str, failures: Mapping[str, Exception]) -> str:
    lines = [f"{op_name} failed {len(failures)} of its checks:"]
    for name, error in failures.items():
        kind = "" if isinstance(error, AssertionError) else f"{type(error).__name__}: "
        lines.append(f"- {name}: {textwrap.indent(kind + str(error), '  ').strip()}")
    return "\n".join(lines)
