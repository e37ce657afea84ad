import paddle
import paddle.nn.functional as F

from tests.oracles import random_calls
from tests.oracles.compare import Oracle
from tests.oracles.replayed_dropout import replayed


def dropout(x, p, training, mode):
    return F.dropout(x, p, training=training, mode=mode)


oracle = replayed(
    dropout, stack=paddle.stack, to_numpy=lambda x: x.numpy(), to_tensor=paddle.to_tensor
)
ORACLES = {"dropout": Oracle(oracle, random_calls.dropout)}
