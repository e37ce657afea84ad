"""Float64 expectations, comparisons and program inspection, shared by the tests."""

import contextlib
import os
import re
import subprocess
import sys
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params

import jprim
from jprim.testing.numerics import as_float64, is_float, largest, slope
from tests.ops import cases

ROOT = Path(__file__).parent.parent

# Relative and absolute. A half type is computed in float32 and rounded once, so it may be off by
# half a unit in the last place and float32's error.
TOLERANCES = {
    "float64": (1e-11, 1e-12),
    "float32": (1e-5, 1e-5),
    "float16": (2**-11 + 1e-5, 1e-5),
    "bfloat16": (2**-8 + 1e-5, 1e-5),
}


def for_each_case(where=lambda case: True):
    chosen = {name: case for name, case in cases.ALL.items() if where(case)}
    return pytest.mark.parametrize("case", chosen.values(), ids=chosen)


def differentiable(case):
    return case.differentiable


def expected(case, sample, arrays):
    """The reference's outputs, flat."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return jax.tree.leaves(sample.bind(case.reference)(*as_float64(arrays)))


def flat(case, sample):
    """The op as a function from the sample's arrays to a list of outputs."""
    return lambda *arrays: jax.tree.leaves(sample.bind(case.op)(*arrays))


def check_op(case, sample, arrays, *names, **options):
    """Runs these of `check_op`'s checks, with the case's reference and float32's tolerance."""
    options = {"reference": case.reference, "rtol": TOLERANCES["float32"][0], **options}
    skip = set(jprim.testing._CHECKS) - set(names)
    check = lambda *args, **kwargs: jprim.testing.check_op(
        case.op, args, kwargs, skip=skip, **options
    )
    assert set(sample.bind(check)(*arrays)) == set(names)


def weights_like(output):
    """Fixed, uneven cotangents that every float type holds exactly."""
    return ((np.arange(np.prod(output.shape, dtype=int)) * 5 % 7 - 2.5) / 2).reshape(output.shape)


def score(outputs, xp=jnp):
    """A scalar that depends on every finite float output."""
    total = 0.0
    for output in filter(is_float, outputs):
        wide = output.astype(np.float64 if output.dtype == np.float64 else np.float32)
        total += xp.sum(
            xp.where(xp.isfinite(wide), wide, 0) * weights_like(wide).astype(wide.dtype)
        )
    return total


def attached(case, outputs):
    return [output for i, output in enumerate(outputs) if i not in case.detached]


def gradient(case, sample, fn=None):
    """The gradients of `fn`, by default the op's score. An op that has none gives ()."""
    if not (case.differentiable and sample.float_positions):
        return lambda *arrays: ()
    return jax.grad(fn or scored(case, sample), sample.float_positions)


def outputs_and_gradients(case, sample, fn):
    """Like `fn`, with gradients that need no fixed weights, and so suit any size or sharding."""

    def energy(*arrays):
        return sum((jnp.sin(y).sum() for y in attached(case, fn(*arrays)) if is_float(y)), 0.0)

    return lambda *arrays: (fn(*arrays), gradient(case, sample, energy)(*arrays))


def scored(case, sample):
    return lambda *arrays: score(attached(case, flat(case, sample)(*arrays)))


def expected_score(case, sample):
    return lambda *arrays: score(
        map(np.asarray, attached(case, expected(case, sample, arrays))), np
    )


def numerical_gradients(fn, arrays, positions):
    def gradient(position):
        shape = np.shape(arrays[position])
        size = int(np.prod(shape))
        units = np.eye(size).reshape(size, *shape)
        return np.reshape([slope(fn, arrays, {position: unit}) for unit in units], shape)

    return [gradient(position) for position in positions]


def sizes_of(tree, rounding=1e-5):
    """For each array, the size that its errors are judged against: that of its largest element.

    One that is 0 but for rounding, such as the gradient of a key's bias, has the error of the terms
    that cancelled. The largest array stands in for those, up to a size of 1.
    """
    sizes = [largest([np.asarray(x)]) if is_float(x) else 0.0 for x in jax.tree.leaves(tree)]
    terms = min(max(sizes, default=0), 1) or 1
    return [size if size > rounding * terms else terms for size in sizes]


def assert_close(actual, desired, dtype=None, *, floor=0.0):
    """Compares pytrees, at the tolerance of `dtype` or else of each actual array's own type.

    `floor` is the error of `desired`, where that comes from differences. The absolute tolerance
    shrinks with an array that is small.
    """
    leaves = jax.tree.leaves(actual), jax.tree.leaves(desired)
    for a, d, size in zip(*leaves, sizes_of(desired), strict=True):
        assert np.shape(a) == np.shape(d)
        if is_float(a):
            rtol, atol = (max(x, floor) for x in TOLERANCES[np.dtype(dtype or a.dtype).name])
            np.testing.assert_allclose(*as_float64([a, d]), rtol, atol * min(size, 1))
        else:
            np.testing.assert_array_equal(a, d)


def assert_close_to_scale(actual, desired):
    """Compares float32 sums, whose error follows the size of their terms and not of each result."""
    leaves = jax.tree.leaves(actual), jax.tree.leaves(desired)
    for a, d, size in zip(*leaves, sizes_of(desired), strict=True):
        assert np.shape(a) == np.shape(d)
        rtol, atol = TOLERANCES["float32"]
        np.testing.assert_allclose(*as_float64([a, d]), rtol, atol * size)


def primitives_in(jaxpr):
    """The names of the primitives in a jaxpr, at any depth."""
    names = []
    for equation in getattr(jaxpr, "jaxpr", jaxpr).eqns:
        names.append(equation.primitive.name)
        for inner in jaxprs_in_params(equation.params):
            names += primitives_in(inner)
    return names


def ops_in(fn, *args):
    """The bare names of the jprim equations that `fn` traces to."""
    names = primitives_in(jax.make_jaxpr(fn)(*args))
    return [name.removeprefix("jprim.") for name in names if name.startswith("jprim.")]


def run(fn, *args):
    """Compiles and calls `fn`. Returns its result, and the kernels in the compiled program."""
    compiled = jax.jit(lambda *a: fn(*a)).lower(*args).compile()
    return compiled(*args), kernels_in(compiled)


def kernels_in(compiled):
    return set(re.findall(r'custom_call_target="jprim_(\w+)"', compiled.as_text()))


_SHARED_KERNELS = {
    "instance_norm": "group_norm",
    "inv": "solve",
    **dict.fromkeys(["det", "slogdet"], "lu"),
    **dict.fromkeys(["median", "quantile"], "select"),
    **dict.fromkeys(["argmax", "argmin"], "arg_extreme"),
}


def has_kernel(kernels, name):
    """Whether a kernel of this op ran. An op may have several, or share them with its kin."""
    op, is_grad = name.removesuffix("_grad"), name.endswith("_grad")
    op = re.sub(r"\dd$", "", op)
    op = _SHARED_KERNELS.get(op, op)
    return any(k.startswith(op) and k.endswith("_grad") == is_grad for k in kernels)


def python(script, *args, cwd=None, command=None, **environment):
    """Runs a script in a fresh interpreter, which must succeed."""
    command = [*(command or [sys.executable]), "-c", script, *map(str, args)]
    result = subprocess.run(
        command, env=os.environ | environment, cwd=cwd, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result


@contextlib.contextmanager
def jax_flags(**values):
    """Sets those of the flags that this version of JAX has."""
    before = {name: value for name, value in jax.config.values.items() if name in values}
    try:
        for name in before:
            jax.config.update(name, values[name])
        yield
    finally:
        for name, value in before.items():
            jax.config.update(name, value)


def on_cpu(x):
    """Only arrays in main memory have their values checked."""
    return jax.device_put(x, jax.devices("cpu")[0])
