"""Calls with random ranks and options, which Paddle's and PyTorch's oracles share."""

from tests.ops.cases.records import Floats, Ints, Key, Sample


def random_shape(rng, least_rank=1, most_rank=4):
    return rng.integers(1, 5, rng.integers(least_rank, most_rank + 1)).tolist()


def random_axis(rng, rank):
    return int(rng.integers(-rank, rank))


def broadcast_pair(rng):
    """A run of one shape's axes, with ones here and there, on either side of that shape."""
    whole = random_shape(rng, 2)
    length = int(rng.integers(1, len(whole)))
    start = int(rng.integers(len(whole) - length + 1))
    part = whole[start : start + length]
    axis = start
    if start + length == len(whole):
        axis = [start, -1, None][rng.integers(3)]
    pair = [[1 if rng.random() < 0.2 else size for size in shape] for shape in (whole, part)]
    x, y = pair if rng.random() < 0.5 else reversed(pair)
    return Sample(Floats(*x), Floats(*y, between=(0.5, 3)), axis=axis)


def add_n(rng):
    shape = random_shape(rng, 0)
    return Sample([Floats(*shape) for _ in range(rng.integers(1, 6))])


def softmax(rng):
    shape = random_shape(rng)
    return Sample(Floats(*shape), random_axis(rng, len(shape)))


def dropout(rng):
    return Sample(
        Floats(*random_shape(rng)),
        Key(),
        rng.uniform(0, 0.6),
        training=rng.random() < 0.7,
        mode=["upscale_in_train", "downscale_in_infer"][rng.integers(2)],
    )


def cross_entropy(rng):
    shape = random_shape(rng, 2)
    axis = random_axis(rng, len(shape))
    classes = shape.pop(axis) + 1
    logits = [*shape]
    logits.insert(axis % (len(shape) + 1), classes)
    ignored = [-100, -1, 0][rng.integers(3)]
    is_soft = rng.random() < 0.3
    return Sample(
        Floats(*logits),
        Floats(*logits, between=(0, 1)) if is_soft else Ints(*shape, below=classes, extra=ignored),
        axis=axis,
        ignore_index=ignored,
        label_smoothing=[0.0, rng.uniform(0, 1)][rng.integers(2)],
        reduction=["mean", "sum", "none"][rng.integers(3)],
    )


def embedding(rng):
    rows = int(rng.integers(1, 7))
    padding_idx = [None, random_axis(rng, rows)][rng.integers(2)]
    return Sample(
        Ints(*random_shape(rng, 0, 3), below=rows), Floats(rows, "n"), padding_idx=padding_idx
    )


def one_hot(rng):
    shape, classes = random_shape(rng, 0, 3), int(rng.integers(1, 7))
    return Sample(Ints(*shape, below=classes), classes, axis=random_axis(rng, len(shape) + 1))


def index_select(rng):
    shape = random_shape(rng)
    axis = random_axis(rng, len(shape))
    return Sample(Floats(*shape), Ints("n", below=shape[axis]), axis=axis)


def index_sample(rng):
    columns = int(rng.integers(1, 7))
    return Sample(Floats("b", columns), Ints("b", "n", below=columns))


def flatten(rng):
    shape = random_shape(rng)
    ends = sorted(rng.integers(len(shape), size=2).tolist())
    start, stop = (end - len(shape) * int(rng.integers(2)) for end in ends)
    return Sample(Floats(*shape), start_axis=start, stop_axis=stop)


def squeeze(rng):
    shape = random_shape(rng)
    axes = rng.permutation(len(shape))[: rng.integers(1, len(shape) + 1)].tolist()
    shape = [1 if axis in axes else size for axis, size in enumerate(shape)]
    axes = [axis - len(shape) * int(rng.integers(2)) for axis in axes]
    return Sample(Floats(*shape), axes if rng.random() < 0.8 else None)


def unsqueeze(rng):
    shape = random_shape(rng, 0, 3)
    axes = [random_axis(rng, len(shape) + 1 + i) for i in range(rng.integers(1, 4))]
    return Sample(Floats(*shape), axes)


def stack(rng):
    shape = random_shape(rng, 0, 3)
    arrays = [Floats(*shape) for _ in range(rng.integers(1, 5))]
    return Sample(arrays, random_axis(rng, len(shape) + 1))


def unstack(rng):
    shape = random_shape(rng)
    return Sample(Floats(*shape), axis=random_axis(rng, len(shape)))
