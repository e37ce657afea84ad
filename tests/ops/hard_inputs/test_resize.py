import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jprim
from tests.harness import assert_close


@pytest.mark.parametrize("method", ["nearest", "linear", jax.image.ResizeMethod.LINEAR])
def test_it_is_jax_images_resize(method):
    image = np.random.default_rng(0).integers(0, 256, (7, 10, 3), np.uint8)
    ours, theirs = (lib.resize(image, (16, 3, 3), method) for lib in (jprim, jax.image))
    assert ours.dtype == theirs.dtype
    np.testing.assert_allclose(ours, theirs, rtol=1e-5)


def test_a_nan_or_an_infinity_reaches_only_the_results_near_it():
    x = np.float32([np.nan, 1, 2, 3, np.inf])
    y = jprim.resize(x, [15], "linear")
    thirds = np.arange(3, 10) / 3
    np.testing.assert_allclose(y, [*[np.nan] * 4, *thirds, *[np.inf] * 4], rtol=1e-6)


@pytest.mark.parametrize("old, new", [(90, 7), (64, 8), (1301, 2), (3, 70)])
@pytest.mark.slow
def test_many_taps_give_the_weighted_sum_and_its_transpose(old, new):
    with jax.enable_x64():
        weights = np.asarray(
            jax.jit(lambda x: jax.image.resize(x, (new, old), "linear"))(np.eye(old))
        )
    x, dy = (np.random.default_rng(0).normal(size=(2, n)).astype(np.float32) for n in (old, new))
    y, pullback = jax.vjp(lambda x: jprim.resize(x, (2, new), "linear"), x)
    assert_close([y, *pullback(dy)], [x @ weights.T, dy @ weights])
    x[:, 0] = np.nan
    is_nan = np.isnan(jprim.resize(x, (2, new), "linear"))
    np.testing.assert_array_equal(is_nan[0], weights[:, 0] > 1e-12)


def test_nearest_copies_the_element_at_each_centre():
    x = np.arange(82, dtype=np.float32) * -1
    np.testing.assert_array_equal(jprim.resize(x, [41], "nearest"), x[1::2])
    assert np.signbit(jprim.resize(x, [164], "nearest")[0])


def test_a_new_size_may_be_symbolic():
    double = lambda x: jax.value_and_grad(
        lambda x: jnp.sin(jprim.resize(x, (2 * x.shape[0], 3), "linear")).sum()
    )(x)
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 3"), np.float32)
    x = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)
    exported = jax.export.export(jax.jit(double))(spec)
    for actual, desired in zip(exported.call(x), double(x), strict=True):
        np.testing.assert_allclose(actual, desired, atol=1e-5)
