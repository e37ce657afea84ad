import numpy as np
from scipy import special

import jprim
from tests.ops.cases.records import Bools, Case, Floats, Ints, Rejected, Sample, at_least_float32


def reduced(losses, reduction, count=None):
    count = max(np.size(losses) if count is None else count, 1)
    return {"none": losses, "sum": np.sum(losses)}.get(reduction, np.sum(losses) / count)


def bce_loss(p, labels, *, reduction="none"):
    log_p, log_q = np.maximum(np.log(p), -100), np.maximum(np.log1p(-p), -100)
    return reduced(-(labels * log_p + (1 - labels) * log_q), reduction)


def log_loss(p, labels, *, epsilon=1e-4, reduction="none"):
    losses = special.xlogy(labels, p + epsilon) + special.xlog1py(1 - labels, epsilon - p)
    return reduced(-losses, reduction)


def sigmoid_cross_entropy(
    logits, labels, pos_weight=1, *, normalize=False, ignore_index=-100, reduction="none"
):
    counted = labels != ignore_index
    positive, negative = special.log_expit(logits), special.log_expit(-logits)
    losses = -(pos_weight * labels * positive + (1 - labels) * negative) * counted
    return reduced(losses / max(counted.sum() * normalize, 1), reduction, counted.sum())


def huber_loss(predictions, labels, *, delta=1.0, reduction="none"):
    return reduced(special.huber(delta, predictions - labels), reduction)


def kl_div(log_p, labels, *, reduction="mean", log_target=False):
    labels = np.exp(labels) if log_target else labels
    losses = special.xlogy(labels, labels) - labels * log_p
    return reduced(losses, reduction, len(labels) if reduction == "batchmean" else None)


def chances(*shape):
    return Floats(*shape, between=(0.05, 0.95))


def loss_case(op, reference, predictions, samples, rejected):
    return Case(
        op,
        reference,
        [
            Sample(predictions("b", "n"), chances("b", "n")),
            *samples,
            Sample(predictions(), chances(), reduction="sum"),
            Sample(predictions(0, 3), chances(0, 3), reduction="mean"),
        ],
        [
            Rejected(Sample(Floats(3, 1), Floats(3)), ValueError, r"labels has shape \(3,\)"),
            Rejected(Sample(Ints(3, below=2), Floats(3)), TypeError, "has dtype int32"),
            Rejected(Sample(Floats(3), None), TypeError, "labels is None"),
            Rejected(Sample(Floats(), Floats(), reduction="avg"), ValueError, "reduction is 'avg'"),
            *rejected,
        ],
        result_dtypes=lambda dtype: (at_least_float32(dtype),),
    )


def bad_option(name, value):
    return Rejected(Sample(Floats(), Floats(), **{name: value}), ValueError, f"{name} is {value!r}")


CASES = [
    loss_case(
        jprim.bce_loss,
        bce_loss,
        chances,
        [Sample(chances("b", "m"), Bools("b", "m"), reduction="mean")],
        [bad_option("reduction", "batchmean")],
    ),
    loss_case(
        jprim.log_loss,
        log_loss,
        chances,
        [Sample(chances("b", 1), Ints("b", 1, below=2), epsilon=0.1, reduction="mean")],
        [bad_option("epsilon", -1)],
    ),
    loss_case(
        jprim.sigmoid_cross_entropy_with_logits,
        sigmoid_cross_entropy,
        Floats,
        [
            Sample(Floats("b", "m"), chances("b", "m"), Floats("m", between=(0.5, 3))),
            Sample(Floats("b", "m"), Ints("b", "m", below=2, extra=-100), reduction="mean"),
            Sample(Floats("n"), Ints("n", below=2, extra=7), ignore_index=7, normalize=True),
        ],
        [
            Rejected(Sample(Floats(3), Floats(3), Floats(2)), ValueError, "pos_weight has shape"),
            bad_option("ignore_index", 0.5),
            bad_option("normalize", "yes"),
        ],
    ),
    loss_case(
        jprim.huber_loss,
        huber_loss,
        Floats,
        [Sample(Floats("b", "m"), Ints("b", "m", below=3), delta=0.4, reduction="mean")],
        [bad_option("delta", 0), bad_option("delta", None)],
    ),
    loss_case(
        jprim.kl_div,
        kl_div,
        Floats,
        [
            Sample(Floats("b", "m"), Ints("b", "m", below=2), reduction="batchmean"),
            Sample(Floats("n"), Floats("n", between=(-3, 0)), reduction="none", log_target=True),
        ],
        [bad_option("log_target", 1)],
    ),
]
