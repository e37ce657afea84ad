"""Whatever JAX can do to a function, it can do to the recomposed or frozen one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify

import jprim
from tests.passes.judge.helpers import assert_same, for_each, for_each_door, normal, spec


def pops_its_labels(w, batch):
    labels = batch.pop("labels")
    return ((batch["x"] @ w - labels) ** 2).mean()


def updates_its_cache(w, cache):
    cache["x"] = cache["x"] + cache["labels"] @ w
    return cache


def appends_to_a_list(w, batch):
    batch["history"].append(batch["x"] @ w)
    return batch["history"]


@for_each_door
@pytest.mark.parametrize("fn", [pops_its_labels, updates_its_cache, appends_to_a_list])
def test_a_function_may_edit_the_containers_that_it_is_given(door, fn):
    w, batch = normal(4, 4), {"x": normal(2, 4), "labels": normal(2, 4) + 1, "history": []}
    before = jax.tree.map(np.copy, batch)
    assert_same(door(fn, w)(batch), jax.jit(fn)(w, batch))
    assert_same(batch, before, 0)


def recurrence(w, x):
    def step(h, _):
        return jnp.tanh(h @ w) / x[0, 0], None

    return lax.scan(step, x, None, 4)[0]


def cross_entropy(w, x):
    labels = (x[:, :1] * 100).astype(int)
    logits = x @ w
    return jax.nn.logsumexp(logits, 1) - jnp.take_along_axis(logits, labels, 1, mode="clip")[:, 0]


def norm_without_epsilon(w, x):
    return x / jnp.sqrt(jnp.mean(x * x, 1, keepdims=True)) * w[0]


def checked(w, x):
    y = jax.nn.relu(x @ w)
    checkify.check(x[0, 0] > 0, "x must be positive")
    return y


look_up = lambda w, x: w[(x[:, 0] * 100).astype(int)]
# The function, the checks, and a value for x's first row that fails them. 1 passes.
ERRORS = {
    "a look-up": (look_up, checkify.index_checks, 9),
    "a label": (cross_entropy, checkify.index_checks, 9),
    "a fused layer": (lambda w, x: jax.nn.relu(x @ w + w[0]), checkify.nan_checks, np.inf),
    "softmax": (lambda w, x: jax.nn.softmax(x * abs(w[0])), checkify.nan_checks, -np.inf),
    "a norm": (norm_without_epsilon, checkify.div_checks, 0),
    "a division in a recurrence": (recurrence, checkify.div_checks, 0),
    "a NaN in a recurrence": (recurrence, checkify.nan_checks, np.inf),
    "the user's check": (checked, checkify.user_checks, 0),
}


@for_each_door
@for_each("fn, checks, value", ERRORS)
@pytest.mark.slow
def test_checkify_finds_what_it_finds_in_plain_jax(door, fn, checks, value):
    w, good = normal(256, 256, spread=1 / 16), np.ones((32, 256), np.float32)
    bad = np.concatenate([np.full_like(good[:1], value), good[1:]])
    ours, plain = (jax.jit(checkify.checkify(f, checks)) for f in (door(fn, w), fn))
    found, wanted = ours(bad)[0].get_exception(), plain(w, bad)[0].get_exception()
    assert wanted is not None and type(found) is type(wanted)
    error, result = ours(good)
    assert error.get() is None
    assert_same(result, plain(w, good)[1])


CALLED_OPS = {
    "softmax": jprim.softmax,
    "linear": lambda x: jprim.linear(x, normal(256, 256)),
    "a gradient": lambda x: jax.vjp(jprim.layer_norm, normal(32, 256))[1](x),
}


@for_each("fn", CALLED_OPS)
def test_checkify_sees_into_an_op_that_is_called(fn):
    x = normal(32, 256)
    found = jax.jit(lambda x: checkify.checkify(fn, checkify.nan_checks)(x)[0])
    assert found(x).get() is None
    assert "nan" in found(np.full_like(x, np.nan)).get()


def batch_norm_and_mean(scale, x):
    mean = x.mean(0)
    return (x - mean) * lax.rsqrt(((x - mean) ** 2).mean(0) + 1e-5) * scale, mean


def batch_norm_and_variance(scale, x):
    mean, variance = x.mean(0), x.var(0)
    return jax.nn.relu((x - mean) * lax.rsqrt(variance + 1e-5) + scale), variance


def recurrence_and_count(h, w):
    step = lambda state, x: ((jnp.tanh(state[0] @ w + x), state[1] + x @ w), None)
    return lax.scan(step, (h, w[0]), w[:6])[0]


@pytest.mark.parametrize("fn", [batch_norm_and_mean, batch_norm_and_variance, recurrence_and_count])
def test_a_result_that_does_not_depend_on_the_mapped_argument_stays_unmapped(fn):
    args = normal(3, 128), normal(128, 128, spread=1 / 12)
    mapped = lambda f: jax.jit(jax.vmap(f, (0, None), (0, None)))(*args)
    assert_same(mapped(jprim.recompose(fn)), mapped(fn))
    assert_same(mapped(jprim.freeze(fn)), mapped(fn))


@pytest.mark.parametrize("keep", ["gelu_grad", "softmax_grad"])
def test_the_halves_of_a_derivative_may_run_in_different_versions(keep):
    fn = lambda x: jnp.square(jax.nn.softmax(jax.nn.gelu(x))).sum()
    x = normal(8, 16)
    partly = jprim.decompose(jprim.recompose(jax.grad(fn)), keep=keep)
    assert_same(jax.jit(partly)(x), jax.jit(jax.grad(fn))(x))


def test_a_checkpoint_is_differentiated_without_jit():
    fn, x = lambda x: jax.checkpoint(jax.nn.gelu)(x).sum(), normal(4)
    with jax.disable_jit():
        assert_same(jax.grad(jprim.recompose(fn))(x), jax.grad(fn)(x))


def test_a_jitted_model_stays_compiled_under_a_gradient_outside_jit(monkeypatch):
    model, alone = jax.jit(lambda x: jax.nn.gelu(jnp.sin(x))), []
    monkeypatch.setattr(jprim.gelu.primitive, "impl", lambda *_, **__: alone.append(1))
    jax.grad(jprim.recompose(lambda x: model(x).sum()))(normal(4))
    assert not alone


def test_the_graph_is_dumped_after_each_pass(monkeypatch, tmp_path):
    monkeypatch.setenv("JPRIM_DUMP", str(tmp_path / "graphs"))
    jax.eval_shape(jprim.recompose(lambda x: jax.nn.silu(x @ x)), spec(256, 256))
    texts = {x.stem.split("-")[-1]: x.read_text() for x in (tmp_path / "graphs").iterdir()}
    assert texts.keys() == {"trace", "raise", "fuse", "loops", "small_loops"}
    assert "= dot_general(" in texts["trace"] and "= jprim.linear(" in texts["raise"]
    assert "= jprim_region(" in texts["fuse"] and "jprim.fused_linear" in texts["fuse"]
