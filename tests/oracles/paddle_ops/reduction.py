import numpy as np
import paddle

from tests.oracles.compare import Inexpressible, Oracle
from tests.oracles.samples import reduction as samples


def reducing(fn):
    def oracle(x, axis=None, *, keepdims=False, where=None):
        if where is not None or axis == ():
            raise Inexpressible("Paddle takes no mask, and reads no axes as all of them")
        return fn(x, axis, keepdims)

    return oracle


def p_norm(x, p=2.0, axis=None, *, keepdims=False):
    if p == 0:
        raise Inexpressible("Paddle has no gradient for it")
    axes = list(range(x.ndim)) if axis is None else [int(a) % x.ndim for a in np.atleast_1d(axis)]
    kept = [a for a in range(x.ndim) if a not in axes]
    shape = [1 if a in axes else size for a, size in enumerate(x.shape) if keepdims or a in kept]
    vectors = x.transpose(kept + axes).reshape([*(x.shape[a] for a in kept), -1])
    return paddle._C_ops.p_norm(vectors, float(p), -1, 0.0, False, False).reshape(shape)


def squared_l2_norm(x, axis=None, *, keepdims=False):
    if axis is not None:
        raise Inexpressible("Paddle reduces every axis")
    return paddle._C_ops.squared_l2_norm(x).reshape([])


ORACLES = {
    "mean": Oracle(reducing(paddle.mean), samples.floats),
    "any": Oracle(reducing(paddle.any), samples.bits),
    "equal_all": Oracle(paddle.equal_all),
    "p_norm": Oracle(p_norm, samples.p_norm),
    "squared_l2_norm": Oracle(squared_l2_norm),
}
