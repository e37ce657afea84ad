"""One SimCSE training step of MiniLM, with AdamW."""

import copy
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

sys.path.append(str(Path(__file__).parents[2] / "examples"))
import minilm
import simcse

# Sentences and tokens. Each sentence is encoded twice.
BATCHES = [(8, 128), (16, 48)]


class JaxTrainer:
    def __init__(self, ops: ModuleType, weights: Any, config: Any, batch: Any) -> None:
        self.weights = jax.tree.map(jnp.copy, weights)
        self.state = simcse.OPTIMIZER.init(self.weights)
        self.batch = jax.device_put((*batch, jax.random.key(0)))
        self.compiled = (
            simcse.make_step(config, ops).lower(self.weights, self.state, *self.batch).compile()
        )

    def __call__(self) -> Any:
        self.weights, self.state, loss = jax.block_until_ready(
            self.compiled(self.weights, self.state, *self.batch)
        )
        return loss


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


def contestants(sentences: int, length: int, torch_compile: bool) -> timing.Contestants:
    """PyTorch runs with each of its two forms of attention."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    weights, config, tokenizer = minilm.load()
    batch = minilm.tokenize(tokenizer, simcse.python_reference()[:sentences], length)
    models = {
        attention: transformers.AutoModel.from_pretrained(
            minilm.REPOSITORY, attn_implementation=attention, add_pooling_layer=False
        )
        for attention in ("sdpa", "eager")
    }
    with torch.no_grad():
        wanted = torch_embeddings(models["sdpa"].eval(), *map(torch.tensor, batch))
    timing.check_agreement(
        "embeddings", jax.jit(lambda w: minilm.embed(w, config, *batch))(weights), wanted
    )

    ours, theirs = (JaxTrainer(ops, weights, config, batch) for ops in (jprim, plain))
    timing.check_agreement("loss", 1 + ours(), 1 + theirs(), 1e-5)
    trainers = {f"torch, {name}": torch_trainer(model, batch) for name, model in models.items()}
    if torch_compile:
        trainers["compiled"] = torch_trainer(
            torch.compile(copy.deepcopy(models["sdpa"]), dynamic=False), batch
        )
    return {"jprim": ours, "jax": theirs, **trainers}
