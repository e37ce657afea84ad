"""Kernels for `add` and its gradient.

They take an operand that lies along one run of the result's axes: all of them (the same shape),
the last ones (row-wise, as a bias does) or some in the middle (mid-wise, as channels do).
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jprim import shapes
from jprim.core import dtypes
from jprim.core.checks import Spec
from jprim.kernels.cpu import batches, crossovers, library, limits
from jprim.lowering.target import Target
from jprim.ops._common import Gradients, Names
from jprim.ops.arithmetic import add


def _split(aligned: shapes.Shape, out: shapes.Shape) -> tuple[int, int, int] | None:
    """`out` as (before, n, after), with the operand along n; None if its axes are not one run."""
    own = [axis for axis, size in enumerate(aligned) if size != 1]
    start, stop = (own[0], own[-1] + 1) if own else (0, 0)
    return (
        shapes.split_at(out, start, stop - start)
        if aligned[start:stop] == out[start:stop]
        else None
    )


def _splits(
    x: Array | Spec, y: Array | Spec, axis: int | None
) -> dict[str, tuple[int, int, int] | None]:
    """The split for each operand that is broadcast."""
    x_shape, y_shape, out = shapes.align(x.shape, y.shape, axis=axis)
    return {
        name: _split(shape, out) for name, shape in (("x", x_shape), ("y", y_shape)) if shape != out
    }


def _add_fits(x: Spec, y: Spec, *, axis: int | None) -> str | None:
    splits = _splits(x, y, axis)
    if len(splits) > 1 or None in splits.values():
        return "the kernel broadcasts one operand, which must lie along one run of axes"
    strong = {name: operand for name, operand in (("x", x), ("y", y)) if not operand.weak_type}
    return limits.floats(**strong, result=Spec((), dtypes.promoted_dtype(x, y)))


def _add_wins(x: Spec, y: Spec, *, axis: int | None) -> str | None:
    return "XLA fuses an add into its neighbours, which a kernel would prevent"


@add.def_kernel(fits=_add_fits, wins=_add_wins, batch=batches.broadcast)
def _add(x: Array, y: Array, *, axis: int | None) -> Array:
    out = shapes.align(x.shape, y.shape, axis=axis)[2]
    splits = _splits(x, y, axis)
    large, small = (y, x) if "x" in splits else (x, y)
    split = splits.get("x") or splits.get("y") or (1, large.size, 1)
    large = jnp.asarray(large, jnp.result_type(x, y)).reshape(split)
    return library.call("add", large, large, jnp.asarray(small, np.float32).ravel()).reshape(out)


def _add_grad_fits(grad: Spec, x: Spec, y: Spec, *, needs: Names, axis: int | None) -> str | None:
    if any(split is None for name, split in _splits(x, y, axis).items() if name in needs):
        return "the kernel sums for an operand that lies along one run of axes"
    return limits.floats(grad=grad)


def _add_grad_wins(
    grad: Spec, x: Spec, y: Spec, *, needs: Names, axis: int | None, target: Target
) -> str | None:
    sums = [split for name, split in _splits(x, y, axis).items() if name in needs and split]
    if not sums:
        return "nothing is broadcast, so there is nothing to sum"
    if any(before == 1 for before, _, _ in sums):
        return "XLA is as fast on sums along rows"
    run = min(after if after > 1 else n for _, n, after in sums)
    return crossovers.reached(target, "add_grad", elements=grad.size, elements_in_a_run=run)


@add.grad.def_kernel(fits=_add_grad_fits, wins=_add_grad_wins, batch=batches.broadcast)
def _add_grad(grad: Array, x: Spec, y: Spec, *, needs: Names, axis: int | None) -> Gradients:
    splits = _splits(x, y, axis)

    def gradient(name: str, operand: Spec) -> Array:
        if (split := splits.get(name)) is None:
            return grad.reshape(operand.shape)
        total = library.call("add_grad", Spec((split[1],), np.float32), grad.reshape(split))
        return total.reshape(operand.shape)

    return {
        name: gradient(name, operand) for name, operand in (("x", x), ("y", y)) if name in needs
    }
