"""Measures of a program that do not depend on a clock, and ways to run one through jprim."""

import collections
import functools
import math
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jprim
from tests import harness
from tests.passes.judge import comparison

# Each takes a function and its first argument, and returns a function of the others.
DOORS = {
    "recompose": lambda fn, fixed: functools.partial(jax.jit(jprim.recompose(fn)), fixed),
    "freeze": lambda fn, fixed: jprim.freeze(fn, fixed),
}
for_each_door = pytest.mark.parametrize("door", DOORS.values(), ids=DOORS)


def for_each(name, cases):
    return pytest.mark.parametrize(name, cases.values(), ids=cases)


def normal(*shape, spread=1.0):
    return np.random.default_rng(shape).standard_normal(shape, np.float32) * np.float32(spread)


def spec(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def compiled(fn, *args):
    return jax.jit(fn).lower(*args).compile()


def instructions(program):
    """How often each instruction that does some work is in a compiled program."""
    names = re.findall(r"= .*? ([a-z][a-z-]*)\(", program.as_text())
    idle = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast"}
    return collections.Counter(name for name in names if name not in idle)


def assert_no_more_memory(ours, plain, *args):
    sizes = (comparison.temporaries(compiled(fn, *args)) for fn in (ours, plain))
    comparison.assert_memory_within_limit(*sizes)


def assert_same(actual, wanted, tolerance=1e-4):
    """The same types, the same NaNs and infinities, and the rest close for each array's scale."""
    assert jax.tree.map(jax.typeof, actual) == jax.tree.map(jax.typeof, wanted)
    for a, w in zip(jax.tree.leaves(actual), jax.tree.leaves(wanted), strict=True):
        a, w = np.asarray(a, np.float64), np.asarray(w, np.float64)
        scale = np.abs(w[np.isfinite(w)]).max(initial=0)
        np.testing.assert_allclose(a, w, rtol=0, atol=tolerance * scale)


def in_float64(fn, *args):
    def widened(x):
        return np.float64(x) if harness.is_float(x) else x

    with jax.enable_x64():
        results = jax.device_get(jax.jit(fn)(*jax.tree.map(widened, args)))
    return jax.tree.map(lambda y: np.float32(y) if harness.is_float(y) else y, results)


def with_gradients(fn):
    def both(*args):
        y, pullback = jax.vjp(fn, *args)
        return y, pullback(jax.tree.map(jnp.cos, y))

    return both


def python_calls(fn, *args, most=math.inf):
    """Counts the Python functions that `fn(*args)` calls, and ends the test beyond `most`."""
    count = 0

    def note(frame, event, arg):
        nonlocal count
        count += event == "call"
        if count > most:
            pytest.fail(f"over {most} Python calls")

    before = sys.getprofile()
    sys.setprofile(note)
    try:
        fn(*args)
    finally:
        sys.setprofile(before)
    return count


def counted(calls, x):
    """Returns `x` by way of the host, which notes that in `calls`."""
    note = lambda value: calls.append(1) or value
    return jax.pure_callback(note, spec(*x.shape, dtype=x.dtype), x)
