import torch
import torch.nn.functional as F

from tests.oracles import random_calls
from tests.oracles.compare import Inexpressible, Oracle
from tests.oracles.replayed_dropout import replayed


def dropout(x, p, training, mode):
    if mode != "upscale_in_train":
        raise Inexpressible("PyTorch always scales in training")
    return F.dropout(x, p, training)


oracle = replayed(
    dropout, stack=torch.stack, to_numpy=lambda x: x.detach().numpy(), to_tensor=torch.tensor
)
ORACLES = {"dropout": Oracle(oracle, random_calls.dropout)}
