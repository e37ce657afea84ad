"""Training steps that are built on `scan` or `vmap`. Each step ends with its gradients.

Every function returns the contestants, and the largest error of a gradient.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax
from torch.utils.checkpoint import checkpoint

import jprim
from benchmarks import timing
from benchmarks.models.steps import Work, as_tensors
from models import plain_ops, torch_ops
from models.layers import Layers, Tensor
from models.networks import llama
from models.op_layers import OpLayers, initial_variables
from models.recurrent import NETWORKS
from models.variables import channels_first, initialized

Race = tuple[dict[str, Any], float]


def _in_jax(step: Callable[..., Any], *args: Any, tolerance: float = timing.SMOOTH) -> Race:
    ours, plain = (timing.compiled_call(fn, *args) for fn in (jprim.recompose(step), step))
    error = timing.check_gradients("plain JAX", ours(), plain(), tolerance)
    return {"jprim": ours, "plain JAX": plain}, error


def _normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def recurrent(name: str, torch_compile: bool) -> Race:
    """PyTorch's layers have weights of their own, and `torch.compile` does not enter them."""
    x, width = _normal(32, 100, 256), 256
    apply, params = NETWORKS[name](width, x)
    steps, error = _in_jax(
        jax.grad(lambda params, x: jnp.square(apply(params, x)).mean()), params, x
    )
    layers = getattr(torch.nn, name.split()[1])(x.shape[-1], width, 2, batch_first=True)
    inputs, weights = torch.tensor(x), list(layers.parameters())
    steps["PyTorch"] = lambda: torch.autograd.grad(layers(inputs)[0].square().mean(), weights)
    return steps, error


def stacked_decoder(work: Work, size: llama.Size, torch_compile: bool) -> Race:
    """PyTorch checkpoints each layer too."""
    flat = jax.device_get(initial_variables(work.network, work.inputs))["params"]
    names = [name.removeprefix("layers.0.") for name in flat if name.startswith("layers.0.")]
    numbers = range(size.num_hidden_layers)
    layers = [{f"layer.{name}": flat.pop(f"layers.{i}.{name}") for name in names} for i in numbers]

    def stack(layers: Any) -> Any:
        return jax.tree.map(lambda *each: np.stack(each), *layers)

    def loss(ops: Any, repeat: Callable[..., Any], params: Any, ids: Any, labels: Any) -> Any:
        def block(x: Any, weights: Any) -> Any:
            return llama.block(OpLayers(ops, {"params": weights}), "layer", x, size)[0]

        net = OpLayers(ops, {"params": params[0]})
        x = repeat(
            block, net.embed("embed_tokens", ids, size.vocab_size, size.hidden_size), params[1]
        )
        return ops.cross_entropy(
            llama.logits(net, net.rms_norm("norm", x, size.rms_norm_eps), size), labels
        )

    def scanned(block: Any, x: Any, weights: Any) -> Any:
        return lax.scan(jax.checkpoint(lambda *args: (block(*args), None)), x, weights)[0]

    def looped(block: Any, x: Any, weights: Any) -> Any:
        for each in weights:
            x = checkpoint(block, x, each, use_reentrant=False)
        return x

    batch = work.inputs, work.labels
    step = jax.grad(functools.partial(loss, plain_ops, scanned))
    steps, error = _in_jax(step, (flat, stack(layers)), *batch)
    params, batch = as_tensors(((flat, layers), batch))
    leaves, structure = jax.tree.flatten(jax.tree.map(torch.Tensor.requires_grad_, params))

    def evaluate() -> Any:
        return loss(torch_ops, looped, params, *batch)

    forms = {"PyTorch": evaluate} | (
        {"torch.compile": torch.compile(evaluate)} if torch_compile else {}
    )
    for name, form in forms.items():
        steps[name] = lambda form=form: torch.autograd.grad(form(), leaves)
        shared, each = structure.unflatten(x.numpy() for x in steps[name]())
        wanted = shared, stack(each)
        error = max(error, timing.check_gradients(name, steps["jprim"](), wanted, timing.SMOOTH))
    return steps, error


def _small_cnn(net: Layers, images: Tensor) -> Tensor:
    x, options = images, {"stride": 2, "padding": 0, "channel_axis": net.channel_axis}
    for level, features in enumerate((32, 64, 128)):
        x = net.ops.max_pool2d(net.ops.relu(net.conv(f"conv{level}", x, features, 3)), 2, **options)
    return net.dense("classifier", x.mean((2, 3) if net.channel_axis == 1 else (1, 2)), 10)


def per_example(torch_compile: bool) -> Race:
    images, labels = _normal(64, 32, 32, 3), np.arange(64, dtype=np.int32) % 10
    params = jax.device_get(initial_variables(_small_cnn, images))["params"]

    def loss(ops: Any, channel_axis: int, params: Any, image: Any, label: Any) -> Any:
        net = OpLayers(ops, {"params": params}, channel_axis=channel_axis)
        return ops.cross_entropy(_small_cnn(net, image[None]), label[None])

    step = jax.vmap(jax.grad(functools.partial(loss, plain_ops, -1)), (None, 0, 0))
    steps, error = _in_jax(step, params, images, labels, tolerance=timing.PAST_RELUS)
    eager = torch.func.vmap(torch.func.grad(functools.partial(loss, torch_ops, 1)), (None, 0, 0))
    operands = as_tensors((channels_first(params), images.transpose(0, 3, 1, 2), labels))
    found = jax.vmap(channels_first)(steps["jprim"]())
    forms = {"PyTorch": eager} | ({"torch.compile": torch.compile(eager)} if torch_compile else {})
    for name, form in forms.items():
        steps[name] = functools.partial(form, *operands)
        error = max(error, timing.check_gradients(name, found, steps[name](), timing.PAST_RELUS))
    return steps, error


def reinforcement(torch_compile: bool) -> Race:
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

    return _in_jax(iteration, initialized(shapes), _normal(16, 8), _normal(128, 16, 8))
