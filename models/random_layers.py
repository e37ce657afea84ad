"""Whole layers in plain JAX, with seeded random shapes and spellings, in random surroundings.

`recompose` is held to them: the same results, and no more time or memory.
"""

import functools
import math
import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# Bounds on one layer, so that a program runs in a fraction of a second.
MOST_ELEMENTS, MOST_MULTIPLY_ADDS = 3_000_000, 400_000_000


class Draw(random.Random):
    def size(self, least: int, most: int) -> int:
        """Spread evenly over the orders of magnitude, and often the least or a power of two."""
        size = round(least * (most / least) ** self.random())
        kind = self.random()
        return (
            least if kind < 0.1 else max(least, 2 ** int(math.log2(size))) if kind < 0.5 else size
        )

    def flag(self) -> bool:
        return self.random() < 0.5

    def shuffled(self, letters: str) -> str:
        """Most often as they are."""
        return letters if self.random() < 0.6 else "".join(self.sample(letters, len(letters)))


class Layer(NamedTuple):
    """`fn(weights, x, extra)`. `x` and the weights are floats, and `extra` holds ids or masks."""

    text: str
    fn: Callable[[Any, Any, Any], Array]
    weights: Sequence[tuple[int, ...]]
    x: tuple[int, ...]
    extra: Any = None
    multiply_adds: int = 0
    # The size of an intermediate value that may be larger than any operand.
    inner: int = 0


def _ids(draw: Draw, below: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(draw.getrandbits(32)).integers(0, below, shape, np.int32)


def dense(draw: Draw) -> Layer:
    sizes = {"b": draw.size(1, 64), "t": draw.size(1, 512), "i": draw.size(1, 2048)}
    uses, has_bias = draw.choice([1, 1, 1, 3]), draw.flag()
    sizes["o"] = sizes["i"] if uses > 1 else draw.size(1, 4096)
    x, kernel = draw.shuffled("bti"), draw.choice(["io", "oi"])
    result = x.replace("i", "o") if uses > 1 else draw.shuffled("bto")
    activation = draw.choice([jax.nn.gelu, jax.nn.silu, jnp.tanh])

    def fn(weights: Any, y: Array, _: Any) -> Array:
        for _ in range(uses):
            y = jnp.einsum(f"{x},{kernel}->{result}", y, weights[0])
            y = activation(y + weights[1] if has_bias else y)
        return y

    shape = functools.partial(_shape, sizes)
    bias = tuple(sizes["o"] if letter == "o" else 1 for letter in result)
    text = f"dense {x},{kernel}->{result} {_listed(sizes)}, {uses} times"
    weights = [shape(kernel), *[bias] * has_bias]
    return Layer(text, fn, weights, shape(x), None, uses * math.prod(sizes.values()))


def convolution(draw: Draw) -> Layer:
    space = draw.choice(["W", "HW", "HW"])
    groups = draw.choice([1, 1, draw.size(2, 8), draw.size(2, 256)])
    inputs = draw.choice([1, draw.size(1, 128)])
    outputs = draw.size(1, 256 if groups < 9 else 4)
    taps = draw.size(1, 7 if space == "HW" else 512)
    stride, dilation = draw.choice([1, 1, 2, max(taps // 2, 1)]), draw.choice([1, 1, 1, 2])
    side = taps * dilation + draw.size(1, 128 if space == "HW" else 60_000)
    data = draw.choice([f"N{space}C", f"N{space}C", f"NC{space}"])
    kernel, padding = draw.choice([f"{space}IO", f"OI{space}"]), draw.choice(["SAME", "VALID"])
    sizes = {"N": draw.size(1, 32), "C": groups * inputs} | dict.fromkeys(space, side)
    kernel_sizes = {"I": inputs, "O": groups * outputs} | dict.fromkeys(space, taps)

    def fn(weights: Any, x: Array, _: Any) -> Array:
        steps, gaps = [stride] * len(space), [dilation] * len(space)
        layout = data, kernel, data
        return lax.conv_general_dilated(x, weights[0], steps, padding, None, gaps, layout, groups)

    text = f"convolution {data} {_listed(sizes)}, {kernel} {_listed(kernel_sizes)}"
    text += f", stride {stride}, dilation {dilation}"
    pixels = sizes["N"] * (side // stride + 1) ** len(space)
    # XLA takes as long over a grouped convolution as over a dense one.
    work = pixels * math.prod(kernel_sizes.values()) * groups
    return Layer(text, fn, [_shape(kernel_sizes, kernel)], _shape(sizes, data), None, work)


def pool(draw: Draw) -> Layer:
    data, window = draw.choice(["NHWC", "NHWC", "NCHW"]), draw.size(2, 8)
    side, stride = window + draw.size(1, 128), draw.choice([1, 2, window])
    sizes = {"N": draw.size(1, 32), "C": draw.size(1, 256), "H": side, "W": side}
    is_max, padding = draw.flag(), draw.choice(["SAME", "VALID"])
    spans, steps = ([n if letter in "HW" else 1 for letter in data] for n in (window, stride))

    def fn(_: Any, x: Array, __: Any) -> Array:
        if is_max:
            return lax.reduce_window(x, -np.inf, lax.max, spans, steps, padding)
        return lax.reduce_window(x, 0.0, lax.add, spans, steps, padding) / window**2

    text = f"{'max' if is_max else 'average'} pool {data} {_listed(sizes)}"
    text += f", window {window}, stride {stride}"
    return Layer(
        text,
        fn,
        [],
        _shape(sizes, data),
        None,
        16 * math.prod(sizes.values()) * (window // stride) ** 2,
    )


def norm(draw: Draw) -> Layer:
    kind, order = draw.choice(["layer", "rms", "batch", "group"]), draw.shuffled("btc")
    groups = draw.size(1, 32) if kind == "group" else 1
    sizes = {
        "b": draw.size(1, 256),
        "t": draw.size(4, 2048),
        "c": groups * draw.size(4, 4096 // groups),
    }
    channel, algorithm = order.index("c"), draw.choice(["fast", "stable"])

    def fn(weights: Any, x: Array, _: Any) -> Array:
        scale, bias = weights
        y = x.astype(jnp.float32)
        if kind == "rms":
            y *= lax.rsqrt(jnp.mean(y * y, channel, keepdims=True) + 1e-5)
            return y.astype(x.dtype) * scale
        if kind == "group":
            y = y.reshape(*x.shape[:channel], groups, -1, *x.shape[channel + 1 :])
        reduced = {"layer": "c", "batch": "bt", "group": "tc"}[kind]
        letters = order.replace("c", "gc") if kind == "group" else order
        y = jax.nn.standardize(y, tuple(map(letters.index, reduced)), algorithm=algorithm)
        return y.reshape(x.shape).astype(x.dtype) * scale + bias

    vector = tuple(sizes["c"] if letter == "c" else 1 for letter in order)
    return Layer(f"{kind} norm {order} {_listed(sizes)}", fn, [vector] * 2, _shape(sizes, order))


def rows(draw: Draw) -> Layer:
    """Softmax, its logarithm, cross-entropy or dropout."""
    kind = draw.choice(["softmax", "log_softmax", "cross-entropy", "dropout"])
    order, sizes = (
        draw.shuffled("btc"),
        {"b": draw.size(1, 64), "t": draw.size(1, 512), "c": draw.size(2, 50_000)},
    )
    axis = order.index("c")

    def fn(_: Any, x: Array, labels: Array) -> Array:
        if kind == "dropout":
            # A float32 rate draws the same mask whether or not float64 is enabled.
            kept = jax.random.bernoulli(jax.random.key(labels.sum()), np.float32(0.75), x.shape)
            return jnp.where(kept, x / 0.75, 0)
        if kind == "cross-entropy":
            picked = jnp.take_along_axis(x, labels, axis).squeeze(axis)
            return jax.nn.logsumexp(x, axis) - picked
        return getattr(jax.nn, kind)(x, axis)

    labels = _ids(draw, sizes["c"], *_shape(sizes | {"c": 1}, order))
    return Layer(f"{kind} {order} {_listed(sizes)}", fn, [], _shape(sizes, order), labels)


def embedding(draw: Draw) -> Layer:
    table = draw.size(2, 50_000), draw.size(1, 512)
    uses, count, is_tied = draw.choice([1, 1, 4, 16]), draw.size(1, 8192), draw.random() < 0.3
    look_up = draw.choice([lambda table, ids: table[ids], functools.partial(jnp.take, axis=0)])

    def fn(weights: Any, x: Array, ids: Array) -> Array:
        for row in ids:
            x = jnp.tanh(x + look_up(weights[0], row))
        return x @ weights[0].T if is_tied else x

    text = f"embedding {table[0]}x{table[1]}, {uses} times {count} ids{', tied' * is_tied}"
    work = count * table[1] * (table[0] * is_tied + 50 * uses)
    return Layer(text, fn, [table], (count, table[1]), _ids(draw, table[0], uses, count), work)


def attention(draw: Draw) -> Layer:
    sizes = {
        "b": draw.size(1, 16),
        "h": draw.size(1, 16),
        "q": draw.size(1, 1024),
        "d": draw.size(4, 128),
    }
    sizes["k"] = draw.choice([max(sizes["q"], 2), draw.size(2, 4096)])
    query = draw.choice(["bqhd", "bhqd"])
    key = draw.choice([query.replace("q", "k")] * 3 + ["bkd", "kd"])
    masking = draw.choice(["no mask", "causal", "padding", "any mask", "bias"])
    fill = draw.choice([-np.inf, -1e9, -1e4])

    def fn(weights: Any, x: Array, mask: Array) -> Array:
        logits = jnp.einsum(f"{query},{key}->bhqk", x, weights[0]) * sizes["d"] ** -0.5
        if masking == "bias":
            logits += weights[2]
        elif masking != "no mask":
            causal = jnp.tril(jnp.ones(logits.shape[2:], bool))
            logits = jnp.where(causal if masking == "causal" else mask, logits, fill)
        return jnp.einsum(f"bhqk,{key}->{query}", jax.nn.softmax(logits), weights[1])

    shape = functools.partial(_shape, sizes | {"1": 1})
    mask = _ids(draw, 4, *shape("b1qk" if masking == "any mask" else "b11k")) > 0
    mask[..., 0] = True
    weights = [shape(key), shape(key), *[shape("1hqk")] * (masking == "bias")]
    text = f"attention {query},{key} {_listed(sizes)}, {masking}"
    return Layer(
        text,
        fn,
        weights,
        shape(query),
        mask,
        2 * math.prod(sizes.values()),
        math.prod(shape("bhqk")),
    )


LAYERS = (
    dense,
    dense,
    convolution,
    convolution,
    pool,
    norm,
    norm,
    rows,
    embedding,
    attention,
    attention,
)


def _shape(sizes: dict[str, int], letters: str) -> tuple[int, ...]:
    return tuple(sizes[letter] for letter in letters)


def _listed(sizes: dict[str, int]) -> str:
    return " ".join(f"{letter}={size}" for letter, size in sizes.items())


class Program(NamedTuple):
    """A layer in its surroundings. `build(rewrite)` is a function of `arrays`."""

    text: str
    build: Callable[[Callable[..., Any]], Callable[..., Any]]
    arrays: tuple[Any, ...]


def _scanned(fn: Callable[..., Array]) -> Callable[..., Array]:
    return lambda weights, xs, extra: lax.map(lambda x: fn(weights, x, extra), xs)


# Each wraps a layer, and says whether the weights and whether x then have a leading axis.
SURROUNDINGS: dict[str, tuple[Callable[..., Any], bool, bool]] = {
    "alone": (lambda fn: fn, False, False),
    "vmap": (lambda fn: jax.vmap(fn, (None, 0, None)), False, True),
    "ensemble": (lambda fn: jax.vmap(fn, (0, 0, None)), True, True),
    "scan": (_scanned, False, True),
    "remat": (jax.checkpoint, False, False),
    "remat of dots": (
        functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.dots_saveable),
        False,
        False,
    ),
    "scan of remat": (lambda fn: _scanned(jax.checkpoint(fn)), False, True),
    "per-example gradients": (lambda fn: fn, False, True),
}


def program(seed: int, most_elements: int = MOST_ELEMENTS) -> Program:
    draw = Draw(seed)
    make, where = draw.choice(LAYERS), draw.choice(["alone", "alone", *SURROUNDINGS])
    side = draw.choice(["forward", "inside grad", "inside grad", "outside grad", "outside grad"])
    dtype = jnp.dtype(draw.choice(["float32"] * 4 + ["bfloat16"]))
    wrap, maps_weights, maps_x = SURROUNDINGS[where]
    count = draw.size(2, 16) if maps_x else 1
    layer = make(draw)
    while not is_affordable(layer, count, most_elements):
        layer = make(draw)

    def build(rewrite: Callable[..., Any]) -> Callable[..., Any]:
        fn = wrap(layer.fn)
        if side != "forward":
            fn = _with_gradients(rewrite(fn) if side == "inside grad" else fn)
        if where == "per-example gradients":
            fn = jax.vmap(fn, (None, 0, None))
        return fn if side == "inside grad" else rewrite(fn)

    rng = np.random.default_rng(seed)
    spread = spread_of(make, layer)
    weights = [
        (spread * rng.standard_normal((*[count] * maps_weights, *shape), np.float32)).astype(dtype)
        for shape in layer.weights
    ]
    x = rng.standard_normal((*[count] * maps_x, *layer.x), np.float32).astype(dtype)
    text = f"{layer.text}; {dtype}, {where}{f' of {count}' * maps_x}, {side}"
    return Program(text, build, (weights, x, layer.extra))


def spread_of(make: Callable[[Draw], Layer], layer: Layer) -> float:
    """Weights that keep a product's results near 1, where activations do not saturate."""
    is_product = make in (dense, convolution)
    return max(layer.weights[0]) ** -0.5 if is_product else 1.0


def is_affordable(layer: Layer, count: int, most_elements: int) -> bool:
    sizes = [layer.inner, *map(math.prod, (layer.x, *layer.weights))]
    if count * max(sizes) > most_elements or count * layer.multiply_adds > MOST_MULTIPLY_ADDS:
        return False
    *weights, x = (jax.ShapeDtypeStruct(shape, np.float32) for shape in (*layer.weights, layer.x))
    return count * jax.eval_shape(layer.fn, weights, x, layer.extra).size <= most_elements


def _with_gradients(fn: Callable[..., Array]) -> Callable[..., Any]:
    def loss(*args: Any) -> tuple[Array, Array]:
        y = fn(*args)
        # The backward pass needs the result, and no norm or softmax makes this loss a constant.
        wide = y.astype(jnp.float32)
        return jnp.sum(wide / (1 + wide * wide)), y

    return jax.grad(loss, (0, 1), has_aux=True)
