"""BERT (Devlin et al., 2018). The layers and sizes have the names of transformers."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from models.op_layers import OpLayers


class Size(NamedTuple):
    num_hidden_layers: int
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    vocab_size: int
    max_position_embeddings: int = 512
    type_vocab_size: int = 2
    layer_norm_eps: float = 1e-12
    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1


def sentence_vectors(net: OpLayers, ids: Array, is_token: Array, size: Size) -> Array:
    """A unit vector for each sentence, from the mean of its tokens' hidden states."""
    hidden = hidden_states(net, ids, is_token[:, None, None, :], size)
    pooled = jnp.mean(hidden, axis=1, where=is_token[..., None])
    return pooled / jnp.linalg.norm(pooled, axis=-1, keepdims=True)


def tagger(net: OpLayers, ids: Array, size: Size, classes: int) -> Array:
    """The logits of each token's class."""
    return net.dense("classifier", hidden_states(net, ids, None, size), classes)


def hidden_states(net: OpLayers, ids: Array, mask: Array | None, size: Size) -> Array:
    ops, width = net.ops, size.hidden_size

    def norm(name: str, x: Array) -> Array:
        return net.layer_norm(f"{name}.LayerNorm", x, size.layer_norm_eps)

    def attention(name: str, x: Array) -> Array:
        parts = (net.dense(f"{name}.{part}", x, width) for part in ("query", "key", "value"))
        mixed = ops.dot_product_attention(
            *(part.reshape(*ids.shape, size.num_attention_heads, -1) for part in parts),
            mask=mask,
            **net.attention_dropout(name, size.attention_probs_dropout_prob),
        )
        return mixed.reshape(x.shape)

    def add_and_norm(name: str, x: Array, update: Array) -> Array:
        update = net.dense(f"{name}.dense", update, width)
        return norm(name, x + net.dropout(f"{name}.dropout", update, size.hidden_dropout_prob))

    positions = net.table("embeddings.position_embeddings", size.max_position_embeddings, width)
    segments = net.table("embeddings.token_type_embeddings", size.type_vocab_size, width)
    x = net.embed("embeddings.word_embeddings", ids, size.vocab_size, width)
    x = norm("embeddings", ops.add(x, positions[: ids.shape[1]] + segments[0]))
    x = net.dropout("embeddings.dropout", x, size.hidden_dropout_prob)
    for layer in (f"encoder.layer.{number}" for number in range(size.num_hidden_layers)):
        x = add_and_norm(f"{layer}.attention.output", x, attention(f"{layer}.attention.self", x))
        hidden = net.dense(f"{layer}.intermediate.dense", x, size.intermediate_size)
        x = add_and_norm(f"{layer}.output", x, ops.gelu(hidden, approximate=False))
    return x
