"""The call that is being checked, as functions of its arrays."""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jprim.core import dtypes
from jprim.core.call import pick, spread
from jprim.define import Op
from jprim.passes.decompose import decompose
from jprim.shapes import Shape
from jprim.testing import numerics
from jprim.testing.numerics import is_float, is_key

ALONE = "when it is the only one needed"
# How many times the rounding error of one right result that of another may be.
_MARGIN = 16


class Subject:
    """An op, its arguments and the caller's other choices.

    Attributes:
        arrays: The arrays among the arguments. Everything else stays as it was given.
        names: What to call each array in a message.
        floats: The positions of the arrays that gradients are taken for.
    """

    def __init__(
        self,
        op: Op[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        reference: Callable[..., Any] | None,
        rtol: float | None,
        atol: float | None,
        skipped: frozenset[str],
        symbolic_shapes: Sequence[Shape] | None,
    ) -> None:
        self.op, self.reference, self.rtol, self.atol = op, reference, rtol, atol
        self.skipped, self.symbolic_shapes = skipped, symbolic_shapes
        self.definition = op._definition
        self._leaves, self._tree = jax.tree.flatten((tuple(args), dict(kwargs)))
        self._is_array = [isinstance(leaf, (Array, np.ndarray)) for leaf in self._leaves]
        self.arrays = [_on_host(x) for x in pick(self._leaves, self._is_array)]
        self.names = pick(self._leaf_names(), self._is_array)
        self.floats = tuple(i for i, x in enumerate(self.arrays) if is_float(x))
        if not self.arrays:
            raise ValueError("the arguments hold no array, but must: pass jnp.asarray(x).")
        if symbolic_shapes is not None and len(symbolic_shapes) != len(self.arrays):
            raise ValueError(
                f"symbolic_shapes has {len(symbolic_shapes)} shapes, but must have one for each "
                f"of the arrays {self.names}."
            )

    def _leaf_names(self) -> list[str]:
        args, kwargs = jax.tree.unflatten(self._tree, range(len(self._leaves)))
        arguments = inspect.signature(self.op).bind(*args, **kwargs).arguments
        names = {
            position: name + jax.tree_util.keystr(path)
            for name, value in arguments.items()
            for path, position in jax.tree.leaves_with_path(value)
        }
        return [names[position] for position in range(len(names))]

    def _apply(self, fn: Callable[..., Any], arrays: Sequence[Any]) -> list[Any]:
        args, kwargs = jax.tree.unflatten(self._tree, spread(arrays, self._is_array, self._leaves))
        return jax.tree.leaves(fn(*args, **kwargs))

    def outputs(self, *arrays: Any) -> list[Array]:
        return self._apply(self.op, arrays)

    def referred(self, *arrays: Any) -> list[Any]:
        """The outputs of the reference."""
        assert self.reference
        with np.errstate(all="ignore"):
            return numerics.as_float64(self._apply(self.reference, numerics.as_float64(arrays)))

    def score(self, *arrays: Any) -> Array:
        return score(self.outputs(*arrays))

    def gradients(self, *arrays: Any) -> tuple[Array, ...]:
        return self.gradients_of(self.score)(*arrays)

    def lone_gradients(self, *arrays: Any) -> tuple[Array, ...]:
        """Each gradient taken on its own, which gives a backward rule other `needs`."""
        if self.definition.backward is None or len(self.floats) < 2 or not self.has_gradients:
            return ()
        return tuple(jax.grad(self.score, position)(*arrays) for position in self.floats)

    def gradients_of(self, fn: Callable[..., Array]) -> Callable[..., tuple[Array, ...]]:
        """The gradients of `fn`, or () if the op has none to compare."""
        return jax.grad(fn, self.floats) if self.has_gradients else lambda *_: ()

    @functools.cached_property
    def is_differentiable(self) -> bool:
        return bool(self.floats) and any(map(is_float, self.trace()))

    @functools.cached_property
    def has_gradients(self) -> bool:
        """Where they cannot even be traced, that is for the check of gradients alone to report."""
        gradients = jax.grad(self.score, self.floats)
        return self.is_differentiable and error_in(gradients, self.arrays) is None

    @functools.cached_property
    def unit(self) -> float:
        """The size of the outputs, up to 1. A result that cancels to 0 is judged against this."""
        outputs = (self.referred if self.reference else self.outputs)(*self.arrays)
        return min(1.0, numerics.largest(outputs) or 1.0)

    @functools.cached_property
    def rounding_errors(self) -> list[float]:
        """For each gradient, a bound on what rounding does to it, judged by the one in float64.

        It is infinite where that cannot be told, as for a gradient that cancels exactly.
        """
        gradients = jax.jit(decompose(self.gradients))
        with jax.enable_x64():
            wide = numerics.as_float64(self.arrays)
            if error_in(gradients, wide):
                return [math.inf] * len(self.floats)
            exact = numerics.as_float64(gradients(*wide))
        rounded = numerics.as_float64(gradients(*self.arrays))
        with np.errstate(invalid="ignore"):
            errors = [numerics.largest([a - b]) for a, b in zip(rounded, exact, strict=True)]
        return [
            _MARGIN * error if 0 < _MARGIN * error < numerics.largest([gradient]) else math.inf
            for error, gradient in zip(errors, exact, strict=True)
        ]

    def trace(self) -> list[jax.ShapeDtypeStruct]:
        return jax.eval_shape(fresh(self.outputs), *self.arrays)

    @contextlib.contextmanager
    def without_shape_rule(self) -> Iterator[None]:
        rule = self.definition.shape_rule
        self.op.def_shape(None)  # type: ignore[type-var]
        try:
            yield
        finally:
            self.op.def_shape(rule)  # type: ignore[type-var]

    def varied(self, number: int) -> list[Any]:
        """Other arrays that the op is likely to accept: each keeps its signs and its range."""

        def vary(x: Any) -> Any:
            if is_key(x):
                return jax.vmap(jax.random.fold_in, (0, None))(x.ravel(), number).reshape(x.shape)
            rolled = np.roll(x, number)
            return np.asarray(rolled * (1 - number / 32), x.dtype) if is_float(x) else rolled

        return list(map(vary, self.arrays))

    def compare_outputs(
        self, actual: Sequence[Any], wanted: Sequence[Any], context: str, floor: float = 0.0
    ) -> None:
        if len(actual) != len(wanted):
            raise AssertionError(f"{context}: there are {len(actual)} outputs, not {len(wanted)}.")
        labels = ["the output"] if len(actual) == 1 else [f"output {i}" for i in range(len(actual))]
        self.compare(labels, actual, wanted, context, floor)

    def compare_gradients(
        self,
        actual: Sequence[Any],
        wanted: Sequence[Any],
        context: str,
        floor: float = 0.0,
        errors: Sequence[float] | None = None,
    ) -> None:
        """Judges each gradient against its own size, however small that is.

        `errors` bound those of `wanted`. By default they are those of the decomposition's rounding.
        """
        if not actual:
            return
        labels = [f"the gradient of {self.names[i]}" for i in self.floats]
        # Most agree without that allowance, which takes two more programs to work out.
        with contextlib.suppress(AssertionError):
            return self.compare(labels, actual, wanted, context, floor, [0.0] * len(actual))
        self.compare(labels, actual, wanted, context, floor, errors or self.rounding_errors)

    def compare(
        self,
        labels: Iterable[str],
        actual: Sequence[Any],
        wanted: Sequence[Any],
        context: str,
        floor: float = 0.0,
        errors: Sequence[float] | None = None,
    ) -> None:
        """Raises AssertionError for every array that is off.

        A `floor` is the error of float64 differences, which then sets the default tolerance.
        `errors` bound what cancellation does to each array. By default its terms have size `unit`.
        """
        default = floor or numerics.default_tolerance([*self.arrays, *actual])
        faults = []
        errors = errors or [math.inf] * len(actual)
        for label, a, w, error in zip(labels, actual, wanted, errors, strict=True):
            rtol = max(floor, default if self.rtol is None else self.rtol)
            # The error of a sum follows the size of its terms, for which the largest stands in.
            terms = min(self.unit, error / default)
            scale = max(terms, numerics.largest([w]))
            atol = max(floor * terms, default * scale if self.atol is None else self.atol)
            if fault := numerics.mismatch(a, w, rtol, atol):
                faults.append(f"{label} differs {context}: {fault}.")
        if faults:
            raise AssertionError("\n".join(faults))


def score(outputs: Sequence[Any], xp: Any = jnp) -> Any:
    """A scalar that depends unevenly on each finite float output. A None is left out."""
    total = 0.0
    for position, y in enumerate(outputs):
        if y is not None and is_float(y):
            y = y.astype(dtypes.compute_dtype(y.dtype))
            # Every float type holds these weights exactly.
            steps = (xp.arange(y.size) * 37 + 11 * position) % 101
            weights = (steps.astype(y.dtype) - 50.5) / 32
            total += xp.sum(xp.where(xp.isfinite(y), y, 0) * weights.reshape(y.shape))
    return total


def fresh(fn: Callable[..., Any]) -> Callable[..., Any]:
    """A function that JAX has no trace of: its caches do not see a change to an op's rules."""
    return lambda *args: fn(*args)


def error_in(fn: Callable[..., Any], arrays: Sequence[Any]) -> Exception | None:
    """What tracing `fn` raises."""
    try:
        jax.eval_shape(fresh(fn), *arrays)
    except Exception as error:
        return error
    return None


def _on_host(x: Any) -> Any:
    return x if is_key(x) else np.asarray(x, jax.dtypes.canonicalize_dtype(x.dtype))
