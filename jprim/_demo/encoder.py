"""A small transformer encoder that learns to fill the gaps in runs of consecutive numbers."""

from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jprim._demo import plain

VOCABULARY, LENGTH, BATCH = 64, 64, 32
WIDTH, HEADS, LAYERS = 128, 4, 2
DROPOUT = 0.1
GAP = VOCABULARY

Weights: TypeAlias = dict[str, Any]


def random_batch(rng: np.random.Generator) -> tuple[Any, Any]:
    """Sequences with one token in seven hidden, and the whole sequences."""
    whole = (rng.integers(VOCABULARY, size=(BATCH, 1)) + np.arange(LENGTH)) % VOCABULARY
    return np.where(rng.random(whole.shape) < 1 / 7, GAP, whole), whole


def initial_weights(rng: np.random.Generator) -> Weights:
    def dense(inputs: int, outputs: int) -> tuple[Any, Any]:
        return rng.normal(0, inputs**-0.5, (inputs, outputs)), np.zeros(outputs)

    def layer() -> Weights:
        return {
            "attention_norm": (np.ones(WIDTH), np.zeros(WIDTH)),
            "query_key_value": dense(WIDTH, 3 * WIDTH),
            "attention_out": dense(WIDTH, WIDTH),
            "feed_forward_norm": (np.ones(WIDTH), np.zeros(WIDTH)),
            "up": dense(WIDTH, 4 * WIDTH),
            "down": dense(4 * WIDTH, WIDTH),
        }

    weights = {
        "tokens": rng.normal(0, 1, (VOCABULARY + 1, WIDTH)),
        "positions": rng.normal(0, 0.1, (LENGTH, WIDTH)),
        "layers": [layer() for _ in range(LAYERS)],
        "head": dense(WIDTH, VOCABULARY),
    }
    return jax.tree.map(lambda w: jnp.asarray(w, jnp.float32), weights)


def loss(weights: Weights, tokens: Array, targets: Array, key: Array) -> Array:
    keys = iter(jax.random.split(key, 3 * len(weights["layers"])))

    def dropped(x: Array) -> Array:
        return plain.dropout(x, next(keys), DROPOUT)

    def attention(x: Array, layer: Weights) -> Array:
        heads = plain.linear(x, *layer["query_key_value"]).reshape(*x.shape[:2], 3, HEADS, -1)
        mixed = plain.dot_product_attention(
            *jnp.unstack(heads, axis=2), dropout_rate=DROPOUT, dropout_key=next(keys)
        )
        return plain.linear(mixed.reshape(x.shape), *layer["attention_out"])

    def feed_forward(x: Array, layer: Weights) -> Array:
        return plain.linear(jax.nn.gelu(plain.linear(x, *layer["up"])), *layer["down"])

    x = plain.embedding(tokens, weights["tokens"]) + weights["positions"]
    for layer in weights["layers"]:
        x += dropped(attention(plain.layer_norm(x, *layer["attention_norm"]), layer))
        x += dropped(feed_forward(plain.layer_norm(x, *layer["feed_forward_norm"]), layer))
    return plain.cross_entropy(plain.linear(x, *weights["head"]), targets)
