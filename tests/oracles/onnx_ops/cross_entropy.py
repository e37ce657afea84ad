import functools

import numpy as np

import jprim


def softmax_cross_entropy(scores, labels, weights=None, *, ignore_index=-100, reduction="mean"):
    loss_of = functools.partial(
        jprim.cross_entropy, scores, labels, axis=1, ignore_index=ignore_index
    )
    if weights is None:
        loss = loss_of(reduction=reduction)
    else:
        # jprim has no class weights, so they are applied to its loss per row.
        counted = labels != ignore_index
        row_weights = weights[np.where(counted, labels, 0)] * counted
        loss = loss_of(reduction="none") * row_weights
        if reduction != "none":
            loss = loss.sum() / (row_weights.sum() if reduction == "mean" else 1)
    # jprim returns a loss in at least float32.
    return loss.astype(scores.dtype), jprim.log_softmax(scores, 1)


NODES = {"SoftmaxCrossEntropyLoss": softmax_cross_entropy}
