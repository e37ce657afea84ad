from functools import partial

import numpy as np

import jprim
from tests.kernels.kernel_properties.draws import Property


def gelu(approximate, draw):
    return partial(jprim.gelu, approximate=approximate), draw.floats(*draw.shape(9, 99))


def swiglu(draw):
    shape = draw.shape(9, 99)
    return jprim.swiglu, draw.floats(*shape), draw.floats(*shape)


def add(draw):
    shape = draw.shape(20, 40, 40)
    return (
        partial(jprim.add, axis=1),
        draw.floats(*shape),
        draw.floats(*shape[1 : draw.randint(2, 3)]),
    )


def dropout(draw):
    fn = partial(jprim.dropout, p=draw.choice([0.1, 0.5, 1]), axis=draw.choice([None, None, 1]))
    return fn, draw.floats(*draw.shape(9, 99)), draw.integers(2, 0, 2**32, np.uint32)


PROPERTIES = {
    "gelu": Property(partial(gelu, True), ("gelu", "gelu_grad")),
    "gelu_exact": Property(partial(gelu, False), ("gelu_exact", "gelu_exact_grad")),
    "swiglu": Property(swiglu, ("swiglu", "swiglu_grad")),
    "add": Property(add, ("add", "add_grad")),
    "dropout": Property(dropout, ("dropout",)),
}
