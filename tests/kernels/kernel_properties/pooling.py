from functools import partial

import numpy as np

import jprim
from tests.kernels.kernel_properties.draws import Property


def pool(kind, draw):
    rank = draw.choice([1, 2, 2, 3])
    batch, channels, *spatial = draw.shape(3, 40, *[[60, 14, 7][rank - 1]] * rank)
    window = [draw.randint(1, 4) for _ in spatial]
    padding = [(draw.randrange(span), draw.randrange(span)) for span in window]
    fits = all(
        n + sum(pair) >= span for n, pair, span in zip(spatial, padding, window, strict=True)
    )
    options = {
        "stride": [draw.randint(1, 4) for _ in spatial],
        "padding": padding if fits and draw.random() < 0.8 else "SAME",
        "ceil_mode": draw.flag(),
        "channel_axis": draw.choice([-1, -1, 1]),
        **({"count_include_pad": draw.flag()} if kind == "avg" else {}),
    }
    x = np.moveaxis(draw.floats(batch, *spatial, channels), -1, options["channel_axis"])
    # Whole numbers give many ties.
    x = np.round(x).astype(x.dtype) if draw.flag() else x
    return partial(getattr(jprim, f"{kind}_pool{rank}d"), window=window, **options), x


PROPERTIES = {
    f"{kind}_pool": Property(partial(pool, kind), (f"{kind}_pool", f"{kind}_pool_grad"))
    for kind in ("max", "avg")
}
