"""The sentence encoder all-MiniLM-L6-v2, with weights from the Hugging Face hub.

The network is in models/networks/bert.py.
"""

from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import numpy as np
from huggingface_hub import hf_hub_download
from jax import Array
from safetensors.numpy import save_file
from tokenizers import Tokenizer

import jprim
from models import pretrained
from models.networks import bert
from models.op_layers import OpLayers, keys_from

REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"

Weights = dict[str, Any]
Config = bert.Size


def load() -> tuple[Weights, Config, Tokenizer]:
    """Downloads the model, or reads it from the hub's cache."""
    weights = pretrained.from_torch(pretrained.checkpoint(REPOSITORY))["params"]
    del weights["pooler.dense"]
    config = pretrained.size_from(pretrained.config(REPOSITORY), bert.Size)
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    return jax.device_put(weights), config, tokenizer


def save(weights: Weights, path: Path) -> None:
    """Writes the weights under the names and in the layout that PyTorch's BertModel loads."""
    save_file(pretrained.to_torch(jax.device_get(weights)), path, metadata={"format": "pt"})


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
    dropout = {} if key is None else {"training": True, "key_of": keys_from(key)}
    net = OpLayers(ops, {"params": weights}, **dropout)
    return bert.sentence_vectors(net, ids, is_token, config)
