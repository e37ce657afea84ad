"""SmolLM2-135M under `freeze`, against one read of its weights and against llama.cpp."""

import functools
import gc
import json
import os
import shutil
import statistics
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jprim
from benchmarks import timing
from benchmarks.serving import reading
from examples import llama, minilm, simcse
from models import plain_ops, pretrained
from models.networks import llama as network
from models.op_layers import OpLayers

PROMPT, ANSWER = 128, 16
# Each type, with the bytes of a weight, and llama.cpp's type of that size.
TYPES = {None: (4, "f32"), "bfloat16": (2, "f16"), "int8": (1, "q8_0")}
_GGUF_NAMES = {
    "embed_tokens": "token_embd",
    "layers.": "blk.",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_": "attn_output_",
    "self_attn.": "attn_",
    "mlp.": "ffn_",
    "_proj": "",
}


def _gguf(variables: Any, size: network.Size, kind: str) -> Path:
    """The same weights for llama-bench, which needs no tokenizer and gives no results to check."""
    import gguf

    if (path := timing.CACHE / f"smollm2-{kind}.gguf").exists():
        return path
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(size.vocab_size)
    writer.add_context_length(8192)
    writer.add_embedding_length(size.hidden_size)
    writer.add_block_count(size.num_hidden_layers)
    writer.add_feed_forward_length(size.intermediate_size)
    writer.add_head_count(size.num_attention_heads)
    writer.add_head_count_kv(size.num_key_value_heads)
    writer.add_layer_norm_rms_eps(size.rms_norm_eps)
    for name, array in pretrained.to_torch(jax.device_get(variables["params"])).items():
        name = "output_norm.weight" if name == "norm.weight" else name
        name = functools.reduce(lambda name, pair: name.replace(*pair), _GGUF_NAMES.items(), name)
        stored = gguf.GGMLQuantizationType[kind.upper() if array.ndim == 2 else "F32"]
        writer.add_tensor(name, gguf.quantize(array, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _llama_cpp(file: Path) -> list[float]:
    """The seconds for the prompt, and for a token after it."""
    command = ["llama-bench", "-m", file, "-t", os.cpu_count(), "-r", 2, "-o", "json"]

    def seconds(*options: Any) -> float:
        done = subprocess.run(list(map(str, (*command, *options))), capture_output=True, check=True)
        return json.loads(done.stdout)[0]["avg_ns"] / 1e9

    return [seconds("-p", PROMPT, "-n", 0), seconds("-p", 0, "-n", ANSWER, "-d", PROMPT) / ANSWER]


def _ours(step: Any, size: network.Size) -> dict[str, Any]:
    ids, state = (
        np.arange(PROMPT, dtype=np.int32)[None],
        {"cache": network.empty_cache(size, 1, 1024)},
    )

    def read(ids: np.ndarray, start: int) -> np.ndarray:
        best, state["cache"] = step(ids, state["cache"], start)
        return np.asarray(best)[None]

    def answer() -> None:
        functools.reduce(read, range(PROMPT, PROMPT + ANSWER), ids[:, :1])

    return {"prompt": lambda: read(ids, 0), "answer": answer}


def run(rounds: int, pattern: str) -> None:
    variables, config, _ = llama.load()
    size = pretrained.size_from(config, network.Size)
    count = sum(x.size for x in jax.tree.leaves(variables))

    def rows() -> Iterator[list[str]]:
        for weights, (width, kind) in TYPES.items():
            step = llama.frozen_step(variables, config, weights, plain_ops)
            calls, turns = _ours(step, size) | reading.readers(count * width), []
            for _ in range(min(rounds, 3)):
                found = timing.race(calls, 2)
                theirs = (
                    _llama_cpp(_gguf(variables, size, kind))
                    if shutil.which("llama-bench")
                    else [np.nan] * 2
                )
                turns.append(
                    [
                        found["answer"] / ANSWER,
                        reading.fastest(found),
                        theirs[1],
                        found["prompt"],
                        theirs[0],
                    ]
                )
            token, read, their_token, prompt, their_prompt = map(
                statistics.median, zip(*turns, strict=True)
            )
            yield [
                f"{weights or 'float32'}, {kind}",
                *map(timing.milliseconds, (token, read)),
                timing.ratio(token, read),
                timing.milliseconds(their_token),
                timing.ratio(their_token, token),
                *map(timing.milliseconds, (prompt, their_prompt)),
                timing.ratio(their_prompt, prompt),
            ]

    columns = [
        "weights: ours, llama.cpp's",
        "a token",
        "one read",
        "in reads",
        "llama.cpp",
        "over it",
    ]
    columns += [f"{PROMPT} tokens of prompt", "llama.cpp", "over it"]
    timing.print_table("SmolLM2-135M, ms", columns, rows())


def _held_bytes() -> int:
    return sum(x.nbytes for x in jax.live_arrays())


def run_accuracy(rounds: int, pattern: str) -> None:
    """On the prose of Python's language reference."""
    sentences = simcse.python_reference()
    variables, config, tokenizer = llama.load()
    size, (encoder, encoder_size, words) = pretrained.size_from(config, network.Size), minilm.load()
    texts = np.reshape(tokenizer.encode(" ".join(sentences)).ids[: 4 * 512], (4, 1, 512))
    batch = minilm.tokenize(words, sentences[:64], 48)

    def loss(variables: Any, ids: Any) -> Any:
        logits = network.llama(OpLayers(plain_ops, variables), ids[:, :-1], size)
        return plain_ops.cross_entropy(logits, ids[:, 1:])

    def embed(weights: Any, *batch: Any) -> Any:
        return minilm.embed(weights, encoder_size, *batch, ops=plain_ops)

    def frozen(fn: Any, tree: Any, weights: Any, *batches: Any) -> tuple[list[np.ndarray], str]:
        """The results, and what is held once the caller's copy is gone, over the weights' bytes."""
        before, count = _held_bytes(), sum(x.size for x in jax.tree.leaves(tree))
        predict = jprim.freeze(fn, jax.tree.map(jax.numpy.copy, tree), weights=weights)
        results = [np.array(predict(*batch)) for batch in batches]
        return results, timing.ratio(_held_bytes() - before, count * TYPES[weights][0])

    def rows() -> Iterator[list[str]]:
        exact = np.asarray(jax.jit(embed)(encoder, *batch))
        for weights in TYPES:
            gc.collect()
            losses, decoder_holds = frozen(loss, variables, weights, *zip(texts))
            gc.collect()
            (vectors,), encoder_holds = frozen(embed, encoder, weights, batch)
            figures = f"{np.exp(np.mean(losses)):.3f}", f"{(vectors * exact).sum(-1).min():.5f}"
            yield [weights or "float32", *figures, decoder_holds, encoder_holds]

    columns = [
        "weights",
        "SmolLM2's perplexity",
        "MiniLM's least cosine",
        "SmolLM2 holds",
        "MiniLM holds",
    ]
    timing.print_table("Narrow weights", columns, rows())
