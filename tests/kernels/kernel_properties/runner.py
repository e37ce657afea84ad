"""Runs the random calls, and compares their results.

A process can register only one instruction set, so `results` starts a process for each.
"""

import concurrent.futures
import importlib
import pickle
import pkgutil
import re
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jprim
from tests import harness
from tests.kernels import kernel_properties
from tests.kernels.kernel_properties.draws import Draw

ROOT = harness.ROOT
PROPERTIES = {
    name: entry
    for module in pkgutil.iter_modules(kernel_properties.__path__)
    for name, entry in getattr(
        importlib.import_module(f"{__package__}.{module.name}"), "PROPERTIES", {}
    ).items()
}


class Outcome(NamedTuple):
    call: str
    kernels: set[str]
    # The outputs and gradients on ordinary inputs, and then on spoiled ones.
    arrays: list[np.ndarray]


def spoiled(draw, x):
    """`x`, in half of the cases with a few NaNs and infinities."""
    if not (harness.is_float(x) and x.size and draw.flag()):
        return x
    x = x.copy()
    for value in draw.choices([np.nan, np.inf, -np.inf], k=2):
        x.flat[draw.randrange(x.size)] = value
    return x


def in_float32(fn, dtype):
    def widened(*args):
        args = jax.tree.map(lambda x: x.astype(np.float32) if harness.is_float(x) else x, args)
        return fn(*args).astype(dtype)

    return widened


def run_one(name, number, implementation):
    entry = PROPERTIES[name]
    dtype = entry.dtypes[number % len(entry.dtypes)]
    draw = Draw(f"{name} {number}", dtype, is_large=number % 4 == 0)
    fn, *args = entry.draw(draw)
    if entry.rounds_inside and implementation == "decomposition":
        fn = in_float32(fn, dtype)
    if entry.formula and implementation == "decomposition":
        fn = entry.formula(fn)
    if number % 5 == 2:
        fn = jax.vmap(fn)
        args = jax.tree.map(lambda x: np.stack([x, np.flip(x)]), args)

    def both_ways(grad, *args):
        if entry.formula:
            return [fn(*args)]
        y, pullback = jax.vjp(fn, *args)
        return [x for x in jax.tree.leaves((y, pullback(grad))) if harness.is_float(x)]

    with jprim.implementation(implementation):
        grad = jax.tree.map(
            lambda y: draw.floats(*y.shape, dtype=y.dtype), jax.eval_shape(fn, *args)
        )
        compiled = jax.jit(both_ways).lower(grad, *args).compile()

    def evaluate(inputs):
        return [np.asarray(x) for x in compiled(*inputs)]

    ordinary = evaluate((grad, *args))
    if implementation == "native":
        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            for again in pool.map(evaluate, [(grad, *args)] * 8):
                assert_same_bits(again, ordinary, f"{name} {number}, from 8 threads")
    grad, *bad = jax.tree.map(lambda x: spoiled(draw, x), (grad, *args))
    bad = [x if i in (entry.spoils or [i]) else args[i] for i, x in enumerate(bad)]
    arrays = ordinary + evaluate((grad, *bad))
    call = f"{name} {number}: {fn} on {jax.tree.map(jax.typeof, args)}"
    return Outcome(call, harness.kernels_in(compiled), arrays)


def main():
    implementation, first, last, only, path, *libraries = sys.argv[1:]
    if libraries:
        jprim.kernels.cpu.__path__ = libraries
    jprim.load_kernels()
    numbers = range(int(first), int(last))
    names = [name for name in PROPERTIES if re.search(only, name)]
    outcomes = {name: [run_one(name, n, implementation) for n in numbers] for name in names}
    Path(path).write_bytes(pickle.dumps((jprim.load_kernels(), outcomes)))


def results(implementation, numbers, *libraries, only="", command=None, **environment):
    """The instruction set in use, and each property's outcomes for a range of draws."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "results")
        script = f"from {__name__} import main; main()"
        arguments = implementation, numbers.start, numbers.stop, only, path, *libraries
        harness.python(script, *arguments, cwd=ROOT, command=command, **environment)
        return pickle.loads(path.read_bytes())


def assert_same_bits(actual, desired, call):
    assert [x.tobytes() for x in actual] == [x.tobytes() for x in desired], call


def assert_agree(name, native, decomposed, reach_all=True):
    entry, reached = PROPERTIES[name], set().union(*(outcome.kernels for outcome in native))
    assert set(entry.kernels) <= reached if reach_all else reached, (name, reached)
    for ours, theirs in zip(native, decomposed, strict=True):
        assert not theirs.kernels
        for position, (a, d) in enumerate(zip(ours.arrays, theirs.arrays, strict=True)):
            where = f"{ours.call}, array {position}"
            assert (a.shape, a.dtype) == (d.shape, d.dtype), where
            spacing = float(jnp.finfo(a.dtype).eps)
            a, d = harness.as_float64([a, d])
            is_spoiled = position >= len(ours.arrays) // 2
            if is_spoiled and entry.regroups:
                d = np.where(np.isnan(a) & np.isinf(d) | np.isinf(a) & np.isnan(d), a, d)
            if is_spoiled and entry.skips_zeros:
                ordinary = harness.as_float64(ours.arrays[position - len(ours.arrays) // 2])
                d = np.where(np.isnan(d) & ~np.isnan(a), np.where(np.isinf(a), a, ordinary), d)
            scale = np.max(np.abs(d), initial=1, where=np.isfinite(d))
            np.testing.assert_allclose(a, d, spacing, entry.tolerance * scale, err_msg=where)
