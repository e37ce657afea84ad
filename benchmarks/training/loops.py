"""Training steps that are built on `scan` or `vmap`. Each step ends with its gradients."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax

import jprim
from benchmarks import checks, timing
from benchmarks.training.steps import Work, as_tensors, torch_recurrence
from models import plain_ops, torch_ops
from models.layers import Layers, Tensor
from models.networks import llama
from models.op_layers import OpLayers, initial_variables
from models.recurrent import NETWORKS
from models.variables import channels_first, initialized


def _in_jax(
    step: Callable[..., Any], *args: Any, has_peers: bool, tolerance: float = checks.SMOOTH
) -> dict[str, Any]:
    steps = {"jprim": timing.compiled_call(jprim.recompose(step), *args)}
    if has_peers:
        steps["plain JAX"] = timing.compiled_call(step, *args)
        checks.check_gradients("plain JAX", steps["jprim"](), steps["plain JAX"](), tolerance)
    return steps


def _normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def recurrent(name: str, has_peers: bool) -> timing.Contestants:
    """`torch.compile` does not enter PyTorch's recurrent layers."""
    x, (library, kind) = _normal(32, 100, 256), name.split()
    apply, params = NETWORKS[name](256, x)
    step = jax.grad(lambda params, x: jnp.square(apply(params, x)).mean())
    steps = _in_jax(step, params, x, has_peers=has_peers)
    if has_peers and library == "Flax":
        layers, inputs = torch_recurrence(kind, params), torch.tensor(x)
        checks.check_agreement("PyTorch", layers(inputs)[0], jax.jit(apply)(params, x))
        weights = list(layers.parameters())
        steps["PyTorch"] = lambda: torch.autograd.grad(layers(inputs)[0].square().mean(), weights)
    return steps


def stacked_decoder(work: Work, size: llama.Size, has_peers: bool) -> timing.Contestants:
    flat = jax.device_get(initial_variables(work.network, work.inputs))["params"]
    names = [name.removeprefix("layers.0.") for name in flat if name.startswith("layers.0.")]
    numbers = range(size.num_hidden_layers)
    layers = [{f"layer.{name}": flat.pop(f"layers.{i}.{name}") for name in names} for i in numbers]

    @jax.checkpoint
    def block(x: Any, weights: Any) -> Any:
        return llama.block(OpLayers(plain_ops, {"params": weights}), "layer", x, size)[0], None

    def loss(params: Any, ids: Any, labels: Any) -> Any:
        net = OpLayers(plain_ops, {"params": params[0]})
        x = net.embed("embed_tokens", ids, size.vocab_size, size.hidden_size)
        x = net.rms_norm("norm", lax.scan(block, x, params[1])[0], size.rms_norm_eps)
        return plain_ops.cross_entropy(llama.logits(net, x, size), labels)

    params = flat, jax.tree.map(lambda *each: np.stack(each), *layers)
    return _in_jax(jax.grad(loss), params, work.inputs, work.labels, has_peers=has_peers)


def _small_cnn(net: Layers, images: Tensor) -> Tensor:
    x, options = images, {"stride": 2, "padding": 0, "channel_axis": net.channel_axis}
    for level, features in enumerate((32, 64, 128)):
        x = net.ops.max_pool2d(net.ops.relu(net.conv(f"conv{level}", x, features, 3)), 2, **options)
    return net.dense("classifier", x.mean((2, 3) if net.channel_axis == 1 else (1, 2)), 10)


def per_example(has_peers: bool) -> timing.Contestants:
    images, labels = _normal(64, 32, 32, 3), np.arange(64, dtype=np.int32) % 10
    params = jax.device_get(initial_variables(_small_cnn, images))["params"]

    def loss(ops: Any, channel_axis: int, params: Any, image: Any, label: Any) -> Any:
        net = OpLayers(ops, {"params": params}, channel_axis=channel_axis)
        return ops.cross_entropy(_small_cnn(net, image[None]), label[None])

    step = jax.vmap(jax.grad(functools.partial(loss, plain_ops, -1)), (None, 0, 0))
    steps = _in_jax(step, params, images, labels, has_peers=has_peers, tolerance=checks.PAST_RELUS)
    if not has_peers:
        return steps
    eager = torch.func.vmap(torch.func.grad(functools.partial(loss, torch_ops, 1)), (None, 0, 0))
    operands = as_tensors((channels_first(params), images.transpose(0, 3, 1, 2), labels))
    found = jax.vmap(channels_first)(steps["jprim"]())
    for name, form in {"PyTorch": eager, "torch.compile": torch.compile(eager)}.items():
        steps[name] = functools.partial(form, *operands)
        checks.check_gradients(name, found, steps[name](), checks.PAST_RELUS)
    return steps


def reinforcement(has_peers: bool) -> timing.Contestants:
    """A rollout of 128 steps in 16 toy worlds, and then 16 steps of SGD on what it saw."""
    sizes = (8, 64, 64, 8)
    shapes = [
        {"kernel": np.empty(pair, "f4"), "bias": np.empty(pair[1], "f4")}
        for pair in itertools.pairwise(sizes)
    ]

    def policy(params: Any, x: Any) -> Any:
        for layer in params:
            x = jnp.tanh(x @ layer["kernel"] + layer["bias"])
        return x

    def iteration(params: Any, state: Any, noise: Any) -> Any:
        def act(state: Any, noise: Any) -> Any:
            action = policy(params, state) + noise
            return 0.5 * state + 0.2 * action, (state, action)

        def loss(params: Any, states: Any, actions: Any) -> Any:
            return (jnp.square(policy(params, states) - actions) * jnp.square(states)).mean()

        def learn(params: Any, batch: Any) -> Any:
            return jax.tree.map(
                lambda w, g: w - 0.1 * g, params, jax.grad(loss)(params, *batch)
            ), None

        _, seen = lax.scan(act, state, noise)
        learned, _ = lax.scan(learn, params, [x.reshape(16, -1, sizes[0]) for x in seen])
        return jax.tree.map(jnp.subtract, learned, params)

    arrays = initialized(shapes), _normal(16, 8), _normal(128, 16, 8)
    return _in_jax(iteration, *arrays, has_peers=has_peers)
