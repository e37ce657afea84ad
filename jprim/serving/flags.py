"""Gives a frozen function its Python bools and numbers in a form that it can use.

`jax.jit` traces them, so that `~flag` negates and `n.astype` exists. A plain call keeps them, so
that `if flag`, `flag is True` and `range(n)` work. A frozen function may do either.
"""

import contextlib
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import jax
import numpy as np

T = TypeVar("T")
# Is applied to each leaf of the arguments that is no array, in order.
Form: TypeAlias = Callable[[Any], Any]


class _Probe(np.ndarray[Any, Any]):
    """A bool that notes any arithmetic in which a Python one would act as an integer."""

    is_computed_with = False

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if all(isinstance(x, (_Probe, bool)) for x in inputs):
            for probe in (x for x in inputs if isinstance(x, _Probe)):
                probe.is_computed_with = True
        return getattr(ufunc, method)(*map(np.asarray, inputs), **kwargs)

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(bool(self))


def first_that_traces(trace: Callable[[Form], T]) -> T:
    """`trace(form)`, for the first form that does not raise."""
    leaves: list[Any] = []

    def probed(leaf: Any) -> Any:
        leaves.append(np.array(leaf).view(_Probe) if type(leaf) is bool else leaf)
        return leaves[-1]

    try:
        result = trace(probed)
    except Exception as error:
        if not any(isinstance(x, (_Probe, int, float, np.number)) for x in leaves):
            raise
        failure: Exception | None = error
    else:
        failure = None
    if any(isinstance(x, _Probe) for x in leaves):
        needs_numpy = (getattr(x, "is_computed_with", False) for x in leaves)
        try:
            return trace(lambda leaf: np.bool_(leaf) if next(needs_numpy) else leaf)
        except Exception as error:
            failure = error
    if failure is None:
        return result
    for form in _as_numpy_bool, _as_array:
        with contextlib.suppress(Exception):
            return trace(form)
    raise failure


def _as_numpy_bool(leaf: Any) -> Any:
    return np.bool_(leaf) if type(leaf) is bool else leaf


def _as_array(leaf: Any) -> Any:
    # XLA would fold a constant, and it dies on a remainder by a constant 0.
    is_number = type(leaf) in (int, float) or isinstance(leaf, np.number)
    return jax.lax.optimization_barrier(leaf) if is_number else _as_numpy_bool(leaf)
