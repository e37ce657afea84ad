"""Checks of derivatives, against central differences in float64."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jprim.core import jaxprs
from jprim.core.call import spread
from jprim.core.rewrite import all_equations
from jprim.passes.decompose import decompose
from jprim.testing import numerics
from jprim.testing.numerics import DIFFERENCE_ERROR, best_step, is_float, slope
from jprim.testing.subject import ALONE, Subject, error_in, score

# An operand up to this size is moved element by element. Of a larger one, a sample is.
_MAX_ELEMENTS = 512


def check_gradients(subject: Subject) -> bool:
    if not subject.is_differentiable:
        return False

    def gradients(fn: Callable[..., Any]) -> Callable[..., Any]:
        return jax.grad(lambda *arrays: score(fn(*arrays)), subject.floats)

    @jax.jit
    def evaluate(*arrays: Any) -> Any:
        return gradients(subject.outputs)(*arrays), subject.lone_gradients(*arrays)

    with _widest(subject) as (arrays, is_float64):
        actual, alone = evaluate(*arrays)
        if is_float64:
            truth = _attached(subject, arrays, _truth(subject))
            wanted, errors = zip(
                *(
                    _numerical_gradient(truth, arrays, position, gradient)
                    for position, gradient in zip(subject.floats, actual, strict=True)
                ),
                strict=True,
            )
            context, floor = "from finite differences", DIFFERENCE_ERROR
        else:
            wanted = jax.jit(gradients(decompose(subject.outputs)))(*arrays)
            context, floor, errors = "from autodiff of the body", 0.0, ()
    subject.compare_gradients(actual, wanted, context, floor, errors)
    subject.compare_gradients(alone, wanted, f"{context} {ALONE}", floor, errors)
    return True


def check_higher_order(subject: Subject) -> bool:
    """Forward mode, and second derivatives in every order of the two modes."""
    if not subject.is_differentiable:
        return False
    unit = subject.unit
    with _widest(subject) as (arrays, is_float64):
        rng, is_free = np.random.default_rng(0), list(map(is_float, arrays))
        point = tuple(arrays[i] for i in subject.floats)
        tangents = tuple(np.asarray(rng.uniform(-1, 1, x.shape), x.dtype) for x in point)

        def of_floats(fn: Callable[..., Any]) -> Callable[..., Any]:
            attached = _attached(subject, arrays, fn)
            return lambda *x: attached(*spread(x, is_free, arrays))

        def forward(fn: Callable[..., Any]) -> Callable[..., Any]:
            return lambda *x: jax.jvp(fn, x, tangents)[1]

        def reverse(fn: Callable[..., Any]) -> Callable[..., Any]:
            gradients = jax.grad(fn, range(len(point)))
            return lambda *x: sum(map(_dot, gradients(*x), tangents))

        def loss(*x: Any) -> Array:
            # Squaring makes the second derivative of a linear op depend on the op.
            return score(outputs(*x)) ** 2 / unit

        outputs = of_floats(subject.outputs)
        modes = {"forward": forward, "reverse": reverse}
        orders = {f"{a} over {b}": modes[a](modes[b](loss)) for a in modes for b in modes}

        @jax.jit
        def evaluate(*x: Any) -> Any:
            return forward(loss)(*x), forward(outputs)(*x), [fn(*x) for fn in orders.values()]

        _, first, second = evaluate(*point)
        labels = [f"the second derivative ({order})" for order in orders]
        if not is_float64:
            subject.compare(labels, second, [second[0]] * 4, "from forward over forward")
            return True
        directions = dict(enumerate(tangents))
        wanted_first, wanted_second = (
            slope(fn, point, directions, best_step(fn, point, directions))
            for fn in (of_floats(_truth(subject)), lambda *x: evaluate(*x)[0])
        )
    context = "from finite differences"
    first, wanted_first = jax.tree.leaves(first), jax.tree.leaves(wanted_first)
    subject.compare_outputs(first, wanted_first, f"in its tangent {context}", DIFFERENCE_ERROR)
    subject.compare(labels, second, [wanted_second] * 4, context, DIFFERENCE_ERROR)
    return True


def _dot(a: Any, b: Any) -> Any:
    dtype = np.float64 if a.dtype == np.float64 else np.float32
    return jnp.vdot(a.astype(dtype), b.astype(dtype))


@contextlib.contextmanager
def _widest(subject: Subject) -> Iterator[tuple[list[Any], bool]]:
    """The arrays in float64 and True, if the op keeps that precision. Differences need it."""
    with jax.enable_x64():
        arrays = numerics.as_float64(subject.arrays)
        if error_in(subject.outputs, arrays) is None and not _narrows(subject, arrays):
            yield arrays, True
            return
    yield subject.arrays, False


def _narrows(subject: Subject, arrays: Sequence[Any]) -> bool:
    return any(
        equation.primitive.name == "convert_element_type"
        and equation.invars[0].aval.dtype == np.float64
        and not equation.invars[0].aval.weak_type
        and jnp.issubdtype(equation.outvars[0].aval.dtype, jnp.inexact)
        and jnp.finfo(equation.outvars[0].aval.dtype).bits < 64
        for equation in all_equations(jax.make_jaxpr(decompose(subject.outputs))(*arrays))
    )


def _truth(subject: Subject) -> Callable[..., list[Any]]:
    if subject.reference:
        return subject.referred
    outputs = jax.jit(lambda *arrays: subject.outputs(*arrays))
    return lambda *arrays: numerics.as_float64(outputs(*arrays))


def _attached(
    subject: Subject, arrays: Sequence[Any], fn: Callable[..., list[Any]]
) -> Callable[..., list[Any]]:
    """`fn` with None for each output that has no derivative for differences to find.

    Besides the integers, that is a by-product behind `stop_gradient`, such as a running mean.
    """
    flags = list(map(is_float, jax.eval_shape(decompose(subject.outputs), *arrays)))
    if sum(flags) > 1:
        live = [flag and _has_tangent(subject, arrays, i) for i, flag in enumerate(flags)]
        flags = live if any(live) else flags
    return lambda *a: [y if flag else None for y, flag in zip(fn(*a), flags, strict=True)]


def _has_tangent(subject: Subject, arrays: Sequence[Any], position: int) -> bool:
    is_free = list(map(is_float, arrays))
    point = tuple(arrays[i] for i in subject.floats)

    def output(*x: Any) -> Array:
        return decompose(subject.outputs)(*spread(x, is_free, arrays))[position]

    jaxpr = jax.make_jaxpr(lambda *tangents: jax.jvp(output, point, tangents)[1])(*point)
    return any(jaxprs.without_unused_inputs(jaxpr)[1])


def _numerical_gradient(
    outputs: Callable[..., list[Any]], arrays: Sequence[Any], position: int, unsampled: Array
) -> tuple[Any, float]:
    """The gradient of the outputs' score, and a bound on what rounding does to the differences."""

    def fn(*arrays: Any) -> Any:
        return score(outputs(*arrays), np)

    gradient, rng = np.array(unsampled), np.random.default_rng(0)
    step = best_step(fn, arrays, {position: rng.uniform(-1, 1, gradient.shape)})
    for index in rng.permutation(gradient.size)[:_MAX_ELEMENTS]:
        unit = np.zeros(gradient.shape)
        unit.flat[index] = 1
        gradient.flat[index] = slope(fn, arrays, {position: unit}, step)
    terms = sum(y.size * numerics.largest([y]) for y in outputs(*arrays) if y is not None)
    return gradient, 4 * float(np.finfo(np.float64).eps) * terms / step
