import functools

import torch
import torch.nn.functional as F

from tests.oracles import windows
from tests.oracles.compare import Inexpressible, Oracle


def pool(name, rank, **defaults):
    def reduce(x, spans, strides, pairs, ceil_mode, **counting):
        if any(a != b or a > span // 2 for (a, b), span in zip(pairs, spans, strict=True)):
            raise Inexpressible("PyTorch pads both sides alike, by at most half a window")
        padding = [before for before, _ in pairs]
        options = {"ceil_mode": ceil_mode, **defaults, **counting}
        return getattr(F, name)(x, spans, strides, padding, **options)

    random_sample = functools.partial(windows.random_pool, rank, ["ceil_mode", *defaults])
    return {name: Oracle(windows.pool_by(torch, rank, reduce), random_sample)}


ORACLES = {
    "adaptive_avg_pool2d": Oracle(
        windows.adaptive_pool_by(torch, F.adaptive_avg_pool2d), windows.random_adaptive_pool
    )
}
for rank in (1, 2, 3):
    ORACLES |= pool(f"max_pool{rank}d", rank)
    ORACLES |= pool(f"avg_pool{rank}d", rank, count_include_pad=False)
