"""`jprim.keras.convert`: a converted model trains, evaluates and predicts as it did."""

import os
import pickle

import jax
import numpy as np
import pytest

import jprim
from tests import harness

os.environ["KERAS_BACKEND"] = "jax"
import keras
from keras import layers

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(16, 6, 6, 3)).astype(np.float32), RNG.integers(0, 3, 16)
OPS = {"conv2d", "batch_norm", "group_norm", "max_pool2d", "dropout", "layer_norm", "linear"}


def build(**options):
    keras.utils.set_random_seed(0)
    x = inputs = keras.Input(X.shape[1:])
    for layer in (
        layers.Conv2D(4, 3, use_bias=False),
        layers.BatchNormalization(momentum=0.5),
        layers.MaxPooling2D(),
        layers.GroupNormalization(2),
        layers.Dropout(0.25, seed=1),
        layers.Flatten(),
        layers.LayerNormalization(),
        layers.Dense(3),
    ):
        x = layer(x)
    return compiled(keras.Model(inputs, x), **options)


def compiled(model, **options):
    model.compile(
        keras.optimizers.SGD(0.05),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        **options,
    )
    return model


@pytest.fixture
def raised(monkeypatch):
    """The ops in the steps that Keras has traced."""
    names = set()

    def recording(step):
        def recomposed(*args):
            names.update(harness.ops_in(jprim.recompose(step), *args))
            return jprim.recompose(step)(*args)

        return recomposed

    monkeypatch.setattr(jprim.keras, "recompose", recording)
    return names


def trained(model):
    losses = []
    log = keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: losses.append(logs["loss"]))
    model.fit(X, Y, batch_size=8, epochs=2, shuffle=False, verbose=0, callbacks=[log])
    losses.append(model.evaluate(X, Y, verbose=0))
    return [np.float32(losses), model.predict(X, verbose=0), *model.get_weights()]


@pytest.mark.thorough
@pytest.mark.parametrize("steps", [1, 2])
def test_a_converted_model_gives_what_it_did(steps, raised):
    model = build(steps_per_execution=steps)
    assert jprim.keras.convert(model) is model
    if steps == 2:
        compiled(model, steps_per_execution=steps)
    harness.assert_close(trained(model), trained(build(steps_per_execution=steps)), floor=2e-4)
    assert raised >= OPS | {f"{op}_grad" for op in OPS}


@pytest.mark.thorough
def test_mixed_precision(raised):
    keras.mixed_precision.set_global_policy("mixed_bfloat16")
    try:
        ours, theirs = (trained(model)[0] for model in (jprim.keras.convert(build()), build()))
    finally:
        keras.mixed_precision.set_global_policy("float32")
    np.testing.assert_allclose(ours, theirs, 0.03)
    assert {"conv2d_grad", "linear_grad"} <= raised


def test_a_model_that_has_run_is_converted_and_saves_as_plain_keras(tmp_path, raised):
    model = build()
    wanted = model.predict(X, verbose=0)
    harness.assert_close(jprim.keras.convert(model).predict(X, verbose=0), wanted)
    assert "batch_norm" in raised
    model.save(tmp_path / "model.keras")
    assert b"jprim" not in (tmp_path / "model.keras").read_bytes() + pickle.dumps(model)
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_array_equal(loaded.predict(X, verbose=0), wanted)


@pytest.mark.thorough
def test_misuse_names_the_fix_and_leaves_the_model_usable(monkeypatch):
    model = build()
    wanted = jax.jit(model)(X)
    with pytest.raises(ValueError, match=r"predict runs a loop.*jprim\.keras\.convert"):
        jprim.recompose(model.predict)(X)
    for stateful in (model, lambda x, training: model(x, training=training)):
        with pytest.raises(ValueError, match=r"updates a Keras variable.*stateless_call"):
            jprim.recompose(stateful)(X, training=True)
    harness.assert_close(jax.jit(jprim.recompose(model))(X), wanted)
    with pytest.raises(TypeError, match=r"must be a keras\.Model"):
        jprim.keras.convert(layers.Dense(3))
    monkeypatch.setattr(keras.backend, "backend", lambda: "torch")
    with pytest.raises(ValueError, match="KERAS_BACKEND=jax"):
        jprim.keras.convert(model)
