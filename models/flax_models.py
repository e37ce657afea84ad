"""The networks as Flax models in training mode, each with a batch, and their losses.

`dtype` is the type that the layers compute in, and `param_dtype` that of the weights.
"""

import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.core.scope import LazyRng
from jax import Array

from models.layers import Network
from models.linen_layers import LinenModel
from models.networks import gpt, mobilenet, resnet
from models.networks import mlp as perceptron
from models.networks import unet as u
from models.op_layers import OpLayers
from models.variables import initialized

CLASSES = 10


class Workload(NamedTuple):
    """One architecture in both APIs, and a batch for it."""

    linen: LinenModel
    inputs: np.ndarray
    labels: np.ndarray

    def build_nnx(self) -> Any:
        # Late, because linen runs on versions of JAX that NNX cannot be imported on.
        from flax import nnx

        from models.nnx_layers import NnxModel

        types = {"dtype": self.linen.dtype, "param_dtype": self.linen.param_dtype}
        build = functools.partial(NnxModel, self.linen.network, self.inputs, **types)
        return initialized(nnx.eval_shape(lambda: build(rngs=nnx.Rngs(0))))

    def apply_with(self, ops: ModuleType) -> Callable[..., Any]:
        """`linen.apply`, computed by `ops` from the same variables and the same dropout masks."""

        def apply(variables: Any, inputs: Array, *, rngs: Any, mutable: Any) -> tuple[Array, Any]:
            def key_of(name: str) -> Array:
                return LazyRng.create(rngs["dropout"], name, 1).as_jax_rng()

            net = OpLayers(ops, variables, training=True, key_of=key_of, dtype=self.linen.dtype)
            logits = self.linen.network(net, inputs)
            return logits, {"batch_stats": net.statistics} if net.statistics else {}

        return apply


def mobilenet_v2(
    batch: int = 8, side: int = 128, stages: mobilenet.Stages = mobilenet.STAGES, **types: Any
) -> Workload:
    network = functools.partial(mobilenet.mobilenet_v2, classes=CLASSES, stages=stages, dropout=0.2)
    return _classifier(network, (batch, side, side, 3), (batch,), types)


def resnet18(
    batch: int = 8, side: int = 128, widths: Sequence[int] = resnet.WIDTHS, **types: Any
) -> Workload:
    network = functools.partial(resnet.resnet18, classes=CLASSES, widths=widths)
    return _classifier(network, (batch, side, side, 3), (batch,), types)


def unet(
    batch: int = 4, side: int = 96, widths: Sequence[int] = u.WIDTHS, up_size: int = 2, **types: Any
) -> Workload:
    network = functools.partial(u.unet, classes=CLASSES, widths=widths, up_size=up_size)
    return _classifier(network, (batch, side, side, 3), (batch, side, side), types)


def mlp(
    batch: int = 128, features: int = 784, widths: Sequence[int] = perceptron.WIDTHS, **types: Any
) -> Workload:
    network = functools.partial(perceptron.mlp, classes=CLASSES, widths=widths)
    return _classifier(network, (batch, features), (batch,), types)


def transformer(
    batch: int = 8, *, dtype: Any = None, param_dtype: Any = jnp.float32, **sizes: Any
) -> Workload:
    """`sizes` are the fields of `gpt.Size`."""
    size = gpt.Size(**sizes)
    ids = np.random.default_rng(0).integers(0, size.vocabulary, (batch, size.length + 1), np.int32)
    model = LinenModel(functools.partial(gpt.gpt, size=size), dtype=dtype, param_dtype=param_dtype)
    return Workload(model, ids[:, :-1], ids[:, 1:])


def _classifier(
    network: Network, inputs: tuple[int, ...], labels: tuple[int, ...], types: dict[str, Any]
) -> Workload:
    rng = np.random.default_rng(0)
    batch = rng.standard_normal(inputs, np.float32), rng.integers(0, CLASSES, labels, np.int32)
    return Workload(LinenModel(network, **types), *batch)


def cross_entropy(logits: Array, labels: Array) -> Array:
    wide = logits.astype(jnp.promote_types(logits.dtype, jnp.float32))
    return optax.softmax_cross_entropy_with_integer_labels(wide, labels).mean()


def loss_of(
    apply: Callable[..., Any], criterion: Callable[..., Array] = cross_entropy
) -> Callable[..., Any]:
    """A pure `loss(params, state, inputs, labels) -> (loss, state)` around linen's `apply`."""

    def loss(params: Any, state: Any, inputs: Array, labels: Array) -> tuple[Array, Any]:
        statistics, key = state
        key, dropout_key = jax.random.split(key)
        logits, statistics = apply(
            {"params": params, **statistics},
            inputs,
            rngs={"dropout": dropout_key},
            mutable=["batch_stats"],
        )
        return criterion(logits, labels), (statistics, key)

    return loss


def linen_loss(model: nn.Module, inputs: Array) -> tuple[Callable[..., Any], Any, Any]:
    """A model's loss, and its first arguments."""
    variables = initialized(jax.eval_shape(model.init, jax.random.key(0), inputs))
    return loss_of(model.apply), variables.pop("params"), (variables, jax.random.key(1))


def nnx_loss(model: Any) -> tuple[Callable[..., Any], Any, Any]:
    """Like `linen_loss`. The state holds the batch statistics and the RNG streams."""
    from flax import nnx

    graph, params, state = nnx.split(model, nnx.Param, ...)

    def loss(params: Any, state: Any, inputs: Array, labels: Array) -> tuple[Array, Any]:
        model = nnx.merge(graph, params, state, copy=True)
        return cross_entropy(model(inputs), labels), nnx.state(model, nnx.Not(nnx.Param))

    return loss, params, state
