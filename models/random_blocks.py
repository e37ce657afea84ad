"""The innermost parts of a random program. Each maps a matrix to another of the same shape."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import checkify, io_callback

from models import random_layers

Fill = Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]

# What an element of a result and a step of a loop cost, in multiply-adds.
ELEMENT, STEP = 100, 20_000


@dataclasses.dataclass(frozen=True)
class Operand:
    """An array that is yet to be filled. Without a `dtype` it has the program's float type."""

    shape: tuple[int, ...]
    fill: Fill
    dtype: Any = None


def normal(*shape: int, spread: float = 1.0, dtype: Any = None) -> Operand:
    return Operand(shape, lambda rng, shape: spread * rng.standard_normal(shape, np.float32), dtype)


def positive(*shape: int, around: float = 1.0) -> Operand:
    return Operand(shape, lambda rng, shape: around * rng.uniform(0.5, 1.5, shape))


def integers(least: int, below: int, *shape: int, dtype: Any = np.int32) -> Operand:
    return Operand(shape, lambda rng, shape: rng.integers(least, below, shape), dtype)


def matrix(inputs: int, outputs: int) -> Operand:
    return normal(inputs, outputs, spread=inputs**-0.5)


class Block(NamedTuple):
    """`fn(operands, x)`, where `operands` is a pytree."""

    text: str
    fn: Callable[[Any, Array], Array]
    operands: Any
    multiply_adds: int


class Event(NamedTuple):
    """A call of the host. Its `kind` is "ordered", "unordered" or "guarded"."""

    kind: str
    place: int
    value: np.ndarray


class Draw(random_layers.Draw):
    """Also holds what the blocks of one program share."""

    largest = most_steps = 10**6
    rounds_to_float32 = False

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self.events: list[Event] = []

    def size(self, least: int, most: int = 10**6) -> int:
        """Leans to the large, since most large draws are rejected for their cost."""
        most = max(least, min(most, self.largest))
        return max(super().size(least, most), super().size(least, most) * self.flag())

    def divisor(self, number: int) -> int:
        return self.choice(
            [n for n in range(1, min(number, self.most_steps, 4096) + 1) if number % n == 0]
        )


class Scope(NamedTuple):
    """The shape of a block's input, and the transformations around it that limit its choices."""

    rows: int
    width: int
    around: frozenset[str] = frozenset()

    def inside(self, *transformations: str) -> "Scope":
        return self._replace(around=self.around | set(transformations))

    def is_outside(self, *transformations: str) -> bool:
        return self.around.isdisjoint(transformations)


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": jax.nn.relu,
    "relu6": jax.nn.relu6,
    "clip": lambda y: jnp.clip(y, -1, 2),
    "gelu": jax.nn.gelu,
    "exact gelu": functools.partial(jax.nn.gelu, approximate=False),
    "silu": jax.nn.silu,
    "sigmoid": jax.nn.sigmoid,
    "tanh": jnp.tanh,
    "softmax": jax.nn.softmax,
}


def _epilogue(draw: Draw, channels: int, has_residual: bool) -> Block:
    """What follows a product. Its function takes the product and the residual as a pair."""
    vector, scale = normal(channels), positive(channels)
    steps: dict[str, tuple[Callable[..., Array], list[Operand]]] = {
        "shift": (lambda y, x, shift: y + shift, [vector]),
        "scale": (lambda y, x, scale: y * scale, [scale]),
        "divisor": (lambda y, x, divisor: y / divisor, [scale]),
        "temperature": (lambda y, x, temperature: y * (1 / temperature), [positive()]),
        "batch norm": (
            lambda y, x, mean, var, scale, bias: (
                (y - mean) * (lax.rsqrt(var + 1e-5) * scale) + bias
            ),
            [vector, scale, scale, vector],
        ),
        "residual": (lambda y, x: y + x, []),
    }
    names = ["shift"] * draw.flag() + draw.choices(list(steps)[:-1], k=draw.choice([0, 0, 1, 2, 3]))
    names += ["residual"] * (has_residual and draw.flag())
    names += draw.choices(list(ACTIVATIONS), k=draw.choice([0, 1, 1, 1]))
    steps |= {name: (lambda y, x, fn=fn: fn(y), []) for name, fn in ACTIVATIONS.items()}
    if draw.random() < 0.15:
        draw.shuffle(names)
    is_used_twice = draw.random() < 0.1

    def fn(operands: Any, pair: Any) -> Array:
        product, x = pair
        y = product
        for name, arrays in zip(names, operands, strict=True):
            y = steps[name][0](y, x, *arrays)
        return y + jnp.sin(product) if is_used_twice else y

    text = "".join(f" {name}" for name in names) + " and a second use" * is_used_twice
    return Block(text, fn, [steps[name][1] for name in names], 0)


def _product(draw: Draw, rows: int, inputs: int, outputs: int) -> Block:
    kind = draw.choice(["", "", "", "", "transposed ", "normalized ", "narrow ", "int8 "])
    operands = [matrix(inputs, outputs)]
    if kind == "transposed ":
        operands = [normal(outputs, inputs, spread=inputs**-0.5)]
    elif kind == "narrow ":
        dtype = jnp.dtype(draw.choice(["bfloat16", "float16"]))
        kind, operands = f"{dtype} ", [dataclasses.replace(operands[0], dtype=dtype)]
    elif kind == "int8 ":
        scale = positive(outputs, around=inputs**-0.5 / 64)
        operands = [integers(-127, 128, inputs, outputs, dtype=np.int8), scale]
    epilogue, is_vector = _epilogue(draw, outputs, inputs == outputs), rows == 1 and draw.flag()

    def fn(operands: Any, x: Array) -> Array:
        (stored, *scale), rest = operands
        kernel = stored.astype(x.dtype) * scale[0] if scale else stored.astype(x.dtype)
        if kind == "normalized ":
            kernel *= lax.rsqrt(jnp.sum(kernel * kernel, 0) + 1e-3)
        x = x[0] if is_vector else x
        y = x @ (kernel.T if kind == "transposed " else kernel)
        return epilogue.fn(rest, (y, x)).reshape(rows, outputs)

    text = f"{kind}dense {rows}x{inputs}x{outputs}{epilogue.text}"
    return Block(text, fn, (operands, epilogue.operands), rows * outputs * (inputs + ELEMENT))


def dense(draw: Draw, scope: Scope) -> Block:
    return _product(draw, scope.rows, scope.width, scope.width)


def mlp(draw: Draw, scope: Scope, least: int = 2) -> Block:
    rows, width, hidden = scope.rows, scope.width, draw.size(least)
    return chained(_product(draw, rows, width, hidden), _product(draw, rows, hidden, width))


def read_out(draw: Draw, scope: Scope, least: int = 2) -> Block:
    """A wide product that is reduced at once, as people put in a loop to bound memory."""
    logits = _product(draw, scope.rows, scope.width, draw.size(least))
    reduce = draw.choice([jnp.max, jax.nn.logsumexp])

    def fn(operands: Any, x: Array) -> Array:
        return x - reduce(logits.fn(operands, x), axis=1, keepdims=True) / 8

    return logits._replace(text=f"{reduce.__name__} of {logits.text}", fn=fn)


def convolution(draw: Draw, scope: Scope) -> Block:
    """The rows are the pixels of an image."""
    rows, width = scope.rows, scope.width
    height = max(n for n in range(1, math.isqrt(rows) + 1) if rows % n == 0)
    taps, groups = draw.choice([1, 3, 3, 5]), draw.choice([1, 1, width])
    kernel = normal(taps, taps, width // groups, width, spread=(width // groups) ** -0.5 / taps)
    epilogue = _epilogue(draw, width, has_residual=True)

    def fn(operands: Any, x: Array) -> Array:
        image, layout = x.reshape(1, height, -1, width), ("NHWC", "HWIO", "NHWC")
        y = lax.conv_general_dilated(image, operands[0], (1, 1), "SAME", None, None, layout, groups)
        return epilogue.fn(operands[1], (y, image)).reshape(x.shape)

    text = f"{'depthwise ' * (groups > 1)}{taps}x{taps} convolution"
    text += f" {height}x{rows // height}x{width}{epilogue.text}"
    work = rows * width * (taps**2 * width + ELEMENT)
    return Block(text, fn, (kernel, epilogue.operands), work)


def bottleneck(draw: Draw, scope: Scope) -> Block:
    """A depthwise convolution between two 1x1 ones. The rows are the pixels of an image."""
    rows, width, hidden = scope.rows, scope.width, draw.size(2, 1024)
    height = max(n for n in range(1, math.isqrt(rows) + 1) if rows % n == 0)
    taps, dilation = draw.choice([3, 3, 5, 7, 2]), draw.choice([1, 1, 1, 2])
    kernels = [
        normal(1, 1, width, hidden, spread=width**-0.5),
        normal(taps, taps, 1, hidden, spread=1 / taps),
        normal(1, 1, hidden, width, spread=hidden**-0.5),
    ]
    epilogues = [_epilogue(draw, hidden, False), _epilogue(draw, hidden, False)]
    epilogues.append(_epilogue(draw, width, has_residual=True))

    def fn(operands: Any, x: Array) -> Array:
        y = image = x.reshape(1, height, -1, width)
        for (kernel, rest), epilogue in zip(operands, epilogues, strict=True):
            options = (dilation,) * 2, ("NHWC", "HWIO", "NHWC"), y.shape[-1] // kernel.shape[2]
            y = lax.conv_general_dilated(y, kernel, (1, 1), "SAME", None, *options)
            y = epilogue.fn(rest, (y, image))
        return y.reshape(x.shape)

    text = f"{taps}x{taps} bottleneck of {hidden} on {height}x{rows // height}x{width}"
    text += ";".join(epilogue.text for epilogue in epilogues)
    operands = [(kernel, x.operands) for kernel, x in zip(kernels, epilogues, strict=True)]
    return Block(text, fn, operands, rows * hidden * (2 * width + taps**2 * hidden + 2 * ELEMENT))


def gated(draw: Draw, scope: Scope) -> Block:
    """A decoder's norm, gated unit and residual, whose result may be written into a cache."""
    rows, width, hidden = scope.rows, scope.width, draw.size(2, 2048)
    axis, has_cache = draw.choice([1, 1, 1, 0]), draw.flag()

    def fn(operands: Any, x: Array) -> Array:
        scale, gate, up, down, cache, start = operands
        y = x * lax.rsqrt(jnp.mean(x * x, axis, keepdims=True) + 1e-2) * scale
        y = x + (jax.nn.silu(y @ gate) * (y @ up)) @ down
        if not has_cache:
            return y
        cache = lax.dynamic_update_slice_in_dim(cache, y, start, 0)
        return (cache[:rows] + cache[2:]) / 2

    text = f"norm along {axis} and gated unit {rows}x{width}x{hidden}{' into a cache' * has_cache}"
    matrices = matrix(width, hidden), matrix(width, hidden), matrix(hidden, width)
    operands = positive(width), *matrices, normal(rows + 2, width), integers(0, 4)
    return Block(text, fn, operands, rows * hidden * (3 * width + 2 * ELEMENT))


def batch_norm(draw: Draw, scope: Scope) -> Block:
    """In training, with its activation."""
    activation, uses_mean = draw.choice(["relu", "relu", "relu6", "silu"]), draw.random() < 0.3

    def fn(operands: Any, x: Array) -> Array:
        scale, bias = operands
        mean = x.mean(0)
        normalized = (x - mean) * lax.rsqrt(jnp.square(x - mean).mean(0) + 1e-3)
        y = ACTIVATIONS[activation](normalized * scale + bias)
        return y + mean if uses_mean else y

    text = f"batch norm {scope.rows}x{scope.width} {activation}{' and its mean' * uses_mean}"
    operands = positive(scope.width), normal(scope.width)
    return Block(text, fn, operands, 2 * ELEMENT * scope.rows * scope.width)


def _rnn(inputs: Array, hidden: Array, h: Array, c: Array) -> tuple[Array, Array]:
    return jnp.tanh(inputs + hidden), c


def _gru(inputs: Array, hidden: Array, h: Array, c: Array) -> tuple[Array, Array]:
    (xr, xz, xn), (hr, hz, hn) = jnp.split(inputs, 3, -1), jnp.split(hidden, 3, -1)
    reset, update = jax.nn.sigmoid(xr + hr), jax.nn.sigmoid(xz + hz)
    return (1 - update) * jnp.tanh(xn + reset * hn) + update * h, c


def _lstm(inputs: Array, hidden: Array, h: Array, c: Array) -> tuple[Array, Array]:
    i, f, g, o = jnp.split(inputs + hidden, 4, -1)
    c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
    return jax.nn.sigmoid(o) * jnp.tanh(c), c


def recurrent(draw: Draw, scope: Scope) -> Block:
    """The rows are the steps of a batch of sequences."""
    name, cell, gates = draw.choice([("RNN", _rnn, 1), ("GRU", _gru, 3), ("LSTM", _lstm, 4)])
    steps, width, size = draw.divisor(scope.rows), scope.width, draw.size(2, 2048)
    batch, reverse, has_outputs = scope.rows // steps, draw.flag(), draw.random() < 0.7

    def fn(operands: Any, x: Array) -> Array:
        from_input, from_hidden, bias, to_output = operands

        def step(state: Any, x: Array) -> Any:
            h, c = cell(x @ from_input + bias, state[0] @ from_hidden, *state)
            return (h, c), h @ to_output if has_outputs else None

        zeros, xs = jnp.zeros((batch, size), x.dtype), x.reshape(steps, batch, width)
        (h, _), ys = lax.scan(step, (zeros, zeros), xs, reverse=reverse)
        return (ys if has_outputs else xs + h @ to_output).reshape(x.shape)

    text = f"{'reverse ' * reverse}{name} of {size} on {steps}x{batch}x{width}"
    wide = gates * size
    operands = matrix(width, wide), matrix(size, wide), normal(wide), matrix(size, width)
    work = scope.rows * wide * (2 * width + size + ELEMENT) + steps * STEP
    return Block(text + " with outputs" * has_outputs, fn, operands, work)


def look_ups(draw: Draw, scope: Scope) -> Block:
    """Several of one table, whose ids may wrap or be out of range."""
    size, uses, is_tied = draw.size(2), draw.choice([1, 2, 3, 6]), draw.random() < 0.3
    mode, beyond = draw.choice([None, None, "clip", "fill"]), draw.choice([0, 0, size])

    def fn(operands: Any, x: Array) -> Array:
        table, ids = operands
        for row in ids:
            x = jnp.tanh(x + table.at[row].get(mode=mode, fill_value=0))
        return jnp.tanh(x @ table.T / scope.width) @ table / size**0.5 if is_tied else x

    text = f"{uses} look-ups of {scope.rows} in {size}x{scope.width}"
    text += f"{' out of range' * bool(beyond)}{f' by {mode}' * bool(mode)}{' tied' * is_tied}"
    operands = normal(size, scope.width), integers(-beyond, size + beyond, uses, scope.rows)
    work = scope.rows * (scope.width * uses * ELEMENT + is_tied * size * (scope.width + ELEMENT))
    return Block(text, fn, operands, work)


def layer(draw: Draw, scope: Scope) -> Block:
    """One of `random_layers`. Its input is shifted by `x`, and its result folded into `x`."""
    make, small = draw.choice(random_layers.LAYERS), Draw(draw.getrandbits(32))
    small.largest = min(draw.largest, 128)
    inner = make(small)
    while not random_layers.is_affordable(inner, 1, 200_000):
        inner = make(small)
    draw.rounds_to_float32 |= make is random_layers.norm

    def fn(operands: Any, x: Array) -> Array:
        weights, start, extra = operands
        y = inner.fn(weights, start + jnp.resize(x, inner.x), extra).ravel()
        folded = jnp.pad(y, (0, -y.size % x.size)).reshape(-1, *x.shape)
        return (x + folded.sum(0) / len(folded) ** 0.5) / 2

    spread = random_layers.spread_of(make, inner)
    weights, extra = [normal(*shape, spread=spread) for shape in inner.weights], inner.extra
    if extra is not None:
        extra = Operand(extra.shape, lambda _, shape: np.full(shape, inner.extra), extra.dtype)
    elements = math.prod(inner.x) + inner.inner + scope.rows * scope.width
    work = inner.multiply_adds + 2 * ELEMENT * elements
    return Block(f"[{inner.text}]", fn, (weights, normal(*inner.x), extra), work)


def effect(draw: Draw, scope: Scope) -> Block:
    """A call of the host between two layers, or a check that only `checkify` makes."""
    kinds = ["check", *["debug callback"] * scope.is_outside("vmap")]
    if scope.is_outside("vmap", "remat"):
        kinds += ["ordered debug callback", "io_callback", "ordered io_callback"]
    kind, place, events = draw.choice(kinds), draw.getrandbits(16), draw.events
    ordered = kind.startswith("ordered")

    def note(value: Array) -> None:
        events.append(Event("ordered" if ordered else "unordered", place, np.array(value)))

    def fn(flag: Array, x: Array) -> Array:
        if kind == "check":
            checkify.debug_check(flag > 0, f"check {place}")
        elif kind.endswith("io_callback"):
            io_callback(note, None, lax.stop_gradient(x), ordered=ordered)
        else:
            jax.debug.callback(note, x, ordered=ordered)
        return x

    middle = Block(kind, fn, integers(0, 2), 100 * STEP)
    return chained(dense(draw, scope), middle, dense(draw, scope))


def chained(*blocks: Block) -> Block:
    def fn(operands: Any, x: Array) -> Array:
        for block, arrays in zip(blocks, operands, strict=True):
            x = block.fn(arrays, x)
        return x

    text, work = ", ".join(b.text for b in blocks), sum(b.multiply_adds for b in blocks)
    return Block(text, fn, [block.operands for block in blocks], work)


BLOCKS = (
    *[dense] * 3,
    *[mlp, convolution, recurrent] * 2,
    *[layer] * 3,
    bottleneck,
    gated,
    read_out,
    batch_norm,
    look_ups,
    effect,
)
