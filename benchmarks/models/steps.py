"""A network's training step with SGD, or its inference, as something that can be timed."""

import time
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch

from models import op_layers, torch_ops
from models.layers import Network
from models.variables import channels_first

LEARNING_RATE = 1e-3
# At this rate the weights vanish beside their update, so that a step shows its gradient.
_REVEALING_RATE = 2.0**40


class Work(NamedTuple):
    """`inputs` are images with the channels last, or token ids. Inference has no labels."""

    network: Network
    inputs: np.ndarray
    labels: np.ndarray | None
    # The type that JAX computes in, whatever the weights'.
    dtype: Any = None

    @property
    def has_images(self) -> bool:
        return self.inputs.ndim == 4

    def evaluate(self, ops: ModuleType, variables: Any, batch: Any, channel_axis: int) -> Any:
        """The loss, or else the logits, and the new running statistics."""
        inputs, labels = batch
        trains = labels is not None
        options = {"training": trains, "channel_axis": channel_axis, "dtype": self.dtype}
        net = op_layers.OpLayers(ops, variables, **options)
        logits = self.network(net, inputs)
        if isinstance(logits, jax.Array):
            logits = jnp.moveaxis(logits, channel_axis if logits.ndim == 4 else -1, -1).astype("f4")
        return ops.cross_entropy(logits, labels) if trains else logits, net.statistics

    def laid_out(self, channel_axis: int) -> tuple[Any, Any]:
        """The variables and the batch, on the host."""
        variables = jax.device_get(op_layers.initial_variables(self.network, self.inputs))
        if channel_axis == 1 and self.has_images:
            return channels_first(variables), (self.inputs.transpose(0, 3, 1, 2), self.labels)
        return variables, (self.inputs, self.labels)


class JaxStep:
    """`door` is applied to the whole step, as `jprim.recompose` is by its users."""

    def __init__(
        self,
        work: Work,
        ops: ModuleType,
        door: Callable[..., Any] = lambda step: step,
        channel_axis: int = -1,
    ) -> None:
        def infer(variables: Any, batch: Any, rate: Any) -> Any:
            return variables, work.evaluate(ops, variables, batch, channel_axis)[0]

        def train(variables: Any, batch: Any, rate: Any) -> Any:
            def loss_of(params: Any) -> Any:
                return work.evaluate(ops, variables | {"params": params}, batch, channel_axis)

            params = variables["params"]
            (loss, statistics), grads = jax.value_and_grad(loss_of, has_aux=True)(params)
            params = jax.tree.map(lambda w, g: w - rate * g, params, grads)
            return {"params": params, "batch_stats": statistics}, loss

        self.trains, self.channel_axis = work.labels is not None, channel_axis
        self.variables, self.batch = jax.device_put(work.laid_out(channel_axis))
        self.rate = jax.device_put(np.float32(LEARNING_RATE))
        step = jax.jit(door(train if self.trains else infer), donate_argnums=0)
        start = time.process_time()
        self.compiled = step.lower(self.variables, self.batch, self.rate).compile()
        self.compile_seconds = time.process_time() - start

    def __call__(self) -> Any:
        results = self.compiled(self.variables, self.batch, self.rate)
        self.variables, result = jax.block_until_ready(results)
        return result

    def first_results(self) -> tuple[Any, Any]:
        """The result of the timed program, and in training its gradients in PyTorch's layout."""
        # The step donates its variables.
        copy = jax.tree.map(np.array, self.variables)
        after, result = jax.device_get(self.compiled(copy, self.batch, np.float32(_REVEALING_RATE)))
        if not self.trains:
            return result, None
        grads = jax.tree.map(lambda w: w / -_REVEALING_RATE, after["params"])
        return result, grads if self.channel_axis == 1 else channels_first(grads)


def as_tensors(tree: Any) -> Any:
    """PyTorch's best eager form has the channels last in memory."""

    def tensor(x: np.ndarray) -> torch.Tensor:
        layout = torch.channels_last if x.ndim == 4 else torch.contiguous_format
        dtype = torch.int64 if x.dtype.kind == "i" else None
        return torch.tensor(x, dtype=dtype).contiguous(memory_format=layout)

    return jax.tree.map(tensor, tree)


class TorchStep:
    def __init__(self, work: Work, compiled: bool = False) -> None:
        self.variables, self.batch = as_tensors(work.laid_out(channel_axis=1))
        self.trains = work.labels is not None
        weights = [w.requires_grad_(self.trains) for w in jax.tree.leaves(self.variables["params"])]
        self.optimizer = torch.optim.SGD(weights, LEARNING_RATE, fused=True)

        def evaluate() -> torch.Tensor:
            return work.evaluate(torch_ops, self.variables, self.batch, 1)[0]

        self.evaluate = (
            torch.compile(evaluate, fullgraph=True, dynamic=False) if compiled else evaluate
        )

    def _both_ways(self) -> np.ndarray:
        with torch.inference_mode(not self.trains):
            result = self.evaluate()
        if self.trains:
            result.backward()
        return result.numpy(force=True)

    def __call__(self) -> Any:
        result = self._both_ways()
        if self.trains:
            self.optimizer.step()
            self.optimizer.zero_grad()
        return result

    def first_results(self) -> tuple[Any, Any]:
        result = self._both_ways()
        grads = jax.tree.map(lambda w: w.grad, self.variables["params"]) if self.trains else None
        self.optimizer.zero_grad()
        return result, grads
