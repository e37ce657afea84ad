"""The biases and masks that attention is raised with, and those that it is not."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jprim
from tests.harness import ops_in
from tests.passes.recompose.programs import (
    check,
    check_on_either_side,
    evaluated,
    filled,
    with_gradient_ops,
)

ATTENTION, PARTS = "dot_product_attention", ["matmul", "softmax", "matmul"]
# The logits are [2, 5, 5]: square, so that a wrong axis still fits.
Q, K, V, *BIASES = filled(
    [jax.ShapeDtypeStruct(s, np.float32) for s in [*[(2, 5, 3)] * 3, (2, 5, 5), (5, 5), (2, 1, 5)]]
)
# The first query of the second example has no key.
HIDDEN = np.random.default_rng(0).random((2, 5, 5)) < 0.4
HIDDEN[1, 0] = True
OTHER = np.random.default_rng(1).random((2, 5, 5)) < 0.4
thorough = functools.partial(pytest.param, marks=pytest.mark.thorough)


def attention(on_logits, on_weights=lambda weights: weights):
    def attend(q, k, v, *biases):
        return on_weights(jax.nn.softmax(on_logits(q @ k.mT / 2, *biases))) @ v

    return attend


def ones():
    return jnp.ones((5, 5), bool)


SUMS = {
    "added and subtracted": lambda s, a, b, c: c + (s - a) - 2 * b + a,
    "three": lambda s, a, b, c: s + a + b + c,
    "twelve": lambda s, *biases: sum((jnp.sin(i * x) for i in range(4) for x in biases), s),
    "summed first": lambda s, a, b, c: (a + b) + (c + s),
    "one twice": lambda s, a, b, c: s + a + a,
    "from which the products are subtracted": lambda s, a, b, c: a - (b + s) + c,
    "a number": lambda s, a, b, c: s + 3.0 + a,
    "under a mask": lambda s, a, b, c: jnp.where(HIDDEN, -1e9, s + a - b + c),
}


@pytest.mark.parametrize("name", [x if i == 0 else thorough(x) for i, x in enumerate(SUMS)])
def test_any_number_of_biases(name):
    ops = check_on_either_side(attention(SUMS[name]), Q, K, V, *BIASES)
    assert sorted(ops) == with_gradient_ops([ATTENTION])


MASKS = {
    "negated": lambda s: jnp.where(HIDDEN, -1e9, s),
    "negated, with -inf": lambda s: jnp.where(HIDDEN & ~np.eye(5, dtype=bool), -jnp.inf, s),
    "not tril": lambda s: jnp.where(~jnp.tril(ones()), -jnp.inf, s),
    "triu": lambda s: jnp.where(jnp.triu(ones(), 1), -jnp.inf, s),
    "by position": lambda s: jnp.where(jnp.arange(5)[:, None] < jnp.arange(5), -1e9, s),
    "triu or padding": lambda s: jnp.where(jnp.triu(ones(), 1) | HIDDEN, -1e9, s),
}
NOT_CAUSAL = {
    "triu with the diagonal": lambda s: jnp.where(jnp.triu(ones()), -1e9, s),
    "triu further out": lambda s: jnp.where(jnp.triu(ones(), 2), -1e9, s),
    "tril hidden": lambda s: jnp.where(jnp.tril(ones()), -1e9, s),
    "triu allowed": lambda s: jnp.where(jnp.triu(ones(), 1), s, -1e9),
    "triu transposed": lambda s: jnp.where(jnp.triu(ones(), 1).T, -1e9, s),
    "triu and padding": lambda s: jnp.where(jnp.triu(ones(), 1) & HIDDEN, -1e9, s),
}


@pytest.mark.parametrize(
    "name", [x if i == 0 else thorough(x) for i, x in enumerate(MASKS | NOT_CAUSAL)]
)
def test_a_negated_mask(name):
    ops = check_on_either_side(attention((MASKS | NOT_CAUSAL)[name]), Q, K, V)
    assert sorted(ops) == with_gradient_ops([ATTENTION])


@pytest.mark.parametrize("name", MASKS | NOT_CAUSAL)
def test_only_a_mask_of_the_later_keys_is_causal(name):
    jaxpr = jax.make_jaxpr(jprim.recompose(attention((MASKS | NOT_CAUSAL)[name])))(Q, K, V)
    is_causal = name in MASKS and "negated" not in name
    assert f"is_causal={is_causal}" in str(jaxpr)


def test_a_negated_mask_may_be_applied_again():
    fn = attention(MASKS["negated"], lambda weights: jnp.where(HIDDEN, 0, weights))
    assert check(fn, Q, K, V) == [ATTENTION]


NEAR_MISSES = {
    "weights masked only after the softmax": attention(lambda s: s, lambda w: w * HIDDEN),
    "weights selected only after it": attention(lambda s: s, lambda w: jnp.where(HIDDEN, 0, w)),
    "the opposite mask after it": attention(MASKS["negated"], lambda w: w * HIDDEN),
    "another mask after it": attention(MASKS["negated"], lambda w: jnp.where(OTHER, 0, w)),
    "a fill that is an array": attention(lambda s: jnp.where(HIDDEN, BIASES[0], s)),
    "the products added twice": attention(lambda s: s + BIASES[0] + s),
    "a bias made of the products": attention(lambda s: s + BIASES[0] + jnp.sin(s)),
    "a scaled partial sum": attention(lambda s: 2 * (s + BIASES[0]) + BIASES[1]),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_keeps_only_its_parts(name):
    assert check(NEAR_MISSES[name], Q, K, V) == PARTS


def test_a_partial_sum_that_is_used_elsewhere_is_not_computed_twice():
    def fn(q, k, v, a, b, c):
        partial = q @ k.mT + a
        return jax.nn.softmax(partial + b + c) @ v, partial

    assert ops_in(jprim.recompose(fn), Q, K, V, *BIASES) == PARTS


def test_half_biases_do_not_overflow_where_the_logits_are_wider():
    def fn(q, k, v, low):
        logits = (q @ k.mT).astype(jnp.float32) + low + low
        return jax.nn.softmax(logits).astype(v.dtype) @ v

    arrays = [x.astype(np.float16) for x in (Q, K, V, np.where(HIDDEN, -65504, 0))]
    assert np.isfinite(evaluated(fn, *arrays)).all()
    assert check(fn, *arrays, tolerance=2e-2) == [ATTENTION]
