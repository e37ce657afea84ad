"""Programs that follow a release's docs keep working, and what they stored still opens."""

import json
import pickle
import re
from pathlib import Path

import flax.serialization
import jax
import pytest

import jprim
from tests import harness
from tests.engine.released import store
from tests.engine.released.store import X
from tests.examples import pages
from tests.optional import nnx

STORED = Path(__file__).parent / "stored"


@pytest.fixture(params=sorted(STORED.iterdir()), ids=lambda folder: folder.name)
def folder(request):
    return request.param


@pytest.mark.slow
@pytest.mark.parametrize(
    "path", sorted(STORED.glob("*/programs/*.txt")), ids=lambda p: f"{p.parts[-3]}-{p.stem}"
)
def test_a_program_of_the_released_docs_runs(path):
    pages.run(path.read_text("utf-8"))


def test_a_composite_only_gains_operands_and_attributes(folder):
    for name, old in json.loads((folder / "composites.json").read_text()).items():
        new = store.composite_names(name)
        assert new["operands"][: len(old["operands"])] == old["operands"], name
        assert set(new["attributes"]) >= set(old["attributes"]), name
        assert new["results"] == old["results"], name


@pytest.mark.slow
def test_an_export_runs_with_its_gradient(folder):
    loaded = jax.export.deserialize(bytearray((folder / "export.bin").read_bytes()))
    stored, current = (
        jax.jit(jax.value_and_grad(fn))(X) for fn in (loaded.call, store.exported_function)
    )
    harness.assert_close(stored, current)


def test_a_new_export_has_the_same_composites(folder):
    def composites(exported):
        pattern = r'composite "(jprim\.\S+)" .*composite_attributes = {(.*)}, decomposition'
        return dict(re.findall(pattern, exported.mlir_module() + exported.vjp().mlir_module()))

    old = composites(jax.export.deserialize(bytearray((folder / "export.bin").read_bytes())))
    assert "jprim.max_pool2d_grad" in old
    assert composites(jax.export.export(jax.jit(store.exported_function))(X)) == old


@pytest.mark.parametrize(
    "path",
    sorted(Path(__file__).parent.glob("**/*.jprim")),
    ids=lambda path: f"{path.parent.name}-{path.stem}",
)
def test_a_saved_function_loads(path):
    ids = store.LABELS[0] * 5
    wanted = jax.jit(store.saved_function, static_argnames="flip")
    loaded = jprim.load(path)
    harness.assert_close(loaded(ids, flip=True), wanted(store.saved_weights(), ids, flip=True))


def test_pickled_ops_are_the_ops(folder):
    ops = pickle.loads((folder / "ops.pickle").read_bytes())
    assert len(ops) >= 69
    assert all(op is getattr(jprim, name) for name, op in ops.items())


@pytest.mark.slow
def test_a_pickled_model_computes_what_flax_does_with_ops(folder):
    wanted = jax.jit(store.flax_model().__call__)(X)
    model = pickle.loads((folder / "model.pickle").read_bytes())
    assert {"conv2d", "dot_product_attention", "rms_norm"} <= set(harness.ops_in(model, X))
    harness.assert_close(jax.jit(model.__call__)(X), wanted, floor=1e-4)


def test_a_checkpoint_loads_into_a_converted_model(folder):
    model = store.flax_model(seed=1)
    model = jprim.nnx.convert(model)
    state = nnx.state(model)
    stored = (folder / "checkpoint.msgpack").read_bytes()
    nnx.replace_by_pure_dict(state, flax.serialization.from_bytes(nnx.to_pure_dict(state), stored))
    nnx.update(model, state)
    wanted = jax.jit(store.flax_model().__call__)(X)
    harness.assert_close(jax.jit(model.__call__)(X), wanted, floor=1e-4)
