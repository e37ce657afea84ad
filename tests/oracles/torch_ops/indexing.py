import torch
import torch.nn.functional as F

from tests.oracles import random_calls
from tests.oracles.compare import Inexpressible, Oracle


def embedding(ids, table, *, padding_idx=None):
    rows = F.embedding(ids, table, padding_idx)
    if padding_idx is None:
        return rows
    # PyTorch stops the padding row's gradient, but returns whatever the row holds.
    return rows - rows.detach() * (ids == padding_idx % len(table)).unsqueeze(-1)


def index_select(x, index, *, axis=0):
    if index.ndim != 1:
        raise Inexpressible("PyTorch takes a vector of indices")
    return torch.index_select(x, axis, index)


def one_hot(x, num_classes, *, axis=-1, strict=True):
    if not strict:
        raise Inexpressible("PyTorch always raises for a number outside the classes")
    return F.one_hot(x.long(), num_classes).movedim(-1, axis)


ORACLES = {
    "embedding": Oracle(embedding, random_calls.embedding),
    "index_select": Oracle(index_select, random_calls.index_select),
    "index_sample": Oracle(lambda x, index: x.gather(-1, index.long()), random_calls.index_sample),
    "one_hot": Oracle(one_hot, random_calls.one_hot),
}
