import paddle
import paddle.nn.functional as F

from tests.oracles.compare import Oracle
from tests.oracles.samples import pointwise_loss as samples


def bce_loss(p, labels, *, reduction="none"):
    return F.binary_cross_entropy(p, labels.astype(p.dtype), reduction=reduction)


def log_loss(p, labels, *, epsilon=1e-4, reduction="none"):
    # The kernel takes only float32 columns.
    columns = (x.astype("float32").reshape([-1, 1]) for x in (p, labels))
    losses = F.log_loss(*columns, epsilon).reshape(p.shape).astype(p.dtype)
    return losses if reduction == "none" else getattr(losses, reduction)()


def sigmoid_cross_entropy(
    logits, labels, pos_weight=None, *, normalize=False, ignore_index=-100, reduction="none"
):
    labels = labels.astype(logits.dtype)
    if pos_weight is not None:
        return F.binary_cross_entropy_with_logits(logits, labels, None, reduction, pos_weight)
    losses = paddle._C_ops.sigmoid_cross_entropy_with_logits(
        logits, labels, None, normalize or reduction == "mean", ignore_index
    )
    return losses if reduction == "none" else losses.sum()


def huber_loss(predictions, labels, *, delta=1.0, reduction="none"):
    return F.smooth_l1_loss(predictions, labels.astype(predictions.dtype), reduction, delta)


def kl_div(log_p, labels, **options):
    return F.kl_div(log_p, labels.astype(log_p.dtype), **options)


ORACLES = {
    "bce_loss": Oracle(bce_loss, samples.bce_loss, no_gradient=(1,)),
    "log_loss": Oracle(log_loss, samples.log_loss, no_gradient=(1,)),
    "sigmoid_cross_entropy_with_logits": Oracle(
        sigmoid_cross_entropy, samples.sigmoid_cross_entropy, no_gradient=(1, 2)
    ),
    "huber_loss": Oracle(huber_loss, samples.huber_loss),
    "kl_div": Oracle(kl_div, samples.kl_div, no_gradient=(1,)),
}
