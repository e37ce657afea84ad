from functools import partial

import jprim
from tests.kernels.kernel_properties.draws import Property


def resize(draw):
    batch, channels = draw.size(5), draw.size(40)
    height, width = draw.shape(30, 30, least=1)
    rows = draw.choice([height + draw.size(40, 1), height // 3 or 2])
    shape = None, rows, draw.choice([None, draw.size(50, 1)]), None
    options = {"method": draw.choice(["nearest", "linear"]), "antialias": draw.flag()}
    return partial(jprim.resize, shape=shape, **options), draw.floats(
        batch, height, width, channels
    )


PROPERTIES = {"resize": Property(resize, ("resize", "resize_grad"))}
