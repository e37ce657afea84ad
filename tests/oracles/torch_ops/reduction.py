import torch

from tests.oracles.compare import Inexpressible, Oracle
from tests.oracles.samples import reduction as samples


def mean(x, axis=None, *, keepdims=False, where=None):
    if axis == ():
        raise Inexpressible("PyTorch reads no axes as all of them")
    if where is None:
        return x.mean(axis, keepdims)
    return x.where(where, torch.nan).nanmean(axis, keepdims)


def any_of(x, axis=None, *, keepdims=False, where=None):
    return torch.any(x if where is None else x.logical_and(where), dim=axis, keepdim=keepdims)


def p_norm(x, p=2.0, axis=None, *, keepdims=False):
    return torch.linalg.vector_norm(x, p, axis, keepdims)


def squared_l2_norm(x, axis=None, *, keepdims=False):
    return p_norm(x, 2, axis, keepdims=keepdims) ** 2


ORACLES = {
    "mean": Oracle(mean, samples.floats),
    "any": Oracle(any_of, samples.bits),
    "equal_all": Oracle(lambda x, y: torch.tensor(torch.equal(x, y))),
    "p_norm": Oracle(p_norm, samples.p_norm),
    "squared_l2_norm": Oracle(squared_l2_norm, samples.floats),
}
