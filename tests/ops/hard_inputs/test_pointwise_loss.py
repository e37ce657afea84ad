"""Pointwise losses in their tails, at singular points and with ignored elements."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import jprim
from tests.ops.cases import pointwise_loss as reference

INF, NAN = np.inf, np.nan
sigmoid_loss = jprim.sigmoid_cross_entropy_with_logits


def check(loss, x, labels, values, slopes, **options):
    """Compares each element's float32 loss, and its slope in both modes, to relative accuracy."""

    def evaluate(x, labels):
        fn = lambda x: loss(x, labels, reduction="none", **options)
        y, forward = jax.jvp(fn, (x,), (jnp.ones_like(x),))
        return y, forward, jax.grad(lambda x: fn(x).sum())(x)

    results = jax.jit(evaluate)(np.float32(x), np.float32(labels))
    for actual, desired in zip(results, (values, slopes, slopes), strict=True):
        np.testing.assert_allclose(actual, desired, 2e-6, 1e-37)


# Both ends of the range of a probability, with either label.
CHANCES = np.float64(np.float32([1e-30, 1e-8, 0.5, 1 - 2**-24] * 2))
LABELS = np.repeat([0.0, 1.0], 4)


def test_bce_loss_near_0_and_1():
    slopes = (CHANCES - LABELS) / (CHANCES * (1 - CHANCES))
    check(jprim.bce_loss, CHANCES, LABELS, reference.bce_loss(CHANCES, LABELS), slopes)


def test_bce_loss_at_0_and_1():
    check(jprim.bce_loss, [0, 1, 0, 1], [0, 1, 1, 0], [0, 0, 100, 100], [1, -1, 0, 0])
    assert np.isnan(jprim.bce_loss(np.float32([-0.1, 1.1, NAN]), np.float32([0, 1, 0]))).all()


@pytest.mark.parametrize("epsilon", [1e-4, 1e-9])
def test_log_loss_keeps_its_epsilon(epsilon):
    p, labels = np.append(CHANCES, [0, 1, 0, 1]), np.append(LABELS, [0, 1, 1, 0])
    slopes = (1 - labels) / (1 - p + epsilon) - labels / (p + epsilon)
    values = reference.log_loss(p, labels, epsilon=epsilon)
    check(jprim.log_loss, p, labels, values, slopes, epsilon=epsilon)


def test_log_loss_of_a_perfect_prediction_without_epsilon():
    check(jprim.log_loss, [0, 1], [0, 1], [0, 0], [1, -1], epsilon=0)


def test_sigmoid_cross_entropy_in_both_tails():
    logits = np.tile([-3e38, -200, -60, -20, 0, 20, 60, 200, 3e38], 2)
    labels = np.repeat([0.0, 1.0], 9)
    slopes = np.where(labels, -special.expit(-logits), special.expit(logits))
    check(sigmoid_loss, logits, labels, reference.sigmoid_cross_entropy(logits, labels), slopes)
    assert jax.hessian(sigmoid_loss)(0.0, 1) == 0.25


def test_sigmoid_cross_entropy_of_infinite_and_ignored_logits():
    logits, labels = [INF, -INF, INF, -INF, NAN, INF], [1, 0, 0, 1, -100, -100]
    check(sigmoid_loss, logits, labels, [0, 0, INF, INF, 0, 0], [0, 0, 1, -1, 0, 0])


def test_ignored_labels_are_not_counted():
    mean = lambda labels: sigmoid_loss(np.zeros(3), labels, reduction="mean")
    np.testing.assert_allclose(mean(np.array([1, -100, -100])), np.log(2), 1e-6)
    assert mean(np.full(3, -100)) == 0
    # As an int8, this label would be -100.
    np.testing.assert_allclose(mean(np.full(3, 156, np.uint8)), np.log(2), 1e-4)


def test_huber_loss_of_errors_whose_square_overflows():
    errors = [1e30, -INF, 1e-18, 2, 0]
    check(
        jprim.huber_loss, errors, [0] * 5, [2e30, INF, 5e-37, 2, 0], [2, -2, 1e-18, 2, 0], delta=2
    )


def test_kl_div_of_impossible_outcomes():
    check(jprim.kl_div, [-INF, NAN, -INF], [0, 0, 0.5], [0, 0, INF], [0, 0, -0.5])
    logs, labels = [-INF, -1, -INF, -1], [-INF, -INF, -200, -200]
    check(jprim.kl_div, logs, labels, [0, 0, INF, 0], [0] * 4, log_target=True)
    assert jax.grad(jprim.kl_div, 1)(-INF, 0.0) == 0
    assert np.isnan(jprim.kl_div(-1.0, NAN))


def test_a_mean_is_finite_whenever_its_terms_are():
    huge = np.full(64, 3e38, np.float32)
    for loss in (jprim.huber_loss, sigmoid_loss):
        np.testing.assert_allclose(loss(huge, 0 * huge, reduction="mean"), 3e38, 1e-6)


def test_half_types_are_computed_in_float32():
    assert jprim.huber_loss(np.float16(6e4), np.float16(-6e4)) == 119999.5
    ones = jnp.ones(4096, jnp.bfloat16)
    assert jprim.huber_loss(ones, 0 * ones, reduction="sum") == 2048
    np.testing.assert_allclose(sigmoid_loss(np.float16(20), 1), np.exp(-20), 1e-6)
