"""Llama (Touvron et al., 2023). The layers and sizes have the names of transformers."""

from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from models.layers import Tensor
from models.op_layers import OpLayers

# Each layer's keys and values, of shape [batch, capacity, key heads, dim].
Cache: TypeAlias = list[tuple[Array, Array]]


class Size(NamedTuple):
    num_hidden_layers: int
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int
    vocab_size: int
    tie_word_embeddings: bool = False
    rms_norm_eps: float = 1e-5
    rope_theta: float = 10000.0


def llama(net: OpLayers, ids: Tensor, size: Size) -> Tensor:
    """The logits of each next token."""
    return logits(net, decode(net, ids, size)[0], size)


def empty_cache(size: Size, batch: int, capacity: int) -> Cache:
    shape = batch, capacity, size.num_key_value_heads, size.hidden_size // size.num_attention_heads
    return [(jnp.zeros(shape), jnp.zeros(shape)) for _ in range(size.num_hidden_layers)]


def decode(
    net: OpLayers, ids: Tensor, size: Size, cache: Cache | None = None, start: Array | int = 0
) -> tuple[Tensor, Cache]:
    """The hidden states of `ids`, which follow `start` cached tokens, and the cache with them."""
    x, filled = net.embed("embed_tokens", ids, size.vocab_size, size.hidden_size), []
    for number in range(size.num_hidden_layers):
        x, cached = block(net, f"layers.{number}", x, size, cache and cache[number], start)
        filled.append(cached)
    return net.rms_norm("norm", x, size.rms_norm_eps), filled


def block(
    net: OpLayers, layer: str, x: Tensor, size: Size, cached: Any = None, start: Array | int = 0
) -> tuple[Tensor, tuple[Array, Array]]:
    """One layer's result, and its keys and values."""
    ops, width, tokens = net.ops, size.hidden_size, x.shape[:2]
    dim, positions = width // size.num_attention_heads, start + np.arange(tokens[1], dtype="i4")

    def dense(name: str, x: Tensor, features: int) -> Tensor:
        return net.dense(f"{name}_proj", x, features, has_bias=False)

    def norm(name: str, x: Tensor) -> Tensor:
        return net.rms_norm(name, x, size.rms_norm_eps)

    def attention(name: str, x: Tensor) -> tuple[Tensor, Any]:
        heads = size.num_attention_heads, size.num_key_value_heads, size.num_key_value_heads
        query, key, value = (
            dense(f"{name}.{part}", x, count * dim).reshape(*tokens, count, dim)
            for part, count in zip("qkv", heads, strict=True)
        )
        query, key = (ops.rope(y, positions, base=size.rope_theta) for y in (query, key))
        if cached is None:
            mixed = ops.dot_product_attention(query, key, value, is_causal=True)
        else:
            key = lax.dynamic_update_slice_in_dim(cached[0], key, start, axis=1)
            value = lax.dynamic_update_slice_in_dim(cached[1], value, start, axis=1)
            is_past = jnp.arange(key.shape[1]) <= positions[:, None]
            mixed = ops.dot_product_attention(query, key, value, mask=is_past)
        return dense(f"{name}.o", mixed.reshape(x.shape), width), (key, value)

    def feed_forward(name: str, x: Tensor) -> Tensor:
        gate, up = (dense(f"{name}.{part}", x, size.intermediate_size) for part in ("gate", "up"))
        return dense(f"{name}.down", ops.swiglu(gate, up), width)

    update, cached = attention(f"{layer}.self_attn", norm(f"{layer}.input_layernorm", x))
    x = x + update
    return x + feed_forward(f"{layer}.mlp", norm(f"{layer}.post_attention_layernorm", x)), cached


def logits(net: OpLayers, hidden: Tensor, size: Size) -> Tensor:
    if size.tie_word_embeddings:
        table = net.table("embed_tokens", size.vocab_size, size.hidden_size)
        return net.ops.matmul(hidden, table.T)
    return net.dense("lm_head", hidden, size.vocab_size, has_bias=False)
