"""A causal language model like GPT-2, with its norms before each branch."""

from typing import NamedTuple

import jax.numpy as jnp

from models.layers import Layers, Tensor


class Size(NamedTuple):
    layers: int = 4
    width: int = 256
    heads: int = 8
    vocabulary: int = 1000
    length: int = 128
    dropout: float = 0.1


def gpt(net: Layers, ids: Tensor, size: Size) -> Tensor:
    """The logits of each next token."""
    layers, width, heads, vocabulary, length, rate = size

    def attention(name: str, x: Tensor) -> Tensor:
        mixed = net.causal_attention(name, net.layer_norm(f"{name}_norm", x), heads, rate)
        return net.dropout(f"{name}_dropout", mixed, rate)

    def feed_forward(name: str, x: Tensor) -> Tensor:
        x = net.ops.gelu(net.dense(f"{name}_up", net.layer_norm(f"{name}_norm", x), 4 * width))
        x = net.dense(f"{name}_down", net.dropout(f"{name}_hidden_dropout", x, rate), width)
        return net.dropout(f"{name}_dropout", x, rate)

    x = net.embed("tokens", ids, vocabulary, width)
    x += net.embed("positions", jnp.arange(ids.shape[1]), length, width)
    x = net.dropout("dropout", x, rate)
    for number in range(layers):
        x += attention(f"layer{number}.attention", x)
        x += feed_forward(f"layer{number}.mlp", x)
    return net.dense("head", net.layer_norm("norm", x), vocabulary)
