"""Programs that no kernel was tuned for, against plain JAX: the time to call and to compile."""

import argparse
import functools
import itertools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jprim
from benchmarks import checks, tables, timing
from benchmarks.suites import Row, Rows
from models import flax_models, random_layers, random_programs
from models.variables import initialized

LAYERS, PROGRAMS, DEPTHS = 300, 100, (2, 20)

# From a rewrite, such as `jprim.recompose`, to a function of the arrays.
Build = Callable[[Callable[..., Any]], Callable[..., Any]]


def _as_written(fn: Callable[..., Any]) -> Callable[..., Any]:
    """A new function, which JAX has not traced before."""
    return lambda *args: fn(*args)


def first_calls(build: Build, arrays: Any, is_frozen: bool = False) -> tuple[Any, dict[str, float]]:
    """jprim's call and plain JAX's, and the seconds until each gave its first result."""
    jax.config.update("jax_enable_compilation_cache", False)
    arrays = jax.device_put(arrays)
    # Otherwise the first of the two would trace jax.numpy's functions for both.
    jax.eval_shape(build(_as_written), *arrays)
    ours, plain = (
        jax.jit(build(x)) for x in (lambda fn: jprim.recompose(_as_written(fn)), _as_written)
    )
    calls, seconds = {}, {}
    for name, fn in {"jprim": ours, "plain JAX": plain}.items():
        start = time.perf_counter()
        if is_frozen and name == "jprim":
            calls[name] = timing.CompiledCall(
                jprim.freeze(build(_as_written), arrays[0]), arrays[1:]
            )
        else:
            calls[name] = timing.CompiledCall(fn, arrays)
        calls[name]()
        seconds[name] = timing.rounded(time.perf_counter() - start)
    return calls, seconds


def _check(ours: Any, plain: Any, build: Build, arrays: Any) -> None:
    """Where the two differ, float64 gives the values, and plain JAX's own error the tolerance."""
    if checks.distance(ours, plain) <= checks.SMOOTH:
        return
    types = {x.dtype for x in jax.tree.leaves(arrays) if jnp.issubdtype(x.dtype, jnp.floating)}
    rounding = max(checks.SMOOTH, *(4 * float(jnp.finfo(dtype).eps) for dtype in types))
    with jax.enable_x64(True):
        wide = jax.tree.map(lambda x: np.asarray(x, np.float64) if x.dtype in types else x, arrays)
        wanted = jax.jit(build(_as_written))(*wide)
    tolerance = np.nan_to_num(4 * checks.distance(plain, wanted), nan=np.inf) + rounding
    # What overflows in plain JAX is not compared.
    wanted = jax.tree.map(
        lambda w, p: np.where(np.isfinite(p), np.asarray(w), np.nan), wanted, plain
    )
    checks.check_distance("float64", ours, wanted, tolerance)


def _measure(text: str, build: Build, arrays: Any, rounds: int, is_frozen: bool = False) -> Row:
    calls, compiling = first_calls(build, arrays, is_frozen)
    _check(calls["jprim"](), calls["plain JAX"](), build, arrays)
    seconds = timing.race(calls, rounds)
    # A longer race tells a loss from noise.
    if seconds["plain JAX"] < tables.LOSS * seconds["jprim"]:
        seconds = timing.race(calls, 4 * rounds)
    return {"program": text, "seconds": seconds, "compiling": compiling}


def layers(options: argparse.Namespace) -> Rows:
    def measure(seed: int) -> Row:
        return _measure(*random_layers.program(seed), options.rounds)

    return ((f"layer {seed}", functools.partial(measure, seed)) for seed in range(LAYERS))


def programs(options: argparse.Namespace) -> Rows:
    def measure(program: random_programs.Program) -> Row:
        text, build = (
            f"{program.text}; {program.way}",
            functools.partial(program.build, program.way),
        )
        with program.types():
            return _measure(text, build, program.arrays(), options.rounds, program.way == "frozen")

    runnable = (x for x in map(random_programs.program, itertools.count()) if x.is_runnable)
    for program in itertools.islice(runnable, PROGRAMS):
        kind = "frozen program" if program.way == "frozen" else "program"
        yield f"{kind} {program.seed}", functools.partial(measure, program)


def depths(options: argparse.Namespace) -> Rows:
    def measure(layers: int, is_frozen: bool) -> Row:
        model, ids, labels = flax_models.transformer(2, layers=layers, dropout=0.0)
        variables = initialized(jax.eval_shape(model.init, jax.random.key(0), ids))

        def loss(variables: Any, ids: Any) -> Any:
            return flax_models.cross_entropy(model.apply(variables, ids), labels)

        fn = model.apply if is_frozen else jax.grad(loss)
        calls, seconds = first_calls(lambda rewrite: rewrite(fn), (variables, ids), is_frozen)
        checks.check_distance("plain JAX", *(call() for call in calls.values()), checks.SMOOTH)
        return {"seconds": seconds}

    for way, is_frozen in {"gradient under recompose": False, "freeze": True}.items():
        for layers in DEPTHS:
            yield f"{way}, {layers} layers", functools.partial(measure, layers, is_frozen)
