"""Every op that Paddle has, against its live wheel."""

import paddle
import pytest

from tests.frameworks import migration
from tests.oracles import compare, paddle_ops

ORACLES = compare.oracles_of(paddle, paddle_ops)


def evaluate(fn, arrays, positions, case):
    tensors = [
        x if x.dtype == "uint32" else paddle.to_tensor(x, stop_gradient=i not in positions)
        for i, x in enumerate(arrays)
    ]
    return compare.outputs_and_gradients(
        fn,
        tensors,
        positions,
        case,
        to_numpy=lambda tensor: tensor.numpy(),
        to_tensor=paddle.to_tensor,
        differentiate=lambda *args: paddle.grad(*args, allow_unused=True),
    )


def test_every_op_is_compared_or_absent_from_paddle():
    compare.assert_complete(paddle, paddle_ops)


@pytest.mark.parametrize("name", ORACLES)
def test_against_paddle(name):
    compare.check(name, ORACLES[name], evaluate)


@migration.for_each_row("Paddle")
def test_the_migration_table(theirs, ours):
    paddle.seed(0)
    migration.check_tensors(theirs, ours, paddle.to_tensor, paddle=paddle, F=paddle.nn.functional)
