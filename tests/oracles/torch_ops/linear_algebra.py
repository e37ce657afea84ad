import torch
import torch.nn.functional as F

from tests.oracles import product_samples
from tests.oracles.compare import Inexpressible, Oracle


def addmm(bias, x, y, **factors):
    if x.ndim != y.ndim:
        raise Inexpressible("PyTorch takes two matrices, or two batches of them")
    return (torch.addmm if x.ndim == 2 else torch.baddbmm)(bias, x, y, **factors)


def vecdot(x1, x2, *, axis=-1):
    if axis >= 0 and x1.ndim != x2.ndim:
        raise Inexpressible("PyTorch counts the axis after broadcasting")
    return torch.linalg.vecdot(x1, x2, dim=axis)


def cross(a, b, *separate_axes, axis=-1):
    if separate_axes:
        raise Inexpressible("PyTorch takes one axis")
    return torch.linalg.cross(*torch.broadcast_tensors(a, b), dim=axis)


ORACLES = {
    "linear": Oracle(
        lambda x, kernel, bias=None, *, precision=None, transposed=False: F.linear(
            x, kernel if transposed else kernel.T, bias
        )
    ),
    "matmul": Oracle(lambda a, b, *, precision=None: torch.matmul(a, b), product_samples.matmul),
    "addmm": Oracle(addmm, product_samples.addmm),
    "vecdot": Oracle(vecdot, product_samples.along_random_axis("n")),
    "cross": Oracle(cross, product_samples.along_random_axis(3)),
}
