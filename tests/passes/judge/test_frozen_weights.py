"""A frozen function owns its weights as they were, holds them once, and prepares them once."""

import contextlib
import gc
import os
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jprim
from tests import harness
from tests.optional import nnx
from tests.passes.judge.helpers import assert_same, counted, for_each, normal

os.environ["KERAS_BACKEND"] = "jax"

import keras


def keras_model(*layers):
    dense = keras.layers.Dense(8, kernel_initializer="ones")
    model = keras.Sequential([keras.Input([4]), *layers, dense])
    return model, lambda: model.set_weights([2 * w for w in model.get_weights()])


def nnx_model():
    model = nnx.Linear(4, 8, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))

    def double():
        model.kernel[...] *= 2

    return model, double


def closure_over(make):
    def closure():
        model, double = make()
        return (lambda x: model(x)), double

    return closure


def closure_over_a_dict():
    params = {"w": jnp.ones((4, 8))}
    return (lambda x: x @ params["w"]), lambda: params.update(w=2 * params["w"])


def closure_over_a_numpy_array():
    w = np.ones((4, 8), np.float32)
    return (lambda x: x @ w), lambda: np.multiply(w, 2, out=w)


class Model:
    def __init__(self):
        self.layer = types.SimpleNamespace(w=jnp.ones((4, 8)))

    def __call__(self, x):
        return x @ self.layer.w

    def double(self):
        self.layer.w *= 2


def plain_object():
    return (model := Model()), model.double


def bound_method():
    return (model := Model()).__call__, model.double


@pytest.mark.parametrize("make", [keras_model, nnx_model])
@pytest.mark.parametrize("is_called_first", [True, False])
def test_a_model_is_kept_as_it_was(make, is_called_first):
    model, double = make()
    frozen = jprim.freeze(model)
    if is_called_first:
        frozen(jnp.ones((1, 4)))
    double()
    assert [frozen(jnp.ones((rows, 4)))[0, 0] for rows in (1, 2)] == [4, 4]
    assert model(jnp.ones((1, 4)))[0, 0] == 8


HIDDEN_WEIGHTS = {
    "a closure over Keras": closure_over(keras_model),
    "a closure over NNX": closure_over(nnx_model),
    "a closure over a dict": closure_over_a_dict,
    "a closure over NumPy": closure_over_a_numpy_array,
    "a plain object": plain_object,
    "a bound method": bound_method,
}


@contextlib.contextmanager
def may_refuse():
    """An error will do, if it says how to hand the weights over."""
    try:
        yield
    except (TypeError, ValueError) as error:
        assert "freeze" in str(error) and "pass" in str(error).lower()


@for_each("make", HIDDEN_WEIGHTS)
@pytest.mark.parametrize("is_called_first", [True, False])
def test_weights_that_are_not_passed_are_kept_as_they_were_or_refused(make, is_called_first):
    fn, double = make()
    frozen = jprim.freeze(fn)
    if is_called_first:
        assert frozen(jnp.ones((1, 4)))[0, 0] == 4
    double()
    for rows in 1, 2, 1:
        with may_refuse():
            assert frozen(jnp.ones((rows, 4)))[0, 0] == 4
    assert fn(jnp.ones((1, 4)))[0, 0] == 8


@pytest.mark.parametrize("is_stateless", [True, False])
def test_keras_may_go_on_predicting_and_training(is_stateless):
    (model, _), x = keras_model(keras.layers.BatchNormalization()), normal(3, 4)
    variables = model.trainable_variables, model.non_trainable_variables
    frozen = jprim.freeze(model.stateless_call, *variables) if is_stateless else jprim.freeze(model)
    output = lambda x: frozen(x)[0] if is_stateless else frozen(x)
    wanted = np.array(model(x))
    assert_same(output(x), wanted)
    model.predict(x, verbose=0)
    model.compile("sgd", "mse")
    model.fit(x, 0 * wanted, verbose=0)
    assert not np.allclose(model(x), wanted)
    assert_same([output(x), output(x[:1])], [wanted, wanted[:1]])


def uses_every_kind_of_weight(params, ids):
    return jnp.tanh(params["table"][ids] @ params["kernel"]) * params["scale"], params["scale"]


def parameters():
    return {"table": normal(64, 128), "kernel": normal(128, 128, spread=0.1), "scale": normal(128)}


decay = jax.jit(lambda params: jax.tree.map(lambda a: 0.9 * a, params), donate_argnums=0)
LOSSES = {
    "donated": decay,
    "deleted": lambda params: jax.tree.map(lambda a: a.delete(), params),
    "replaced": lambda params: params.update(scale=0 * params["scale"], table=None),
}


@for_each("lose", LOSSES)
@pytest.mark.parametrize("is_called_first", [True, False])
def test_nothing_that_happens_to_the_callers_arrays_matters(lose, is_called_first):
    fn, params, ids = uses_every_kind_of_weight, jax.tree.map(jnp.array, parameters()), np.arange(3)
    frozen = jprim.freeze(fn, params)
    if is_called_first:
        frozen(ids)
    jax.block_until_ready(lose(params))
    for some in ids, ids[:1]:
        assert_same(frozen(some), jax.jit(fn)(parameters(), some))


def test_a_weight_that_is_returned_may_be_donated():
    fn, ids = uses_every_kind_of_weight, np.arange(3)
    frozen = jprim.freeze(fn, parameters())
    jax.block_until_ready(decay(frozen(ids)))
    assert_same(frozen(ids), jax.jit(fn)(parameters(), ids))


def test_a_donating_function_inside_takes_nothing_from_the_caller():
    w = jnp.eye(8)
    double = jax.jit(lambda w: 2 * w, donate_argnums=0, out_shardings=w.sharding)
    frozen = jprim.freeze(lambda w, x: x @ double(w) + w[0], w)
    assert [frozen(jnp.ones((rows, 8)))[0, 0] for rows in (1, 2)] == [3, 3]
    assert not w.is_deleted() and w[0, 0] == 1


def held_bytes():
    """Arrays that share their memory count once."""
    gc.collect()
    shards = [shard.data for array in jax.live_arrays() for shard in array.addressable_shards]
    arrays = [x for x in shards if not jnp.issubdtype(x.dtype, jax.dtypes.prng_key)]
    return sum({x.unsafe_buffer_pointer(): x.nbytes for x in arrays}.values())


@pytest.mark.slow
def test_weights_are_held_once_for_all_shapes():
    before = held_bytes()
    params = {"table": normal(4096, 256), "kernel": normal(256, 4096), "scale": normal(4096)}
    size = sum(x.nbytes for x in params.values())
    frozen = jprim.freeze(uses_every_kind_of_weight, jax.tree.map(jnp.array, params))
    for rows in 1, 7, 64:
        jax.block_until_ready(frozen(np.arange(rows)))
        assert held_bytes() - before <= 1.1 * size
    del frozen
    assert held_bytes() - before <= 0.1 * size


@pytest.mark.slow
def test_a_long_preparation_does_not_keep_its_steps():
    before, sizes = held_bytes(), []

    def measured(w):
        sizes.append(sum(x.nbytes for x in jax.live_arrays()))
        return w

    def sinkhorn(w, x):
        for _ in range(10):
            w = w / w.sum(0)
            w = w / w.sum(1, keepdims=True)
        return x @ jax.pure_callback(measured, w, w)

    w, x = np.ones((512, 512), np.float32), np.ones((1, 512), np.float32)
    start = sum(x.nbytes for x in jax.live_arrays())
    frozen = jprim.freeze(sinkhorn, w)
    assert_same(frozen(x), x)
    assert max(sizes) - start <= 6 * w.nbytes
    assert held_bytes() - before <= 2.1 * w.nbytes


def test_a_value_that_many_layers_need_is_computed_once():
    calls = []

    def fn(w, x):
        h = counted(calls, w)
        for _ in range(12):
            h = jnp.tanh(h @ w)
            x = x + x @ (h @ w.T) / 8
        return x

    w, x = normal(64, 64, spread=1 / 8), normal(4, 64)
    frozen = jprim.freeze(fn, w)
    results = jax.block_until_ready([frozen(x), frozen(x)])
    assert len(calls) == 1
    assert_same(results, [jax.jit(fn)(w, x)] * 2)


def test_a_random_draw_of_fixed_operands_is_made_at_each_call():
    draw = lambda top: lax.rng_uniform(jnp.float32(0), top, (64,))
    for inner in draw, jax.jit(draw), lambda top: lax.map(draw, top[None])[0]:
        frozen = jprim.freeze(lambda top, x, inner=inner: x + inner(top), jnp.float32(1))
        assert (frozen(0.0) != frozen(0.0)).any()


def test_an_effect_of_fixed_operands_happens_at_each_call():
    seen = []

    def fn(w, x):
        jax.debug.callback(seen.append, w.sum())
        return x @ w

    frozen = jprim.freeze(fn, np.ones((4, 4), np.float32))
    jax.block_until_ready([frozen(np.ones(4, np.float32)) for _ in range(3)])
    jax.effects_barrier()
    assert seen == [16] * 3


@pytest.mark.parametrize("flag", ["jax_debug_nans", "jax_debug_infs"])
def test_a_masked_nan_among_the_fixed_values_is_not_reported(flag):
    fn = lambda w, x: x @ jnp.where(w > 0, jnp.log(w), 0)
    w, x = np.round(normal(16, 16)), normal(2, 16)
    with harness.jax_flags(**{flag: True}):
        assert_same(jprim.freeze(fn, w)(x), jax.jit(fn)(w, x))


def test_a_function_may_close_over_one_that_cython_compiled():
    generator = np.random.default_rng
    fn = lambda scale, x: scale * x * generator(0).random()
    np.testing.assert_allclose(jprim.freeze(fn, np.ones(3))(2.0), fn(np.ones(3), 2.0), 1e-6)
