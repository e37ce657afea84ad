import torch
import torch.nn.functional as F

from tests.ops.cases.records import Floats, Sample
from tests.oracles.compare import Inexpressible, Oracle


def leaky_relu(x, negative_slope=0.01):
    if torch.is_tensor(negative_slope):
        return F.prelu(x, negative_slope)
    return F.leaky_relu(x, negative_slope)


def elu(x, alpha=1.0):
    if torch.is_tensor(alpha):
        raise Inexpressible("PyTorch takes alpha as a number")
    return F.elu(x, alpha)


def gelu(x, approximate=True):
    return F.gelu(x, approximate="tanh" if approximate else "none")


def random_parameter(rng):
    return Sample(Floats("b", "n"), float(rng.uniform(-2, 2)))


ORACLES = {
    "relu": Oracle(F.relu),
    "relu6": Oracle(F.relu6),
    "leaky_relu": Oracle(leaky_relu, random_parameter),
    "elu": Oracle(elu, random_parameter),
    "sigmoid": Oracle(torch.sigmoid),
    "hard_sigmoid": Oracle(F.hardsigmoid),
    "soft_sign": Oracle(F.softsign),
    "silu": Oracle(F.silu),
    "hard_swish": Oracle(F.hardswish),
    "gelu": Oracle(gelu),
}
ABSENT = {"swiglu": "PyTorch's models spell it as silu(x) * y"}
