"""Every op that PyTorch has, against it."""

import pytest
import torch

from tests.oracles import compare, torch_ops

ORACLES = compare.oracles_of(torch, torch_ops)


def evaluate(fn, arrays, positions, case):
    tensors = [
        x if x.dtype == "uint32" else torch.tensor(x, requires_grad=i in positions)
        for i, x in enumerate(arrays)
    ]
    return compare.outputs_and_gradients(
        fn,
        tensors,
        positions,
        case,
        to_numpy=lambda tensor: tensor.detach().numpy(),
        to_tensor=torch.tensor,
        differentiate=lambda *args: torch.autograd.grad(*args, allow_unused=True),
    )


def test_every_op_is_compared_or_absent_from_pytorch():
    compare.assert_complete(torch, torch_ops)


@pytest.mark.parametrize("name", ORACLES)
def test_against_pytorch(name):
    compare.check(name, ORACLES[name], evaluate)
