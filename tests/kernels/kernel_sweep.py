"""Checks every kernel on every length of tail, against float64 formulas. Prints a digest.

A process can register only one instruction set, so test_kernels.py runs this once for each.
"""

import hashlib

import jax
import numpy as np
from scipy import special

import jprim
from tests import harness
from tests.ops.cases.activation import gelu
from tests.ops.cases.normalization import layer_norm
from tests.ops.cases.softmax import log_softmax, softmax

KEY = np.array([0xDEADBEEF, 7], np.uint32)
# Short rows, each remainder of 16 lanes, and sizes that cross a block of a sum and a task.
SHAPES = [(3, n) for n in (1, 2, 7, 16, 39, *range(40, 57), 127)] + [
    (1031, 131),
    (3, 70001),
    (20001, 9),
]


def ours(x, g, row, column, where):
    functions = [
        (lambda x, row: jprim.layer_norm(x, row, row), row),
        (lambda x, _: jprim.softmax(x, where=where), row),
        (lambda x, _: jprim.log_softmax(x), row),
        (lambda x, _: jprim.gelu(x), row),
        (lambda x, _: jprim.gelu(x, False), row),
        (lambda x, _: jprim.dropout(x, KEY, 0.25), row),
        (jprim.add, row),
        (lambda x, column: jprim.add(column, x, axis=0), column),
    ]
    pairs = [jax.vjp(fn, x, parameter) for fn, parameter in functions]
    return [(y, *pullback(g)) for y, pullback in pairs]


def formulas(x, g, row, column, where, keep):
    def total(values):
        return values.sum(-1, keepdims=True)

    none = np.zeros_like(row)
    unit, d = layer_norm(x), g * row
    grad_unit = (d - (total(d) + unit * total(d * unit)) / len(row)) / np.sqrt(x.var(-1) + 1e-5)[
        :, None
    ]
    p = softmax(x, where=where)
    return [
        (unit * row + row, grad_unit, (g * unit + g).sum(0)),
        (p, p * (g - total(g * p)), none),
        (log_softmax(x), g - special.softmax(x, -1) * total(g), none),
        (gelu(x), g * harness.slope(gelu, [x], {0: 1}), none),
        (gelu(x, False), g * (special.ndtr(x) + x * np.exp(-x * x / 2) / np.sqrt(2 * np.pi)), none),
        (keep * x / 0.75, keep * g / 0.75, none),
        (x + row, g, g.sum(0)),
        (x + column[:, None], g, g.sum(1)),
    ]


def main():
    rng, digest = np.random.default_rng(0), hashlib.sha256()
    # The draws are numbered through the flattened array, so one long mask serves every shape.
    keep = np.asarray(jax.random.bernoulli(KEY, 0.75, (max(m * n for m, n in SHAPES),)))
    for shape in SHAPES:
        sizes = (shape, shape, shape[1:], shape[:1])
        floats = [rng.normal(0, 2, size).astype(np.float32) for size in sizes]
        where = rng.random(shape) < 0.8
        where[:, 0] = True
        with jprim.implementation("native"):
            results, kernels = harness.run(ours, *floats, where)
        assert len(kernels) == 14, kernels
        mask = keep[: floats[0].size].reshape(shape)
        harness.assert_close_to_scale(results, formulas(*harness.as_float64(floats), where, mask))
        for result in jax.tree.leaves(results):
            digest.update(np.asarray(result).tobytes())
    print(jprim.load_kernels(), digest.hexdigest())
