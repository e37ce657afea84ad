import functools

import paddle
import paddle.nn.functional as F

from tests.oracles import windows
from tests.oracles.compare import Inexpressible, Oracle


def conv(rank):
    def convolve(x, kernel, bias, strides, pairs, gaps, groups):
        # Written out, because Paddle's "SAME" would drop the dilation.
        padding = [n for pair in pairs for n in pair]
        return getattr(F, f"conv{rank}d")(x, kernel, bias, strides, padding, gaps, groups)

    return Oracle(
        windows.conv_by(paddle, rank, convolve), functools.partial(windows.random_conv, rank)
    )


def conv_transpose(rank):
    def convolve(x, kernel, bias, strides, padding, extras, gaps, groups):
        if any(extra >= step for extra, step in zip(extras, strides, strict=True)):
            raise Inexpressible(
                "Paddle's output_padding is below the stride, whatever the dilation"
            )
        return getattr(F, f"conv{rank}d_transpose")(
            x, kernel, bias, strides, padding, extras, groups=groups, dilation=gaps
        )

    return Oracle(
        windows.conv_transpose_by(paddle, rank, convolve),
        functools.partial(windows.random_conv_transpose, rank),
    )


ORACLES = {f"{op.__name__}{rank}d": op(rank) for op in (conv, conv_transpose) for rank in (1, 2, 3)}
