import paddle

from tests.ops.cases.records import Floats, Sample
from tests.oracles.compare import Inexpressible, Oracle


def tensors(*operands):
    return [x if paddle.is_tensor(x) else paddle.to_tensor(x, "float64") for x in operands]


def clip(x, min=None, max=None):
    if paddle.is_tensor(min) or paddle.is_tensor(max):
        raise Inexpressible("Paddle's bounds neither broadcast nor have gradients")
    if min is not None and max is not None and min > max:
        raise Inexpressible("Paddle refuses bounds that cross")
    return paddle.clip(x, min, max)


def random_bounds(rng):
    bounds = sorted(rng.normal(size=2).tolist())
    return Sample(Floats("b", "n"), *(bound if rng.random() < 0.7 else None for bound in bounds))


ORACLES = {
    "square": Oracle(paddle.square),
    "reciprocal": Oracle(paddle.reciprocal),
    "clip": Oracle(clip, random_bounds),
    "heaviside": Oracle(lambda x, y: paddle.heaviside(*tensors(x, y))),
    # Eager Paddle gives `value` a zero gradient when x needs one too.
    "masked_fill": Oracle(paddle.masked_fill, no_gradient=(2,)),
    "lerp": Oracle(
        lambda x, y, weight: paddle.lerp(*tensors(x, y, weight)),
        lambda rng: Sample(Floats("b", "n"), Floats("n"), float(rng.uniform(-1, 2))),
        no_gradient=(2,),
    ),
}
