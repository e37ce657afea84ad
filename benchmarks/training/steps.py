"""A network's training step with SGD, as something that can be timed."""

import itertools
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np
import torch

from models import op_layers, torch_ops
from models.layers import Network
from models.variables import channels_first

LEARNING_RATE = 1e-3
# At this rate the weights vanish beside their update, so that a step shows its gradient.
_REVEALING_RATE = 2.0**40
# Flax's names for the gates, in PyTorch's order.
_GATES = {"LSTM": "ifgo", "GRU": "rzn"}


class Work(NamedTuple):
    """`inputs` are images with the channels last, or token ids. Inference has no labels."""

    network: Network
    inputs: np.ndarray
    labels: np.ndarray | None

    @property
    def has_images(self) -> bool:
        return self.inputs.ndim == 4

    def evaluate(self, ops: ModuleType, variables: Any, batch: Any, channel_axis: int) -> Any:
        """The loss, or else the logits, and the new running statistics."""
        inputs, labels = batch
        trains = labels is not None
        net = op_layers.OpLayers(ops, variables, training=trains, channel_axis=channel_axis)
        logits = self.network(net, inputs)
        return ops.cross_entropy(logits, labels) if trains else logits, net.statistics

    def laid_out(self, channel_axis: int) -> tuple[Any, Any]:
        """The variables and the batch, on the host."""
        variables = jax.device_get(op_layers.initial_variables(self.network, self.inputs))
        if channel_axis == 1 and self.has_images:
            return channels_first(variables), (self.inputs.transpose(0, 3, 1, 2), self.labels)
        return variables, (self.inputs, self.labels)


class JaxStep:
    """`rewrite` is applied to the whole step, as `jprim.recompose` is by its users."""

    def __init__(
        self, work: Work, ops: ModuleType, rewrite: Callable[..., Any] = lambda step: step
    ) -> None:
        def step(variables: Any, batch: Any, rate: Any) -> Any:
            def loss_of(params: Any) -> Any:
                return work.evaluate(ops, variables | {"params": params}, batch, -1)

            params = variables["params"]
            (loss, statistics), grads = jax.value_and_grad(loss_of, has_aux=True)(params)
            params = jax.tree.map(lambda w, g: w - rate * g, params, grads)
            return {"params": params, "batch_stats": statistics}, loss

        self.variables, self.batch = jax.device_put(work.laid_out(-1))
        self.rate = jax.device_put(np.float32(LEARNING_RATE))
        jitted = jax.jit(rewrite(step), donate_argnums=0)
        self.compiled = jitted.lower(self.variables, self.batch, self.rate).compile()

    def __call__(self) -> Any:
        results = self.compiled(self.variables, self.batch, self.rate)
        self.variables, loss = jax.block_until_ready(results)
        return loss

    def first_results(self) -> tuple[Any, Any]:
        """The loss of the timed program, and its gradients in PyTorch's layout."""
        # The step donates its variables.
        copy = jax.tree.map(np.array, self.variables)
        after, loss = jax.device_get(self.compiled(copy, self.batch, np.float32(_REVEALING_RATE)))
        return loss, channels_first(jax.tree.map(lambda w: w / -_REVEALING_RATE, after["params"]))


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
        weights = [w.requires_grad_() for w in jax.tree.leaves(self.variables["params"])]
        self.optimizer = torch.optim.SGD(weights, LEARNING_RATE, fused=True)

        def evaluate() -> torch.Tensor:
            return work.evaluate(torch_ops, self.variables, self.batch, 1)[0]

        self.evaluate = (
            torch.compile(evaluate, fullgraph=True, dynamic=False) if compiled else evaluate
        )

    def __call__(self) -> None:
        self.evaluate().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def first_results(self) -> tuple[Any, Any]:
        loss, params = self.evaluate(), self.variables["params"]
        loss.backward()
        grads = jax.tree.map(lambda w: w.grad, params)
        self.optimizer.zero_grad()
        return loss, grads


def torch_recurrence(kind: str, variables: Any) -> torch.nn.Module:
    """PyTorch's "LSTM" or "GRU", with the kernels of Flax's. All the biases start at 0."""
    cells = [layer["cell"] for layer in variables["params"].values()]
    layers = getattr(torch.nn, kind)(
        *cells[0]["i" + _GATES[kind][0]]["kernel"].shape, len(cells), batch_first=True
    )
    weights = {name: torch.zeros_like(x) for name, x in layers.state_dict().items()}
    for (number, cell), side in itertools.product(enumerate(cells), "ih"):
        kernel = np.concatenate([cell[side + gate]["kernel"] for gate in _GATES[kind]], 1)
        weights[f"weight_{side}h_l{number}"] = torch.tensor(kernel.T)
    layers.load_state_dict(weights)
    return layers
