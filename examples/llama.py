"""Greedy text generation with a Llama written with jprim's ops, and SmolLM2's weights."""

import argparse
import functools
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from jax import Array, lax
from safetensors.numpy import load_file
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import jprim

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The conversation that the model was tuned on, up to where its answer starts.
CHAT = (
    "<|im_start|>system\n"
    "You are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n"
    "<|im_start|>user\n{}<|im_end|>\n"
    "<|im_start|>assistant\n"
)

Weights = dict[str, Array]
Config = dict[str, Any]
# Each layer's keys and values, of shape [batch, capacity, key heads, dim].
Cache = list[tuple[Array, Array]]


def load() -> tuple[Weights, Config, Tokenizer]:
    """Downloads the model, or reads it from the hub's cache. The weights become float32."""
    stored = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
    # PyTorch stores a dense layer as [out, in], and jprim.linear takes [in, out].
    weights = {
        name.removeprefix("model.").removesuffix(".weight"): jnp.asarray(
            (value.T if "_proj" in name else value).astype(np.float32, order="C")
        )
        for name, value in stored.items()
    }
    config = json.loads(Path(hf_hub_download(REPOSITORY, "config.json")).read_bytes())
    return weights, config, Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))


def tokenize(tokenizer: Tokenizer, question: str) -> list[int]:
    return tokenizer.encode(CHAT.format(question)).ids


def empty_cache(config: Config, batch: int, capacity: int) -> Cache:
    dim = config["hidden_size"] // config["num_attention_heads"]
    shape = batch, capacity, config["num_key_value_heads"], dim
    return [(jnp.zeros(shape), jnp.zeros(shape)) for _ in range(config["num_hidden_layers"])]


def decode(
    weights: Weights, config: Config, ids: Array, cache: Cache, start: Array | int
) -> tuple[Array, Cache]:
    """The hidden states of `ids`, which follow `start` cached tokens, and the cache with them."""
    dim = config["hidden_size"] // config["num_attention_heads"]
    positions = start + jnp.arange(ids.shape[1])

    def dense(x: Array, name: str) -> Array:
        return jprim.linear(x, weights[f"{name}_proj"])

    def norm(x: Array, name: str) -> Array:
        return jprim.rms_norm(x, weights[name], epsilon=config["rms_norm_eps"])

    def attention(x: Array, name: str, keys: Array, values: Array) -> tuple[Array, Array, Array]:
        query, key, value = (dense(x, f"{name}.{p}").reshape(*ids.shape, -1, dim) for p in "qkv")
        query, key = (jprim.rope(y, positions, base=config["rope_theta"]) for y in (query, key))
        keys = lax.dynamic_update_slice_in_dim(keys, key, start, axis=1)
        values = lax.dynamic_update_slice_in_dim(values, value, start, axis=1)
        is_past = jnp.arange(keys.shape[1]) <= positions[:, None]
        mixed = jprim.dot_product_attention(query, keys, values, mask=is_past)
        return dense(mixed.reshape(x.shape), f"{name}.o"), keys, values

    def feed_forward(x: Array, name: str) -> Array:
        return dense(jprim.swiglu(dense(x, f"{name}.gate"), dense(x, f"{name}.up")), f"{name}.down")

    x, filled = jprim.embedding(ids, weights["embed_tokens"]), []
    for number, cached in enumerate(cache):
        layer = f"layers.{number}"
        normed = norm(x, f"{layer}.input_layernorm")
        update, keys, values = attention(normed, f"{layer}.self_attn", *cached)
        filled.append((keys, values))
        x = jprim.add(x, update)
        x = jprim.add(x, feed_forward(norm(x, f"{layer}.post_attention_layernorm"), f"{layer}.mlp"))
    return norm(x, "norm"), filled


def logits(weights: Weights, hidden: Array) -> Array:
    """The scores of each next token. The output layer shares the embedding's table."""
    return jprim.matmul(hidden, weights["embed_tokens"].T)


def generate(
    weights: Weights, config: Config, prompt: Sequence[int], max_tokens: int
) -> Iterator[int]:
    """Yields the likeliest next token, up to and including the one that ends the answer."""

    # The cache has a fixed size, so this compiles twice: for the prompt, and for one token.
    @functools.partial(jax.jit, donate_argnames="cache")
    def step(weights: Weights, ids: Array, cache: Cache, start: int) -> tuple[Array, Cache]:
        hidden, cache = decode(weights, config, ids, cache, start)
        return logits(weights, hidden[:, -1]).argmax(-1), cache

    cache = empty_cache(config, 1, len(prompt) + max_tokens)
    unread, start = list(prompt), 0
    for _ in range(max_tokens):
        best, cache = step(weights, np.array([unread], np.int32), cache, start)
        token = best.item()
        yield token
        if token == config["eos_token_id"]:
            return
        unread, start = [token], start + len(unread)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default="What is the capital of France?")
    parser.add_argument("--max-tokens", type=int, default=100, help="the longest answer")
    args = parser.parse_args()
    if args.max_tokens < 1:
        parser.error(f"--max-tokens is {args.max_tokens}, but must be at least 1.")

    print(f"loading {REPOSITORY}", file=sys.stderr, flush=True)
    weights, config, tokenizer = load()
    prompt = tokenize(tokenizer, args.question)
    if len(prompt) + args.max_tokens > (limit := config["max_position_embeddings"]):
        sys.exit(
            f"the question has {len(prompt)} tokens and the answer up to {args.max_tokens}, but "
            f"the model reads {limit} in all: shorten the question, or lower --max-tokens."
        )
    # A character may span tokens, and the stream holds it back until it is whole.
    stream = DecodeStream(skip_special_tokens=True)
    for token in generate(weights, config, prompt, args.max_tokens):
        print(stream.step(tokenizer, token) or "", end="", flush=True)
    print()


if __name__ == "__main__":
    main()
