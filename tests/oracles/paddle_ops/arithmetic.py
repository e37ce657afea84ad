import paddle
from paddle import _legacy_C_ops as legacy

from tests.oracles import random_calls
from tests.oracles.compare import Inexpressible, Oracle


def binary(public, with_axis):
    def oracle(x, y, *, axis=None):
        if axis is None:
            return public(x, y)
        if axis + min(x.ndim, y.ndim) > max(x.ndim, y.ndim):
            raise Inexpressible("this wheel does not let trailing ones overhang")
        return with_axis(x, y, "axis", axis)

    return Oracle(oracle, random_calls.broadcast_pair, draws=24)


ORACLES = {
    "add": binary(paddle.add, legacy.elementwise_add),
    "subtract": binary(paddle.subtract, legacy.elementwise_sub),
    "multiply": binary(paddle.multiply, legacy.elementwise_mul),
    "divide": binary(paddle.divide, legacy.elementwise_div),
    "add_n": Oracle(paddle.add_n, random_calls.add_n),
    "sqrt": Oracle(paddle.sqrt),
    "rsqrt": Oracle(paddle.rsqrt),
}
