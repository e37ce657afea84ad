"""`jax.image.resize` is raised, and what only looks like it is not."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jprim
from tests.passes.recompose.programs import check, check_on_either_side, filled

X = filled(jax.ShapeDtypeStruct((2, 6, 9, 3), np.float32))
BOTH = ["resize", "resize_grad"]


def resizing(shape, method, **options):
    return functools.partial(jax.image.resize, shape=shape, method=method, **options)


RAISED = {
    "linear, larger": resizing((2, 12, 18, 3), "bilinear"),
    "nearest": resizing((2, 12, 3, 3), "nearest"),
    "linear, smaller": resizing((2, 4, 2, 3), "linear"),
    "without antialiasing": resizing((2, 13, 4, 3), "linear", antialias=False),
    "one axis": resizing((2, 6, 9, 7), "linear"),
    "nearest, one axis": resizing((5, 6, 9, 3), "nearest"),
    "under vmap": jax.vmap(resizing((9, 9 * 2, 3), "linear")),
    "nearest, under vmap": jax.vmap(resizing((12, 18, 3), "nearest")),
    "a square": lambda x: resizing((2, 12, 12, 3), "linear")(x[:, :, :6]),
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=pytest.mark.thorough if i > 1 else ()) for i, x in enumerate(RAISED)],
)
def test_resizing_is_raised_with_its_backward_pass(name):
    assert check_on_either_side(RAISED[name], X) == BOTH


@pytest.mark.thorough
def test_three_axes_and_half_types():
    assert set(check_on_either_side(resizing((2, 7, 4, 5), "trilinear"), X)) == set(BOTH)
    half = X.astype(jnp.bfloat16)
    assert check_on_either_side(RAISED["linear, larger"], half, tolerance=2e-2) == BOTH


def shifted(x):
    return jax.image.scale_and_translate(
        x, (2, 12, 9, 3), (1,), np.float32([2]), np.float32([0.5]), "linear"
    )


@pytest.mark.parametrize(
    "fn",
    [
        resizing((2, 12, 9, 3), "cubic"),
        shifted,
        lambda x: x[:, jnp.floor(jnp.arange(4.0) * 6 / 4).astype(int)],
    ],
    ids=["cubic", "shifted", "from the corner"],
)
def test_other_resampling_is_left(fn):
    assert "resize" not in check(fn, X)


@pytest.mark.parametrize(
    "x, weights", [((3, 2), (2,)), ((2,), (2,)), ((3, 2), (2, 1)), ((3, 2), (4, 2, 3))], ids=str
)
def test_masked_weights_of_any_rank_are_no_resizing(x, weights):
    arrays = filled([jax.ShapeDtypeStruct(shape, np.float32) for shape in (x, weights)])
    assert "resize" not in check(lambda x, w: x @ jnp.where(jnp.abs(w) > 1, w, 0), *arrays)


@pytest.mark.parametrize(
    "old, new", [((2048, 2048), (32, 32)), ((4096, 1000), (3, 1000)), ((32, 32), (2048, 2048))]
)
def test_a_large_factor_takes_no_more_memory_than_jax(old, new):
    def temporaries(fn):
        image, cotangent = (jax.ShapeDtypeStruct((1, *size, 3), np.float32) for size in (old, new))
        both = jax.jit(lambda x, dy: (fn(x), jax.vjp(fn, x)[1](dy)))
        return both.lower(image, cotangent).compile().memory_analysis().temp_size_in_bytes

    fn = resizing((1, *new, 3), "linear")
    ours = functools.partial(jprim.resize, shape=(1, *new, 3), method="linear")
    assert temporaries(ours) < 1.25 * temporaries(fn) + 2e6


def test_indices_that_jax_rounds_the_other_way_are_kept_and_explained():
    fn, x = resizing((41,), "nearest"), np.arange(82, dtype=np.float32)
    assert check(fn, x) == []
    (miss,) = jprim.explain(jprim.recompose(fn), x).missed
    assert "float32 may round" in miss.reason
