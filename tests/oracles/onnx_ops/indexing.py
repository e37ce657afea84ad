import jax.numpy as jnp
import numpy as np

import jprim


def gather_elements(x, indices, *, axis=0):
    picked = jprim.index_sample(np.moveaxis(x, axis, -1), np.moveaxis(indices, axis, -1))
    return jnp.moveaxis(picked, -1, axis)


def one_hot(indices, depth, values, *, axis=-1):
    is_on = jprim.one_hot(indices.astype(int), int(depth), dtype=bool, axis=axis, strict=False)
    return jnp.where(is_on, values[1], values[0])


NODES = {"Gather": jprim.index_select, "GatherElements": gather_elements, "OneHot": one_hot}
NOT_OFFERED = dict.fromkeys(
    [
        "test_gather_negative_indices",
        "test_gather_elements_negative_indices",
        "test_onehot_negative_indices",
        "test_onehot_out_of_range_indices",
    ],
    "negative indices that count from the end",
)
