"""Outliers, confident predictions and ties: inputs on which a formula drops digits or gradients."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jprim
from tests import harness

either_way = pytest.mark.parametrize("implementation", ["native", "decomposition"])
N = 4096
ONE = np.ones(1, np.float32)


def across_examples(x):
    norm = lambda row: jprim.batch_norm(row, ONE, ONE, training=True, axis_name="i")[0]
    return jax.vmap(norm, axis_name="i")(x.reshape(N, 1, 1))


NORMS = {
    "layer_norm": jprim.layer_norm,
    "strided layer_norm": lambda x: jprim.layer_norm(jnp.stack([x] * 5, 1), axis=0)[:, 2],
    "batch_norm": lambda x: jprim.batch_norm(x[:, None], ONE, ONE, training=True)[0],
    "batch_norm with an axis name": across_examples,
    "group_norm": lambda x: jprim.group_norm(x.reshape(1, -1, 4), 1),
    "instance_norm": lambda x: jprim.instance_norm(x.reshape(1, 1, -1), channel_axis=1),
}


@either_way
@pytest.mark.parametrize("name", NORMS)
@pytest.mark.slow
def test_an_outlier_costs_a_norm_no_digits_wherever_it_is(name, implementation):
    def both_ways(x, grad):
        y, pullback = jax.vjp(lambda x: NORMS[name](x).ravel(), x)
        return y, *pullback(grad)

    with jprim.implementation(implementation):
        evaluate = jax.jit(both_ways)
        for places in ([0], [1], [N - 1], [0, 1, 2, N // 2, N - 1]):
            x, grad = np.random.default_rng(0).normal(size=(2, N)).astype(np.float32)
            x[places] = 3000
            y, grad_x = evaluate(x, grad)
            centered, others = np.float64(x) - np.float64(x).mean(), x < 100
            root = np.sqrt(centered.var() + 1e-5)
            wanted = (grad - grad.mean() - centered * np.mean(grad * centered) / root**2) / root
            np.testing.assert_allclose(y[others], centered[others] / root, 0, 2e-7)
            np.testing.assert_allclose(grad_x[others] * root, wanted[others] * root, 2e-6, 2e-6)


@either_way
def test_an_outlier_among_the_cotangents_costs_no_digits(implementation):
    x, grad = np.random.default_rng(0).normal(size=(2, N)).astype(np.float32)
    grad[0] = 3000
    with jprim.implementation(implementation):
        (grad_x,) = jax.jit(lambda x: jax.vjp(jprim.layer_norm, x)[1](grad))(x)
    y, root = (np.float64(x) - x.mean(dtype=float)) / x.std(dtype=float), x.std(dtype=float)
    wanted = (grad - grad.mean(dtype=float) - y * np.mean(grad * y)) / root
    np.testing.assert_allclose(grad_x[1:], wanted[1:], 1e-5, 1e-5)


def first_weight(logits):
    keys, values = logits.reshape(2, 1, 1), jnp.array([1, 0], logits.dtype).reshape(2, 1, 1)
    return jprim.dot_product_attention(jnp.ones((1, 1, 1), logits.dtype), keys, values).sum()


CONFIDENT = {
    "log_softmax": lambda x: jprim.log_softmax(x)[0],
    "softmax": lambda x: jprim.softmax(x)[0],
    "cross_entropy": lambda x: -jprim.cross_entropy(x, 0),
    "attention": first_weight,
}


@either_way
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("name", CONFIDENT)
def test_a_confident_class_keeps_its_gradient(name, dtype, implementation):
    x, tail = np.array([20, 0], dtype), 1 / (1 + np.exp(20))
    with jprim.implementation(implementation):
        gradients = jax.jit(lambda x: [d(CONFIDENT[name])(x) for d in (jax.grad, jax.jacfwd)])(x)
    tolerance = max(2 * float(jnp.finfo(dtype).eps), 1e-5)
    np.testing.assert_allclose(harness.as_float64(gradients), [[tail, -tail]] * 2, tolerance)


def test_a_confident_soft_label_keeps_its_gradient():
    gradient = jax.grad(jprim.cross_entropy)(np.float32([20, 0]), np.float32([1, 0]))
    np.testing.assert_allclose(gradient, np.array([-1, 1]) / (1 + np.exp(20)), 1e-5)


@either_way
@pytest.mark.parametrize("dtype", [np.float32, np.float16, jnp.bfloat16])
def test_a_pools_gradient_reaches_the_element_that_gave_its_result(dtype, implementation):
    inf, nan = np.inf, np.nan
    columns = {
        (-inf, -inf, 1, 2): (1, 0, 0, 1),
        (-inf, -inf, -inf, -inf): (1, 1, 0, 0),
        (-inf, jnp.finfo(dtype).min, -inf, -inf): (0, 2, 0, 0),
        (nan, 5, inf, nan): (1, 0, 0, 1),
        (0, 6e-8, 0, 0): (0, 2, 0, 0),
    }
    pool = functools.partial(jprim.max_pool1d, window=3, stride=2, padding=1)
    x, wanted = np.array(list(columns), dtype).T, np.array(list(columns.values())).T
    with jprim.implementation(implementation):
        gradient = jax.jit(jax.grad(lambda x: pool(x).sum()))(x)
        _, tangent = jax.jvp(pool, [x], [np.arange(x.size).reshape(x.shape).astype(dtype)])
    np.testing.assert_array_equal(np.float64(gradient), wanted)
    assert np.float64(tangent).sum() == np.vdot(wanted, np.arange(x.size))


@either_way
def test_padding_never_wins_in_two_dimensions(implementation):
    pool = functools.partial(jprim.max_pool2d, window=3, stride=2, padding=1, ceil_mode=True)
    with jprim.implementation(implementation):
        gradient = jax.grad(lambda x: pool(x).sum())(np.full((4, 4, 1), -np.inf, np.float32))
    np.testing.assert_array_equal(gradient[..., 0], np.outer([1, 1, 0, 1], [1, 1, 0, 1]))
