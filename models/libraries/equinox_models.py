"""Equinox's one whole model, and an encoder that only joins its layers."""

from typing import Any

import equinox as eqx
import jax

from models.libraries.model import CLASSES, Model, integers, normal

WIDTH = 256


class Block(eqx.Module):
    attention: eqx.nn.MultiheadAttention
    mlp: eqx.nn.MLP
    norms: list[eqx.nn.LayerNorm]

    def __init__(self, key: Any) -> None:
        first, second = jax.random.split(key)
        self.attention = eqx.nn.MultiheadAttention(4, WIDTH, dropout_p=0.1, key=first)
        self.mlp = eqx.nn.MLP(WIDTH, WIDTH, 4 * WIDTH, 1, jax.nn.gelu, key=second)
        self.norms = [eqx.nn.LayerNorm(WIDTH), eqx.nn.LayerNorm(WIDTH)]

    def __call__(self, x: Any, *, key: Any) -> Any:
        x = jax.vmap(self.norms[0])(x + self.attention(x, x, x, key=key))
        return jax.vmap(self.norms[1])(x + jax.vmap(self.mlp)(x))


def _model(model: Any, inputs: Any, labels: Any, is_smooth: bool) -> Model:
    params, static = eqx.partition(model, eqx.is_array)

    def apply(params: Any, state: None, inputs: Any, key: Any, training: bool) -> Any:
        module = eqx.nn.inference_mode(eqx.combine(params, static), not training)
        keys = jax.random.split(key, len(inputs))
        return jax.vmap(lambda x, key: module(x, key=key))(inputs, keys), None

    return Model(apply, params, None, inputs, labels, is_smooth)


def mlp() -> Model:
    model = eqx.nn.MLP(784, CLASSES, 1024, 3, key=jax.random.key(0))
    return _model(model, normal(256, 784), integers(256), is_smooth=False)


def encoder() -> Model:
    model = eqx.nn.Sequential([Block(key) for key in jax.random.split(jax.random.key(0), 4)])
    return _model(model, normal(8, 128, WIDTH), integers(8, 128), is_smooth=True)
