"""What the tests of `recompose` share."""

import jax
import jax.numpy as jnp
import numpy as np

import jprim
from tests import harness


def filled(shapes, seed=0):
    """Random arrays for the ShapeDtypeStructs in a pytree. A vector may be a variance."""
    rng = np.random.default_rng(seed)

    def array(x):
        if not isinstance(x, jax.ShapeDtypeStruct):
            return x
        values = rng.uniform(0.5, 1.5, x.shape) if x.ndim == 1 else rng.normal(0, 0.7, x.shape)
        return values.astype(x.dtype)

    return jax.tree.map(array, shapes)


def with_gradient(fn):
    """`fn`'s results, and the gradient of a weighted sum of the first for every float argument."""

    def loss(*args):
        results = fn(*args)
        y = jax.tree.leaves(results)[0]
        weights = np.cos(np.arange(y.size, dtype=np.float32)).reshape(y.shape)
        return jnp.sum(y * weights), results

    def both(*args):
        varied = [i for i, x in enumerate(args) if all(map(harness.is_float, jax.tree.leaves(x)))]
        return jax.grad(loss, varied, has_aux=True)(*args)[::-1]

    return both


def assert_same(actual, desired, tolerance=2e-5):
    """The same types, and the same values to within a share of the largest."""
    assert types_in(actual) == types_in(desired)
    assert_close(actual, desired, tolerance)


def types_in(tree):
    return [(path, jax.typeof(leaf)) for path, leaf in jax.tree.leaves_with_path(tree)]


def assert_close(actual, desired, tolerance):
    actual, desired = (
        [np.asarray(x, np.float64) for x in jax.tree.leaves(t)] for t in (actual, desired)
    )
    for a, d, size in zip(actual, desired, harness.sizes_of(desired, tolerance), strict=True):
        np.testing.assert_allclose(a, d, rtol=0, atol=tolerance * size)


def evaluated(fn, *args):
    """`fn(*args)`, compiled with little effort: these programs are small and run once."""
    return jax.jit(fn, compiler_options={"xla_backend_optimization_level": 0})(*args)


def check(fn, *args, tolerance=2e-5):
    """Asserts that `recompose` keeps what `fn` means, and returns the ops that it raises."""
    recomposed = jprim.recompose(fn)
    assert_same(*evaluated(lambda *xs: (recomposed(*xs), fn(*xs)), *args), tolerance)
    return harness.ops_in(recomposed, *args)


def with_gradient_ops(ops):
    """The ops of a gradient, in alphabetical order."""
    return sorted([*ops, *(f"{op}_grad" for op in ops)])


def check_on_either_side(fn, *args, tolerance=2e-5):
    """Compares values and all gradients, and returns the ops raised around the gradient."""
    programs = with_gradient(fn), with_gradient(jprim.recompose(fn))
    assert_same(*evaluated(lambda *xs: [f(*xs) for f in programs[::-1]], *args), tolerance)
    return check(programs[0], *args, tolerance=tolerance)
