"""Sorts, selections, running sums and random bits: JAX's primitives, and two of its functions."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jprim.core import checks, dtypes
from jprim.graph import Node
from jprim.ops import running, sorting
from jprim.ops._common import reduced_shape
from jprim.ops.random import random_bits
from jprim.passes.derivatives import Function
from jprim.passes.raising.singles import is_call_of, raises

# A median under more vmaps than this is raised as the sort in it.
_MOST_VMAPS = 2


def _is_real(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and not jnp.issubdtype(dtype, jnp.complexfloating)


@raises("sort")
def sort(node: Node) -> Function | None:
    axis, count, inputs = node.params["dimension"], node.params["num_keys"], node.inputs
    # Where an unstable sort puts ties is up to XLA's algorithm.
    has_one_answer = node.params["is_stable"] or count == len(inputs)
    if not (has_one_answer and all(_is_real(x.dtype) for x in inputs[:count])):
        return None
    if len(inputs) == 1:
        return lambda a: [sorting.sort(a, axis)]
    counts = (iota := inputs[1].node) and iota.kind == "iota" and iota.params["dimension"] == axis
    if counts and (len(inputs), count) == (2, 1) and not node.outputs[0].live_users:
        return lambda a, iota: [sorting.sort(a, axis), sorting.argsort(a, axis, dtype=iota.dtype)]
    return lambda *arrays: sorting.sort_by_keys([*arrays[:count]], [*arrays[count:]], axis=axis)


@raises("top_k")
def top_k(node: Node) -> Function | None:
    options = {"k": node.params["k"], "axis": node.params["axis"]}
    return functools.partial(sorting.top_k, **options) if _is_real(node.inputs[0].dtype) else None


@raises("argmax", "argmin")
def extreme(node: Node) -> Function | None:
    op, (axis,) = getattr(sorting, node.kind), node.params["axes"]
    if not _is_real(node.inputs[0].dtype):
        return None
    return lambda a: [op(a, int(axis)).astype(node.params["index_dtype"])]


@raises("cumsum", "cumprod", "cumlogsumexp")
def cumulative(node: Node) -> Function | None:
    op = getattr(running, node.kind, running.logcumsumexp)
    axis, dtype = node.params["axis"], node.inputs[0].dtype
    if not _is_real(dtype):
        return None
    turn = functools.partial(jnp.flip, axis=axis) if node.params["reverse"] else lambda x: x
    return lambda a: [turn(op(turn(a), axis))]


@raises("median", "quantile")
def quantile(node: Node) -> Function | None:
    """A call does not record its options, so those that give its shape are tried in turn."""
    name = node.params["name"]
    if len(node.inputs) != 1 + (name == "quantile") or not node.inputs[0].aval.size:
        return None
    # JAX finds the ranks in q's own type, and the op in float32.
    if any(dtypes.is_half(q.dtype) for q in node.inputs[1:]):
        return None
    for vmaps, options in _options_for(node):
        if is_call_of(node, _mapped(getattr(jnp, name), vmaps, options)):
            op = _mapped(getattr(sorting, name), vmaps, options)
            return lambda *arrays: [op(*arrays)]
    return None


def _options_for(node: Node) -> Iterator[tuple[int, dict[str, Any]]]:
    (a, *q), y = node.inputs, node.outputs[0]
    methods = [{"method": method} for method in sorting.METHODS] if q else [{}]
    for vmaps in range(min(_MOST_VMAPS + 1, len(a.shape))):
        example = checks.Spec(a.shape[vmaps:], a.dtype)
        for axis, keepdims in itertools.product([*range(example.ndim), None], [False, True]):
            own = reduced_shape(example, checks.axes(example, axis), keepdims)
            if y.shape == (*a.shape[:vmaps], *(q[0].shape if q else ()), *own):
                yield from ((vmaps, {"axis": axis, "keepdims": keepdims, **x}) for x in methods)


def _mapped(fn: Callable[..., Array], vmaps: int, options: dict[str, Any]) -> Callable[..., Array]:
    def call(a: Array, *q: Array) -> Array:
        each = _mapped(fn, vmaps - 1, options)
        return jax.vmap(lambda a: each(a, *q))(a) if vmaps else fn(a, *q, **options)

    return call


@raises("random_bits")
def bits(node: Node) -> Function:
    shape, width = tuple(node.params["shape"]), node.params["bit_width"]
    return lambda keys: [random_bits(keys, shape=shape, width=width)]


@raises("scatter-add")
def mapped_segment_sum(node: Node) -> Function | None:
    """XLA adds these one strided element at a time."""
    (totals, _, values), numbers = node.inputs, node.params["dimension_numbers"]
    shared = lax.ScatterDimensionNumbers((0,), (1,), (1,))
    own = lax.ScatterDimensionNumbers((), (1,), (1,), (0,), (0,))
    is_plain = numbers in (shared, own) and node.params["mode"] != lax.GatherScatterMode.CLIP
    if not (is_plain and len(values.shape) == 2 and totals.shape[:-1] == values.shape[:-1]):
        return None
    # XLA cancels a transpose with the one that vmap made.
    was_transposed = values.kind == "transpose"

    def add(totals: Array, ids: Array, values: Array) -> list[Array]:
        ids, values = (x.T if was_transposed else x for x in (ids[..., 0], values))
        return [running.add_by_segment(totals, ids, values, axis=int(not was_transposed))]

    return add if len(totals.shape) == 2 and values.aval.size >= totals.aval.size else None
