import torch

from tests.oracles import random_calls
from tests.oracles.compare import Inexpressible, Oracle


def binary(fn):
    def oracle(x, y, *, axis=None):
        if axis not in (None, -1):
            raise Inexpressible("PyTorch lines up the last axes only")
        return fn(x, y)

    return Oracle(oracle, random_calls.broadcast_pair)


ORACLES = {
    "add": binary(torch.add),
    "subtract": binary(torch.subtract),
    "multiply": binary(torch.multiply),
    "divide": binary(torch.divide),
    "add_n": Oracle(lambda xs: xs if torch.is_tensor(xs) else sum(xs), random_calls.add_n),
    "sqrt": Oracle(torch.sqrt),
    "rsqrt": Oracle(torch.rsqrt),
}
