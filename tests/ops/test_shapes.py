"""`jprim.shapes`, against NumPy on random shapes, and on unknown and symbolic sizes."""

import math

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jprim import shapes

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

any_shape = st.lists(st.integers(0, 3), max_size=4).map(tuple)
A, C = jax.export.symbolic_shape("a, c")


def outcome(fn, *args, **kwargs):
    try:
        return fn(*args, **kwargs)
    except ValueError:
        return ValueError


@given(st.lists(any_shape, max_size=3))
def test_broadcast_is_numpys(given_shapes):
    assert outcome(shapes.broadcast, *given_shapes) == outcome(np.broadcast_shapes, *given_shapes)


@given(any_shape, any_shape, st.data())
def test_hiding_sizes_never_rejects_or_contradicts(x, y, data):
    hidden = [[data.draw(st.sampled_from([size, -1, None])) for size in shape] for shape in (x, y)]
    for fn in (shapes.broadcast, shapes.repeats, lambda x, y: shapes.align(x, y)[2]):
        if (known := outcome(fn, x, y)) is not ValueError:
            assert all(a in (b, None) for a, b in zip(fn(*hidden), known, strict=True))


@given(any_shape, st.data())
def test_align_places_a_run_of_axes(x, data):
    start = data.draw(st.integers(0, len(x)))
    stop = data.draw(st.integers(start, max(start, len(x) - (start == 0))))
    y = x[start:stop]
    placed = (1,) * start + y + (1,) * (len(x) - stop)
    assert shapes.align(x, y, axis=start) == (x, placed, x)
    assert shapes.align(y, x, axis=start) == (placed, x, x)
    assert shapes.split_at(x, start, len(y)) == tuple(map(math.prod, (x[:start], y, x[stop:])))


@given(any_shape, any_shape)
def test_repeats_and_reduce_axes_undo_each_other(small, large):
    if outcome(np.broadcast_to, np.ones(small), large) is ValueError:
        assert outcome(shapes.repeats, small, large) is ValueError
        assert outcome(shapes.reduce_axes, large, small) is ValueError
    else:
        assert np.tile(np.ones(small), shapes.repeats(small, large)).shape == large
        summed = np.ones(large).sum(shapes.reduce_axes(large, small), keepdims=True)
        assert summed.shape == shapes.extend_rank(small, len(large))


@given(any_shape, any_shape)
def test_broadcast_matrices_is_matmuls(x, y):
    result = outcome(shapes.broadcast_matrices, (*x, 2, 3), (*y, 3, 5))
    product = outcome(np.matmul, np.ones((*x, 2, 3)), np.ones((*y, 3, 5)))
    batch = None if product is ValueError else product.shape[:-2]
    assert result == (ValueError if batch is None else ((*batch, 2, 3), (*batch, 3, 5)))


@given(st.lists(st.integers(2, 4), max_size=4), st.data())
def test_layout_helpers(shape, data):
    array = np.arange(math.prod(shape)).reshape(shape)
    assert shapes.diagonal_stride(shape) == array[(1,) * len(shape)]
    axes = data.draw(st.permutations(range(-len(shape), 0)))
    assert shapes.permute(shape, axes) == array.transpose(axes).shape
    axis = data.draw(st.integers(-len(shape), len(shape)))
    rows, columns = shapes.flatten_2d(shape, axis)
    assert (rows, rows * columns) == (math.prod(shape[:axis]), array.size)
    if shape[axis:]:
        assert shapes.linear(shape, (columns, 7), axis=axis) == (*shape[:axis], 7)
        assert shapes.linear(shape, (columns + 4, 11), axis=axis, padded=True) == (*shape[:axis], 7)


@pytest.mark.parametrize(
    "result, wanted",
    [
        (shapes.broadcast((-1, None, -1, -1), (1, 3, 0, None)), (None, 3, 0, None)),
        (shapes.broadcast((A, 1, A, A), (1, C, 4, None)), (A, C, 4, A)),
        (shapes.broadcast((A,), (C,)), (jax.core.max_dim(A, C),)),
        (shapes.align((2, 3, 4), (4, 1), axis=2), ((2, 3, 4), (1, 1, 4), (2, 3, 4))),
        (shapes.align((2, 3, 4), (3, 1, 1), axis=1)[1], (1, 3, 1)),
        (shapes.align((2, 3), (2, 3), axis=1)[1], (2, 3)),
        (shapes.align((0, 5), (1, 5))[2], (0, 5)),
        (shapes.repeats((1, A, None), (C, A, 4)), (C, 1, None)),
        (shapes.reduce_axes((A, C, None), (1, 1)), (0, 1, 2)),
        (shapes.split_at((A, -1, 0, 2), 1), (A, None, 0)),
        (shapes.diagonal_stride((None, A, 3)), 3 * A + 4),
        (shapes.diagonal_stride((3, None)), None),
        (shapes.linear((A, None), (8, C)), (A, C)),
        (shapes.trim_trailing_ones((1, 1)), ()),
        (
            shapes.equal((A, 2), (A, 2))
            and not shapes.equal((A,), (C,))
            and not shapes.equal((1,), ()),
            True,
        ),
    ],
)
def test_special_sizes(result, wanted):
    assert result == wanted


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: shapes.broadcast((A + 1,), (A + 2,)), "do not broadcast"),
        (lambda: shapes.broadcast((2, -2)), "has size -2"),
        (lambda: shapes.broadcast((2.0,)), "must be an integer"),
        (lambda: shapes.broadcast(3), "sequence of sizes"),
        (lambda: shapes.align((2, 3), (3,), axis=-2), "axis is -2"),
        (lambda: shapes.align((2, 3), (3, 2), axis=1), "does not fit"),
        (lambda: shapes.extend_rank((2, 3), 1), "rank is 1"),
        (lambda: shapes.split_at((2, 3), 1, 2), "does not have 2 axes"),
        (lambda: shapes.broadcast_matrices((2,), (2, 2)), "at least 2 axes"),
        (lambda: shapes.permute((2, 3), (0, 0)), "each axis"),
        (lambda: shapes.flatten_2d((2, 3), 3), "out of range"),
        (lambda: shapes.linear((2, 3), (4, 5)), "takes 4 features"),
        (lambda: shapes.linear((2, 3), (3,)), "must be a matrix"),
        (lambda: shapes.linear((2, 3), (7, 3), padded=True), "too small"),
    ],
)
def test_what_is_provably_wrong_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()
