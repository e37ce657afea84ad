"""Checks every kernel on rows of several lengths, against float64 NumPy. Prints a digest.

A process can register only one instruction set, so test_kernels.py runs this once for each.
"""

import hashlib
import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from scipy import special

import jprim
from jprim.kernels.cpu import convolution, layers, library
from jprim.ops import running, sorting
from jprim.ops.convolution import plan_of
from jprim.ops.fused import as_panels
from jprim.ops.quantization import as_words
from jprim.ops.random import random_bits
from tests import harness
from tests.ops import cases

KEY = np.array([0xDEADBEEF, 7], np.uint32)
# Rows and their length. The rest are short rows, each remainder of 16 lanes, and sizes that cross a
# block of a sum and a task.
QUICK = [(3, 43)]
ALL = [(3, n) for n in (1, 2, 7, 16, *range(40, 57), 127)] + [(1031, 131), (3, 70001), (20001, 9)]
# Images and matrices are not swept to longer rows.
MOST_CHANNELS = 131


class Call(NamedTuple):
    fn: Callable
    formula: Callable
    shapes: tuple[tuple[int, ...], ...]
    has_gradient: bool = True


def of_op(op, *shapes, use=lambda fn, *arrays: fn(*arrays), **options):
    """A call of an op, and of the NumPy reference that its record has."""
    ours, theirs = (partial(fn, **options) for fn in (op, cases.ALL[op.name].reference))
    return Call(partial(use, ours), partial(use, theirs), shapes)


def on_rows(rows, n):
    x, row = (rows, n), (n,)
    where = np.random.default_rng(0).random(x) < 0.8
    where[:, 0] = True
    keep = np.asarray(jax.random.bernoulli(KEY, 0.75, x))
    labels, ones = np.arange(rows) * 7 % n, np.ones(n, np.float32)

    def batch_norm(fn, x, scale, bias):
        return jax.tree.leaves(fn(x, ones, ones, scale, bias))[0]

    return [
        of_op(jprim.layer_norm, x, row, row),
        of_op(jprim.rms_norm, x, row),
        of_op(jprim.softmax, x, where=where),
        of_op(jprim.log_softmax, x),
        of_op(jprim.gelu, x),
        of_op(jprim.gelu, x, approximate=False),
        of_op(jprim.swiglu, x, x),
        of_op(jprim.add, x, row),
        of_op(jprim.add, (rows,), x, axis=0),
        of_op(jprim.cross_entropy, x, labels=labels, reduction="none"),
        of_op(jprim.batch_norm, (rows + 5, n), row, row, use=batch_norm, training=True),
        of_op(jprim.batch_norm, x, row, row, use=batch_norm, training=False),
        Call(lambda x: jprim.dropout(x, KEY, 0.25), lambda x: keep * x / 0.75, (x,)),
        Call(through_silu, through_silu_in_numpy, (x, x, (4, n)), has_gradient=False),
    ]


def on_channels(n):
    image, wide = (2, 5, 6, n), n + 16
    group_norm = lambda fn, x, scale, bias: fn(x, 1, scale, bias)
    return [
        of_op(jprim.linear, (65, n), (n, n), (n,)),
        of_op(jprim.matmul, (2, 7, n), (2, n, n)),
        of_op(jprim.dot_product_attention, (1, 5, 2, n), *[(1, n, 2, n)] * 2),
        of_op(jprim.group_norm, image, (n,), (n,), use=group_norm),
        of_op(jprim.max_pool2d, image, use=lambda fn, x: fn(x, 2)),
        of_op(jprim.avg_pool2d, image, use=lambda fn, x: fn(x, 2)),
        of_op(jprim.conv2d, image, (1, 1, n, n)),
        of_op(jprim.conv2d, image, (3, 3, 1, n), groups=n, padding=1),
        of_op(jprim.conv2d, (2, 12, 12, wide), (3, 3, wide, wide), padding=1),
        of_op(jprim.conv1d, (2, 48, 6), (n + 43, 48, 2), channel_axis=1),
        of_op(jprim.conv_transpose2d, image, (2, 2, n, n), stride=2),
        of_op(jprim.conv_transpose2d, image, (2, 2, 1, n), stride=2, groups=n),
        fused(dense, np.matmul, (7, n), (n, n), (7, n)),
        fused(conv, cases.ALL["conv2d"].reference, image, (2, 2, n, n), (2, 4, 5, n)),
    ]


def through_silu(grad, x, terms):
    sums = [x[0]] * 2
    options = layers.attributes(layers.Activation("silu"))
    return library.call("batch_norm_activation_grad", [x, *sums], grad, x, terms, epilogue=options)


def through_silu_in_numpy(grad, x, terms):
    centered = x - terms[0] - terms[1]
    z = centered * terms[2] + terms[3]
    grad = grad * special.expit(z) * (1 + z * special.expit(-z))
    return grad, grad.sum(0), (grad * centered).sum(0)


def as_weights(kernel):
    matrix = kernel.reshape(-1, kernel.shape[-1])
    return layers.Weights(as_panels(matrix, library.panel()), matrix.shape[1], "panels")


def dense(x, kernel, epilogue):
    return layers.dense(x, as_weights(kernel), epilogue)


def conv(x, kernel, epilogue):
    plan = plan_of(2, x, kernel, stride=1, padding=0, dilation=1, groups=1, channel_axis=-1)
    layer = convolution.Convolution.of(kernel, plan)
    return layer.fused(x[:, None], epilogue, as_weights(kernel))[:, 0]


def fused(layer, product, x, kernel, y):
    def ours(x, kernel, *terms):
        return layer(x, kernel, layers.Epilogue(*terms, layers.Activation(low=0)))

    def formula(x, kernel, scale, bias, second_scale, second_bias, residual):
        y = (product(x, kernel) * scale + bias) * second_scale + second_bias + residual
        return np.maximum(y, 0)

    return Call(ours, formula, (x, kernel, *[y[-1:]] * 4, y), has_gradient=False)


def without_gradients(rows, n):
    """Sorts, selections, running sums, random bits, small matrices and integer products."""
    shape, size, k = (rows, n), 1 + n % 16, -(-n // 40)
    square = (rows, size, size)
    spd = lambda a: (a + a.mT) / (16 * size) + np.eye(size, dtype=a.dtype)
    near_one = lambda x: 1 + x / (2 * n)
    ids, key = np.arange(rows * n, dtype="int32").reshape(shape) % 3, jax.random.key(n)
    bits = np.asarray(jax.random.bits(key, (n,)) >> 16)
    pairs = [
        (jprim.sort, np.sort, shape),
        (lambda x: sorting.sort_by_keys([x], [-x], axis=1)[1], lambda x: -np.sort(x), shape),
        (lambda x: jprim.top_k(x, k)[0], lambda x: -np.sort(-x)[:, :k], shape),
        (lambda x: jprim.median(x, 1), lambda x: np.median(x, 1), shape),
        (lambda x: jprim.argmax(x, 1), lambda x: x.argmax(1), shape),
        (lambda x: jprim.cumsum(x, 1), lambda x: x.cumsum(1), shape),
        (lambda x: jprim.cumprod(near_one(x), 0), lambda x: near_one(x).cumprod(0), shape),
        (
            lambda x: running.add_by_segment(np.zeros((rows, 2), "float32"), ids, x, axis=1),
            lambda x: np.stack([(x * (ids == i)).sum(1) for i in (0, 1)], 1),
            shape,
        ),
        (lambda _: random_bits(key, shape=(n,), width=32) >> 16, lambda _: bits, (1,)),
        (lambda a: jprim.inv(spd(a)), lambda a: np.linalg.inv(spd(a)), square),
        (lambda a: jprim.det(spd(a)), lambda a: np.linalg.det(spd(a)), square),
        (lambda a: jprim.cholesky(spd(a)), lambda a: np.linalg.cholesky(spd(a)), square),
        (
            lambda a: jprim.solve_triangular(spd(a), a),
            lambda a: np.linalg.solve(np.triu(spd(a)), a),
            square,
        ),
        (by_four_bits, lambda x: x @ four_bits(n), shape),
    ]
    return [Call(ours, formula, (x,), has_gradient=False) for ours, formula, x in pairs]


def four_bits(inputs):
    return np.arange(inputs * 19).reshape(inputs, 19) % 16 - 8


def by_four_bits(x):
    words = as_panels(as_words(four_bits(x.shape[1]), 4), library.panel())
    ones = np.ones((len(words), words.shape[1] // 4, library.panel()), "int8")
    return layers.dense(x, layers.Weights(words, 19, "words", ones), layers.Epilogue())


def evaluate(call, arrays):
    """The result, and the gradients of its sum with fixed weights."""
    if not call.has_gradient:
        return call.fn(*arrays), ()
    y, pullback = jax.vjp(call.fn, *arrays)
    return y, pullback(np.float32(harness.weights_like(y)))


def check(call, arrays, y, gradients, rng):
    arrays = harness.as_float64(arrays)
    harness.assert_close_to_scale(y, call.formula(*arrays))
    for i, gradient in enumerate(harness.as_float64(gradients)):
        # Along a random direction, an error in any element shows.
        step = 1e-7 * rng.choice([-1, 1], gradient.shape)
        ahead, behind = (
            call.formula(*arrays[:i], arrays[i] + sign * step, *arrays[i + 1 :]) for sign in (1, -1)
        )
        slope = np.sum((ahead - behind) * harness.weights_like(y)) / 2
        error = abs(np.sum(gradient * step) - slope) / 1e-7
        assert error <= 2e-5 * max(np.linalg.norm(gradient), 1), (call, i, error)


def main():
    rng, digest, reached = np.random.default_rng(0), hashlib.sha256(), set()
    for rows, n in ALL if "all" in sys.argv else QUICK:
        calls = on_rows(rows, n) + (on_channels(n) if n <= MOST_CHANNELS else [])
        calls += without_gradients(rows, n) if rows * n else []
        operands = [[rng.standard_normal(x, np.float32) for x in call.shapes] for call in calls]
        with jprim.implementation("native"):
            program = lambda operands, calls=calls: list(map(evaluate, calls, operands))
            results, kernels = harness.run(program, operands)
        reached |= kernels
        for call, arrays, result in zip(calls, operands, results, strict=True):
            check(call, arrays, *result, rng)
        for result in jax.tree.leaves(results):
            digest.update(np.asarray(result).tobytes())
    # test_kernel_properties.py runs those for several layers on each instruction set.
    left_out = library.names() - reached - {"threads", "empty", "linear_rows", "conv_bottleneck"}
    assert not left_out, f"The sweep lacks {sorted(left_out)}."
    print(jprim.load_kernels(), digest.hexdigest())
