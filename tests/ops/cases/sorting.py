import jax
import numpy as np

import jprim
from tests.ops.cases.records import Case, Floats, Inexpressible, Rejected, Sample, Twin


class Distinct(Floats):
    """Far enough apart that no small step reorders them."""

    def draw(self, rng, sizes, dtype):
        shape = self.concrete_shape(sizes)
        count = int(np.prod(shape))
        return (rng.permutation(count).reshape(shape) / 16 - count / 32 + 1 / 64).astype(dtype)


def sort(a, axis=-1, descending=False):
    return -np.sort(-a, axis) if descending else np.sort(a, axis)


def argsort(a, axis=-1, descending=False):
    return np.argsort(-a if descending else a, axis, stable=True)


def top_k(operand, k, axis=-1):
    positions = argsort(operand, axis, True).take(range(k), axis)
    return np.take_along_axis(operand, positions, axis), positions


def flattening(values_of):
    def call(fn, a, axis=-1, descending=False):
        a, axis = (a.flatten(), 0) if axis is None else (a, axis)
        return values_of(fn(a, axis, descending))

    return call


def along_one_axis(fn, a, q, axis=None, method="linear", keepdims=False):
    if isinstance(axis, tuple) or (axis is None and keepdims):
        raise Inexpressible("it reduces one axis")
    return fn(a, q, axis, keepdims, interpolation=method)


def paddle_quantile(fn, a, q, *args, **options):
    if not isinstance(q, float):
        raise Inexpressible("q has no gradient there")
    return along_one_axis(fn, a, q, *args, **options)


def paddle_top_k(fn, x, k, axis=-1):
    if not k:
        raise Inexpressible("k must be at least 1")
    return tuple(fn(x, k, axis))


def paddle_median(fn, a, axis=None, keepdims=False):
    if isinstance(axis, tuple):
        raise Inexpressible("it reduces one axis")
    return fn(a, axis, keepdims)


def positions(dtype):
    return [jax.dtypes.canonicalize_dtype(int)]


SORTS = [
    Sample(Distinct("b", "n")),
    Sample(Distinct(3, 6, 2), 1, descending=True),
    Sample(Distinct(2, 3), None),
    Sample(Distinct(2, 0)).no_kernel(),
]
BAD_AXIS = Rejected(Sample(Floats(2, 3), 2), ValueError, "axis is 2")
BAD_SORTS = [
    BAD_AXIS,
    Rejected(Sample(Floats()), ValueError, "must have rank 1 or more"),
    Rejected(Sample(Floats(3), kind="quicksort"), ValueError, "kind is 'quicksort'"),
]
EMPTY = Rejected(Sample(Floats(2, 0), 1), ValueError, "no element to pick")
KERNEL = {"kernel": True, "gradient_kernel": False, "float64_kernel": True}

CASES = [
    Case(
        jprim.sort,
        sort,
        SORTS,
        BAD_SORTS,
        min_size=1,
        torch=Twin("sort", flattening(lambda result: result.values)),
        paddle=Twin("sort", flattening(lambda result: result)),
        **KERNEL,
    ),
    Case(
        jprim.argsort,
        argsort,
        SORTS,
        BAD_SORTS,
        result_dtypes=positions,
        differentiable=False,
        min_size=1,
        torch=Twin("argsort", flattening(lambda result: result)),
        paddle=Twin("argsort", flattening(lambda result: result)),
        **KERNEL,
    ),
    Case(
        jprim.top_k,
        top_k,
        [
            Sample(Distinct("b", 7), 3),
            Sample(Distinct(5, 2), 5, axis=0),
            Sample(Distinct(2, 3), 0).no_kernel(),
        ],
        [
            Rejected(Sample(Floats(2, 3), 4), ValueError, "k is 4, but must be from 0 to 3"),
            Rejected(Sample(Floats(2, 3), 1, axis=2), ValueError, "axis is 2"),
        ],
        result_dtypes=lambda dtype: [dtype, np.dtype(np.int32)],
        min_size=1,
        torch=Twin("topk", lambda fn, x, k, axis=-1: tuple(fn(x, k, axis))),
        paddle=Twin("topk", paddle_top_k),
        **KERNEL,
    ),
    Case(
        jprim.median,
        np.median,
        [
            Sample(Distinct("b", "n"), 1),
            Sample(Distinct(4, 3), 0, keepdims=True),
            Sample(Distinct(2, 3, 2), (0, 2)),
            Sample(Distinct(2, 3)),
        ],
        [BAD_AXIS, EMPTY],
        min_size=1,
        torch=Twin("quantile", lambda fn, a, *x, **y: along_one_axis(fn, a, 0.5, *x, **y)),
        paddle=Twin("median", paddle_median),
        **KERNEL,
    ),
    Case(
        jprim.quantile,
        np.quantile,
        [
            Sample(Distinct("b", 7), 0.3, 1),
            Sample(Distinct(6, 2), Floats(3, between=(0.42, 0.58)), 0, keepdims=True),
            Sample(Distinct(2, 4), 0.4, method="lower"),
            Sample(Distinct(2, 4), 0.4, -1, method="higher"),
            Sample(Distinct(2, 4), 0.4, 1, method="midpoint"),
            Sample(Distinct(2, 4), 0.4, 1, method="nearest"),
        ],
        [
            Rejected(Sample(Floats(3), Floats(2, 2)), ValueError, "q has shape"),
            Rejected(Sample(Floats(3), 1), TypeError, "q has dtype int"),
            Rejected(Sample(Floats(3), 0.5, method="cubic"), ValueError, "method is 'cubic'"),
        ],
        min_size=1,
        torch=Twin("quantile", along_one_axis),
        paddle=Twin("quantile", paddle_quantile),
        **KERNEL,
    ),
    *(
        Case(
            op,
            reference,
            [
                Sample(Distinct("b", "n"), 1),
                Sample(Distinct(3, 4, 2), 1, keepdims=True),
                Sample(Distinct(2, 3)),
            ],
            [BAD_AXIS, EMPTY],
            result_dtypes=positions,
            differentiable=False,
            min_size=1,
            torch=Twin(op.name, lambda fn, a, axis=None, keepdims=False: fn(a, axis, keepdims)),
            paddle=Twin(op.name, lambda fn, a, axis=None, keepdims=False: fn(a, axis, keepdims)),
            **KERNEL,
        )
        for op, reference in [(jprim.argmax, np.argmax), (jprim.argmin, np.argmin)]
    ),
]
