"""The kernels that do several layers. They have no public op, so `freeze` is asked for them."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jprim
from tests.kernels.kernel_properties.draws import Property


def _frozen(fn, weights, *args, in_lax=False):
    if in_lax:
        return fn(weights, *args)
    with jprim.implementation("auto"), jax.ensure_compile_time_eval():
        frozen = jprim.freeze(fn, weights)
    with jprim.implementation("auto"):
        return frozen(*args)


def _matrix(draw, inputs, outputs):
    return draw.floats(inputs, outputs) / np.float32(2 * inputs**0.5)


def _rotated(x, shift):
    first, second = jnp.split(x.reshape(len(x), 2, -1), 2, -1)
    turn = jnp.tanh(shift[: first.shape[-1]])[None, None]
    return jnp.concatenate([first - second * turn, second + first * turn], -1).reshape(x.shape)


BETWEEN = [
    lambda x, shift: jax.nn.standardize(x) + shift[None],
    lambda x, shift: x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1) * shift[None],
    lambda x, shift: jax.nn.silu(x) * x[:, :1],
    lambda x, shift: jnp.minimum(jnp.maximum(x, -(shift[None] ** 2)), 1) / (2 + jnp.tanh(x)),
    lambda x, shift: jnp.concatenate([-x[:, 5:], jax.nn.gelu(x[:, :5])], 1),
    _rotated,
]


def layers(draw):
    """Three layers, the second of which has two uses, and an update of a cache."""
    rows, (first, second) = draw.size(200, 1), draw.sample(BETWEEN, 2)
    width, hidden = 4 * draw.randint(80, 130), 4 * draw.randint(80, 130)
    sizes = (width, hidden), (hidden, width), (width, hidden)
    weights = [_matrix(draw, *size) for size in sizes], draw.floats(hidden), draw.floats(width)

    def fn(weights, x, cache, start):
        (up, down, out), bias, shift = weights
        y = second(x + first(x @ up + bias[None], bias) @ down, shift)
        cache = lax.dynamic_update_slice(cache, jax.nn.relu(y @ out), (start, 0))
        return jnp.concatenate([y.ravel(), cache.ravel()])

    start = draw.integers((), -2, 9)
    return (
        partial(_frozen, fn, weights),
        draw.floats(rows, width),
        draw.floats(rows + 5, hidden),
        start,
    )


def recurrence(draw):
    rows, steps, width = draw.size(40, 1), draw.randint(4, 30), draw.randint(128, 170)
    weights = [_matrix(draw, width, n * width) for n in (3, 3, 1)]
    reverse, swaps = draw.flag(), draw.flag()

    def fn(weights, xs, rates, start):
        def step(state, inputs):
            (h, old), (x, rate) = state, inputs
            reset, keep, new = jnp.split(x @ weights[0] + h @ weights[1], 3, -1)
            new = jnp.tanh(new + (jax.nn.sigmoid(reset) * old) @ weights[2])
            new += jax.nn.sigmoid(keep * rate) * (h - new)
            return (new, h if swaps else old), new

        state, ys = lax.scan(step, (start, start), (xs, rates), reverse=reverse)
        return jnp.concatenate([jnp.stack(state), ys])

    arrays = draw.floats(steps, rows, width), draw.floats(steps, rows, 1), draw.floats(rows, width)
    return partial(_frozen, fn, weights), *arrays


def bottleneck(draw):
    images, height, length = draw.randint(1, 3), draw.randint(9, 50), draw.randint(24, 40)
    width, hidden = draw.randint(16, 40), draw.randint(60, 200)
    taps, stride = draw.choice([(3, 1), (3, 1), (3, 2), (5, 1), (5, 2), (7, 1)])
    window, strides = (draw.choice([taps, 1, 2]), taps), (draw.choice([stride, 3]), stride)
    padding, projects = draw.choice(["SAME", "SAME", "VALID"]), draw.random() < 0.7
    activation = draw.choice([jprim.relu6, jprim.silu])
    layout = "NHWC", "HWIO", "NHWC"
    kernels = (
        _matrix(draw, width, hidden)[None, None],
        draw.floats(*window, 1, hidden) / np.float32(2 * taps),
        _matrix(draw, hidden, width)[None, None],
    )

    def fn(weights, x):
        (expand, depthwise, project), shift = weights
        conv = partial(lax.conv_general_dilated, dimension_numbers=layout)
        y = activation(conv(x, expand, (1, 1), "SAME") + shift)
        y = activation(conv(y, depthwise, strides, padding, feature_group_count=hidden) * shift)
        y = conv(y, project, (1, 1), "SAME") if projects else y
        return x + y if x.shape == y.shape else y

    weights = kernels, draw.floats(1, 1, 1, hidden)
    return partial(_frozen, fn, weights), draw.floats(images, height, length, width)


def _property(draw, kernel, **traits):
    formula = lambda fn: partial(fn, in_lax=True)
    return Property(draw, (kernel,), ("float32",), formula=formula, **traits)


PROPERTIES = {
    "row program": _property(layers, "linear_rows"),
    "recurrence": _property(recurrence, "linear_rows"),
    "bottleneck": _property(bottleneck, "conv_bottleneck"),
}
