from tests.ops.cases.normalization import running
from tests.ops.cases.records import Floats, Sample


def epsilon(rng):
    return float(10 ** rng.uniform(-6, -3))


def parameter(rng, *shape):
    return Floats(*shape) if rng.random() < 0.7 else None


def rows(rng, parameter_count):
    shape = "b", "m", "n"
    axes = sorted(rng.choice(3, rng.integers(1, 4), replace=False).tolist())
    parameters = [parameter(rng, *(shape[a] for a in axes)) for _ in range(parameter_count)]
    return Sample(Floats(*shape), *parameters, axis=tuple(axes), epsilon=epsilon(rng))


def layer_norm(rng):
    return rows(rng, 2)


def rms_norm(rng):
    return rows(rng, 1)


def images(rng, channels, *extra, **options):
    """A call on one to three spatial axes, with the channels anywhere behind the batch."""
    shape = ["b", *"mnk"[: rng.integers(1, 4)]]
    axis = int(rng.integers(1, len(shape) + 1))
    shape.insert(axis, channels)
    parameters = parameter(rng, channels), parameter(rng, channels)
    options |= {"epsilon": epsilon(rng), "channel_axis": axis}
    return Sample(Floats(*shape), *extra, *parameters, **options)


def group_norm(rng):
    return images(rng, 6, int(rng.choice([1, 2, 3, 6])))


def instance_norm(rng):
    return images(rng, 3)


def batch_norm(rng):
    return images(rng, 3, *running(3), training=bool(rng.random() < 0.7), momentum=rng.random())
