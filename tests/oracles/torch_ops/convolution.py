import functools

import torch
import torch.nn.functional as F

from tests.oracles import windows
from tests.oracles.compare import Oracle


def conv(rank):
    def convolve(x, kernel, bias, strides, pairs, gaps, groups):
        # PyTorch's own padding is the same on both sides.
        padded = F.pad(x, [n for pair in reversed(pairs) for n in pair])
        return getattr(F, f"conv{rank}d")(padded, kernel, bias, strides, 0, gaps, groups)

    return Oracle(
        windows.conv_by(torch, rank, convolve), functools.partial(windows.random_conv, rank)
    )


ORACLES = {f"conv{rank}d": conv(rank) for rank in (1, 2, 3)}
