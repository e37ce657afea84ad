"""Float64 differences, and the comparison of results."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jprim import dtypes

# What central differences in float64 can be trusted to.
DIFFERENCE_ERROR = 1e-6


def is_float(x: Any) -> bool:
    return bool(jnp.issubdtype(jnp.result_type(x), jnp.floating))


def is_key(x: Any) -> bool:
    return isinstance(x, jax.Array) and dtypes.is_key(x.dtype)


def as_float64(arrays: Iterable[Any]) -> list[Any]:
    return [x if is_key(x) else np.asarray(x, np.float64 if is_float(x) else None) for x in arrays]


def slope(
    fn: Callable[..., Any], arrays: Sequence[Any], directions: Mapping[int, Any], step: float = 1e-6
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
    return (
        f"{np.size(close) - np.sum(close)} of {actual.size} elements are off; at "
        f"{list(map(int, worst))} it is {actual[worst].item():.7g}, not {wanted[worst].item():.7g}"
    )
