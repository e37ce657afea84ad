import functools

import paddle
import paddle.nn.functional as F

from tests.oracles import windows
from tests.oracles.compare import Inexpressible, Oracle


def pool(name, rank, *flags):
    def reduce(x, spans, strides, pairs, ceil_mode, count_include_pad=False):
        if count_include_pad and any(before != after for before, after in pairs):
            raise Inexpressible("Paddle counts the padding before an axis as the padding after it")
        padding = [n for pair in pairs for n in pair]
        counting = {"exclusive": not count_include_pad} if flags else {}
        y = getattr(F, name)(x, spans, strides, padding, ceil_mode=ceil_mode, **counting)
        # Paddle's ceil_mode keeps a last window that starts after the data. jprim drops it.
        axes = zip(x.shape[2:], pairs, strides, strict=True)
        return y[:, :, *(slice(-(-(size + before) // step)) for size, (before, _), step in axes)]

    random_sample = functools.partial(windows.random_pool, rank, ["ceil_mode", *flags])
    return {name: Oracle(windows.pool_by(paddle, rank, reduce), random_sample)}


ORACLES = {
    "adaptive_avg_pool2d": Oracle(
        windows.adaptive_pool_by(paddle, F.adaptive_avg_pool2d), windows.random_adaptive_pool
    )
}
for rank in (1, 2, 3):
    ORACLES |= pool(f"max_pool{rank}d", rank)
    ORACLES |= pool(f"avg_pool{rank}d", rank, "count_include_pad")
