"""`update`, `compile` and `clear_cache`."""

import threading
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jprim
from tests.optional import nnx
from tests.passes.judge.helpers import assert_same, normal
from tests.serving import networks
from tests.serving.networks import compiles, encoder, ids, reloaded, spec

OLD, NEW, X = networks.weights(0), networks.weights(1), ids(2, 64)
plain = jax.jit(encoder)


@pytest.fixture(scope="module")
def frozen():
    return jprim.freeze(encoder, OLD)


def test_all_shapes_get_the_new_weights_with_no_compile(frozen):
    frozen.update(OLD)
    shapes = X, ids(1, 1)
    wanted = [plain(NEW, x) for x in shapes]
    for x in 2 * shapes:
        frozen(x)
    # Where an array lies must not matter, and nor must what its owner does to it afterwards.
    new = jax.tree.map(np.array, NEW) | {"table": jax.device_put(NEW["table"], jax.devices()[1])}
    with compiles() as seen:
        frozen.update(new)
        new["layers"][0]["bias"][:] = np.nan
        results = [frozen(x) for x in shapes]
    assert not seen
    assert_same(results, wanted)


def test_a_call_in_flight_sees_the_old_weights_or_the_new(frozen):
    wanted, results, done = [np.array(plain(w, X)) for w in (OLD, NEW)], [], threading.Event()
    frozen.update(OLD)
    frozen(X)

    def call():
        while not done.is_set():
            results.append(np.array(frozen(X)))

    threads = [threading.Thread(target=call) for _ in range(2)]
    for thread in threads:
        thread.start()
    try:
        for turn in range(1, 11):
            frozen.update((OLD, NEW)[turn % 2])
            np.testing.assert_allclose(frozen(X), wanted[turn % 2], atol=1e-5)
    finally:
        done.set()
        for thread in threads:
            thread.join()
    assert results and all(any(np.allclose(y, w, atol=1e-5) for w in wanted) for y in results)


@pytest.mark.parametrize(
    "fixed, message",
    [
        ([NEW | {"table": normal(5, 64)}], r"params\['table'\] is float32\[5,64\], but must be"),
        ([NEW | {"table": np.float16(NEW["table"])}], r"params\['table'\] is float16"),
        ([NEW | {"table": "text"}], r"params\['table'\] is 'text'"),
        ([NEW | {"layers": []}], r"params\['layers'\]\[0\]\['bias'\] is missing"),
        ([NEW | {"more": X}], r"params\['more'\] is not among"),
        ([NEW | {"layers": tuple(NEW["layers"])}], "params has the same leaves, but in other"),
        ([], r"it takes the 1 fixed arguments of freeze \(params\)"),
    ],
)
def test_other_weights_are_named_and_the_old_ones_stay(frozen, fixed, message):
    frozen.update(OLD)
    with pytest.raises((TypeError, ValueError), match=f"^update: {message}"):
        frozen.update(*fixed)
    assert_same(frozen(X), plain(OLD, X))


def test_what_was_compiled_in_cannot_change_unnoticed():
    a, b = jnp.array(normal(4)), jnp.array(normal(4) + 1)
    with pytest.raises(ValueError, match="scale is 3, but was compiled in as 2"):
        jprim.freeze(lambda w, scale, x: w * scale * x, a, 2).update(a, 3)
    with pytest.raises(ValueError, match="v and w differ, but were one array"):
        jprim.freeze(lambda w, v, x: w * x + v, a, a).update(a, b)
    before, after = (jprim.freeze(lambda w, x: (w - a) * x, a) for _ in range(2))
    before(a)
    with pytest.raises(ValueError, match="also closes over the array that was given as w"):
        before.update(b)
    with pytest.raises(ValueError, match="also holds the array that was given as w"):
        after.update(b)
    np.testing.assert_array_equal(after(a), np.zeros(4))


def test_closed_over_weights_stay_and_the_old_fixed_ones_are_freed():
    other = {"w": jnp.array(normal(256, 128))}
    w, x = normal(256, 256), normal(2, 256)
    frozen = jprim.freeze(lambda w, x: x @ w @ other["w"], w)
    frozen(x)
    old = [weakref.ref(array) for array in frozen._weights.constants[-1].arrays]
    frozen.update(2 * w)
    np.testing.assert_allclose(frozen(x), x @ (2 * w) @ normal(256, 128), atol=0.02)
    assert sum(reference() is None for reference in old) == 1


@pytest.mark.slow
def test_narrow_weights_are_measured_again(tmp_path):
    # These inputs' weights vanish beside the others', unless each input has a scale.
    uneven = normal(64, 512) * np.float32([1e-4, 1] * 32)[:, None]
    fn, x = lambda w, x: x @ w, normal(2, 64) * np.float32([1e4, 1] * 32)
    frozen = jprim.freeze(fn, normal(64, 512), weights="int8")
    frozen(x)
    with compiles() as seen:
        frozen.update(-normal(64, 512))
        frozen(x)
    assert not seen
    for served in frozen, reloaded(frozen, tmp_path, x):
        served(x)
        served.update(uneven)
        assert_same(served(x), jnp.array(x @ uneven), 0.02)


def test_a_loaded_function_takes_the_original_structure(frozen, tmp_path):
    loaded = reloaded(frozen, tmp_path, X)
    loaded.update(NEW)
    assert_same(loaded(X), plain(NEW, X))
    with pytest.raises(ValueError, match=r"update: params\['table'\] is missing"):
        loaded.update({"layers": NEW["layers"]})


@pytest.mark.slow
def test_a_model_is_updated_with_another(tmp_path):
    first, second = (nnx.Linear(8, 8, rngs=nnx.Rngs(seed)) for seed in (0, 1))
    frozen, x = jprim.freeze(first), normal(2, 8)
    for served in reloaded(frozen, tmp_path, x), frozen:
        assert_same(served(x), first(x))
        served.update(second)
        assert_same(served(x), second(x))


def test_compile_runs_nothing_and_no_tracing_forbids_other_shapes():
    runs = []

    def fn(w, x):
        jax.debug.callback(lambda: runs.append(1))
        return x @ w

    frozen = jprim.freeze(fn, w := normal(4, 4))
    frozen.compile(spec("2, 4"))
    frozen.compile(normal(3, 4))
    jax.effects_barrier()
    assert not runs
    on_device = jnp.array(normal(3, 4))
    with jax.no_tracing(), compiles() as seen:
        for x in normal(2, 4), on_device, normal(3, 4):
            np.testing.assert_allclose(frozen(x), np.asarray(x) @ w, atol=1e-5)
        with pytest.raises(RuntimeError, match=r"nothing is compiled for float32\[5,4\]"):
            frozen(normal(5, 4))
    assert not seen
    frozen.clear_cache()
    with jax.no_tracing(), pytest.raises(RuntimeError, match="nothing is compiled"):
        frozen(normal(2, 4))
    np.testing.assert_allclose(frozen(normal(2, 4)), normal(2, 4) @ w, atol=1e-5)
    with pytest.raises(ValueError, match="only save takes those"):
        frozen.compile(spec("b, 4"))


def test_an_outer_jit_sees_the_new_weights():
    frozen, x = jprim.freeze(jnp.dot, np.eye(2)), np.ones(2)
    outer = jax.jit(lambda x: frozen(x) + frozen(np.ones(2)))
    outer(x)
    frozen.update(3 * np.eye(2))
    np.testing.assert_array_equal(outer(x), [6, 6])


def test_a_report_does_not_make_an_update_drop_the_compiled_shapes():
    frozen, x = jprim.freeze(jnp.dot, np.eye(2)), np.ones(2)
    frozen(x)
    jprim.explain(frozen, x)
    frozen.update(3 * np.eye(2))
    with jax.no_tracing():
        np.testing.assert_array_equal(frozen(x), [3, 3])
