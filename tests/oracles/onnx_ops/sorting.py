import jax.numpy as jnp
import numpy as np

import jprim


def top_k(x, k, *, axis=-1, largest=1, sorted=1):
    if largest:
        values, positions = jprim.top_k(x, int(k[0]), axis=axis)
    else:
        values, positions = (
            fn(x, axis).take(np.arange(k[0]), axis) for fn in (jprim.sort, jprim.argsort)
        )
    return values, positions.astype(np.int64)


def position_of(op):
    def node(x, *, axis=0, keepdims=1, select_last_index=0):
        if select_last_index:
            return x.shape[axis] - 1 - node(np.flip(x, axis), axis=axis, keepdims=keepdims)
        return op(x, axis, keepdims=bool(keepdims))

    return node


def running(op, identity):
    def node(x, axis, *, exclusive=0, reverse=0):
        axis = int(axis.item())
        x = np.flip(x, axis) if reverse else x
        if exclusive:
            x = np.delete(np.insert(x, 0, identity, axis), -1, axis)
        return jnp.flip(op(x, axis), axis) if reverse else op(x, axis)

    return node


NODES = {
    "TopK": top_k,
    "ArgMax": position_of(jprim.argmax),
    "ArgMin": position_of(jprim.argmin),
    "CumSum": running(jprim.cumsum, 0),
    "CumProd": running(jprim.cumprod, 1),
    "Det": jprim.det,
}
