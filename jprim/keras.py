"""Keras 3 models on the JAX back end, computed by jprim."""

import functools
from typing import Any, TypeVar

import keras

from jprim.passes.recompose import recompose

__all__ = ["convert"]

M = TypeVar("M")


def convert(model: M) -> M:
    """Makes `fit`, `evaluate` and `predict` of `model` use `recompose`, and returns `model`.

    It may be called before or after `compile`. Saved files stay plain Keras, so convert a model
    again after loading it. With `run_eagerly=True` the model runs as it is written.
    """
    if not isinstance(model, keras.Model):
        raise TypeError(
            f"convert: model is {model!r:.80}, but must be a keras.Model. Use jprim.recompose "
            "for a function."
        )
    if (backend := keras.backend.backend()) != "jax":
        raise ValueError(
            f"convert: Keras uses the {backend} back end, but must use JAX: set "
            "KERAS_BACKEND=jax before importing keras."
        )
    converted: Any = model
    # Keras compiles each of its three steps through this method.
    converted._make_function = functools.partial(_make_function, model)
    converted.train_function = converted.test_function = converted.predict_function = None
    return model


def _make_function(model: Any, step: Any, *args: Any, **kwargs: Any) -> Any:
    if model.jit_compile and not model.run_eagerly:
        step = recompose(step)
    return type(model)._make_function(model, step, *args, **kwargs)
