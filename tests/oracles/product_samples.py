"""Random calls of the products and of attention, for each library's oracle."""

from tests.ops.cases.records import Bools, Floats, Sample


def broadcastable(rng, *shape):
    """`shape` without some leading axes, and with 1 for some sizes."""
    return [size if rng.random() < 0.7 else 1 for size in shape[rng.integers(len(shape) + 1) :]]


def matmul(rng):
    a, b = (
        ["n"] if rng.random() < 0.2 else [*broadcastable(rng, 2, "b"), *matrix]
        for matrix in (("m", "n"), ("n", "k"))
    )
    return Sample(Floats(*a), Floats(*b))


def addmm(rng):
    batch = ["b"] * rng.integers(2)
    bias = [*batch, *(size if rng.random() < 0.7 else 1 for size in "mk")]
    # Paddle keeps the factors in float32, which holds eighths exactly.
    beta, alpha = (rng.integers(-16, 17, 2) / 8).tolist()
    x, y = Floats(*batch, "m", "n"), Floats(*batch, "n", "k")
    return Sample(Floats(*bias), x, y, beta=beta, alpha=alpha)


def along_random_axis(size):
    def sample(rng):
        shape = ["b", "m", "k"][: rng.integers(1, 4)]
        axis = int(rng.integers(-len(shape), len(shape)))
        shape[axis] = size
        return Sample(Floats(*shape), Floats(*shape), axis=axis)

    return sample


def attention(rng):
    key_heads, group = rng.integers(1, 4, 2).tolist()
    logits = "b", key_heads * group, "m", "n"
    return Sample(
        Floats("b", "m", key_heads * group, "k"),
        Floats("b", "n", key_heads, "k"),
        Floats("b", "n", key_heads, "k"),
        Floats(*broadcastable(rng, *logits)) if rng.random() < 0.5 else None,
        Bools(*broadcastable(rng, *logits[:-1]), "n") if rng.random() < 0.5 else None,
        scale=rng.uniform(0.1, 1) if rng.random() < 0.5 else None,
        is_causal=bool(rng.integers(2)),
    )
