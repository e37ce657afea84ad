import torch

from tests.oracles import random_calls
from tests.oracles.compare import Inexpressible, Oracle


def along_one_axis(fn, left_out):
    def oracle(x, axis=-1, where=None):
        if not isinstance(axis, int):
            raise Inexpressible("PyTorch takes one axis")
        if where is None:
            return fn(x, axis)
        return fn(x.masked_fill(~where, -torch.inf), axis).masked_fill(~where, left_out)

    return Oracle(oracle, random_calls.softmax)


ORACLES = {
    "softmax": along_one_axis(torch.softmax, 0),
    "log_softmax": along_one_axis(torch.log_softmax, -torch.inf),
}
