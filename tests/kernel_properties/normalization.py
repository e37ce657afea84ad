from functools import partial

import jprim
from tests.kernel_properties.draws import Property


def layer_norm(draw):
    rows, n = draw.shape(40, 300)
    # A wide epsilon keeps rows of two close values well conditioned.
    fn = partial(jprim.layer_norm, epsilon=0.01, return_stats=draw.flag())
    return fn, draw.floats(rows, n), draw.parameter(n), draw.parameter(n)


PROPERTIES = {"layer_norm": Property(layer_norm, ("layer_norm", "layer_norm_grad"))}
