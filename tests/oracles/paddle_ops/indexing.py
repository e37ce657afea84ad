import paddle
import paddle.nn.functional as F

from tests.oracles import random_calls
from tests.oracles.compare import Inexpressible, Oracle


def index_select(x, index, *, axis=0):
    if index.ndim != 1:
        raise Inexpressible("Paddle takes a vector of indices")
    return paddle.index_select(x, index, axis)


def index_sample(x, index):
    if x.ndim != 2:
        raise Inexpressible("Paddle takes a matrix")
    return paddle.index_sample(x, index)


def one_hot(x, num_classes, *, axis=-1, strict=True):
    if not strict:
        raise Inexpressible("Paddle always raises for a number outside the classes")
    return F.one_hot(x, num_classes).moveaxis(-1, axis)


ORACLES = {
    "embedding": Oracle(F.embedding, random_calls.embedding),
    "index_select": Oracle(index_select, random_calls.index_select),
    "index_sample": Oracle(index_sample, random_calls.index_sample),
    "one_hot": Oracle(one_hot, random_calls.one_hot),
}
