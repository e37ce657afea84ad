"""One SimCSE training step of MiniLM, with AdamW."""

import copy
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
import torch.nn.functional as F
import transformers

import jprim
from benchmarks import checks, timing
from examples import minilm, simcse
from models import plain_ops, pretrained


class JaxTrainer:
    def __init__(self, step: Callable[..., Any], weights: Any, batch: Any) -> None:
        self.weights = jax.tree.map(jnp.copy, weights)
        self.state = simcse.OPTIMIZER.init(self.weights)
        self.batch = jax.device_put((*batch, jax.random.key(0)))
        jitted = jax.jit(step, donate_argnums=(0, 1))
        self.compiled = jitted.lower(self.weights, self.state, *self.batch).compile()

    def __call__(self) -> Any:
        self.weights, self.state, loss = jax.block_until_ready(
            self.compiled(self.weights, self.state, *self.batch)
        )
        return loss

    def first_results(self) -> tuple[Any, Any]:
        """The loss, and the gradient as Adam's first moment holds it after one step."""
        return self(), jax.tree.map(np.array, optax.tree.get(self.state, "mu"))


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


def _check_without_dropout(model: Any, weights: Any, config: Any, batch: Any) -> None:
    """Compares the plain model with PyTorch's, whose dropout draws other masks."""
    shape = len(batch[0]), config.hidden_size
    cotangent = np.random.default_rng(0).standard_normal(shape, np.float32)

    def both_ways(weights: Any) -> Any:
        vectors, pullback = jax.vjp(
            lambda w: minilm.embed(w, config, *batch, None, plain_ops), weights
        )
        return vectors, *pullback(cotangent)

    vectors, grads = jax.device_get(jax.jit(both_ways)(weights))
    wanted = torch_embeddings(model.eval(), *map(torch.tensor, batch))
    names, parameters = zip(*model.named_parameters(), strict=True)
    theirs = torch.autograd.grad(wanted, parameters, torch.tensor(cotangent))
    checks.check_agreement("MiniLM, PyTorch", vectors, wanted)
    by_name = dict(zip(names, theirs, strict=True))
    checks.check_gradients("MiniLM, PyTorch", pretrained.to_torch(grads), by_name, checks.SMOOTH)


def contestants(sentences: int, length: int, has_peers: bool) -> timing.Contestants:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    weights, config, tokenizer = minilm.load()
    batch = minilm.tokenize(tokenizer, simcse.python_reference()[:sentences], length)
    step = simcse.make_step(config, plain_ops)
    steps: dict[str, Any] = {"jprim": JaxTrainer(jprim.recompose(step), weights, batch)}
    if not has_peers:
        return steps
    steps["plain JAX"] = JaxTrainer(step, weights, batch)
    (loss, grads), (wanted_loss, wanted) = (trainer.first_results() for trainer in steps.values())
    checks.check_agreement("MiniLM, plain JAX", 1 + loss, 1 + wanted_loss, 1e-5)
    checks.check_gradients("MiniLM, plain JAX", grads, wanted, checks.SMOOTH)

    # PyTorch has two forms of attention, and the faster counts.
    models = {
        attention: transformers.AutoModel.from_pretrained(
            minilm.REPOSITORY, attn_implementation=attention, add_pooling_layer=False
        )
        for attention in ("sdpa", "eager")
    }
    _check_without_dropout(models["sdpa"], weights, config, [x[:2] for x in batch])
    steps |= {f"PyTorch, {name}": torch_trainer(model, batch) for name, model in models.items()}
    compiled = torch.compile(copy.deepcopy(models["sdpa"]), dynamic=False)
    return steps | {"torch.compile": torch_trainer(compiled, batch)}
