"""A later process takes its programs from the disk, and never a stale one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

import jprim
from jprim.passes import pipeline
from jprim.serving import executables
from tests import harness
from tests.passes.judge.helpers import assert_same, normal
from tests.serving import networks
from tests.serving.networks import encoder, ids, spec


@pytest.fixture
def passes(tmp_path, monkeypatch):
    """A list that grows whenever the passes run."""
    runs, run = [], pipeline.run
    monkeypatch.setattr(pipeline, "run", lambda *args: runs.append(1) or run(*args))
    # Other tests leave kernels of their own in this process.
    monkeypatch.setattr(executables, "has_users_kernels", lambda: False)
    with harness.jax_flags(jax_compilation_cache_dir=str(tmp_path)):
        yield runs
    compilation_cache.reset_cache()


def long_function(number=1.0, mask=None):
    def fn(w, x):
        for _ in range(35):
            x = jnp.sin(x) * number
        return {"y": x @ (w if mask is None else w * mask)}

    return fn


W, X = normal(64, 512), normal(2, 64)


def test_an_entry_serves_other_weights_but_no_other_program(passes):
    def check(fn, w, runs):
        frozen = jprim.freeze(fn, w)
        assert_same(frozen(X), jax.jit(fn)(w, X))
        assert len(passes) == runs
        return frozen

    check(fn := long_function(), W, 1)
    frozen = check(fn, 2 * W, 1)
    frozen.update(3 * W)
    assert_same(frozen(X), wanted := jax.jit(fn)(3 * W, X))
    check(long_function(0.5), W, 2)
    # An executable cannot be traced, so this takes the passes.
    assert_same(jax.jit(frozen)(X), wanted)


@pytest.mark.slow
def test_constants_settings_and_formats_are_part_of_an_entry(passes):
    for sign in 1, -1:
        fn = long_function(mask=sign * np.triu(np.ones_like(W)))
        assert_same(jprim.freeze(fn, W)(X), jax.jit(fn)(W, X))
    with jprim.implementation("decomposition"):
        jprim.freeze(fn, W)(X)
    assert len(passes) == 3
    uneven = W * np.float32([1e-4, 1] * 32)[:, None]
    fn = lambda w, x: long_function()(W, x) | {"z": x * np.float32([1e4, 1] * 32) @ w}
    for w, runs in (W, 4), (-W, 4), (uneven, 5):
        assert_same(jprim.freeze(fn, w, weights="int8")(X), jax.jit(fn)(w, X), 0.03)
        assert len(passes) == runs


@pytest.mark.slow
def test_a_damaged_entry_is_made_again_and_donation_is_kept(passes, tmp_path):
    fn = lambda w, x: long_function()(w, x)["y"][:, :64]
    for turn, runs in enumerate((1, 1, 2, 2)):
        frozen, x = jprim.freeze(fn, W, donate_argnums=0), jnp.array(X)
        frozen.compile(spec("2, 64"))
        with jax.no_tracing():
            y = frozen(x)
        assert_same(y, jax.jit(fn)(W, X))
        assert x.is_deleted() and len(passes) == runs
        for entry in (tmp_path / "jprim").iterdir() if turn == 1 else ():
            entry.write_bytes(entry.read_bytes()[:-100] + bytes(100))


SECOND_PROCESS = """
import sys, jax, jprim, numpy as np
from jprim.passes import pipeline
from jprim.serving import executables
from tests.serving import networks

folder, is_warm = sys.argv[1], sys.argv[2] == "warm"
if is_warm:
    pipeline.run = None
params, x = networks.weights(layers=4), networks.ids(2, 64)
with networks.compiles() as seen:
    for frozen in jprim.load(folder + "/model.jprim"), jprim.freeze(networks.encoder, params):
        np.testing.assert_allclose(frozen(x), np.load(folder + "/y.npy"), atol=1e-5)
# Only the two empty programs that look the others up.
assert (len(seen) == 2) == is_warm, seen
assert not executables.has_users_kernels()
jprim.gelu.def_kernel(lambda x, **options: x)
assert executables.has_users_kernels()
"""


@pytest.mark.slow
def test_a_second_process_skips_the_passes_and_the_compile(tmp_path):
    params = networks.weights(layers=4)
    jprim.freeze(encoder, params).save(tmp_path / "model.jprim", spec("b, n", "int32"))
    np.save(tmp_path / "y.npy", jax.jit(encoder)(params, ids(2, 64)))
    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache")}
    for start in "cold", "warm":
        harness.python(SECOND_PROCESS, tmp_path, start, cwd=harness.ROOT, **cache)


def test_constants_that_are_computed_once_depend_on_their_context(passes):
    def drawing(is_partitionable):
        def fn(key, x):
            with jax.threefry_partitionable(is_partitionable):
                return x + jax.random.uniform(key, (64,))

        return fn

    for fn in map(drawing, (False, True)):
        assert_same(jprim.freeze(fn, jax.random.key(0))(X), jax.jit(fn)(jax.random.key(0), X))


def test_a_compiled_shape_takes_an_array_that_is_committed_to_the_device(passes):
    frozen, x = jprim.freeze(long_function(), W), jax.device_put(X, jax.devices()[0])
    frozen.compile(X)
    with jax.no_tracing():
        result = frozen(x)
    assert_same(result, jax.jit(long_function())(W, X))
