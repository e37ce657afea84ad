"""The linen models of `flax_models`, written by hand in jprim's ops.

They read the same variables and draw the same dropout masks, so their results can be compared.
"""

import collections
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from flax.core.scope import LazyRng
from jax import Array

import jprim
from benchmarks.flax_models import RESIDUAL_BLOCKS, TransformerSize, blocks_of
from benchmarks.models.networks import MOBILENET_STAGES


class Layers:
    """Hands out linen's variables, which are named after their layer's class and its turn."""

    def __init__(self, variables: Any, key: Array) -> None:
        self.variables, self.key = variables, key
        self.statistics: dict[str, Any] = {}
        self._turns = collections.Counter[str]()

    def take(self, kind: str) -> tuple[str, Any]:
        name = f"{kind}_{self._turns[kind]}"
        self._turns[kind] += 1
        return name, self.variables["params"][name]

    def next_key(self, name: str) -> Array:
        self._turns[name] += 1
        return LazyRng.create(self.key, name, self._turns[name]).as_jax_rng()

    def dropout(self, x: Array, rate: float) -> Array:
        return jprim.dropout(x, self.next_key("Dropout_0"), rate)

    def embed(self, ids: Array) -> Array:
        return jprim.embedding(ids, self.take("Embed")[1]["embedding"])

    def dense(self, x: Array) -> Array:
        return jprim.linear(x, **self.take("Dense")[1])

    def layer_norm(self, x: Array) -> Array:
        return jprim.layer_norm(x, **self.take("LayerNorm")[1], epsilon=1e-6)

    def conv_norm(self, x: Array, stride: int = 1, groups: int = 1) -> Array:
        name, params = self.take("LinenConvNorm")
        old = self.variables["batch_stats"][name]["BatchNorm_0"]
        x = jprim.conv2d(x, **params["Conv_0"], stride=stride, padding="SAME", groups=groups)
        x, mean, variance = jprim.batch_norm(
            x, old["mean"], old["var"], **params["BatchNorm_0"], training=True, momentum=0.99
        )
        self.statistics[name] = {"BatchNorm_0": {"mean": mean, "var": variance}}
        return x

    def causal_attention(self, x: Array, heads: int, rate: float) -> Array:
        name, params = self.take("MultiHeadAttention")

        def project(x: Array, role: str) -> Array:
            kernel, bias = params[role]["kernel"], params[role]["bias"]
            return jprim.linear(x, kernel.reshape(-1, bias.size), bias.ravel())

        mixed = jprim.dot_product_attention(
            *(
                project(x, role).reshape(*x.shape[:2], heads, -1)
                for role in ("query", "key", "value")
            ),
            is_causal=True,
            dropout_rate=rate,
            dropout_key=self.next_key(name),
            broadcast_dropout=True,
        )
        return project(mixed.reshape(x.shape), "out")


def as_apply(network: Callable[[Layers, Array], Array]) -> Callable[..., Any]:
    """`network`, with the arguments and results of linen's `apply`."""

    def apply(variables: Any, inputs: Array, *, rngs: Any, mutable: Any) -> tuple[Array, Any]:
        net = Layers(variables, rngs["dropout"])
        logits = network(net, inputs)
        return logits, {"batch_stats": net.statistics} if net.statistics else {}

    return apply


def mobilenet_v2(net: Layers, x: Array) -> Array:
    x = jprim.relu6(net.conv_norm(x, 2))
    for inputs, hidden, _, stride in blocks_of(MOBILENET_STAGES):
        y = x if hidden == inputs else jprim.relu6(net.conv_norm(x))
        y = net.conv_norm(jprim.relu6(net.conv_norm(y, stride, groups=hidden)))
        x = x + y if y.shape == x.shape else y
    return net.dense(net.dropout(jprim.relu6(net.conv_norm(x)).mean((1, 2)), 0.2))


def resnet18(net: Layers, x: Array) -> Array:
    x = jprim.max_pool2d(jprim.relu(net.conv_norm(x, 2)), 3, stride=2, padding="SAME")
    for inputs, outputs in RESIDUAL_BLOCKS:
        y = net.conv_norm(jprim.relu(net.conv_norm(x, outputs // inputs)))
        x = jprim.relu(y + (x if outputs == inputs else net.conv_norm(x, 2)))
    return net.dense(x.mean((1, 2)))


def transformer(net: Layers, ids: Array) -> Array:
    size = TransformerSize()
    x = net.dropout(net.embed(ids) + net.embed(jnp.arange(ids.shape[1])), size.dropout)
    for _ in range(size.layers):
        mixed = net.causal_attention(net.layer_norm(x), size.heads, size.dropout)
        x += net.dropout(mixed, size.dropout)
        hidden = net.dropout(jprim.gelu(net.dense(net.layer_norm(x))), size.dropout)
        x += net.dropout(net.dense(hidden), size.dropout)
    return net.dense(net.layer_norm(x))


def mlp(net: Layers, x: Array) -> Array:
    for _ in range(2):
        x = jprim.relu(net.dense(x))
    return net.dense(x)
