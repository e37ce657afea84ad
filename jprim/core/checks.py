"""Argument checks and their messages. The op's name is put in front by `naming`."""

import contextlib
import math
import numbers
from collections.abc import Collection, Iterator, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jprim import shapes

Spec: TypeAlias = jax.ShapeDtypeStruct
Axes: TypeAlias = int | Sequence[int] | None


@contextlib.contextmanager
def naming(op_name: str) -> Iterator[None]:
    """Starts the message of an argument error with the op's name."""
    try:
        yield
    except (TypeError, ValueError, IndexError) as error:
        message = error.args[0] if error.args else None
        if isinstance(message, str) and not message.startswith(f"{op_name}: "):
            error.args = (f"{op_name}: {message}", *error.args[1:])
        raise


# Operands


def rank_of(x: Any) -> int | None:
    """The rank of a dense array, or None for anything that the shape rule will refuse."""
    return x.ndim if isinstance(x, (jax.Array, np.ndarray)) else None


def present(**operands: Spec | None) -> dict[str, Spec]:
    """The optional operands that were given."""
    return {name: x for name, x in operands.items() if x is not None}


def _dtype_among(kinds: tuple[Any, ...], wanted: str, fix: str, operands: dict[str, Any]) -> None:
    for name, x in operands.items():
        if not isinstance(x, Spec):
            given = "None" if x is None else f"a {type(x).__name__}"
            raise TypeError(f"{name} is {given}, but must be an array: pass jnp.asarray({name}).")
        if not any(jnp.issubdtype(x.dtype, kind) for kind in kinds):
            raise TypeError(
                f"{name} has dtype {x.dtype}, but must be {wanted}: pass {name}.astype({fix})."
            )


def numeric(**operands: Any) -> None:
    _dtype_among((jnp.number, jnp.bool_), "a number or a bool", "float", operands)


def real(**operands: Any) -> None:
    _dtype_among((jnp.floating, jnp.integer, jnp.bool_), "real", "float", operands)


def floating(**operands: Any) -> None:
    _dtype_among((jnp.floating,), "floating-point", "float", operands)


def integer(**operands: Any) -> None:
    _dtype_among((jnp.integer,), "an integer", "int", operands)


def boolean(**operands: Any) -> None:
    _dtype_among((jnp.bool_,), "boolean", "bool", operands)


def random_key(**operands: Any) -> None:
    """Each operand is one PRNG key, typed or raw."""
    for name, key in operands.items():
        if key is None:
            raise ValueError(f"{name} is None, but training needs one: pass jax.random.key(seed).")
        _dtype_among((jnp.generic, jax.dtypes.prng_key), "a key", "", {name: key})
        if jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
            single: tuple[int, ...] = ()
        elif key.dtype == np.uint32:
            single = jax.eval_shape(lambda: jax.random.PRNGKey(0)).shape
        else:
            raise TypeError(
                f"{name} has dtype {key.dtype}, but must be a PRNG key: pass jax.random.key(seed)."
            )
        if key.shape != single:
            raise ValueError(
                f"{name} has shape {key.shape}, but must be a single key, of shape {single}: "
                "use jax.vmap for several."
            )


def rank(expected: int, layout: str, **operands: Spec) -> None:
    for name, x in operands.items():
        if x.ndim != expected:
            raise ValueError(
                f"{name} has shape {x.shape}, but must have rank {expected}: {layout}."
            )


def min_rank(least: int, layout: str, **operands: Spec) -> None:
    for name, x in operands.items():
        if x.ndim < least:
            raise ValueError(
                f"{name} has shape {x.shape}, but must have rank {least} or more: {layout}."
            )


def shape(expected: shapes.Shape, because: str, **operands: Spec) -> None:
    for name, x in operands.items():
        if x.shape != expected:
            raise ValueError(f"{name} has shape {x.shape}, but {because}.")


def matches_axes(x: Spec, axis: Axes, **operands: Spec) -> None:
    """Each operand has the sizes that `x` has along `axis`."""
    sizes = tuple(x.shape[a] for a in axes(x, axis))
    described = f"size {sizes[0]} along axis" if len(sizes) == 1 else f"sizes {sizes} along axes"
    shape(sizes, f"x has {described} {axis}", **operands)


def broadcasts_to(target: shapes.Shape, described: str, **operands: Spec) -> None:
    for name, x in operands.items():
        pairs = zip(reversed(x.shape), reversed(target), strict=False)
        if x.ndim > len(target) or any(size not in (1, wanted) for size, wanted in pairs):
            raise ValueError(
                f"{name} has shape {x.shape}, but must broadcast to {described}, {target}."
            )


def broadcast(*, axis: int | None = None, **operands: Spec) -> shapes.Shape:
    """The shape that the operands broadcast to. `axis` aligns two of them, as in `shapes.align`."""
    given = [x.shape for x in operands.values()]
    described = " and ".join(f"{name} has shape {x.shape}" for name, x in operands.items())
    try:
        if axis is not None:
            *given, _ = shapes.align(*given, axis=axis)
        result = shapes.broadcast(*given)
    except ValueError as error:
        raise ValueError(f"{described}; {error}") from None
    # XLA fixes which sizes are repeated when it compiles, so "might match" is not enough.
    for sizes, x in zip(given, operands.values(), strict=True):
        pairs = zip(reversed(sizes), reversed(result), strict=False)
        if math.prod(sizes) != math.prod(x.shape) or any(a not in (1, b) for a, b in pairs):
            raise ValueError(
                f"{described}, whose symbolic sizes are not known to match: "
                "use one symbol for sizes that are equal."
            )
    return result


def host_indices(size: Any, what: str, *, ignored: int | None = None, **operands: Any) -> None:
    """Indices that can be read without waiting for an accelerator lie in `range(size)`.

    This runs on the caller's own values, before JAX narrows them to 32 bits.
    """
    for name, indices in operands.items():
        if not is_on_host(indices) or not jnp.issubdtype(_host_dtype(indices), jnp.integer):
            continue
        values = np.asarray(indices)
        bad = values < 0
        if jax.export.is_symbolic_dim(size):
            bad |= values > np.iinfo(jax.dtypes.canonicalize_dtype(np.int64)).max
        else:
            bad |= values >= size
        if ignored is not None:
            bad &= values != ignored
        if bad.any():
            raise IndexError(
                f"{name} holds {values[bad].flat[0]}, but there are {size} {what}: "
                f"it must be at least 0 and below {size}."
            )


def _host_dtype(x: Any) -> Any:
    # A Python int may be too large for any NumPy integer.
    return np.int64 if type(x) is int else getattr(x, "dtype", type(x))


def is_on_host(x: Any) -> bool:
    """Whether `x` is a concrete number or array in this process's main memory."""
    if isinstance(x, jax.core.Tracer):
        return False
    if isinstance(x, jax.Array):
        return x.is_fully_addressable and all(device.platform == "cpu" for device in x.devices())
    return isinstance(x, (np.ndarray, np.generic, int, float))


# Options


def is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def axes(x: Any, axis: Axes, name: str = "axis") -> tuple[int, ...]:
    """`axis` as non-negative axes of `x` in ascending order; None is all of them.

    A 0-d array takes 0 and -1, as if it had one element.
    """
    if axis is None:
        return tuple(range(x.ndim))
    given: tuple[Any, ...] = tuple(axis) if isinstance(axis, (tuple, range)) else (axis,)
    if not all(map(is_integer, given)):
        raise ValueError(f"{name} is {axis!r}, but must be an integer or a sequence of integers.")
    count = max(x.ndim, 1)
    if not all(-count <= a < count for a in given):
        raise ValueError(
            f"{name} is {axis}, but must be from {-count} to {count - 1} for shape {x.shape}."
        )
    resolved = sorted(int(a) % count for a in given)
    if len(set(resolved)) < len(resolved):
        raise ValueError(f"{name} is {axis}, which repeats an axis: name each one once.")
    return tuple(resolved) if x.ndim else ()


def one_axis(x: Any, axis: int, name: str = "axis") -> int:
    """`axis` as a non-negative axis of `x`, which has at least one."""
    whole_number(**{name: axis})
    (resolved,) = axes(x, axis, name)
    return resolved


def whole_number(low: float = -math.inf, high: float = math.inf, **options: Any) -> None:
    for name, value in options.items():
        if not is_integer(value):
            raise ValueError(f"{name} is {value!r}, but must be an integer.")
    number(low, high, **options)


def number(low: float = -math.inf, high: float = math.inf, **options: Any) -> None:
    for name, value in options.items():
        if isinstance(value, bool) or not isinstance(value, numbers.Real) or math.isnan(value):
            raise ValueError(f"{name} is {value!r}, but must be a number.")
        if not low <= float(value) <= high:
            allowed = f"at least {low}" if high == math.inf else f"from {low} to {high}"
            raise ValueError(f"{name} is {value}, but must be {allowed}.")


def position(size: Any, **options: Any) -> None:
    """Each option is an index into `size` items, counted from the end if it is negative."""
    if jax.export.is_symbolic_dim(size):
        whole_number(**options)
    else:
        whole_number(-size, size - 1, **options)


def number_dtype(**options: Any) -> None:
    for name, value in options.items():
        try:
            is_number = jnp.issubdtype(jax.typeof(np.zeros((), value)).dtype, jnp.number)
        except (TypeError, ValueError):
            is_number = False
        if not is_number:
            raise TypeError(
                f"{name} is {value!r}, but must be a numeric dtype such as jnp.float32."
            )


def flag(**options: Any) -> None:
    for name, value in options.items():
        if not isinstance(value, (bool, np.bool_)):
            raise ValueError(f"{name} is {value!r}, but must be True or False.")


def one_of(allowed: Collection[Any], **options: Any) -> None:
    for name, value in options.items():
        if value not in allowed:
            choices = ", ".join(map(repr, allowed))
            raise ValueError(f"{name} is {value!r}, but must be one of {choices}.")
