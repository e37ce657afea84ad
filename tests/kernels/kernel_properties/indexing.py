from functools import partial

import numpy as np

import jprim
from tests.kernels.kernel_properties.draws import Property


def indices(draw, shape, size):
    """In half of the cases, some are just outside the range."""
    margin = draw.choice([0, 1])
    dtype = draw.choice([np.int32, np.int32, np.uint32, np.int8])
    return draw.integers(shape, -margin, max(size + margin, 1), dtype)


def cross_entropy(draw):
    *rows, classes = draw.shape(4, 20, 500)
    fn = partial(
        jprim.cross_entropy,
        ignore_index=draw.choice([-100, -1, 0]),
        label_smoothing=draw.choice([0, 0, 0.1, 1]),
        reduction=draw.choice(["none", "none", "sum", "mean"]),
    )
    return fn, draw.floats(*rows, classes), indices(draw, rows, classes)


PROPERTIES = {
    "cross_entropy": Property(cross_entropy, ("cross_entropy", "cross_entropy_grad")),
}
