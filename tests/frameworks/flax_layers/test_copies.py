"""A converted subclass of an NNX layer can be copied and stored, as the original can."""

import copy
import pickle

import cloudpickle
import numpy as np
import pytest

import jprim
from tests import harness, optional
from tests.optional import nnx

if not optional.HAS_NNX:
    pytest.skip("Flax's NNX cannot be imported", allow_module_level=True)

X = np.linspace(-1, 1, 6, dtype=np.float32).reshape(2, 3)


class Doubled(nnx.Linear):
    def __call__(self, x):
        return 2 * super().__call__(x)


class Opaque(Doubled, pytree=False):
    pass


class WithOwnMetaclass(Doubled, metaclass=type("Own", (type(Doubled),), {})):
    pass


def lora(*args, **kwargs):
    return nnx.LoRALinear(*args, lora_rank=1, **kwargs)


def split_and_pickled(model):
    return nnx.merge(*pickle.loads(pickle.dumps(nnx.split(model))))


COPIERS = {
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "cloudpickle": lambda model: pickle.loads(cloudpickle.dumps(model)),
    "deepcopy": copy.deepcopy,
    "graphdef": split_and_pickled,
}


@pytest.mark.parametrize(
    "make, copier",
    [
        *((make, copier) for make in (lora, Doubled, Opaque) for copier in COPIERS),
        (WithOwnMetaclass, "pickle"),
    ],
)
def test_a_copy_is_still_converted(make, copier):
    original = make(3, 2, rngs=nnx.Rngs(0))
    converted = jprim.nnx.convert(original)
    copied = COPIERS[copier](converted)
    assert type(copied) is type(converted)
    assert harness.ops_in(lambda x: copied(x), X) == ["linear"]
    harness.assert_close(copied(X), original(X))


LOAD = """
import pickle, sys, jprim
models, x, wanted = pickle.load(open(sys.argv[1], "rb"))
for model, y in zip(map(pickle.loads, models), wanted, strict=True):
    assert "linear" in [row.op for row in jprim.explain(model, x).rows]
    assert abs(model(x) - y).max() < 1e-5
"""


@pytest.mark.thorough
def test_another_process_loads_it(tmp_path):
    class Local(nnx.Linear):
        def __call__(self, x):
            return super().__call__(x) + 1

    originals = [make(3, 2, rngs=nnx.Rngs(0)) for make in (lora, Local)]
    pairs = zip((pickle.dumps, cloudpickle.dumps), originals, strict=True)
    models = [dumps(jprim.nnx.convert(model)) for dumps, model in pairs]
    (tmp_path / "models").write_bytes(pickle.dumps((models, X, [m(X) for m in originals])))
    harness.python(LOAD, tmp_path / "models", cwd=harness.ROOT)
