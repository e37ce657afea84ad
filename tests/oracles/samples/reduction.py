import numpy as np

from tests.ops.cases.records import Floats, Ints, Sample


def reducing(rng, x, *args):
    axes = rng.choice([0, 1, -1], rng.integers(1, 4), replace=False).tolist()
    return Sample(x, *args, tuple(axes), keepdims=bool(rng.integers(2)))


def floats(rng):
    return reducing(rng, Floats("b", "m", "n"))


def bits(rng):
    return reducing(rng, Ints("b", 1, 2, below=2))


def p_norm(rng):
    p = rng.choice([1, 2, np.inf, rng.uniform(0.5, 6), -rng.uniform(0.5, 3)])
    return reducing(rng, Floats("b", "m", "n"), float(np.float32(p)))
