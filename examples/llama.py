"""Greedy text generation with a Llama computed by jprim's ops, and SmolLM2's weights.

The network is in models/networks/llama.py.
"""

import argparse
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

import jax
import numpy as np
from huggingface_hub import hf_hub_download
from jax import Array
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import jprim
from models import pretrained
from models.networks import llama
from models.op_layers import OpLayers
from models.variables import Variables

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The conversation that the model was tuned on, up to where its answer starts.
CHAT = (
    "<|im_start|>system\n"
    "You are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n"
    "<|im_start|>user\n{}<|im_end|>\n"
    "<|im_start|>assistant\n"
)

Config = dict[str, Any]


def load() -> tuple[Variables, Config, Tokenizer]:
    """Downloads the model, or reads it from the hub's cache. The weights become float32."""
    stored = pretrained.checkpoint(REPOSITORY)
    variables = pretrained.from_torch({k.removeprefix("model."): v for k, v in stored.items()})
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    return jax.device_put(variables), pretrained.config(REPOSITORY), tokenizer


def tokenize(tokenizer: Tokenizer, question: str) -> list[int]:
    return tokenizer.encode(CHAT.format(question)).ids


def frozen_step(
    variables: Variables, config: Config, weights: Any = None, ops: ModuleType = jprim
) -> Callable[..., Any]:
    """`step(ids, cache, start)`, which gives the likeliest next token and the new cache."""
    size = pretrained.size_from(config, llama.Size)

    def step(variables: Variables, ids: Array, cache: llama.Cache, start: int) -> tuple[Array, Any]:
        net = OpLayers(ops, variables)
        hidden, cache = llama.decode(net, ids, size, cache, start)
        return llama.logits(net, hidden[:, -1], size).argmax(-1), cache

    return jprim.freeze(step, variables, weights=weights, donate_argnums=1)


def generate(
    variables: Variables,
    config: Config,
    prompt: Sequence[int],
    max_tokens: int,
    weights: Any = None,
) -> Iterator[int]:
    """Yields the likeliest next token, up to and including the one that ends the answer."""
    step = frozen_step(variables, config, weights)
    # The cache has a fixed size, so the step compiles twice: for the prompt, and for one token.
    cache = llama.empty_cache(pretrained.size_from(config, llama.Size), 1, len(prompt) + max_tokens)
    unread, start = list(prompt), 0
    for _ in range(max_tokens):
        best, cache = step(np.array([unread], np.int32), cache, start)
        token = best.item()
        yield token
        if token == config["eos_token_id"]:
            return
        unread, start = [token], start + len(unread)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default="What is the capital of France?")
    parser.add_argument("--max-tokens", type=int, default=100, help="the longest answer")
    parser.add_argument(
        "--weights",
        choices=["float32", "bfloat16", "int8", "int4"],
        default="float32",
        help="their stored type",
    )
    args = parser.parse_args()
    if args.max_tokens < 1:
        parser.error(f"--max-tokens is {args.max_tokens}, but must be at least 1.")

    print(f"loading {REPOSITORY}", file=sys.stderr, flush=True)
    variables, config, tokenizer = load()
    prompt = tokenize(tokenizer, args.question)
    if len(prompt) + args.max_tokens > (limit := config["max_position_embeddings"]):
        sys.exit(
            f"the question has {len(prompt)} tokens and the answer up to {args.max_tokens}, but "
            f"the model reads {limit} in all: shorten the question, or lower --max-tokens."
        )
    # A character may span tokens, and the stream holds it back until it is whole.
    stream = DecodeStream(skip_special_tokens=True)
    weights, times = None if args.weights == "float32" else args.weights, []
    for token in generate(variables, config, prompt, args.max_tokens, weights):
        times.append(time.perf_counter())
        print(stream.step(tokenizer, token) or "", end="", flush=True)
    print()
    # The first two tokens wait for the compiler.
    if len(times) > 2:
        print(f"{(len(times) - 2) / (times[-1] - times[1]):.0f} tokens a second", file=sys.stderr)


if __name__ == "__main__":
    main()
