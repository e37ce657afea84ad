"""A BERT sentence encoder written with jprim's ops, with weights from the Hugging Face hub."""

import json
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from jax import Array
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

import jprim

REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"

Weights = dict[str, Array]
Config = dict[str, Any]


def load() -> tuple[Weights, Config, Tokenizer]:
    """Downloads the model, or reads it from the hub's cache."""
    stored = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
    weights = {
        name: jnp.asarray(_transposed_if_dense(name, value))
        for name, value in stored.items()
        if name.startswith(("embeddings", "encoder")) and not name.endswith("position_ids")
    }
    config = json.loads(Path(hf_hub_download(REPOSITORY, "config.json")).read_bytes())
    return weights, config, Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))


def save(weights: Weights, path: Path) -> None:
    """Writes the weights under the names and in the layout that PyTorch's BertModel loads."""
    arrays = {name: _transposed_if_dense(name, np.asarray(w)) for name, w in weights.items()}
    save_file(arrays, path, metadata={"format": "pt"})


def _transposed_if_dense(name: str, value: np.ndarray) -> np.ndarray:
    # PyTorch stores a dense layer as [out, in], and jprim.linear takes [in, out].
    return np.ascontiguousarray(value.T) if name.startswith("encoder") else value


def tokenize(
    tokenizer: Tokenizer, sentences: Sequence[str], length: int
) -> tuple[np.ndarray, np.ndarray]:
    """Token ids, cut or padded to `length`, and which of them are not padding."""
    tokenizer.enable_truncation(length)
    tokenizer.enable_padding(length=length)
    encoded = tokenizer.encode_batch(list(sentences))
    ids = np.array([sentence.ids for sentence in encoded], np.int32)
    return ids, np.array([sentence.attention_mask for sentence in encoded], bool)


def embed(
    weights: Weights,
    config: Config,
    ids: Array,
    is_token: Array,
    key: Array | None = None,
    ops: ModuleType = jprim,
) -> Array:
    """A unit vector for each sentence. A `key` turns dropout on.

    The benchmarks pass other `ops`, to time the same model in plain JAX.
    """
    layers, heads = config["num_hidden_layers"], config["num_attention_heads"]
    keys = iter(() if key is None else jax.random.split(key, 1 + 3 * layers))

    def dropout(x: Array) -> Array:
        rate = config["hidden_dropout_prob"]
        return ops.dropout(x, next(keys, None), rate, training=key is not None)

    def dense(x: Array, name: str) -> Array:
        return ops.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    def norm(x: Array, name: str) -> Array:
        scale, bias = weights[f"{name}.LayerNorm.weight"], weights[f"{name}.LayerNorm.bias"]
        return ops.layer_norm(x, scale, bias, epsilon=config["layer_norm_eps"])

    def attention(x: Array, name: str) -> Array:
        parts = (dense(x, f"{name}.{part}") for part in ("query", "key", "value"))
        mixed = ops.dot_product_attention(
            *(part.reshape(*ids.shape, heads, -1) for part in parts),
            mask=is_token[:, None, None, :],
            dropout_rate=0 if key is None else config["attention_probs_dropout_prob"],
            dropout_key=next(keys, None),
        )
        return mixed.reshape(x.shape)

    def add_and_norm(x: Array, update: Array, name: str) -> Array:
        return norm(ops.add(x, dropout(dense(update, f"{name}.dense"))), name)

    positions = weights["embeddings.position_embeddings.weight"][: ids.shape[1]]
    first_segment = weights["embeddings.token_type_embeddings.weight"][0]
    x = ops.embedding(ids, weights["embeddings.word_embeddings.weight"])
    x = dropout(norm(ops.add(x, positions + first_segment), "embeddings"))
    for layer in (f"encoder.layer.{number}" for number in range(layers)):
        x = add_and_norm(x, attention(x, f"{layer}.attention.self"), f"{layer}.attention.output")
        hidden = ops.gelu(dense(x, f"{layer}.intermediate.dense"), approximate=False)
        x = add_and_norm(x, hidden, f"{layer}.output")

    pooled = jnp.mean(x, axis=1, where=is_token[..., None])
    return pooled / jnp.linalg.norm(pooled, axis=-1, keepdims=True)
