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


def conv_transpose(rank):
    def convolve(x, kernel, bias, strides, padding, extras, gaps, groups):
        return getattr(F, f"conv_transpose{rank}d")(
            x, kernel, bias, strides, padding, extras, groups, gaps
        )

    return Oracle(
        windows.conv_transpose_by(torch, rank, convolve),
        functools.partial(windows.random_conv_transpose, rank),
    )


ORACLES = {f"{op.__name__}{rank}d": op(rank) for op in (conv, conv_transpose) for rank in (1, 2, 3)}
