import jax
import numpy as np
import pytest
from scipy import special

import jprim

INF, NAN = np.inf, np.nan


@pytest.mark.parametrize("padding", [0, 100])
def test_infinities_nan_and_large_rows(padding):
    rows = [[-INF, -INF], [INF, 1], [INF, INF], [NAN, INF], [NAN, -INF], [3e38, 3e38], [-1e4, -1e4]]
    x = np.pad(np.float32(rows), [(0, 0), (0, padding)], constant_values=-INF)
    y = jprim.logsumexp(x, -1)
    np.testing.assert_allclose(y, [-INF, INF, INF, NAN, NAN, 3e38, np.log(2) - 1e4], rtol=1e-6)


def test_the_gradient_keeps_its_digits_far_from_zero():
    x = np.float32([1e6, 1e6 - 1, 1e6 - 3, -INF])
    gradient = jax.grad(jprim.logsumexp)(x)
    np.testing.assert_allclose(gradient, special.softmax(np.float64(x)), rtol=1e-6)


def test_what_is_left_out_brings_no_nan():
    x, b = np.float32([[1, NAN], [NAN, NAN]]), np.float32([[2, 0], [0, 0]])
    np.testing.assert_allclose(jprim.logsumexp(x, 1, b), [1 + np.log(2), -INF], rtol=1e-6)
    masked = lambda x: jprim.logsumexp(x, 1, where=b > 0).sum()
    np.testing.assert_array_equal(jax.grad(masked)(x), [[1, 0], [0, 0]])
    assert jprim.logsumexp(np.zeros(0, np.float32)) == -INF
    assert np.isnan(jprim.logsumexp(1.0, b=-1.0))
