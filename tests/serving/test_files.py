"""Files that are damaged, foreign or from a later format."""

import base64
import copy
import random
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import jprim
from jprim.serving.saved import container
from tests.passes.judge.helpers import normal
from tests.serving.networks import spec

W, X = normal(8, 8), normal(3, 8)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "model.jprim"
    fn = lambda w, x: {"y": jprim.softmax(jnp.tanh(x @ w) * 2)}
    jprim.freeze(fn, W).save(path, spec("b, 8"))
    return path


def test_safetensors_reads_it(saved):
    np.testing.assert_array_equal(safetensors.numpy.load_file(saved)["0"], W)


def test_altered_bytes_are_refused_or_change_nothing(saved, tmp_path):
    data, draw, path = saved.read_bytes(), random.Random(0), tmp_path / "altered"
    document, refused = container.read(saved)[0], 0
    tracemalloc.start()
    try:
        for _ in range(300):
            at, noise = (
                draw.randrange(draw.choice([12, len(data)])),
                draw.randbytes(draw.randint(1, 4)),
            )
            after = draw.choice([data[at + len(noise) :], data[at:], b""])
            path.write_bytes(data[:at] + noise * draw.randint(0, 1) + after)
            try:
                jprim.load(path)
            except ValueError as error:
                assert str(error).startswith(f"load: {path} ")
                refused += 1
            else:
                again, (tensor,) = container.read(path)
                assert again == document and np.array_equal(tensor, W)
        assert refused > 200 and tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


def places_in(tree):
    for key, item in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield tree, key
        if isinstance(item, (dict, list)):
            yield from places_in(item)


@pytest.mark.parametrize("count", [40, pytest.param(600, marks=pytest.mark.slow)])
def test_a_malformed_program_with_good_checksums_gets_a_clear_error(saved, tmp_path, count):
    (original, tensors), draw, path = container.read(saved), random.Random(1), tmp_path / "altered"
    junk = [None, -1, 7, 2**70, "os.system", "b^b^b^b", [], {}, [[]], {"array": 9}, {"size": "c"}]
    refused = 0
    for _ in range(count):
        document = copy.deepcopy(original)
        del document["tensors"]
        holder, key = draw.choice(list(places_in(document)))
        holder[key] = draw.choice(junk)
        container.write(path, document, tensors)
        try:
            jax.eval_shape(jprim.load(path), X)
        except (TypeError, ValueError) as error:
            assert str(error).startswith(("load: ", "freeze: donate_argnums")), (key, holder[key])
            refused += 1
    assert refused > count / 2


def test_foreign_files(saved, tmp_path, monkeypatch):
    def refusal(data=None):
        if data is not None:
            (tmp_path / "file").write_bytes(data)
        with pytest.raises(ValueError) as caught:
            jprim.load(tmp_path / "file")
        return str(caught.value)

    assert "is not a saved function" in refusal(b"")
    assert "is not a saved function" in refusal(b"\x80\x04cos\nsystem\n.")
    assert "is not a saved function" in refusal(b"\xff" * 8 + b"{}")
    assert "is truncated" in refusal(saved.read_bytes()[:-1])
    assert "is a safetensors file, but not" in refusal(safetensors.numpy.save({"w": W}))
    document, tensors = container.read(saved)
    with monkeypatch.context() as patch:
        patch.setattr(container, "VERSION", 2)
        container.write(tmp_path / "file", document, tensors)
    assert "has version 2 of the format, and this jprim reads version 1" in refusal()
    with pytest.raises(FileNotFoundError):
        jprim.load(tmp_path / "nothing")
    with pytest.raises(ValueError, match="is no regular file"):
        jprim.load(tmp_path)


def test_an_unknown_step_op_or_call_target_is_refused_at_once(saved, tmp_path):
    fn = jax.jit(lambda x: jax.ffi.ffi_call("someones_handler", x)(x))
    allowed = [jax.export.DisabledSafetyCheck.custom_call("someones_handler")]
    exported = base64.b64encode(jax.export.export(fn, disabled_checks=allowed)(X).serialize())
    for change, message in (
        ({"step": "export", "bytes": exported.decode()}, "calls 'someones_handler'"),
        ({"step": "pure_callback"}, "the step 'pure_callback'"),
        ({"step": "op", "name": "load"}, "the op 'load'"),
    ):
        document, tensors = container.read(saved)
        document["program"]["steps"][0] |= change
        container.write(tmp_path / "file", document, tensors)
        with pytest.raises(ValueError, match=message):
            jprim.load(tmp_path / "file")
