"""Holds a random program under `recompose` or `freeze` to the same program in plain JAX."""

import collections
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import checkify

import jprim

CHECKS = "checkify"


def ways_of(program):
    return (*program.ways, CHECKS) if program.is_runnable else program.ways


def assert_like_plain_jax(program, ways):
    """Plain JAX is compiled once for the ways that share a derivative."""
    plain = functools.cache(lambda derivative: _Plain(program, derivative))
    for way in ways:
        try:
            with program.types():
                if way == CHECKS:
                    _assert_same_errors(program)
                else:
                    _assert_same(program, way, plain(way.partition(" ")[2]))
        except Exception as error:
            error.add_note(f"seed {program.seed}, {way}: {program.text}")
            raise


def temporaries(compiled):
    return compiled.memory_analysis().temp_size_in_bytes


def assert_memory_within_limit(used, plain):
    assert used <= 1.25 * plain + 8e6, f"{used / 1e6:.1f} MB, against {plain / 1e6:.1f} MB"


class _Run(NamedTuple):
    types: object
    # The results, and then the sum of what each callback was given, as float64.
    values: list
    calls: collections.Counter
    order: list
    ran_guarded_code: bool


def _run(program, fn, arrays):
    program.events.clear()
    results = jax.block_until_ready(fn(*arrays))
    jax.effects_barrier()
    calls = [event for event in program.events if event.kind != "guarded"]
    sums = collections.defaultdict(float)
    with np.errstate(all="ignore"):
        for event in calls:
            sums[event.place] += event.value.astype(np.float64)
        values = [*jax.tree.leaves(results), *(sums[place] for place in sorted(sums))]
        return _Run(
            jax.tree.map(jax.typeof, results),
            [np.asarray(x).astype(np.float64) for x in values],
            collections.Counter(event.place for event in calls),
            [event.place for event in calls if event.kind == "ordered"],
            len(calls) < len(program.events),
        )


class _Plain:
    """What plain JAX gives, what float64 gives, and how far apart rounding can take the two."""

    def __init__(self, program, derivative):
        fn = program.build(f"outside {derivative}")
        self.compiled = jax.jit(fn).lower(*program.specs()).compile()
        if not program.is_runnable:
            return
        self.arrays = program.arrays()
        self.exact = self.run = _run(program, self.compiled, self.arrays)
        if program.dtype != np.float64:
            wide = jax.tree.map(lambda x: np.asarray(x, _widened(x.dtype, program)), self.arrays)
            with jax.enable_x64():
                self.exact = _run(program, jax.jit(fn), wide)
        self.nearby = [_run(program, self.compiled, x) for x in _nearby(self.arrays, program)]


def _widened(dtype, program):
    return np.float64 if dtype == program.dtype else dtype


def _nearby(arrays, program):
    """Yields the arrays, moved by a few roundings in opposite directions.

    Plain JAX's results on these show both its own rounding and how the program magnifies any
    other. If rounding can carry a value over a kink, such as relu's, one of them does so too.
    """
    limits = jnp.finfo(program.rounding)
    step = float(limits.eps) * (2 if limits.bits == 16 else 16)

    def moved(x, rng, step):
        if x.dtype != program.dtype:
            return x
        with np.errstate(all="ignore"):
            return np.asarray(x * (1 + step * rng.uniform(-1, 1, x.shape))).astype(x.dtype)

    for seed in range(4):
        for signed in step, -step:
            rng = np.random.default_rng(seed)
            yield jax.tree.map(functools.partial(moved, rng=rng, step=signed), arrays)


def _assert_same(program, way, plain):
    if way == "frozen":
        frozen = jprim.freeze(program.fn, program.arrays()[0])
        ours = lambda fixed, traced: frozen(traced)
        compiled = jax.jit(ours).lower(*program.specs()).compile()
    else:
        ours = jax.jit(program.build(way, jprim.recompose))
        ours = compiled = ours.lower(*program.specs()).compile()
    assert_memory_within_limit(temporaries(compiled), temporaries(plain.compiled))
    # This also counts what `freeze` ran before the first call.
    guarded = any(event.kind == "guarded" for event in program.events)
    if not program.is_runnable:
        assert not guarded, "a branch that is not taken was run"
        return

    run = _run(program, ours, plain.arrays)
    if not plain.run.ran_guarded_code:
        assert not guarded and not run.ran_guarded_code, "a branch that is not taken was run"
    assert run.types == plain.run.types, f"the types are {run.types}, not {plain.run.types}"
    assert run.calls == plain.run.calls, f"the host got {run.calls}, not {plain.run.calls}"
    assert run.order == plain.run.order, "ordered effects came in another order"
    _assert_same_but_for_rounding(program, run.values, plain)


def _assert_same_but_for_rounding(program, values, plain):
    # What cancels to 0 in plain JAX may be a rounding of the largest result elsewhere.
    sums = np.promote_types(program.rounding, np.float32)
    largest = max(_root_mean_square(x) for x in plain.exact.values)
    floor = 8 * float(np.finfo(sums).eps) * largest + float(jnp.finfo(program.rounding).tiny)
    types = [x.dtype for x in jax.tree.leaves(plain.run.types)]
    is_safer = np.any(np.isfinite(values[0]) & np.isnan(plain.run.values[0]))
    if is_safer and program.text.endswith("nan"):
        assert "attention" in program.text or "dropout" in program.text, "a NaN was lost"

    for i, ours in enumerate(values):
        theirs, exact = plain.run.values[i], plain.exact.values[i]
        samples = np.stack([theirs, *(run.values[i] for run in plain.nearby)])
        is_finite, is_number = np.isfinite(samples).all(0), ~np.isnan(samples).any(0)
        lost = np.sum(is_finite & ~np.isfinite(ours) | is_number & np.isnan(ours))
        assert not lost, f"result {i} is less finite than plain JAX's in {lost} of {ours.size}"
        if is_safer and i > 0:
            # Plain JAX's slope of a clip at NaN is 0, so its finite derivatives are no guide.
            continue

        with np.errstate(all="ignore"):
            error, *errors = (_root_mean_square((x - exact)[is_finite]) for x in (ours, *samples))
        last_place = float(jnp.finfo(types[i] if i < len(types) else program.dtype).eps)
        size = _root_mean_square(exact)
        allowed = 3 * max(errors) + 2 * last_place * size + floor
        assert error <= allowed, f"result {i}, of size {size:.2g}: {error=:.2g}, {allowed=:.2g}"


def _root_mean_square(x):
    """Of the finite elements, without overflow."""
    x = np.asarray(x)[np.isfinite(x)]
    peak = np.abs(x).max(initial=0)
    return peak and peak * np.sqrt(np.mean(np.square(x / peak)))


def _assert_same_errors(program):
    fixed, traced = program.arrays()

    def found(fn, *args):
        error, _ = jax.jit(checkify.checkify(fn, checkify.all_checks))(*args)
        return error.get_exception() and type(error.get_exception()).__name__

    wanted = found(program.fn, fixed, traced)
    ours = found(jprim.recompose(program.fn), fixed, traced)
    assert ours == wanted, f"checkify finds {ours} under recompose, and {wanted} in plain JAX"

    # What depends on fixed operands alone is done before any call, so only matrices are fixed.
    is_matrix = lambda x: x.ndim > 1 and x.dtype == program.dtype and np.isfinite(x).all()
    matrices = [x if is_matrix(x) else None for x in fixed]
    others = [None if is_matrix(x) else x for x in fixed]

    def fn(matrices, others, traced):
        return program.fn(
            [b if a is None else a for a, b in zip(matrices, others, strict=True)], traced
        )

    ours = found(jprim.freeze(fn, matrices), others, traced)
    assert ours == wanted, f"checkify finds {ours} under freeze, and {wanted} in plain JAX"
