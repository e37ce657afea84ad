import torch.nn.functional as F

from tests.oracles.compare import Oracle
from tests.oracles.samples import pointwise_loss as samples


def with_float_labels(fn, default_reduction="none"):
    def oracle(x, labels, *, reduction=default_reduction, **options):
        return fn(x, labels.to(x.dtype), reduction=reduction, **options)

    return oracle


def sigmoid_cross_entropy(
    logits, labels, pos_weight=None, *, normalize=False, ignore_index=-100, reduction="none"
):
    counted = (labels != ignore_index).to(logits.dtype)
    weight = counted / counted.sum() if normalize or reduction == "mean" else counted
    losses = F.binary_cross_entropy_with_logits(
        logits, labels.to(logits.dtype), weight, reduction="none"
    )
    if pos_weight is not None:
        # PyTorch does not differentiate pos_weight, but the loss is linear in it.
        with_two = F.binary_cross_entropy_with_logits(
            logits, labels, weight, reduction="none", pos_weight=logits.new_tensor(2)
        )
        losses = losses.lerp(with_two, pos_weight - 1)
    return losses if reduction == "none" else losses.sum()


ORACLES = {
    "bce_loss": Oracle(with_float_labels(F.binary_cross_entropy), samples.bce_loss),
    "sigmoid_cross_entropy_with_logits": Oracle(
        sigmoid_cross_entropy, samples.sigmoid_cross_entropy
    ),
    "huber_loss": Oracle(with_float_labels(F.huber_loss), samples.huber_loss),
    "kl_div": Oracle(with_float_labels(F.kl_div, "mean"), samples.kl_div),
}
ABSENT = {"log_loss": "PyTorch has no binary cross-entropy with an epsilon"}
