"""`recompose` around a whole gradient, against `recompose` inside it."""

import argparse
import functools
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import jprim
from benchmarks import timing

LAYERS, TOKENS = 3, (4, 128, 256)
Rewrite = Callable[[Callable[..., Any]], Callable[..., Any]]


class Block(nn.Module):
    @nn.compact
    def __call__(self, x: Any) -> Any:
        x += nn.MultiHeadAttention(4)(nn.LayerNorm()(x))
        return x + nn.Dense(x.shape[-1])(nn.gelu(nn.Dense(4 * x.shape[-1])(nn.LayerNorm()(x))))


def _stacked(params: Any, x: Any, wrap: Rewrite = lambda fn: fn) -> Any:
    block = wrap(Block().apply)
    return jnp.sin(jax.lax.scan(lambda x, own: (block(own, x), None), x, params)[0]).mean()


def _unrolled(params: Any, x: Any, wrap: Rewrite = lambda fn: fn) -> Any:
    for layer in range(LAYERS):
        x = wrap(Block().apply)(jax.tree.map(lambda p, layer=layer: p[layer], params), x)
    return jnp.sin(x).mean()


def _one_block(params: Any, x: Any) -> Any:
    return jnp.sin(Block().apply(params, x)).mean()


def _per_example(inside: Rewrite) -> Any:
    gradients = jax.vmap(jax.grad(inside(_one_block)), (None, 0))
    return lambda params, x: gradients(jax.tree.map(lambda p: p[0], params), x)


def _gradient(loss: Any, **options: Any) -> Callable[[Rewrite], Any]:
    return lambda inside: jax.grad(inside(functools.partial(loss, **options)))


_SAVING_PRODUCTS = functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.dots_saveable)
PROGRAMS = {
    "unrolled": _gradient(_unrolled),
    "scan": _gradient(_stacked),
    "remat": _gradient(_unrolled, wrap=jax.checkpoint),
    "scan of remat": _gradient(_stacked, wrap=jax.checkpoint),
    "scan of remat, saving products": _gradient(_stacked, wrap=_SAVING_PRODUCTS),
    "per-example gradients": _per_example,
    "an ensemble": lambda inside: jax.vmap(jax.grad(inside(_one_block)), (0, None)),
}


def _rows(rounds: int) -> Iterator[list[str]]:
    rng = np.random.default_rng(0)
    x = rng.standard_normal(TOKENS, np.float32)
    params = jax.tree.map(
        lambda p: 0.05 * rng.standard_normal((LAYERS, *p.shape), np.float32),
        jax.eval_shape(Block().init, jax.random.key(0), x),
    )
    for name, program in PROGRAMS.items():
        plain = program(lambda fn: fn)
        ways = {
            "plain": plain,
            "inside": program(jprim.recompose),
            "around": jprim.recompose(plain),
        }
        calls = {way: timing.compiled_call(fn, params, x) for way, fn in ways.items()}
        for way in ("inside", "around"):
            timing.check_gradients(f"{name}, {way}", calls[way](), calls["plain"](), timing.SMOOTH)
        plain, inside, around = timing.race(calls, rounds).values()
        pairs = (plain, inside), (plain, around), (inside, around)
        yield [name, *(timing.ratio(*pair) for pair in pairs)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.placement", description=__doc__)
    parser.add_argument("--rounds", type=int, default=9, help="turns for each (default: 9)")
    rounds = parser.parse_args().rounds
    timing.choose_allocator()
    timing.keep_compiled_programs()
    columns = ["program", "inside, over plain JAX", "around, over plain JAX", "around, over inside"]
    timing.print_table("Transformer blocks with their gradient", columns, _rows(rounds))


if __name__ == "__main__":
    main()
