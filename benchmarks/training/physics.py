"""A physics-informed network in float64: the gradient of a loss that holds second derivatives."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

import jprim
from benchmarks import checks, timing


def _field(xp: Any, layers: Any, x: Any) -> Any:
    for kernel, bias in layers[:-1]:
        x = xp.tanh(x @ kernel + bias)
    return (x @ layers[-1][0] + layers[-1][1]).sum()


def poisson(points: int, width: int, has_peers: bool) -> timing.Contestants:
    """Fits four hidden layers to a field in the plane whose Laplacian is 1."""
    rng = np.random.default_rng(0)
    layers = [
        (rng.standard_normal((k, n)) / k**0.5, rng.standard_normal(n) / 10)
        for k, n in itertools.pairwise((2, *[width] * 4, 1))
    ]
    x = rng.uniform(-1, 1, (points, 2))

    def loss(layers: Any, x: Any) -> Any:
        hessians = jax.vmap(jax.hessian(lambda point: _field(jnp, layers, point)))(x)
        return jnp.square(jnp.trace(hessians, axis1=1, axis2=2) - 1).mean()

    def in_jax(step: Any) -> Any:
        with jax.enable_x64():
            return timing.compiled_call(step, layers, x)

    steps = {"jprim": in_jax(jprim.recompose(jax.grad(loss)))}
    if not has_peers:
        return steps
    tensors, inputs = jax.tree.map(lambda y: torch.tensor(y, requires_grad=True), (layers, x))

    def in_torch() -> Any:
        (slopes,) = torch.autograd.grad(_field(torch, tensors, inputs), inputs, create_graph=True)
        laplacian = sum(
            torch.autograd.grad(slopes[:, axis].sum(), inputs, create_graph=True)[0][:, axis]
            for axis in range(2)
        )
        # The last bias has no say in a derivative.
        return torch.autograd.grad((laplacian - 1).square().mean(), jax.tree.leaves(tensors)[:-1])

    steps |= {"plain JAX": in_jax(jax.grad(loss)), "PyTorch": in_torch}
    ours = jax.tree.leaves(jax.device_get(steps["jprim"]()))
    checks.check_gradients("plain JAX", ours, jax.tree.leaves(steps["plain JAX"]()), 1e-9)
    checks.check_gradients("PyTorch", ours[:-1], list(in_torch()), 1e-9)
    return steps
