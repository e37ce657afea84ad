"""Dropout's mask is jax.random.bernoulli's, however the key and the rate are given."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jprim
from tests import harness
from tests.optional import nnx

X = np.ones((37, 211), np.float32)


def mask_of(key, p, x=X):
    return jprim.dropout(x, key, p, return_mask=True)[1]


@pytest.mark.parametrize("implementation", ["native", "decomposition"])
@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
@pytest.mark.slow
def test_mask_is_bernoulli(make_key, implementation):
    key = make_key(2**31 - 5)
    with jprim.implementation(implementation):
        for p in (0.1, 0.5, 0.999, 1e-4, np.float32(0.3), np.float64(0.3), jnp.float32(0.7)):
            np.testing.assert_array_equal(
                mask_of(key, p), jax.random.bernoulli(key, 1 - p, X.shape)
            )
        mask, kernels = harness.run(mask_of, key, 0.3)
    np.testing.assert_array_equal(mask, jax.random.bernoulli(key, 1 - np.float32(0.3), X.shape))
    assert kernels == ({"dropout"} if implementation == "native" else set())


@pytest.mark.parametrize("implementation", ["native", "decomposition"])
def test_a_python_rate_is_subtracted_before_it_is_rounded(implementation):
    key = jax.random.key(0)
    draws = np.asarray(jax.random.uniform(key, X.shape))
    # Just above a small draw: rounding p to float32 first would put 1 - p on the draw itself.
    p = 1 - float(draws.min()) - 1e-9
    assert 1 - np.float32(p) <= draws.min() < np.float32(1 - p)
    with jprim.implementation(implementation):
        assert mask_of(key, p).sum() == 1


@pytest.mark.parametrize(
    "context",
    [
        jax.enable_x64,
        lambda: jax.threefry_partitionable(False),
        lambda: jax.default_prng_impl("rbg"),
        lambda: harness.jax_flags(jax_legacy_random_uniform=False),
    ],
    ids=["x64", "not partitionable", "rbg", "24-bit uniform"],
)
@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_mask_follows_the_configuration(context, make_key):
    with context():
        key = make_key(7)
        # A rate on a draw's own value tells 23 random bits from 24.
        p = 1 - float(np.sort(jax.random.uniform(key, X.shape).ravel())[1001])
        np.testing.assert_array_equal(mask_of(key, p), jax.random.bernoulli(key, 1 - p, X.shape))


def test_drops_what_flax_drops():
    key = jax.random.key(3)
    x = np.random.default_rng(0).normal(size=(4, 6, 8)).astype(np.float32)
    for broadcast_dims, axis in (((), None), ((1,), (0, 2))):
        layer = nnx.Dropout(0.2, broadcast_dims=broadcast_dims, deterministic=False)
        np.testing.assert_allclose(jprim.dropout(x, key, 0.2, axis=axis), layer(x, rngs=key), 1e-6)


def test_a_schedule_does_not_recompile():
    key = jax.random.key(0)
    calls = {
        jax.make_jaxpr(lambda p=p: jprim.dropout(X, key, p))().eqns[0].params["call"]
        for p in (0.1, 0.2)
    }
    assert len(calls) == 1


def test_a_rate_of_zero_needs_no_key():
    np.testing.assert_array_equal(jprim.dropout(X, p=0.0), X)


def test_a_concrete_array_rate_is_checked():
    with pytest.raises(ValueError, match=r"dropout: p is 1\.5"):
        jprim.dropout(X, jax.random.key(0), harness.on_cpu(1.5))


def test_gradient_of_the_rate():
    key = jax.random.key(0)
    kept = jax.random.bernoulli(key, 0.75, X.shape)
    dx, dp = jax.grad(lambda x, p: jprim.dropout(x, key, p).sum(), (0, 1))(X, 0.25)
    np.testing.assert_allclose(dx, kept / 0.75, 1e-6)
    np.testing.assert_allclose(dp, kept.sum() / 0.75**2, 1e-5)


def test_derivatives_do_not_count_as_key_reuse():
    def fn(x, key):
        return jax.jvp(lambda x: jprim.dropout(x, key), (x,), (x,))

    with jax.debug_key_reuse(True):
        y, tangent = jax.jit(fn)(X, jax.random.key(0))
        gradient = jax.jit(jax.grad(lambda x, key: jprim.dropout(x, key).sum()))(
            X, jax.random.key(0)
        )
        with pytest.raises(jax.errors.KeyReuseError):
            jax.jit(lambda key: jprim.dropout(jprim.dropout(X, key), key))(jax.random.key(0))
    np.testing.assert_array_equal(y, tangent)
    np.testing.assert_array_equal(y, gradient)
