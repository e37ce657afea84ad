"""Small models in plain JAX, and ways to take them through a file."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np

import jprim

WIDTH, VOCABULARY = 64, 96


def weights(seed=0, layers=1):
    rng = np.random.default_rng(seed)
    normal = lambda *shape: rng.standard_normal(shape, np.float32) / np.float32(shape[0] ** 0.5)
    layer = lambda: {"up": normal(WIDTH, 512), "bias": normal(512), "down": normal(512, WIDTH)}
    return {"table": normal(VOCABULARY, WIDTH), "layers": [layer() for _ in range(layers)]}


def encoder(params, ids):
    x = params["table"][ids]
    for layer in params["layers"]:
        x += jax.nn.gelu(jax.nn.standardize(x) @ layer["up"] + layer["bias"]) @ layer["down"]
    return jnp.mean(x, axis=1)


def ids(batch, length):
    return np.random.default_rng(0).integers(0, VOCABULARY, (batch, length), np.int32)


def spec(shape, dtype="float32", **options):
    return jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape, **options), dtype)


def reloaded(frozen, folder, *args, **kwargs):
    frozen.save(folder / "model.jprim", *args, **kwargs)
    return jprim.load(folder / "model.jprim")


@contextlib.contextmanager
def compiles():
    """A list that gets an entry for each program that XLA compiles, on any thread."""
    seen = []

    def note(event, seconds, **details):
        seen.extend([details] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
