"""Two recurrent layers, as Flax, Keras and Haiku write them. Each library is imported on demand."""

import functools
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from models.variables import initialized

# From the width and an input [batch, steps, features], to `apply(params, x)` and the params.
Builder = Callable[[int, Any], tuple[Callable[..., Any], Any]]


def _flax(cell: str, width: int, x: Any) -> Any:
    import flax.linen as nn

    model = nn.Sequential([nn.RNN(getattr(nn, cell)(width)) for _ in range(2)])
    return model.apply, initialized(jax.eval_shape(model.init, jax.random.key(0), x))


def _keras(layer: str, width: int, x: Any) -> Any:
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    layers = [getattr(keras.layers, layer)(width, return_sequences=True) for _ in range(2)]
    model = keras.Sequential([keras.Input(x.shape[1:]), *layers])
    state = [variable.value for variable in model.non_trainable_variables]
    params = [variable.value for variable in model.trainable_variables]
    return lambda params, x: model.stateless_call(params, state, x)[0], params


def _haiku(core: str, width: int, x: Any) -> Any:
    import haiku as hk

    def network(x: Any) -> Any:
        x = jnp.swapaxes(x, 0, 1)
        for cell in [getattr(hk, core)(width) for _ in range(2)]:
            x, _ = hk.dynamic_unroll(cell, x, cell.initial_state(x.shape[1]))
        return jnp.swapaxes(x, 0, 1)

    model = hk.without_apply_rng(hk.transform(network))
    return model.apply, initialized(jax.eval_shape(model.init, jax.random.key(0), x))


NETWORKS: dict[str, Builder] = {
    "Flax LSTM": functools.partial(_flax, "OptimizedLSTMCell"),
    "Flax GRU": functools.partial(_flax, "GRUCell"),
    "Keras LSTM": functools.partial(_keras, "LSTM"),
    "Keras GRU": functools.partial(_keras, "GRU"),
    "Haiku LSTM": functools.partial(_haiku, "LSTM"),
    "Haiku GRU": functools.partial(_haiku, "GRU"),
}
