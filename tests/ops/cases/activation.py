import numpy as np
from scipy import special

import jprim
from tests.ops.cases.records import Case, Floats, Rejected, Sample

# Wide enough to reach every straight piece.
WIDE = (-8, 8)


def relu(x):
    return np.maximum(x, 0)


def relu6(x):
    return np.clip(x, 0, 6)


def leaky_relu(x, negative_slope=0.01):
    return np.maximum(x, 0) + negative_slope * np.minimum(x, 0)


def elu(x, alpha=1.0):
    return np.maximum(x, 0) + alpha * np.expm1(np.minimum(x, 0))


def hard_sigmoid(x):
    return np.interp(x, [-3, 3], [0, 1])


def hard_swish(x):
    return x * hard_sigmoid(x)


def soft_sign(x):
    return x / (1 + np.abs(x))


def silu(x):
    return x * special.expit(x)


def gelu(x, approximate=True):
    if approximate:
        return x * special.expit(2 * np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))
    return x * special.ndtr(x)


def swiglu(x, y=None):
    if y is None:
        x, y = np.split(x, 2, -1)
    return silu(x) * y


def activation(op, reference):
    samples = [Sample(Floats(*shape, between=WIDE)) for shape in [("b", "n"), (), (0, 3)]]
    rejected = [
        Rejected(Sample(1j), TypeError, "x has dtype complex64"),
        Rejected(Sample(None), TypeError, "x is None"),
    ]
    return Case(op, reference, samples, rejected)


def with_parameter(op, reference, name):
    samples = [
        Sample(Floats("b", "n"), Floats("n")),
        Sample(Floats("b", "n")),
        Sample(Floats("n"), **{name: 2.5}),
        Sample(Floats(), -1),
        Sample(Floats(0, 3), Floats()),
    ]
    rejected = [
        Rejected(Sample(Floats(2, 3), Floats(2)), ValueError, rf"{name} has shape \(2,\)"),
        Rejected(Sample(Floats(3), None), TypeError, f"{name} is None"),
        Rejected(Sample(Floats(3), 1j), TypeError, f"{name} has dtype complex64"),
    ]
    return Case(op, reference, samples, rejected)


CASES = [
    activation(jprim.relu, relu),
    activation(jprim.relu6, relu6),
    with_parameter(jprim.leaky_relu, leaky_relu, "negative_slope"),
    with_parameter(jprim.elu, elu, "alpha"),
    activation(jprim.sigmoid, special.expit),
    activation(jprim.hard_sigmoid, hard_sigmoid),
    activation(jprim.soft_sign, soft_sign),
    activation(jprim.silu, silu),
    activation(jprim.hard_swish, hard_swish),
    Case(
        jprim.gelu,
        gelu,
        [
            Sample(Floats("b", "n")),
            Sample(Floats("b", "n"), False),
            Sample(Floats(), approximate=False),
            Sample(Floats(0, 3)),
        ],
        [
            Rejected(Sample(Floats(3), "tanh"), ValueError, "approximate is 'tanh'"),
            Rejected(Sample(1j), TypeError, "x has dtype complex64"),
        ],
        kernel=True,
    ),
    Case(
        jprim.swiglu,
        swiglu,
        [
            Sample(Floats("b", "n"), Floats("b", "n")),
            Sample(Floats("b", 6)),
            Sample(Floats(), Floats()),
            Sample(Floats(3, 0)),
        ],
        [
            Rejected(Sample(Floats(2, 3)), ValueError, r"x has shape \(2, 3\), .* must be even"),
            Rejected(Sample(Floats()), ValueError, "must have rank 1 or more"),
            Rejected(Sample(Floats(2, 3), Floats(3)), ValueError, "does not broadcast"),
            Rejected(Sample(Floats(), 1j), TypeError, "y has dtype complex64"),
        ],
        kernel=True,
        linear_in=(1,),
    ),
]
