"""Plain `lax` for the small equations that XLA would hand to a library or to its run time."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.random import threefry_prng_impl

from jprim.core import dtypes, jaxprs
from jprim.core.jaxprs import Equation
from jprim.graph import Graph
from jprim.graph.sharing import by_equation
from jprim.ops.sorting import total_order
from jprim.passes.derivatives import Function
from jprim.passes.loops import one_kernel, small_matrices
from jprim.passes.loops.one_kernel import LARGEST

# Gives a function of an equation's operands, or None if they are not that small.
Form: TypeAlias = Callable[[Equation], Function | None]

FORMS: dict[str, Form] = {}

_MOST_ROWS, _MOST_MATRICES = 8, 4
# A product of more multiply-adds is faster in a library, unless its sums have few terms.
_LITTLE_WORK, _FEW_TERMS = 2**10, 8
_MOST_WINDOWS = 64
_LONGEST_SORT = 32


def _form_of(*names: str) -> Callable[[Form], Form]:
    def register(form: Form) -> Form:
        FORMS.update(dict.fromkeys(names, form))
        return form

    return register


def winning_anywhere(equation: Equation) -> Function | None:
    """The form of an equation, if that is faster even outside a loop that is one kernel."""
    name = equation.primitive.name
    return FORMS[name](equation) if name == "dot_general" or FORMS.get(name) is _draw else None


def _mapped(fn: Callable[..., Any], count: int) -> Callable[..., Any]:
    return _mapped(jax.vmap(fn), count - 1) if count else fn


@_form_of("lu", "cholesky", "triangular_solve")
def _small_matrix(equation: Equation) -> Function | None:
    a, params = equation.invars[0].aval, equation.params
    is_small = 0 < a.shape[-1] == a.shape[-2] <= _MOST_ROWS and equation.outvars[0].aval.size
    is_real = a.dtype in ("float32", "float64")
    if not (is_small and is_real and math.prod(a.shape[:-2]) <= _MOST_MATRICES):
        return None

    def substitute(a: Array, b: Array) -> Array:
        # x @ a == b is a.T @ x.T == b.T.
        is_turned = not params["left_side"]
        is_flipped = params["transpose_a"] != is_turned
        a, b = a.T if is_flipped else a, b.T if is_turned else b
        x = small_matrices.substitute(a, b, params["lower"] != is_flipped, params["unit_diagonal"])
        return x.T if is_turned else x

    one = getattr(small_matrices, equation.primitive.name, substitute)
    return lambda *arrays: jax.tree.leaves(_mapped(one, a.ndim - 2)(*arrays))


@_form_of("lu_pivots_to_permutation")
def _permutation(equation: Equation) -> Function | None:
    pivots, size = equation.invars[0].aval, equation.params["permutation_size"]
    if not (0 < size <= _MOST_ROWS and 0 < pivots.size <= _MOST_ROWS * _MOST_MATRICES):
        return None

    def permutation(pivots: Array) -> list[Array]:
        # An element's origin is found by undoing the exchanges, from the last.
        order = lax.broadcasted_iota(np.int32, (*pivots.shape[:-1], size), pivots.ndim - 1)
        for k in reversed(range(pivots.shape[-1])):
            other = pivots[..., k : k + 1]
            order = jnp.where(order == k, other, jnp.where(order == other, k, order))
        return [order]

    return permutation


@_form_of("dot_general")
def _product(equation: Equation) -> Function | None:
    summed, batch = equation.params["dimension_numbers"]
    left, out = equation.invars[0].aval, equation.outvars[0].aval
    terms = math.prod(left.shape[axis] for axis in summed[0])
    is_written_out = terms * out.size > _LITTLE_WORK
    has_algorithm = not isinstance(equation.params["precision"], tuple | None)
    if one_kernel.is_by_vector(equation) or has_algorithm or out.dtype == bool or not left.size:
        return None
    if not out.size or (is_written_out and (terms > _FEW_TERMS or out.size > LARGEST)):
        return None
    examples = math.prod(left.shape[axis] for axis in batch[0])

    def laid_out(x: Array, side: int) -> Array:
        """(examples, terms, the rest)"""
        first = (*batch[side], *summed[side])
        x = x.transpose(*first, *(axis for axis in range(x.ndim) if axis not in first))
        return dtypes.cast(x, dtypes.compute_dtype(out.dtype)).reshape(examples, terms, -1)

    def multiply(a: Array, b: Array) -> list[Array]:
        a, b = laid_out(a, 0)[..., None], laid_out(b, 1)[:, :, None]
        if is_written_out:
            total = functools.reduce(lax.add, (a[:, k] * b[:, k] for k in range(terms)))
        else:
            total = lax.reduce_sum(a * b, [1])
        return [dtypes.cast(total.reshape(out.shape), out.dtype)]

    return multiply


@_form_of("scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max")
def _scatter(equation: Equation) -> Function | None:
    """Updates one window after another, as XLA does."""
    params, numbers = equation.params, equation.params["dimension_numbers"]
    operand, indices, updates = (x.aval for x in equation.invars)
    count = math.prod(indices.shape[:-1])
    is_few = 0 < count <= _MOST_WINDOWS and 0 < updates.size <= LARGEST and operand.size
    is_plain = isinstance(operand.dtype, np.dtype) and not params["update_consts"]
    if not (is_few and is_plain and indices.dtype in ("int32", "int64")):
        return None
    dropped = {*numbers.inserted_window_dims, *numbers.operand_batching_dims}
    sizes = (updates.shape[axis] for axis in numbers.update_window_dims)
    window = tuple(1 if axis in dropped else next(sizes) for axis in range(operand.ndim))
    counted = [axis for axis in range(updates.ndim) if axis not in numbers.update_window_dims]
    axes = (*numbers.scatter_dims_to_operand_dims, *numbers.operand_batching_dims)

    def combine(old: Array, new: Array) -> Array:
        if params["update_jaxpr"] is None:
            return new
        each = jax.vmap(functools.partial(jaxprs.evaluate, params["update_jaxpr"]))
        return each(old.ravel(), new.ravel())[0].reshape(window)

    def update(x: Array, item: tuple[Array, Array]) -> tuple[Array, None]:
        index, new = item
        zero = np.zeros((), indices.dtype)
        start = [index[axes.index(axis)] if axis in axes else zero for axis in range(x.ndim)]
        old = lax.dynamic_slice(x, start, window, allow_negative_indices=False)
        new = combine(old, new)
        if params["mode"] != lax.GatherScatterMode.CLIP:
            last = np.array([x.shape[axis] - window[axis] for axis in axes], indices.dtype)
            new = lax.select(((index >= 0) & (index <= last)).all(), new, old)
        return lax.dynamic_update_slice(x, new, start, allow_negative_indices=False), None

    @jax.jit
    def in_turn(x: Array, index: Array, new: Array) -> Array:
        return lax.scan(update, x, (index, new))[0]

    def scatter(x: Array, index: Array, new: Array) -> list[Array]:
        shape, batch = (*index.shape[:-1], 1), numbers.scatter_indices_batching_dims
        examples = (lax.broadcasted_iota(index.dtype, shape, axis) for axis in batch)
        index = jnp.concatenate([index, *examples], -1).reshape(count, len(axes))
        new = new.transpose(*counted, *numbers.update_window_dims).reshape(count, *window)
        if count == 1:
            return [update(x, (index[0], new[0]))[0]]
        return [in_turn(x, index, new)]

    return scatter


@_form_of("sort")
def _sort(equation: Equation) -> Function | None:
    """Compares every pair. An element's place is the number of those that come before it."""
    axis, avals = equation.params["dimension"], [x.aval for x in equation.invars]
    length, keys = avals[0].shape[axis], equation.params["num_keys"]
    is_real = all(_is_ordered(aval.dtype) for aval in avals[:keys])
    if not (is_real and 0 < length <= _LONGEST_SORT and 0 < avals[0].size * length <= LARGEST):
        return None

    def sort(*arrays: Array) -> list[Array]:
        arrays = tuple(jnp.moveaxis(x, axis, -1) for x in arrays)
        order = _order([_sort_key(x) for x in arrays[:keys]])
        return [jnp.moveaxis(_taken(x, order), -1, axis) for x in arrays]

    return sort


@_form_of("top_k")
def _top_k(equation: Equation) -> Function | None:
    x, axis, k = equation.invars[0].aval, equation.params["axis"], equation.params["k"]
    length = x.shape[axis]
    if not (_is_ordered(x.dtype) and k and length <= _LONGEST_SORT and x.size * length <= LARGEST):
        return None

    def top_k(x: Array) -> list[Array]:
        x = jnp.moveaxis(x, axis, -1)
        order = _order([~total_order(x)])[..., :k]
        return [jnp.moveaxis(y, -1, axis) for y in (_taken(x, order), order)]

    return top_k


def _is_ordered(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and (dtype.kind in "biuf" or dtype == jnp.bfloat16)


def _sort_key(x: Array) -> Array:
    """`lax.sort` takes the zeros to be equal, and every NaN to be last."""
    if dtypes.is_inexact(x.dtype):
        x = jnp.where(x != x, np.nan, jnp.where(x == 0, 0, x))
    return total_order(x)


def _order(keys: list[Array]) -> Array:
    """The stable order of the last axis, by the first key and then by the others."""
    places = lax.iota(np.int32, keys[0].shape[-1])
    is_before = places[:, None] < places
    for key in keys[::-1]:
        a, b = key[..., None], key[..., None, :]
        is_before = (a < b) | ((a == b) & is_before)
    ranks = is_before.sum(-2, np.int32)
    return jnp.where(ranks[..., None] == places, places[:, None], 0).sum(-2, np.int32)


def _taken(x: Array, order: Array) -> Array:
    return jnp.take_along_axis(x, order.astype(np.uint32), -1, mode="promise_in_bounds")


@_form_of("random_bits", "random_split", "random_fold_in")
@by_equation
def _draw(equation: Equation) -> Function | None:
    """Writes out the rounds of the hash, which JAX leaves as a loop on a CPU."""
    key, out, params = equation.invars[0].aval, equation.outvars[0].aval, equation.params
    if key.dtype != jax.random.key_dtype("threefry2x32") or not 0 < out.size <= LARGEST // 2:
        return None

    def each(fn: Callable[..., Array], key: Array, *options: Any) -> Array:
        return _mapped(lambda words: fn(words, *options), key.ndim)(jax.random.key_data(key))

    def bits(key: Array) -> list[Array]:
        return [each(threefry_prng_impl.random_bits, key, params["bit_width"], params["shape"])]

    def split(key: Array) -> list[Array]:
        return [_as_key(each(threefry_prng_impl.split, key, params["shape"]))]

    def fold_in(key: Array, data: Array) -> list[Array]:
        words = jnp.broadcast_to(jax.random.key_data(key), (*out.shape, 2))
        folded = _mapped(threefry_prng_impl.fold_in, out.ndim)
        return [_as_key(folded(words, jnp.broadcast_to(data, out.shape)))]

    forms: dict[str, Function] = {"bits": bits, "split": split, "fold_in": fold_in}
    form = forms[equation.primitive.name.removeprefix("random_")]
    with equation.ctx.manager:
        graph = Graph(jax.make_jaxpr(form)(*(x.aval for x in equation.invars)))
    for node in graph.live_nodes:
        if node.kind == "threefry2x32":
            graph.splice(_threefry, node.inputs, node)
    return functools.partial(one_kernel.call_apart, graph.edited())


def _as_key(words: Array) -> Array:
    return jax.random.wrap_key_data(words, impl="threefry2x32")


@jax.jit
def _threefry(*words: Array) -> list[Array]:
    """Threefry-2x32 with 20 rounds (Salmon et al., 2011)."""
    (first_key, second_key, a, b), word = jnp.broadcast_arrays(*words), np.uint32
    keys = first_key, second_key, lax.bitwise_xor(first_key ^ second_key, word(0x1BD11BDA))
    a, b = lax.add(a, keys[0]), lax.add(b, keys[1])
    for step in range(1, 6):
        for bits in (13, 15, 26, 6) if step % 2 else (17, 29, 16, 24):
            high, low = lax.shift_left(b, word(bits)), lax.shift_right_logical(b, word(32 - bits))
            a = lax.add(a, b)
            b = lax.bitwise_xor(lax.bitwise_or(high, low), a)
        a, b = lax.add(a, keys[step % 3]), lax.add(lax.add(b, keys[(step + 1) % 3]), word(step))
    return [a, b]
