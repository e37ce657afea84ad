import paddle
import paddle.nn.functional as F

from tests.oracles import product_samples
from tests.oracles.compare import Inexpressible, Oracle


def matmul(a, b, *, precision=None):
    if min(a.ndim, b.ndim) > 2:
        # Paddle's gradient raises for batches of different ranks.
        a, b = (x.reshape([1] * (max(a.ndim, b.ndim) - x.ndim) + list(x.shape)) for x in (a, b))
    is_one_batch = a.ndim == b.ndim == 3 and a.shape[0] == b.shape[0]
    return (paddle.bmm if is_one_batch else paddle.matmul)(a, b)


def addmm(bias, x, y, **factors):
    if x.ndim != y.ndim:
        raise Inexpressible("Paddle takes two matrices, or two batches of them")
    if x.ndim == 2:
        return paddle.addmm(bias, x, y, **factors)
    return paddle.baddbmm(bias if bias.ndim == 3 else bias[None], x, y, **factors)


def vecdot(x1, x2, *, axis=-1):
    x1, x2 = paddle.broadcast_tensors([x1.moveaxis(axis, -1), x2.moveaxis(axis, -1)])
    *batch, size = x1.shape
    return paddle.dot(x1.reshape([-1, size]), x2.reshape([-1, size])).reshape(batch)


def cross(a, b, *separate_axes, axis=-1):
    if separate_axes:
        raise Inexpressible("Paddle takes one axis")
    return paddle.cross(*paddle.broadcast_tensors([a, b]), axis=axis)


ORACLES = {
    "linear": Oracle(
        lambda x, kernel, bias=None, *, precision=None, transposed=False: F.linear(
            x, kernel.T if transposed else kernel, bias
        )
    ),
    "matmul": Oracle(matmul, product_samples.matmul),
    "addmm": Oracle(addmm, product_samples.addmm),
    "vecdot": Oracle(vecdot, product_samples.along_random_axis("n")),
    "cross": Oracle(cross, product_samples.along_random_axis(3)),
}
