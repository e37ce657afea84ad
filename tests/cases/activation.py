import numpy as np
from scipy import special

import jprim
from tests.cases.records import Case, Floats, Rejected, Sample


def gelu(x, approximate=True):
    if approximate:
        return x * special.expit(2 * np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))
    return x * special.ndtr(x)


CASES = [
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
    )
]
