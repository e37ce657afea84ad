"""One SimCSE training step of MiniLM, with AdamW: time and peak memory."""

import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import torch
import torch.nn.functional as F
import transformers

import jprim
from benchmarks import timing
from jprim._demo import plain

sys.path.append(str(Path(__file__).parent.parent / "examples"))
import minilm
import simcse

# Sentences and tokens. Each sentence is encoded twice.
BATCHES = [(8, 128), (16, 48)]


class JaxTrainer:
    def __init__(self, ops: ModuleType, weights: Any, config: Any, batch: Any) -> None:
        self.weights = jax.tree.map(jnp.copy, weights)
        self.state = simcse.OPTIMIZER.init(self.weights)
        self.batch = jax.device_put((*batch, jax.random.key(0)))
        self.step = (
            simcse.make_step(config, ops).lower(self.weights, self.state, *self.batch).compile()
        )

    def __call__(self) -> Any:
        self.weights, self.state, loss = jax.block_until_ready(
            self.step(self.weights, self.state, *self.batch)
        )
        return loss

    def peak_megabytes(self) -> str:
        memory = self.step.memory_analysis()
        held = (
            memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
        )
        return f"{(held + memory.temp_size_in_bytes) / 1e6:.0f}"


def torch_embeddings(model: Any, ids: torch.Tensor, is_token: torch.Tensor) -> torch.Tensor:
    hidden = model(input_ids=ids, attention_mask=is_token).last_hidden_state
    return F.normalize((hidden * is_token[..., None]).sum(1) / is_token.sum(1, keepdim=True))


def torch_trainer(model: Any, batch: Any) -> Callable[[], None]:
    ids, is_token = (torch.tensor(array).repeat(2, 1) for array in batch)
    optimizer = torch.optim.AdamW(
        model.train().parameters(),
        simcse.LEARNING_RATE,
        weight_decay=simcse.WEIGHT_DECAY,
        fused=True,
    )

    def step() -> None:
        first, second = torch_embeddings(model, ids, is_token).chunk(2)
        F.cross_entropy(first @ second.T / simcse.TEMPERATURE, torch.arange(len(first))).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def measure(sentences: int, length: int, rounds: int) -> list[str]:
    weights, config, tokenizer = minilm.load()
    batch = minilm.tokenize(tokenizer, simcse.python_reference()[:sentences], length)
    models = {
        attention: transformers.AutoModel.from_pretrained(
            minilm.REPOSITORY, attn_implementation=attention, add_pooling_layer=False
        )
        for attention in ("sdpa", "eager")
    }
    with torch.no_grad():
        wanted = torch_embeddings(models["sdpa"].eval(), *map(torch.tensor, batch)).numpy()
    timing.check_agreement(
        "embeddings", jax.jit(lambda w: minilm.embed(w, config, *batch))(weights), wanted
    )

    ours, theirs = (JaxTrainer(ops, weights, config, batch) for ops in (jprim, plain))
    timing.check_agreement("loss", 1 + ours(), 1 + theirs(), 1e-5)
    trainers = {name: torch_trainer(model, batch) for name, model in models.items()}
    seconds = timing.race({"jprim": ours, "jax": theirs, **trainers}, rounds)
    times = [seconds["jprim"], seconds["jax"], min(seconds[name] for name in trainers)]
    return [
        f"{2 * sentences}x{length}",
        *map(timing.milliseconds, times),
        *(timing.ratio(peer, times[0]) for peer in times[1:]),
        ours.peak_megabytes(),
        theirs.peak_megabytes(),
    ]


def run(rounds: int) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    columns = ["tokens", "jprim", "plain JAX", "PyTorch", "over JAX", "over PyTorch"]
    timing.print_table(
        "MiniLM training step, ms",
        [*columns, "jprim, peak MB", "plain JAX, peak MB"],
        (measure(*batch, rounds) for batch in BATCHES),
    )
