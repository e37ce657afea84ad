from tests.ops.cases.pointwise_loss import chances
from tests.ops.cases.records import Floats, Sample


def loss(rng, predictions, *extra, reductions=("mean", "sum", "none"), **options):
    shape = (*"bm"[: rng.integers(3)], "n")
    reduction = str(rng.choice(reductions))
    return Sample(predictions(*shape), chances(*shape), *extra, reduction=reduction, **options)


def bce_loss(rng):
    return loss(rng, chances)


def log_loss(rng):
    return loss(rng, chances, epsilon=float(10 ** rng.uniform(-7, -1)))


def sigmoid_cross_entropy(rng):
    return loss(rng, Floats, Floats("n", between=(0.2, 5)) if rng.integers(2) else None)


def huber_loss(rng):
    return loss(rng, Floats, delta=rng.uniform(0.1, 3))


def kl_div(rng):
    reductions = "mean", "sum", "none", "batchmean"
    return loss(rng, Floats, reductions=reductions, log_target=bool(rng.integers(2)))
