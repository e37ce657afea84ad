"""Float64 differences, and the comparison of results."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jprim.core import dtypes

# What central differences in float64 can be trusted to.
DIFFERENCE_ERROR = 1e-6
# The first suits values and results of about 1.
_STEPS = (1e-6, 1e-5, 1e-7, 1e-4, 1e-8, 1e-3, 1e-9, 1e-2, 1e-10, 1e-11, 1e-12)


def is_float(x: Any) -> bool:
    return bool(jnp.issubdtype(jnp.result_type(x), jnp.floating))


def is_key(x: Any) -> bool:
    return isinstance(x, jax.Array) and dtypes.is_key(x.dtype)


def as_float64(arrays: Iterable[Any]) -> list[Any]:
    return [x if is_key(x) else np.asarray(x, np.float64 if is_float(x) else None) for x in arrays]


def slope(
    fn: Callable[..., Any],
    arrays: Sequence[Any],
    directions: Mapping[int, Any],
    step: float = _STEPS[0],
) -> Any:
    """The derivative of `fn` along `directions`, a dict by position, by central differences."""

    def moved(step: float) -> Any:
        wide = enumerate(as_float64(arrays))
        result = fn(*(x + step * directions[i] if i in directions else x for i, x in wide))
        return jax.tree.map(np.asarray, result)

    with np.errstate(invalid="ignore"):
        return jax.tree.map(
            lambda a, b: np.where(a == b, 0, (a - b) / (2 * step)), moved(step), moved(-step)
        )


def best_step(
    fn: Callable[..., Any], arrays: Sequence[Any], directions: Mapping[int, Any]
) -> float:
    """A step for `slope` that neither rounding nor curvature spoils, judged by a shorter one."""
    errors = {}
    for step in _STEPS:
        # An uneven ratio keeps the two roundings apart.
        long, short = (_flat(slope(fn, arrays, directions, s)) for s in (step, 0.37 * step))
        size = largest([long])
        if step == _STEPS[0] and not (long.any() or short.any()):
            return step
        error = np.abs(long - short).max(initial=0) / size if size else np.inf
        if error < DIFFERENCE_ERROR / 30:
            return step
        errors[step] = np.nan_to_num(error, nan=np.inf)
    return min(errors, key=errors.__getitem__)


def _flat(tree: Any) -> Any:
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(tree)])


def largest(arrays: Iterable[Any]) -> float:
    """The largest finite magnitude in the float and complex arrays, or 0."""
    sizes = [np.abs(np.asarray(x, complex)) for x in arrays if dtypes.is_inexact(x.dtype)]
    return max((float(x.max(initial=0, where=np.isfinite(x))) for x in sizes), default=0.0)


def default_tolerance(arrays: Iterable[Any]) -> float:
    """How far two right results may be apart, where these arrays take part."""
    units = [float(jnp.finfo(x.dtype).eps) for x in arrays if dtypes.is_inexact(x.dtype)]
    unit = max(units, default=0.0)
    # A half type is rounded once or twice. In wider types the roundings of a whole body add up.
    return 2 * unit if unit > 1e-5 else 1e-5 if unit > 1e-10 else 1e-11


def mismatch(actual: Any, wanted: Any, rtol: float, atol: float) -> str | None:
    """How `actual` differs from `wanted`, or None if it is close. NaN matches NaN."""
    is_inexact = not is_key(actual) and dtypes.is_inexact(actual.dtype)
    actual, wanted = (jax.random.key_data(x) if is_key(x) else x for x in (actual, wanted))
    actual, wanted = as_float64([actual, wanted])
    if actual.shape != wanted.shape:
        return f"its shape is {actual.shape}, not {wanted.shape}"
    close = np.isclose(actual, wanted, rtol, atol, True) if is_inexact else actual == wanted
    if close.all():
        return None
    with np.errstate(invalid="ignore"):
        errors = np.nan_to_num(np.abs(actual.astype(complex) - wanted), nan=np.inf)
    worst = np.unravel_index(np.where(close, -1, errors).argmax(), actual.shape)
    values = f"it is {actual[worst].item():.7g}, not {wanted[worst].item():.7g}"
    if actual.ndim == 0:
        return values
    return (
        f"{np.sum(~close)} of {actual.size} elements are off; at {list(map(int, worst))} {values}"
    )
