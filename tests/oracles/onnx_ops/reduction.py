import functools

import jprim


def reducing(fn):
    def node(x, axes=None, *, keepdims=1, noop_with_empty_axes=0):
        axis = () if axes is None else tuple(axes.tolist())
        return fn(x, axis=axis if axis or noop_with_empty_axes else None, keepdims=bool(keepdims))

    return node


NODES = {
    "ReduceMean": reducing(jprim.mean),
    "ReduceL1": reducing(functools.partial(jprim.p_norm, p=1)),
    "ReduceLogSumExp": reducing(jprim.logsumexp),
    "ReduceL2": reducing(jprim.p_norm),
    "ReduceSumSquare": reducing(jprim.squared_l2_norm),
}
