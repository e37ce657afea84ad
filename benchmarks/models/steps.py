"""A network's training step with SGD, or its inference, as something that can be timed."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np
import torch

from benchmarks.models import plain_ops, torch_ops
from benchmarks.models.networks import Layers

LEARNING_RATE = 1e-3


class Work(NamedTuple):
    """`inputs` are images with the channels last, or token ids. Inference has no labels."""

    network: Callable[[Layers, Any], Any]
    inputs: np.ndarray
    labels: np.ndarray | None

    def initial_state(self) -> dict[str, list[np.ndarray]]:
        state: dict[str, list[np.ndarray]] = {"weights": [], "statistics": []}
        rng = np.random.default_rng(0)

        def take(kind: str, initial: Callable[[Any], np.ndarray]) -> np.ndarray:
            state[kind].append(np.float32(initial(rng)))
            return jax.device_put(state[kind][-1])

        jax.eval_shape(lambda x: self.network(Layers(plain_ops, take, False), x), self.inputs)
        return state

    def evaluate(self, ops: ModuleType, state: Any, batch: Any, channel_axis: int) -> Any:
        """The loss, or else the logits, and the new running statistics."""
        (inputs, labels), supply = batch, {kind: arrays[::-1] for kind, arrays in state.items()}
        net = Layers(ops, lambda kind, _: supply[kind].pop(), labels is not None, channel_axis)
        logits = self.network(net, inputs)
        return logits if labels is None else ops.cross_entropy(logits, labels), net.statistics

    def laid_out(self, channel_axis: int) -> tuple[Any, Any]:
        """The state and the batch."""

        def moved(x: np.ndarray, order: tuple[int, ...]) -> np.ndarray:
            return x.transpose(order) if x.ndim == 4 and channel_axis == 1 else x

        state = jax.tree.map(lambda x: moved(x, (3, 2, 0, 1)), self.initial_state())
        return state, (moved(self.inputs, (0, 3, 1, 2)), self.labels)


class JaxStep:
    def __init__(self, work: Work, ops: ModuleType, channel_axis: int = -1) -> None:
        def infer(state: Any, batch: Any) -> Any:
            return state, work.evaluate(ops, state, batch, channel_axis)[0]

        def train(state: Any, batch: Any) -> Any:
            def loss_of(weights: Any) -> Any:
                return work.evaluate(ops, state | {"weights": weights}, batch, channel_axis)

            (loss, statistics), grads = jax.value_and_grad(loss_of, has_aux=True)(state["weights"])
            weights = jax.tree.map(lambda w, g: w - LEARNING_RATE * g, state["weights"], grads)
            return {"weights": weights, "statistics": statistics}, loss

        self.state, self.batch = jax.device_put(work.laid_out(channel_axis))
        step = jax.jit(infer if work.labels is None else train, donate_argnums=0)
        self.compiled = step.lower(self.state, self.batch).compile()

    def __call__(self) -> Any:
        self.state, result = jax.block_until_ready(self.compiled(self.state, self.batch))
        return result


class TorchStep:
    """PyTorch's best eager form has the channels last in memory."""

    def __init__(self, work: Work, compiled: bool = False) -> None:
        def tensor(x: np.ndarray) -> torch.Tensor:
            layout = torch.channels_last if x.ndim == 4 else torch.contiguous_format
            dtype = torch.int64 if x.dtype.kind == "i" else None
            return torch.tensor(x, dtype=dtype).contiguous(memory_format=layout)

        self.state, self.batch = jax.tree.map(tensor, work.laid_out(channel_axis=1))
        self.trains = work.labels is not None
        weights = [weight.requires_grad_(self.trains) for weight in self.state["weights"]]
        self.optimizer = torch.optim.SGD(weights, LEARNING_RATE, fused=True)

        def evaluate() -> torch.Tensor:
            return work.evaluate(torch_ops, self.state, self.batch, 1)[0]

        self.evaluate = (
            torch.compile(evaluate, fullgraph=True, dynamic=False) if compiled else evaluate
        )

    def __call__(self) -> Any:
        with torch.inference_mode(not self.trains):
            result = self.evaluate()
        if self.trains:
            result.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return result.numpy(force=True)
