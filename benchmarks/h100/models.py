"""Whole models, a few layers deep at full width, each beside its plain self."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import P, lax

import jprim
from benchmarks.h100.compiler import mesh
from models import flax_models, plain_ops

WORKLOADS: dict[str, Callable[..., flax_models.Workload]] = {
    "GPT": functools.partial(
        flax_models.transformer, 8, layers=2, width=1024, heads=16, vocabulary=8192, length=1024
    ),
    "ResNet": functools.partial(flax_models.resnet18, 64, 224, (64, 128)),
    "U-Net": functools.partial(flax_models.unet, 16, 128, (64, 128)),
    "MLP": functools.partial(flax_models.mlp, 8192, 1024, (4096, 4096)),
}


def _through_interceptor(fn: Callable[..., Any]) -> Callable[..., Any]:
    def intercepted(*args: Any) -> Any:
        with nn.intercept_methods(jprim.linen.interceptor):
            return fn(*args)

    return intercepted


def _step(loss: Callable[..., Any]) -> Callable[..., Any]:
    return jax.value_and_grad(loss, has_aux=True)


def _tensor_parallel(path: Any, weight: Any) -> P:
    """Megatron's: heads and hidden units are split, and the layer after them sums over devices."""
    name = jax.tree_util.keystr(path)
    if any(part in name for part in ("query", "key", "value")):
        return P(*[None] * (weight.ndim - 2), "model")
    if any(part in name for part in ("_up", "hidden0")):
        return P(*[None] * (weight.ndim - 1), "model")
    is_summed = any(part in name for part in ("'out'", "_down", "hidden1"))
    return P("model") if is_summed and "kernel" in name else P()


class Training(NamedTuple):
    """A model's loss in training mode, reached by one `way`, on one device or split over eight."""

    model: str
    way: str
    split: str | None = None

    def programs(self, dtype: str, backward: bool) -> list[tuple[Any, ...]]:
        """Ours and the plain one, each as a function followed by its arguments."""
        workload = WORKLOADS[self.model](dtype=dtype)
        step = _step if backward else lambda loss: loss
        loss = flax_models.loss_of(workload.linen.apply)
        if self.way == "ops":
            loss = flax_models.loss_of(workload.apply_with(plain_ops))
            ours = step(flax_models.loss_of(workload.apply_with(jprim), jprim.cross_entropy))
        elif self.way == "interceptor":
            ours = step(_through_interceptor(loss))
        elif self.way == "recompose outside grad":
            ours = jprim.recompose(step(loss))
        else:
            ours = step(jprim.recompose(loss))
        return [(fn, *self._arguments(workload)) for fn in (ours, step(loss))]

    def _arguments(self, workload: flax_models.Workload) -> tuple[Any, ...]:
        key = jax.eval_shape(jax.random.key, 0)
        variables = jax.eval_shape(workload.linen.init, key, workload.inputs)
        params, state = variables.pop("params"), (variables, key)
        batch = workload.inputs, workload.labels
        if self.split is None:
            return params, state, *batch
        is_tensor = self.split == "tensor parallel"
        devices = mesh(data=1, model=8) if is_tensor else mesh(data=8, model=1)

        def placed(tree: Any, spec_of: Callable[..., P]) -> Any:
            def spec(path: Any, x: Any) -> jax.ShapeDtypeStruct:
                sharding = jax.NamedSharding(devices, spec_of(path, x))
                return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

            return jax.tree.map_with_path(spec, tree)

        params, state = placed(params, _tensor_parallel), placed(state, lambda *_: P())
        return params, state, *placed(batch, lambda *_: P("data"))


class _Decoder(nn.Module):
    dtype: Any

    @nn.compact
    def __call__(self, ids: Any) -> Any:
        types = {"dtype": self.dtype, "param_dtype": self.dtype}
        x = nn.Embed(8192, 1024, **types)(ids)
        for _ in range(2):
            x += nn.MultiHeadAttention(16, decode=True, **types)(nn.LayerNorm(**types)(x))
            hidden = nn.gelu(nn.Dense(4096, **types)(nn.LayerNorm(**types)(x)))
            x += nn.Dense(1024, **types)(hidden)
        return nn.Dense(8192, **types)(nn.LayerNorm(**types)(x))


def decoding(way: str, dtype: str) -> list[tuple[Any, ...]]:
    """Sixteen greedy steps for 16 sequences, in a `scan` that carries a cache of 1024 tokens."""
    model, ids = _Decoder(dtype), functools.partial(jax.ShapeDtypeStruct, dtype=jnp.int32)
    variables = jax.eval_shape(model.init, jax.random.key(0), ids((16, 1024)))

    def generate(params: Any, cache: Any, first: Any) -> Any:
        def step(carry: Any, _: None) -> Any:
            cache, ids = carry
            logits, new = model.apply({"params": params, "cache": cache}, ids, mutable="cache")
            return (new["cache"], logits.argmax(-1)), ids

        return lax.scan(step, (cache, first), length=16)

    adopt = _through_interceptor if way == "interceptor" else jprim.recompose
    arguments = variables["params"], variables["cache"], ids((16, 1))
    return [(fn, *arguments) for fn in (adopt(generate), generate)]
