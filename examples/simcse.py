"""Fine-tunes all-MiniLM-L6-v2 on unlabelled sentences with SimCSE (Gao et al., 2021).

Each sentence is encoded twice. Dropout makes the two views differ, and the model learns to tell a
sentence's other view from the other sentences in the batch.
"""

import argparse
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import jprim
from examples import minilm

TEMPERATURE = 0.05
LEARNING_RATE = 3e-5
WEIGHT_DECAY = 0.01
OPTIMIZER = optax.adamw(LEARNING_RATE, weight_decay=WEIGHT_DECAY)
# The loss is reported on this many batches, with fixed dropout, before and after training.
REPORT_BATCHES = 8


def contrastive_loss(
    weights: minilm.Weights,
    config: minilm.Config,
    ids: Array,
    is_token: Array,
    key: Array,
    ops: ModuleType = jprim,
) -> Array:
    twice = jnp.concatenate([ids, ids]), jnp.concatenate([is_token, is_token])
    first, second = jnp.split(minilm.embed(weights, config, *twice, key, ops), 2)
    return ops.cross_entropy(first @ second.T / TEMPERATURE, jnp.arange(len(ids)))


def make_step(config: minilm.Config, ops: ModuleType = jprim) -> Callable[..., Any]:
    """A function from (weights, optimizer state, ids, is_token, key) to (weights, state, loss)."""

    def step(weights: minilm.Weights, state: Any, *batch: Array) -> tuple[Any, Any, Array]:
        loss, gradients = jax.value_and_grad(contrastive_loss)(weights, config, *batch, ops)
        updates, state = OPTIMIZER.update(gradients, state, weights)
        return optax.apply_updates(weights, updates), state, loss

    return step


def split_sentences(text: str) -> list[str]:
    """The distinct sentences. One ends with its line, or at a stop before anything but a to z."""
    pieces = re.split(r"\n|(?<=[.!?])\s+(?![a-z\s])", text)
    return list(dict.fromkeys(" ".join(piece.split()) for piece in pieces if piece.strip()))


def python_reference() -> list[str]:
    """The prose of the language reference, which ships with Python for `help()`."""
    paragraphs = (p for topic in topics.values() for p in topic.split("\n\n") if p[:1].isupper())
    sentences = split_sentences("\n".join(p.replace("\n", " ") for p in paragraphs))
    return [sentence for sentence in sentences if sentence.endswith(".") and len(sentence) > 30]


def read_sentences(path: Path) -> list[str]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        sys.exit(f"cannot read {path}: {error.strerror}.")
    except UnicodeDecodeError as error:
        sys.exit(f"{path} is not UTF-8 text, from byte {error.start} on: save it as UTF-8.")
    if "\0" in text:
        sys.exit(f"{path} holds NUL bytes, so it is not UTF-8 text: save it as UTF-8.")
    return split_sentences(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "text", nargs="?", type=Path, help="UTF-8 text (default: Python's language reference)"
    )
    parser.add_argument("--steps", type=int, default=50, help="training steps (default: 50)")
    parser.add_argument(
        "--batch-size", type=int, default=16, help="sentences per step (default: 16)"
    )
    parser.add_argument("--length", type=int, default=48, help="tokens per sentence (default: 48)")
    parser.add_argument("--output", type=Path, help="a new .safetensors file for the tuned weights")
    args = parser.parse_args()
    if args.steps < 1 or args.batch_size < 2 or not 3 <= args.length <= 512:
        parser.error("--steps must be at least 1, --batch-size at least 2, and --length 3 to 512")
    if args.output and (args.output.exists() or not args.output.parent.is_dir()):
        parser.error(f"--output {args.output} must be a new file in a folder that exists")
    return args


def main() -> None:
    args = parse_arguments()
    sentences = read_sentences(args.text) if args.text else python_reference()
    if len(sentences) < args.batch_size:
        sys.exit(
            f"the text has {len(sentences)} distinct sentences, and a batch is {args.batch_size}: "
            "give more text, or lower --batch-size."
        )
    print(f"{len(sentences)} sentences; loading {minilm.REPOSITORY}", flush=True)
    weights, config, tokenizer = minilm.load()
    rng = np.random.default_rng(0)

    def random_batch() -> tuple[Any, ...]:
        chosen = [sentences[i] for i in rng.choice(len(sentences), args.batch_size, replace=False)]
        return *minilm.tokenize(tokenizer, chosen, args.length), jax.random.key(rng.integers(2**31))

    fixed_batches = [random_batch() for _ in range(REPORT_BATCHES)]
    evaluate = jax.jit(lambda weights, *batch: contrastive_loss(weights, config, *batch))

    def report(when: str) -> None:
        loss = np.mean([evaluate(weights, *batch) for batch in fixed_batches])
        print(f"loss on {REPORT_BATCHES} fixed batches {when}: {loss:.3e}", flush=True)

    report("before")
    step, state = jax.jit(make_step(config), donate_argnums=(0, 1)), OPTIMIZER.init(weights)
    for number in range(1, args.steps + 1):
        start = time.perf_counter()
        weights, state, loss = jax.block_until_ready(step(weights, state, *random_batch()))
        if number == 1 or number % 5 == 0:
            seconds = time.perf_counter() - start
            print(f"step {number:4}/{args.steps}  loss {loss:.3e}  {seconds:.2f} s", flush=True)
    report("after")
    if args.output:
        minilm.save(weights, args.output)
        print(f"saved {args.output}")


if __name__ == "__main__":
    main()
