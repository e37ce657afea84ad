"""A logit of +inf gives what it gives in optax and JAX, or the limit where those vary."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jprim
from tests import harness

INF, NAN = np.inf, np.nan
ROWS = [INF, 0, 1], [0, INF, 1], [INF, 0, INF], [INF, 0, NAN], [INF, -INF, 1], [0, 0, 1]
LOGITS, LABELS = np.float32(ROWS), np.ones(len(ROWS), np.int32)
SOFT = np.tile(np.float32([0.2, 0.5, 0.3]), (len(ROWS), 1))

losses = partial(jprim.cross_entropy, reduction="none")
of_integers = partial(optax.softmax_cross_entropy_with_integer_labels, labels=LABELS)


def with_gradient(fn):
    def both(x):
        y, pullback = jax.vjp(fn, x)
        return y, *pullback(jnp.ones_like(y))

    return both


def probabilities(logits):
    """The gradient of logsumexp. Beside +inf, JAX 0.10 gives this limit of 0, and JAX 0.12 NaN."""
    with np.errstate(invalid="ignore"):
        exponentials = np.exp(np.float64(logits))
        return exponentials / exponentials.sum(-1, keepdims=True)


def assert_same(actual, desired):
    for a, d in zip(actual, desired, strict=True):
        np.testing.assert_allclose(a, d, 1e-6)


@pytest.mark.parametrize("implementation", ["native", "auto", "decomposition"])
@pytest.mark.parametrize("classes", [3, 70])
def test_class_numbers(implementation, classes):
    logits = np.pad(LOGITS, [(0, 0), (0, classes - 3)])
    with jprim.implementation(implementation):
        found, kernels = harness.run(with_gradient(partial(losses, labels=LABELS)), logits)
    assert bool(kernels) == (implementation == "native")
    np.testing.assert_array_equal(found[0][:5], [INF, NAN, INF, NAN, INF])
    assert_same(found, (of_integers(logits), probabilities(logits) - np.eye(classes)[LABELS]))


@pytest.mark.parametrize("implementation", ["auto", "decomposition"])
def test_logsumexp(implementation):
    with jprim.implementation(implementation):
        found, _ = harness.run(with_gradient(partial(jprim.logsumexp, axis=-1)), LOGITS)
    assert_same(found, (jax.nn.logsumexp(LOGITS, -1), probabilities(LOGITS)))


@pytest.mark.parametrize(
    "ours, theirs, has_kernel",
    [
        (partial(losses, labels=SOFT), partial(optax.softmax_cross_entropy, labels=SOFT), False),
        (jprim.softmax, jax.nn.softmax, True),
        (jprim.log_softmax, jax.nn.log_softmax, True),
    ],
    ids=["soft labels", "softmax", "log_softmax"],
)
@pytest.mark.parametrize("is_decomposed", [False, True])
def test_its_kin(ours, theirs, has_kernel, is_decomposed):
    fastest = "native" if has_kernel else "auto"
    with jprim.implementation("decomposition" if is_decomposed else fastest):
        found, kernels = harness.run(with_gradient(ours), LOGITS)
    assert bool(kernels) == (has_kernel and not is_decomposed)
    for a, d in zip(found, jax.jit(with_gradient(theirs))(LOGITS), strict=True):
        np.testing.assert_allclose(a[:5], d[:5], 1e-6)


SPELLINGS = {
    "optax": optax.softmax_cross_entropy_with_integer_labels,
    "picked": lambda x, labels: jnp.take_along_axis(jax.nn.log_softmax(x), labels[:, None], 1),
    "one-hot": lambda x, labels: optax.softmax_cross_entropy(x, jax.nn.one_hot(labels, 3)),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_recompose_keeps_what_each_spelling_gives(name):
    def both(x, labels):
        return with_gradient(lambda x: SPELLINGS[name](x, labels))(x)

    args = np.delete(LOGITS, 4, axis=0), LABELS[1:]
    assert "cross_entropy" in harness.ops_in(jprim.recompose(both), *args)
    assert_same(jax.jit(jprim.recompose(both))(*args), jax.jit(both)(*args))
