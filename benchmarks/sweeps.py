"""For each key of the crossover tables: a ladder of amounts, and a call that has a given amount.

The call's other amounts are well above their own crossovers. A key that decides for an op and its
gradient is timed on both together, unless its small calls are mostly those of inference.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

import jprim

Spec = jax.ShapeDtypeStruct


class Case(NamedTuple):
    """`fn(*varying, *fixed)`. Each repeat has its own `varying` arrays, so XLA can hoist none."""

    fn: Callable[..., Any]
    varying: Sequence[Spec]
    fixed: Sequence[Spec] = ()


class Sweep(NamedTuple):
    # In rising order.
    ladder: Sequence[int]
    case: Callable[[int], Case]
    # Whether models put work around the call that XLA could fuse into its decomposition.
    has_neighbours: bool = True


def _floats(*shapes: Sequence[int]) -> list[Spec]:
    return [Spec(tuple(shape), np.float32) for shape in shapes]


def _doubling(first: int, last: int) -> list[int]:
    return [first << power for power in range((last // first).bit_length())]


def _factors(amount: int, count: int) -> list[int]:
    """A power of two as `count` factors that are nearly equal, the largest last."""
    return [1 << (amount.bit_length() - 1 + place) // count for place in range(count)]


def _with_gradient(case: Case, returns_result: bool = True) -> Case:
    def both_ways(cotangent: Any, *operands: Any) -> Any:
        y, pullback = jax.vjp(case.fn, *operands)
        grads = [grad for grad in pullback(cotangent) if grad.dtype != jax.dtypes.float0]
        return [y, *grads] if returns_result else grads

    result = jax.eval_shape(case.fn, *case.varying, *case.fixed)
    return Case(both_ways, [result, *case.varying], case.fixed)


def _gradient(case: Case) -> Case:
    """Only the gradient, of an op that saves nothing for it."""
    return _with_gradient(case, returns_result=False)


def _rows(elements: int) -> tuple[int, int]:
    width = min(elements, 256)
    return elements // width, width


def _images(elements: int, channels: int | None = None) -> tuple[int, ...]:
    channels = channels or min(elements // 4, 32)
    return 1, *_factors(elements // channels, 2), channels


def _of_rows(op: Callable[..., Any], vectors: int = 0) -> dict[str, Sweep]:
    def case(elements: int) -> Case:
        shape = _rows(elements)
        return _with_gradient(Case(op, _floats(shape), _floats(*[shape[1:]] * vectors)))

    return {"elements": Sweep(_ELEMENTS, case)}


def _of_images(op: Callable[..., Any], vectors: int = 0) -> dict[str, Sweep]:
    def case(elements: int) -> Case:
        shape = _images(elements)
        return _with_gradient(Case(op, _floats(shape), _floats(*[shape[-1:]] * vectors)))

    return {"elements": Sweep(_ELEMENTS, case)}


def _of_products(
    op: Callable[..., Any], part: Callable[[Case], Case], fewest_rows: int = 1
) -> dict[str, Sweep]:
    def case(rows: int, inputs: int, outputs: int) -> Case:
        return part(Case(op, _floats((rows, inputs)), _floats((inputs, outputs))))

    return {
        "rows": Sweep(_doubling(fewest_rows, 256), lambda rows: case(rows, 512, 512)),
        "multiply_adds": Sweep(
            _doubling(2**14, 2**24), lambda work: case(256, *_factors(work // 256, 2))
        ),
        "features": Sweep(_doubling(1, 64), lambda features: case(1024, 256, features)),
    }


def _few_rows(weights: int, transposed: bool) -> Case:
    inputs, outputs = _factors(weights, 2)
    kernel = (outputs, inputs) if transposed else (inputs, outputs)
    layer = functools.partial(jprim.linear, transposed=transposed)
    return Case(layer, _floats((8, inputs)), _floats(kernel))


def _add_grad(rows: int, run: int) -> Case:
    return _gradient(Case(jprim.add, _floats((rows, run)), _floats((run,))))


def _avg_pool(x: Any) -> Any:
    return jprim.avg_pool2d(x, 2, stride=2)


def _avg_pool_of(channels: int) -> Case:
    return _with_gradient(Case(_avg_pool, _floats(_images(_LARGE, channels))))


def _batch_norm(x: Any, scale: Any, bias: Any) -> Any:
    return jprim.batch_norm(x, bias, scale, scale, bias, training=True)[0]


def _conv(multiply_adds: int) -> Case:
    image = 1, *_factors(multiply_adds // _PER_PIXEL, 2), 8
    conv = functools.partial(jprim.conv2d, padding=1)
    return _with_gradient(Case(conv, _floats(image), _floats((3, 3, 8, 8))))


def _cross_entropy(elements: int) -> Case:
    shape = _rows(elements)
    return _with_gradient(Case(jprim.cross_entropy, [*_floats(shape), Spec(shape[:1], np.int32)]))


def _attention(queries: int) -> Case:
    keys = 1, 256, 8, 64
    return Case(jprim.dot_product_attention, _floats((1, queries, 8, 64), keys, keys))


def _dropout(elements: int) -> Case:
    key = jax.eval_shape(jax.random.key, 0)
    return Case(lambda x, key: jprim.dropout(x, key, 0.1), [*_floats(_rows(elements)), key])


def _gelu(elements: int, approximate: bool = True) -> Case:
    return _with_gradient(Case(lambda x: jprim.gelu(x, approximate), _floats(_rows(elements))))


def _swiglu(elements: int) -> Case:
    return _with_gradient(Case(jprim.swiglu, _floats(*[_rows(elements)] * 2)))


def _strided(neighbours: int) -> Case:
    """Softmax stands for all the kernels whose rows need not lie along the last axis."""
    shape = _LARGE // (64 * neighbours), 64, neighbours
    return _with_gradient(Case(functools.partial(jprim.softmax, axis=1), _floats(shape)))


# A kernel that only saves XLA a pass over memory may not win until its arrays leave the cache.
_LARGE, _HUGE = 2**18, 2**22
_ELEMENTS = _doubling(2**4, _LARGE)
_PER_PIXEL = 3 * 3 * 8 * 8

SWEEPS: dict[str, dict[str, Sweep]] = {
    "add_grad": {
        "elements": Sweep(_doubling(2**9, 2**20), lambda elements: _add_grad(*_rows(elements))),
        "elements_in_a_run": Sweep(_doubling(2, 128), lambda run: _add_grad(2**20 // run, run)),
    },
    "avg_pool": _of_images(_avg_pool) | {"channels": Sweep(_doubling(1, 64), _avg_pool_of)},
    "batch_norm": _of_images(_batch_norm, vectors=2),
    "conv": {"multiply_adds": Sweep(_doubling(_PER_PIXEL, 1024 * _PER_PIXEL), _conv)},
    "cross_entropy": {"elements": Sweep(_ELEMENTS, _cross_entropy)},
    "dot_product_attention": {"queries": Sweep(_doubling(1, 64), _attention)},
    "dropout": {"elements": Sweep(_ELEMENTS, _dropout)},
    # A gelu stands between two matrix products.
    "gelu": {"elements": Sweep(_doubling(2**8, _HUGE), _gelu, has_neighbours=False)},
    "gelu_exact": {"elements": Sweep(_ELEMENTS, lambda n: _gelu(n, False), has_neighbours=False)},
    "group_norm": _of_images(lambda x, *affine: jprim.group_norm(x, 4, *affine), vectors=2),
    "layer_norm": _of_rows(jprim.layer_norm, vectors=2),
    "linear": _of_products(jprim.linear, lambda case: case, fewest_rows=64),
    "linear_few_rows": {
        "weights": Sweep(_doubling(2**8, 2**18), lambda size: _few_rows(size, True)),
        "weights_in_rows": Sweep(_doubling(2**8, 2**21), lambda size: _few_rows(size, False)),
    },
    "linear_grad": _of_products(jprim.linear, _gradient),
    "matmul": _of_products(jprim.matmul, lambda case: case),
    "max_pool": _of_images(lambda x: jprim.max_pool2d(x, 3, stride=2, padding=1)),
    "rms_norm": _of_rows(jprim.rms_norm, vectors=1),
    "softmax": _of_rows(jprim.softmax),
    "log_softmax": _of_rows(jprim.log_softmax),
    "swiglu": {"elements": Sweep(_doubling(2**8, _HUGE), _swiglu, has_neighbours=False)},
    "strided": {"neighbours": Sweep(_doubling(2, 64), _strided)},
}
