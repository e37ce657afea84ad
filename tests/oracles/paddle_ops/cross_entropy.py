import paddle.nn.functional as F

from tests.oracles import random_calls
from tests.oracles.compare import Inexpressible, Oracle


def cross_entropy(
    logits, labels, *, axis=-1, ignore_index=-100, label_smoothing=0.0, reduction="mean"
):
    if labels.is_floating_point():
        return soft(
            logits.moveaxis(axis, -1), labels.moveaxis(axis, -1), label_smoothing, reduction
        )
    if label_smoothing and (labels == ignore_index).any():
        raise Inexpressible("Paddle does not ignore labels that it smooths")
    if label_smoothing:
        logits, axis = logits.moveaxis(axis, -1), -1
    if ignore_index < 0:
        # Paddle's mean counts the ignored rows unless their label is positive or 0.
        unused = logits.shape[axis]
        labels, ignore_index = labels.masked_fill(labels == ignore_index, unused), unused
    loss = F.cross_entropy(
        logits,
        labels.astype("int64"),
        ignore_index=ignore_index,
        reduction=reduction,
        axis=axis,
        label_smoothing=label_smoothing,
    )
    # Smoothed labels are soft ones to Paddle, whose losses keep the class axis.
    return loss.squeeze(-1) if label_smoothing and reduction == "none" else loss


def soft(logits, labels, smoothing, reduction):
    labels = F.label_smooth(labels, epsilon=smoothing)
    # Paddle's gradient holds only for labels that sum to 1.
    total = labels.sum(-1, keepdim=True)
    losses = total * F.cross_entropy(logits, labels / total, soft_label=True, reduction="none")
    return losses.squeeze(-1) if reduction == "none" else getattr(losses, reduction)()


ORACLES = {
    "cross_entropy": Oracle(cross_entropy, random_calls.cross_entropy, no_gradient=(1,), draws=12)
}
