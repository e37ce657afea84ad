"""Checkpoints from the Hugging Face hub, as the variables of `op_layers`.

The first call downloads a file, and later ones read it from the hub's cache.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

from models.variables import Variables

_STATISTICS = {"running_mean": "mean", "running_var": "var"}


def checkpoint(repository: str) -> dict[str, np.ndarray]:
    return load_file(hf_hub_download(repository, "model.safetensors"))


def config(repository: str) -> dict[str, Any]:
    return json.loads(Path(hf_hub_download(repository, "config.json")).read_bytes())


def size_from(config: Mapping[str, Any], kind: Any) -> Any:
    """A network's `Size`, whose fields are keys of the config."""
    return kind(**{field: config[field] for field in kind._fields})


def from_torch(stored: Mapping[str, np.ndarray]) -> Variables:
    """PyTorch's weights and running statistics in float32, with the channels last."""
    variables: Variables = {"params": {}, "batch_stats": {}}
    for name, value in stored.items():
        layer, _, part = name.rpartition(".")
        if part == "weight":
            part, value = _weight(layer, value)
        elif part != "bias" and part not in _STATISTICS:
            # Counters and indices, such as num_batches_tracked.
            continue
        layers = variables["batch_stats" if part in _STATISTICS else "params"]
        parts = layers.setdefault(layer, {})
        parts[_STATISTICS.get(part, part)] = value.astype(np.float32, order="C")
    return variables


def _weight(layer: str, value: np.ndarray) -> tuple[str, np.ndarray]:
    if value.ndim == 1:
        return "scale", value
    if "embed" in layer:
        return "embedding", value
    # PyTorch stores a dense layer as [out, in], and a kernel as [out, in, height, width].
    return "kernel", value.transpose(*range(2, value.ndim), 1, 0)


def to_torch(params: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """The weights under PyTorch's names and in its layout."""
    return {
        f"{layer}.{'bias' if part == 'bias' else 'weight'}": np.ascontiguousarray(
            np.moveaxis(value, (-1, -2), (0, 1)) if part == "kernel" else value
        )
        for layer, parts in params.items()
        for part, value in parts.items()
    }
