"""However a layer's algebra is written it is raised, and a formula that differs is not."""

import functools
import inspect
import math
import operator
import random

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jprim
from tests.harness import ops_in
from tests.passes.recompose.programs import (
    check,
    check_on_either_side,
    with_gradient,
    with_gradient_ops,
)

RNG = np.random.default_rng(0)
X, (SCALE, BIAS) = (
    RNG.normal(size=(5, 6)).astype(np.float32),
    RNG.uniform(0.5, 2, (2, 6)).astype(np.float32),
)
KEY, MASK = jax.random.key(0), np.tri(5, dtype=bool)
LATER = ~MASK


class Speller(random.Random):
    """Writes algebra in a random way. Step number `wrong_step` changes its meaning."""

    def __init__(self, seed, wrong_step=None):
        super().__init__(seed)
        self.steps, self.wrong_step = 0, wrong_step

    def is_wrong(self):
        self.steps += 1
        return self.steps == self.wrong_step

    def _folded(self, combine, items):
        items = self.sample(items, len(items))
        while len(items) > 1:
            place = self.randrange(len(items) - 1)
            items[place : place + 2] = [combine(*items[place : place + 2])]
        return items[0]

    def product(self, *factors, over=()):
        factors = [*factors, *self.choice([(), (1.0,), (2.0, 0.5), (-1.0, -1.0)])]
        if self.is_wrong():
            factors[0] = jnp.abs(factors[0])
        if over and self.random() < 0.5:
            return self._folded(operator.mul, factors) / self._folded(operator.mul, over)
        inverse = self.choice([jnp.reciprocal, lambda x: 1 / x, lambda x: x**-1])
        return self._folded(operator.mul, [*factors, *map(inverse, over)])

    def sum(self, *terms, minus=()):
        if self.is_wrong():
            terms = (jnp.abs(terms[0]) * 1.5, *terms[1:])
        if minus and self.random() < 0.5:
            return self._folded(operator.add, terms) - self._folded(operator.add, minus)
        negative = self.choice([operator.neg, lambda x: -1 * x])
        return self._folded(operator.add, [*terms, *map(negative, minus)])

    def inverse_root(self, x):
        if self.is_wrong():
            return x**-0.4
        ways = lax.rsqrt, lambda x: 1 / jnp.sqrt(x), lambda x: x**-0.5, lambda x: jnp.sqrt(1 / x)
        return self.choice(ways)(x)

    def square(self, x):
        return self.choice([jnp.square, lambda x: x * x, lambda x: x**2, lambda x: x**2.0])(x)

    def mean(self, x, axis):
        total, count = x.sum(axis, keepdims=True), x.shape[axis] - self.is_wrong()
        return self.choice([lambda: total / count, lambda: total * (1 / count)])()


def standardized(s, x, scale, bias, axis):
    mean = s.mean(x, axis)
    centered = s.sum(x, minus=[mean])
    inverse = s.inverse_root(s.sum(s.mean(s.square(centered), axis), 1e-3))
    if s.random() < 0.5:
        return s.sum(s.product(centered, inverse, scale), bias)
    factor = s.product(inverse, scale)
    return s.sum(s.product(x, factor), bias, minus=[mean * factor])


def rms_norm(s, x, scale, bias):
    return s.product(x, scale, s.inverse_root(s.sum(s.mean(s.square(x), 1), 1e-3)))


def gelu(s, x, scale, bias):
    inner = s.product(s.sum(x, s.product(x, x, x, 0.044715)), math.sqrt(2 / math.pi))
    return s.product(x, s.sum(jnp.tanh(inner), 1.0), over=[2.0])


def dropout(s, x, scale, bias):
    return s.product(x, jax.random.bernoulli(KEY, 0.8, x.shape).astype(x.dtype), over=[0.8])


def softmax(s, x, scale, bias):
    exps = jnp.exp(s.sum(x, minus=[lax.stop_gradient(x.max(1, keepdims=True))]))
    return s.product(exps - 0.5 * s.is_wrong(), over=[exps.sum(1, keepdims=True)])


FORMULAS = {
    "layer_norm": functools.partial(standardized, axis=1),
    "batch_norm": functools.partial(standardized, axis=0),
    "rms_norm": rms_norm,
    "gelu": gelu,
    "dropout": dropout,
    "softmax": softmax,
}


def written(name, seed, wrong_step=None):
    return lambda *arrays: FORMULAS[name](Speller(seed, wrong_step), *arrays)


@pytest.mark.parametrize("name", FORMULAS)
def test_every_spelling_is_raised_with_its_backward_pass(name):
    for seed in range(8):
        ops = ops_in(jprim.recompose(with_gradient(written(name, seed))), X, SCALE, BIAS)
        assert sorted(ops) == with_gradient_ops([name]), seed


@pytest.mark.thorough
@pytest.mark.parametrize("name", FORMULAS)
def test_right_and_wrong_spellings_keep_their_values_and_gradients(name):
    for seed, wrong_step in enumerate([None, None, 1, 2, 3, 4, 5]):
        check_on_either_side(written(name, seed, wrong_step), X, SCALE, BIAS)


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm", "gelu"])
def test_a_step_that_changes_the_formula_leaves_it(name):
    for wrong_step in (1, 2, 3):
        assert name not in ops_in(jprim.recompose(written(name, 0, wrong_step)), X, SCALE, BIAS)


@pytest.mark.slow
@pytest.mark.parametrize(
    "shape, then",
    [
        ((5, 6), lambda y, x: y * SCALE + x),
        ((1, 5, 6), lambda y, x: y * x),
        ((2, 5, 6), lambda y, x: y * SCALE + x[0]),
        ((2, 5, 6), lambda y, x: y * x[..., :1]),
        ((1, 5, 6), lambda y, x: y * x[..., :1]),
        ((5, 6), lambda y, x: y * x[..., :1]),
    ],
    ids=["a residual", "a gate", "positions", "a mask", "one example's mask", "a mask of rows"],
)
def test_what_follows_a_layer_norm_does_not_make_it_a_group_norm(shape, then):
    x, other = np.random.default_rng(1).normal(size=(2, *shape)).astype(np.float32)
    ops = check_on_either_side(lambda x, other: then(jax.nn.standardize(x), other), x, other)
    assert sorted(ops) == with_gradient_ops(["layer_norm"])


def attend(x, change=lambda logits: logits, on_weights=lambda weights: weights):
    return on_weights(jax.nn.softmax(change((x * 0.5) @ (x / 3).T))) @ x


ATTENTIONS = {
    "a penalty": lambda x: attend(x, lambda s: s - 1e30 * (1 - MASK.astype(np.float32))),
    "two biases": lambda x: attend(x, lambda s: x[0, :5] + s + jnp.where(MASK, 0, -1e9)),
    "a masked softmax": lambda x: jax.nn.softmax(x @ x.T, where=np.tri(5, k=-1, dtype=bool)) @ x,
    "a masked softmax and a bias": lambda x: jax.nn.softmax(x @ x.T + x[0, :5], where=~MASK) @ x,
    "the mask applied again": lambda x: attend(
        x, lambda s: jnp.where(LATER, s, -1e9), lambda w: w * LATER
    ),
    "a soft cap": lambda x: attend(x, lambda s: jnp.tanh(s * (1 / 3)) * 3),
    "a head mask of ones": lambda x: attend(
        x, on_weights=lambda w: jnp.einsum("qk,q->qk", w, jnp.ones((2, 5)).astype(int)[1])
    ),
    "Haiku's dropout": lambda x: attend(
        x, on_weights=lambda w: jax.random.bernoulli(KEY, 0.8, w.shape) * w / 0.8
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_with(name):
    assert sorted(check(with_gradient(ATTENTIONS[name]), X)) == with_gradient_ops(
        ["dot_product_attention"]
    )


@pytest.mark.parametrize(
    "fn, op",
    [
        (lambda x, w: x * jax.nn.sigmoid(1.702 * x), "silu"),
        (lambda x, w: x / (1 + jnp.exp(-x)), "silu"),
        (lambda x, w: x - jax.nn.logsumexp(x, -1, keepdims=True), "log_softmax"),
        (lambda x, w: jnp.einsum("etd,edf->etf", jnp.sin(x), w), "matmul"),
    ],
)
def test_other_layers(fn, op):
    x, w = RNG.normal(size=(2, 3, 4, 4)).astype(np.float32)
    assert sorted(check(with_gradient(fn), x, w)) == with_gradient_ops([op])


@pytest.mark.parametrize(
    "layer",
    [
        lambda w, x: jax.vmap(lambda x: w @ x)(x),
        lambda w, x: jax.vmap(lambda x: jnp.tanh(2 * (w @ x)))(x),
        lambda w, x: jax.vmap(lambda x: w.T @ jax.nn.gelu(w @ x))(x),
        lambda w, x: jnp.einsum("bi,oi->bo", x, w),
        lambda w, x: jnp.tanh(jnp.einsum("bi,oi->bo", x, w)) @ w,
        lambda w, x: (x @ w.T).T,
    ],
    ids=["mapped", "with an activation", "two layers", "einsum", "einsum twice", "transposed"],
)
def test_the_batch_is_the_input_of_a_layer_without_a_bias(layer):
    w = X[:4] / 2
    assert jprim.explain(jprim.recompose(layer), w, X).rows[0].shapes == (X.shape, w.shape)
    check(with_gradient(layer), w, X)


def shifted_logsumexp(x, peak):
    return jnp.log(jnp.exp(x - peak[:, None]).sum(1)) + peak


SUMS_AND_GATES = {
    "logsumexp": (lambda x: jax.nn.logsumexp(x, 0), ["logsumexp"]),
    "masked": (lambda x: jax.nn.logsumexp(x[:, :5], 1, keepdims=True, where=MASK), ["logsumexp"]),
    "by hand": (lambda x: shifted_logsumexp(x, lax.stop_gradient(x.max(1))), ["logsumexp"]),
    "another shift": (lambda x: shifted_logsumexp(x, x.max(1) / 2), []),
    "gated": (lambda x: jnp.cos(x) * jax.nn.silu(x), ["swiglu"]),
    "gated by a row": (lambda x: jax.nn.silu(x) * x[0], ["silu"]),
}


@pytest.mark.parametrize("name", SUMS_AND_GATES)
def test_logsumexp_and_gated_units(name):
    fn, ops = SUMS_AND_GATES[name]
    assert sorted(check_on_either_side(fn, X)) == with_gradient_ops(ops)


def test_a_root_of_squares_is_not_opened():
    assert check(lambda x: jnp.sqrt(x * x) * jax.nn.sigmoid(x), X) == []


def here():
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno + 1}"


def test_explain_says_what_was_missed_and_where():
    places = []

    @jax.jit
    @jprim.recompose
    def model(x):
        places.append(here())
        x = (x - x.mean(1, keepdims=True)) / (x.std(1, keepdims=True) + 1e-6)
        places.append(here())
        x = (x - x.mean(0)) * lax.rsqrt(x.var(0, ddof=1) + 1e-6)
        weights = jax.nn.softmax(x @ x.T)
        places.append(here())
        return jnp.sin(x[None] @ x.T), weights @ x, weights

    for _ in range(2):
        report = jprim.explain(model, X)
        assert sorted((miss.source, miss.op, miss.reason[:20]) for miss in report.missed) == [
            (places[0], "layer_norm", "epsilon is added aft"),
            (places[1], "batch_norm", "the variance is not "),
            (places[2], "dot_product_attention", "a value inside it is"),
        ]
    assert "layer_norm: epsilon is added after the root" in str(report)


def test_nothing_is_missed_where_all_is_raised():
    layer = nn.Sequential([nn.Dense(6), nn.LayerNorm(), nn.gelu, nn.SelfAttention(2)])
    params = jax.eval_shape(layer.init, KEY, X)
    assert jprim.explain(jprim.recompose(with_gradient(layer.apply)), params, X).missed == []


def stacked(x, kernels, scale, reverse=False):
    def block(x, kernel):
        y = jax.nn.gelu(
            nn.LayerNorm(use_bias=False).apply({"params": {"scale": scale}}, x) @ kernel
        )
        return x + y, y.sum(0)

    last, sums = lax.scan(block, x, kernels, reverse=reverse)
    return last + sums.sum(0)


def recurrent(x, kernels, scale):
    def step(h, row):
        h = jax.nn.silu(h @ kernels[0].T + scale) + row
        return h, jax.nn.softmax(h)

    return lax.scan(step, jnp.zeros_like(x), x[:, None] * x)[1]


LOOPS = {
    "stacked layers": (stacked, ["layer_norm", "linear", "gelu"]),
    "reversed": (functools.partial(stacked, reverse=True), ["layer_norm", "linear", "gelu"]),
    "shared weights": (recurrent, ["linear", "silu", "softmax"]),
    "nested": (
        lambda x, *rest: lax.map(lambda x: stacked(x, *rest), jnp.stack([x, -x])),
        ["layer_norm", "linear", "gelu"],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LOOPS)
def test_a_differentiated_scan_is_raised_with_its_backward_pass(name):
    fn, ops = LOOPS[name]
    kernels = RNG.normal(0, 0.4, (3, 6, 6)).astype(np.float32)
    assert sorted(check(with_gradient(fn), X, kernels, SCALE)) == with_gradient_ops(ops)
