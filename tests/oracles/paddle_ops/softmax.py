import paddle.nn.functional as F

from tests.oracles import random_calls
from tests.oracles.compare import Inexpressible, Oracle


def along_one_axis(fn):
    def oracle(x, axis=-1, where=None):
        if where is not None or not isinstance(axis, int):
            raise Inexpressible("Paddle takes one axis and no mask")
        return fn(x, axis)

    return Oracle(oracle, random_calls.softmax)


ORACLES = {"softmax": along_one_axis(F.softmax), "log_softmax": along_one_axis(F.log_softmax)}
