import paddle
import paddle.nn.functional as F

from tests.ops.cases.records import Floats, Sample
from tests.oracles.compare import Inexpressible, Oracle


def with_parameter(fn):
    def oracle(x, *args, **kwargs):
        if any(map(paddle.is_tensor, [*args, *kwargs.values()])):
            raise Inexpressible("Paddle takes the parameter as a number")
        return fn(x, *args, **kwargs)

    return Oracle(oracle, lambda rng: Sample(Floats("b", "n"), float(rng.uniform(-2, 2))))


def swiglu(x, y=None):
    if x.ndim == 0:
        return F.swiglu(x.reshape([1]), y.reshape([1])).reshape([])
    return F.swiglu(x, y)


ORACLES = {
    "relu": Oracle(F.relu),
    "relu6": Oracle(F.relu6),
    "leaky_relu": with_parameter(F.leaky_relu),
    "elu": with_parameter(F.elu),
    "sigmoid": Oracle(F.sigmoid),
    "hard_sigmoid": Oracle(F.hardsigmoid),
    "soft_sign": Oracle(F.softsign),
    "silu": Oracle(F.silu),
    "hard_swish": Oracle(F.hardswish),
    "gelu": Oracle(lambda x, approximate=True: F.gelu(x, approximate)),
    "swiglu": Oracle(swiglu, lambda rng: Sample(Floats("b", "m", 2 * int(rng.integers(1, 6))))),
}
