"""Holds an op to another library's, in value and gradient, on seeded random sizes and options."""

import dataclasses
import functools
import importlib
import operator
import pkgutil
import zlib
from collections.abc import Callable

import jax
import numpy as np

from tests import harness
from tests.ops import cases
from tests.ops.cases.records import MIN_SPATIAL, SIZES, SPATIAL, Inexpressible, Twin

# Paddle keeps some options in float32, even for float64 data.
TOLERANCE = 1e-6


@dataclasses.dataclass
class Oracle:
    """Another library's version of an op.

    Attributes:
        fn: Has the op's signature, and takes and returns the library's tensors.
        random_sample: From a NumPy generator to a Sample with random options. These are checked
            as well as the samples of the op's case record.
        no_gradient: The positions of the arrays that the library does not differentiate.
        draws: How many random samples are checked.
    """

    fn: Callable
    random_sample: Callable | None = None
    no_gradient: tuple[int, ...] = ()
    draws: int = 6


def gather(package, attribute):
    """Merges one dict from each module of a package."""
    modules = (f"{package.__name__}.{m.name}" for m in pkgutil.iter_modules(package.__path__))
    merged = {}
    for name in modules:
        entries = getattr(importlib.import_module(name), attribute, {})
        assert not merged.keys() & entries.keys(), f"{name} repeats a key of {attribute}"
        merged |= entries
    return merged


def oracles_of(library, package):
    """By op: the package's oracles, and the twins in the case records."""
    twins = {name: getattr(case, library.__name__) for name, case in cases.ALL.items()}
    return gather(package, "ORACLES") | {
        name: Oracle(functools.partial(twin.call, operator.attrgetter(twin.path)(library)))
        for name, twin in twins.items()
        if isinstance(twin, Twin)
    }


def assert_complete(library, package):
    field = library.__name__
    recorded = [name for name, case in cases.ALL.items() if getattr(case, field)]
    covered = [*gather(package, "ORACLES"), *gather(package, "ABSENT"), *recorded]
    assert sorted(covered) == sorted(cases.ALL), (
        f"each op needs one oracle: give its case record {field}=Twin(...) or {field}=Absent(...)"
    )


def check(name, oracle, evaluate):
    """`evaluate(fn, arrays, positions, case)` gives the library's outputs and score gradients."""
    case, rng = cases.ALL[name], np.random.default_rng(zlib.crc32(name.encode()))
    extra = [oracle.random_sample(rng) for _ in range(oracle.draws) if oracle.random_sample]
    compared = 0
    for sample in [*case.samples, *extra]:
        sizes = {s: int(rng.integers(MIN_SPATIAL if s in SPATIAL else 2, 9)) for s in SIZES}
        arrays = sample.arrays(np.float64, seed=rng.integers(2**31), **sizes)
        if any(x.size == 0 for x in arrays):
            # Libraries leave much of this undefined, so the float64 reference alone rules on it.
            continue
        floats = sample.float_positions if case.differentiable else ()
        positions = tuple(i for i in floats if i not in oracle.no_gradient)
        try:
            theirs = evaluate(sample.bind(oracle.fn), arrays, positions, case)
        except Inexpressible:
            continue

        def ours(*operands, sample=sample, positions=positions):
            score = harness.scored(case, sample)
            gradients = jax.grad(score, positions)(*operands) if positions else ()
            return harness.flat(case, sample)(*operands), gradients

        with jax.enable_x64():
            results = jax.jit(ours)(*arrays)
            try:
                harness.assert_close(results, theirs, floor=TOLERANCE)
            except AssertionError as error:
                error.add_note(f"The call: {described(sample, arrays)}")
                raise
        compared += 1
    assert compared, "the oracle could express none of the samples"


def described(sample, arrays):
    types = (f"{x.dtype}{list(x.shape)}" for x in arrays)
    return sample.bind(lambda *args, **kwargs: f"{args} {kwargs}")(*types)


def outputs_and_gradients(fn, tensors, positions, case, *, to_numpy, to_tensor, differentiate):
    """Runs an oracle, and differentiates the score that `harness.score` gives jprim's outputs."""
    outputs = jax.tree.leaves(fn(*tensors))
    values = [to_numpy(y) for y in outputs]
    pairs = harness.attached(case, list(zip(outputs, values, strict=True)))
    scored = [
        (y, harness.weights_like(v) * np.isfinite(v)) for y, v in pairs if harness.is_float(v)
    ]
    if not positions:
        return values, []
    inputs = [tensors[i] for i in positions]
    cotangents = [to_tensor(np.asarray(weights)) for _, weights in scored]
    gradients = differentiate([y for y, _ in scored], inputs, cotangents)
    pairs = zip(gradients, inputs, strict=True)
    return values, [np.zeros(x.shape) if g is None else to_numpy(g) for g, x in pairs]
