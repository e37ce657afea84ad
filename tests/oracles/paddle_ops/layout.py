import paddle

from tests.oracles import random_calls
from tests.oracles.compare import Inexpressible, Oracle


def squeeze(x, axis=None):
    if axis == ():
        raise Inexpressible("to Paddle, no axes means all of them")
    return paddle.squeeze(x, axis)


ORACLES = {
    "flatten": Oracle(paddle.flatten, random_calls.flatten),
    "squeeze": Oracle(squeeze, random_calls.squeeze),
    "unsqueeze": Oracle(paddle.unsqueeze, random_calls.unsqueeze),
    "stack": Oracle(lambda arrays, axis=0: paddle.stack(list(arrays), axis), random_calls.stack),
    "unstack": Oracle(paddle.unstack, random_calls.unstack),
}
