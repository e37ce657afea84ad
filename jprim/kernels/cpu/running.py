"""Kernels for running sums and products, and for sums by segment."""

from typing import Any

from jax import Array

from jprim.core import dtypes
from jprim.core.checks import Spec
from jprim.define import Op
from jprim.kernels.cpu import batches, library, limits, sorting
from jprim.ops import running

_TYPES = tuple(name for name in sorting.ORDERED if name not in ("int16", "uint16"))
_SHORTEST = 5


def _fits(a: Spec, axis: int | None, dtype: Any, out: None) -> str | None:
    cast = Spec(a.shape, running.result_dtype(a, dtype))
    return limits.of_types(_TYPES, a=cast) if a.size else "a is empty"


def _wins(a: Spec, axis: int | None, *_: Any, **__: Any) -> str | None:
    return "XLA is as fast on so short an axis" if sorting.around(a, axis)[1] < _SHORTEST else None


def _batch(a: Spec, axis: int | None, *_: Any, **__: Any) -> set[str] | None:
    return batches.rows(a, axis=axis) and {"a"}


def _define_kernel(op: Op[..., Array]) -> None:
    @op.def_kernel(fits=_fits, wins=_wins, batch=_batch)
    def accumulate(a: Array, axis: int | None, dtype: Any, out: None) -> Array:
        x = dtypes.cast(a, running.result_dtype(a, dtype)).reshape(sorting.around(a, axis))
        return library.call(op.name, x, x).reshape(-1 if axis is None or not a.ndim else a.shape)


_define_kernel(running.cumsum)
_define_kernel(running.cumprod)


def _segments_fit(totals: Spec, ids: Spec, values: Spec, **_: Any) -> str | None:
    sums = limits.of_types(("float32", "float64", "int32"), values=values)
    return sums or limits.of_types(("int32",), ids=ids)


@running.add_by_segment.def_kernel(fits=_segments_fit)
def _add_by_segment(totals: Array, ids: Array, values: Array, *, axis: int) -> Array:
    if ids.ndim == 1 and axis == 0:
        # XLA adds whole rows at the speed of memory.
        return totals.T.at[ids].add(values, mode="drop", wrap_negative_indices=False).T
    operands = totals, ids, values
    return library.call("add_by_segment", totals, *operands, in_columns=axis == 0, vmap_method=None)
