import functools

import jax
import numpy as np

import jprim
from tests.ops.cases.records import Case, Floats, Ints, Key, Rejected, Sample


@functools.cache
def bernoulli(key, keep, shape, x64):
    return np.asarray(jax.random.bernoulli(np.array(key, np.uint32), keep, shape))


def dropout(
    x, key=None, p=0.5, *, training=True, mode="upscale_in_train", axis=None, return_mask=False
):
    upscale = mode == "upscale_in_train"
    if training:
        varying = range(x.ndim) if axis is None else np.atleast_1d(axis) % x.ndim
        shape = tuple(size if a in varying else 1 for a, size in enumerate(x.shape))
        mask = bernoulli(tuple(key), 1.0 - p, shape, jax.config.jax_enable_x64)
        y = np.where(mask, x / (1 - p) if upscale else x, 0)
    else:
        mask, y = True, x if upscale else x * (1 - p)
    return (y, np.broadcast_to(mask, x.shape).astype(np.uint8)) if return_mask else y


DOWNSCALE = "downscale_in_infer"

CASES = [
    Case(
        jprim.dropout,
        dropout,
        [
            Sample(Floats("b", "m", "n"), Key(), 0.3),
            Sample(Floats("b", "n"), Key(), 0.3, mode=DOWNSCALE, return_mask=True),
            Sample(Floats("b", "m", "n"), Key(), axis=[0, -1], return_mask=True),
            Sample(Floats("n"), Key(), 0, return_mask=True),
            Sample(Floats("n"), Key(), 1.0, return_mask=True),
            Sample(Floats("n"), p=0.3, training=False, return_mask=True),
            Sample(Floats("n"), Key(), 0.3, training=False, mode=DOWNSCALE),
            Sample(Floats("n"), p=1.0, training=False),
            Sample(Floats(), Key(), 0.1),
            Sample(Floats(0, 3), Key()),
        ],
        [
            Rejected(
                Sample(Floats(3), Key(), 1.5), ValueError, "p is 1.5, but must be from 0 to 1"
            ),
            Rejected(Sample(Floats(3), Key(), -0.1, training=False), ValueError, "p is -0.1"),
            Rejected(Sample(Floats(3), Key(), np.nan), ValueError, "p is nan"),
            Rejected(Sample(Floats(3), Key(), Floats(3)), ValueError, r"p has shape \(3,\)"),
            Rejected(Sample(Floats(3)), ValueError, "key is None"),
            Rejected(Sample(Floats(3), 0.1), TypeError, "key has dtype float32"),
            Rejected(Sample(Floats(3), np.zeros((4, 2), np.uint32)), ValueError, "single key"),
            Rejected(Sample(Floats(3), Key(), mode="scale"), ValueError, "mode is 'scale'"),
            Rejected(Sample(Floats(3), Key(), axis=1), ValueError, "axis is 1"),
            Rejected(Sample(Ints(3, below=9), Key()), TypeError, "x has dtype int32"),
        ],
        linear_in=(0,),
        kernel=True,
        gradient_kernel=False,
        result_dtypes=lambda dtype: (dtype, np.uint8),
    )
]
