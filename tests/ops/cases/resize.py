import numpy as np

import jprim
from tests.ops.cases.records import Case, Floats, Inexpressible, Rejected, Sample, Twin


def matrix(old, new, method, antialias):
    """[new, old], from the distance between the centres of each pair of elements."""
    offsets = (np.arange(new)[:, None] + 0.5) * old / new - (np.arange(old) + 0.5)
    if method == "nearest":
        return np.float64((offsets >= -0.5 - 1e-9) & (offsets < 0.5 - 1e-9))
    weights = np.maximum(1 - abs(offsets) / (max(old / new, 1) if antialias else 1), 0)
    return weights / weights.sum(1, keepdims=True)


def resize(image, shape, method, antialias=True):
    for axis, (old, new) in enumerate(zip(image.shape, shape, strict=True)):
        if new is not None:
            weights = matrix(old, new, method, antialias) if new else np.zeros((0, old))
            image = np.moveaxis(np.tensordot(weights, image, (1, axis)), 0, axis)
    return image


def axis_by_axis(interpolate, permute):
    """From a library's resizing of [n, 1, 1, size] to one of any axes."""

    def call(fn, image, shape, method, antialias=True):
        for axis, size in enumerate(shape):
            if size is not None:
                order = [*range(image.ndim)]
                order[axis], order[-1] = order[-1], order[axis]
                moved = permute(image, order)
                rows = moved.reshape([-1, 1, 1, moved.shape[-1]])
                resized = interpolate(fn, rows, size, method, antialias)
                image = permute(resized.reshape([*moved.shape[:-1], size]), order)
        return image

    return call


def in_torch(fn, rows, size, method, antialias):
    if method == "nearest":
        return fn(rows, (1, size), mode="nearest-exact")
    return fn(rows, (1, size), mode="bilinear", antialias=antialias)


def in_paddle(fn, rows, size, method, antialias):
    if method == "nearest" or (antialias and size < rows.shape[-1]):
        raise Inexpressible("Paddle's nearest element is not that of the centre")
    return fn(rows, (1, size), mode="bilinear")


CASES = [
    Case(
        jprim.resize,
        resize,
        [
            Sample(Floats("b", 3, 4, "n"), (None, 6, 8, None), "linear"),
            Sample(Floats("b", "h", "w", 2), (None, 9, 3, None), "bilinear"),
            Sample(Floats("b", 2, 9, 7), (None, None, 4, 3), "linear", antialias=False),
            Sample(Floats("b", 3, 5, 2), (None, 7, 2, None), "nearest"),
            Sample(Floats(23, 2), (2, 2), "linear"),
            Sample(Floats(1, 2), (11, None), "nearest"),
            Sample(Floats(3, 2, 4), (5, 3, 2), "trilinear"),
            Sample(Floats(0, 3), (0, 5), "linear"),
            Sample(Floats(), (), "nearest"),
        ],
        [
            Rejected(Sample(Floats(2, 3), (4,), "linear"), ValueError, "a size for each axis"),
            Rejected(Sample(Floats(2), 4, "linear"), ValueError, "shape is 4"),
            Rejected(Sample(Floats(2), (-1,), "linear"), ValueError, r"shape\[0\] is -1"),
            Rejected(Sample(Floats(2), (2.5,), "linear"), ValueError, r"shape\[0\] is 2.5"),
            Rejected(Sample(Floats(0), (2,), "linear"), ValueError, "the image is empty"),
            Rejected(Sample(Floats(2), (4,), "cubic"), ValueError, "method is 'cubic'"),
        ],
        linear_in=(0,),
        min_size=1,
        torch=Twin("nn.functional.interpolate", axis_by_axis(in_torch, lambda x, o: x.permute(o))),
        paddle=Twin(
            "nn.functional.interpolate", axis_by_axis(in_paddle, lambda x, o: x.transpose(o))
        ),
    )
]
