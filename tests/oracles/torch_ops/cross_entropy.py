import torch.nn.functional as F

from tests.oracles import random_calls
from tests.oracles.compare import Inexpressible, Oracle


def cross_entropy(logits, labels, *, axis=-1, ignore_index=-100, **options):
    classes_axis = min(1, logits.ndim - 1)
    logits = logits.movedim(axis, classes_axis)
    if labels.is_floating_point():
        return F.cross_entropy(logits, labels.movedim(axis, classes_axis), **options)
    if options.get("reduction", "mean") == "mean" and (labels == ignore_index).all():
        raise Inexpressible("PyTorch's mean over no labels is NaN, where jprim's is 0")
    return F.cross_entropy(logits, labels.long(), ignore_index=ignore_index, **options)


ORACLES = {"cross_entropy": Oracle(cross_entropy, random_calls.cross_entropy, draws=12)}
