from functools import partial

import jprim
from tests.kernels.kernel_properties.draws import Property


def rows(op, draw):
    shape = draw.shape(5, 20, 300)
    mask_shape = [draw.choice([size, 1]) for size in shape]
    where = draw.integers(mask_shape, 0, 4, bool) if draw.flag() else None
    axis = draw.randrange(3) if where is None and 0 not in shape else -1
    return (lambda x, where: op(x, axis, where)), draw.floats(*shape), where


PROPERTIES = {
    op.name: Property(partial(rows, op), (op.name, op.grad.name), regroups=True)
    for op in (jprim.softmax, jprim.log_softmax)
}
