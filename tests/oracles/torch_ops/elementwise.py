import torch

from tests.ops.cases.records import Floats, Sample
from tests.oracles.compare import Inexpressible, Oracle


def clip(x, min=None, max=None):
    if min is None and max is None:
        raise Inexpressible("PyTorch needs a bound")
    return torch.clip(x, min, max)


def heaviside(x, y):
    return torch.heaviside(*(torch.as_tensor(a, dtype=torch.float64) for a in (x, y)))


def masked_fill(x, mask, value):
    if torch.is_tensor(value) and value.ndim:
        raise Inexpressible("PyTorch fills with one value")
    return torch.masked_fill(x, mask, value)


ORACLES = {
    "square": Oracle(torch.square),
    "reciprocal": Oracle(torch.reciprocal),
    "clip": Oracle(clip, lambda rng: Sample(Floats("b", "n"), *rng.normal(size=2).tolist())),
    "heaviside": Oracle(heaviside, no_gradient=(0, 1)),
    "masked_fill": Oracle(masked_fill),
    "lerp": Oracle(
        torch.lerp, lambda rng: Sample(Floats("b", "n"), Floats("n"), float(rng.uniform(-1, 2)))
    ),
}
