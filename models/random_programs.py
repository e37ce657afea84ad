"""Whole programs in plain JAX: seeded random layers, nested in loops, branches and transformations.

`recompose` and `freeze` are held to them: the same results and effects, and no more time or memory.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from models import random_simulations
from models.random_blocks import (
    BLOCKS,
    ELEMENT,
    STEP,
    Block,
    Draw,
    Event,
    Operand,
    Scope,
    chained,
    integers,
    mlp,
    normal,
    read_out,
)

# Bounds on a program that is run, so that it takes milliseconds.
MOST_ELEMENTS, MOST_MULTIPLY_ADDS = 3_000_000, 300_000_000

Inner = Callable[[Scope], Block]


def _stacked(operands: Any, count: int) -> Any:
    return jax.tree.map(lambda x: dataclasses.replace(x, shape=(count, *x.shape)), operands)


def _repeated(name: str, body: Block, count: int, fn: Callable[..., Array], operands: Any) -> Block:
    work = max(count, 1) * (body.multiply_adds + STEP)
    return Block(f"{name}({body.text})", fn, operands, work)


def _trips(draw: Draw) -> int:
    """Most often a few. Even a tiny program may have thousands."""
    few, many = draw.choice([0, 1, 2, 3, 3, 5, 5, 8]), round(5000 ** draw.random())
    return min(draw.choice([few, few, draw.size(4), draw.size(4), many]), draw.most_steps)


def _bounded(body: Block, count: int) -> Block:
    """Many steps of a layer would otherwise overflow."""
    return body if count <= 3 else body._replace(fn=lambda *args: jnp.tanh(body.fn(*args)))


def sequence(draw: Draw, scope: Scope, inner: Inner) -> Block:
    return chained(inner(scope), inner(scope))


def scan(draw: Draw, scope: Scope, inner: Inner, steps: int = 0) -> Block:
    """Over stacked weights, or a recurrence with the same weights at each step."""
    count, reverse, unroll = steps or _trips(draw), draw.random() < 0.3, draw.choice([1, 1, 1, 2])
    is_stacked, has_inputs, has_outputs = draw.random() < 0.4, draw.flag(), draw.flag()
    body = _bounded(inner(scope), count)

    def fn(operands: Any, x: Array) -> Array:
        weights, inputs = operands

        def step(h: Array, sliced: Any) -> Any:
            h = body.fn(sliced[0] if is_stacked else weights, h + sliced[1] if has_inputs else h)
            return h, h if has_outputs else None

        xs = weights if is_stacked else None, inputs
        h, ys = lax.scan(step, x, xs, count, reverse, unroll)
        return h + jnp.sin(ys).sum(0) / max(count, 1) if has_outputs else h

    name = f"{'reverse ' * reverse}scan of {count}{' stacked' * is_stacked}"
    name += f"{' with inputs' * has_inputs}{' with outputs' * has_outputs}"
    weights = _stacked(body.operands, count) if is_stacked else body.operands
    inputs = normal(count, scope.rows, scope.width) if has_inputs else None
    return _repeated(name, body, count, fn, (weights, inputs))


def mapped(draw: Draw, scope: Scope, inner: Inner, steps: int = 0) -> Block:
    """Over parts of the rows, or over shifted copies of them all."""
    kind = draw.choice(["map", "map", "map into a reverse scan", "vmap", "vmap", "ensemble"])
    is_split = not steps and draw.random() < 0.6
    count = draw.divisor(scope.rows) if is_split else steps or max(_trips(draw), 1)
    part = scope._replace(rows=scope.rows // count) if is_split else scope
    around = {"vmap": ["vmap"], "ensemble": ["vmap", "ensemble"]}.get(kind, [])
    body = inner(part.inside(*around))

    def fn(operands: Any, x: Array) -> Array:
        weights, shifts, bias = operands
        xs = x.reshape(count, -1, scope.width) if is_split else x + shifts
        if around:
            ys = jax.vmap(body.fn, (0 if kind == "ensemble" else None, 0))(weights, xs)
        else:
            ys = lax.map(functools.partial(body.fn, weights), xs)
        if kind == "map into a reverse scan":
            decay = lambda total, y: (total / 2 + (y + bias),) * 2  # noqa: E731
            ys = lax.scan(decay, jnp.zeros_like(ys[0]), ys, reverse=True)[1]
        return ys.reshape(x.shape) if is_split else ys.mean(0)

    weights = _stacked(body.operands, count) if kind == "ensemble" else body.operands
    operands = weights, normal(count, 1, scope.width), normal(scope.width)
    return _repeated(f"{kind} of {count}", body, count, fn, operands)


def loop(draw: Draw, scope: Scope, inner: Inner, steps: int = 0) -> Block:
    """The number of trips is an operand, unless a gradient must pass."""
    kinds = ["while_loop", "while_loop", "open fori_loop"] * scope.is_outside("grad", "ensemble")
    kind, count = draw.choice(["fori_loop", *kinds]), steps or _trips(draw)
    body = _bounded(inner(scope), count)

    def fn(operands: Any, x: Array) -> Array:
        weights, trips = operands
        if kind == "while_loop":
            step = lambda state: (state[0] - 1, body.fn(weights, state[1]))  # noqa: E731
            return lax.while_loop(lambda state: state[0] > 0, step, (trips, x))[1]
        last = count if kind == "fori_loop" else trips
        return lax.fori_loop(0, last, lambda _, h: body.fn(weights, h), x)

    operands = body.operands, integers(count, count + 1)
    return _repeated(f"{kind} of {count}", body, count, fn, operands)


def cond(draw: Draw, scope: Scope, inner: Inner) -> Block:
    branches = inner(scope), inner(scope)

    def fn(operands: Any, x: Array) -> Array:
        flag, *weights = operands
        first, second = (functools.partial(b.fn, w) for b, w in zip(branches, weights, strict=True))
        return lax.cond(flag > 0, first, second, x)

    operands = integers(0, 2), *(branch.operands for branch in branches)
    work = sum(branch.multiply_adds for branch in branches)
    return Block(f"cond({branches[0].text} | {branches[1].text})", fn, operands, work)


def guarded(draw: Draw, scope: Scope, inner: Inner) -> Block:
    """A branch that must not run when its operand is 0, though it needs nothing else."""
    kinds = ["division", "look-up", *["loop"] * 2 * scope.is_outside("ensemble")]
    kind, body, events = draw.choice(kinds), inner(scope), draw.events

    def doubled(n: np.ndarray) -> np.ndarray:
        """Ends the loop that 0 would make endless, and tells of it."""
        if n == 0:
            events.append(Event("guarded", 0, np.array(n)))
        return np.int32(2 * n or 8)

    def gain(n: Array, table: Array) -> Array:
        if kind == "division":
            return 1 / n.astype(table.dtype)
        if kind == "look-up":
            return table[100 - 100 * n][0]
        step = functools.partial(jax.pure_callback, doubled, jax.ShapeDtypeStruct((), np.int32))
        return lax.while_loop(lambda n: n < 2, step, n).astype(table.dtype) / 2

    def fn(operands: Any, x: Array) -> Array:
        n, table, weights = operands
        return lax.cond(n > 0, lambda: body.fn(weights, x * gain(n, table)), lambda: x)

    operands = integers(0, 2), normal(4, 2), body.operands
    work = body.multiply_adds + 100 * STEP * (kind == "loop")
    return Block(f"guarded {kind}({body.text})", fn, operands, work)


def remat(draw: Draw, scope: Scope, inner: Inner) -> Block:
    body, saves_dots = inner(scope.inside("remat")), draw.flag()
    policy = jax.checkpoint_policies.dots_saveable if saves_dots else None
    text = f"remat{' of dots' * saves_dots}({body.text})"
    return body._replace(text=text, fn=jax.checkpoint(body.fn, policy=policy))


def calls(draw: Draw, scope: Scope, inner: Inner) -> Block:
    """One jitted function, with the same weights at each call or with others."""
    count, is_shared = draw.choice([1, 2, 2, 3, 6]), draw.flag()
    body = _bounded(inner(scope), count)
    helper = jax.jit(body.fn)

    def fn(operands: Any, x: Array) -> Array:
        for call in range(count):
            x = helper(operands[0 if is_shared else call], x)
        return x

    operands = [body.operands] * (1 if is_shared else count)
    return _repeated(f"{count} {'shared ' * is_shared}jit calls", body, count, fn, operands)


NESTS = (sequence, scan, scan, scan, mapped, mapped, loop, loop, cond, guarded, remat, calls)


def _nested(draw: Draw, levels: int, scope: Scope) -> Block:
    if levels == 0:
        return draw.choice(BLOCKS)(draw, scope)
    return draw.choice(NESTS)(draw, scope, lambda x: _nested(draw, draw.randrange(levels), x))


def _bounding_memory(draw: Draw, scope: Scope) -> Block:
    """Many steps of a wide layer, whose results are never all held at once."""
    wide = functools.partial(draw.choice([mlp, read_out]), draw, least=8192)
    return draw.choice([scan, mapped, mapped])(draw, scope, wide, draw.size(32, 4096))


def _with_special_values(operand: Operand, kind: str, dtype: Any) -> Operand:
    limits = jnp.finfo(operand.dtype or dtype)

    def fill(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        values = np.array(operand.fill(rng, shape), np.float64)
        if kind in ("inf", "-inf", "nan"):
            values.flat[rng.permutation(values.size)[:1]] = float(kind)
            return values
        factors = {
            "zeros": 0.0,
            "some zeros": rng.random(shape) < 0.3,
            "huge values": float(limits.max) ** 0.4,
            "tiny values": float(limits.tiny) ** 0.6,
        }
        return values * factors[kind]

    return dataclasses.replace(operand, fill=fill)


SPECIAL_VALUES = ("zeros", "some zeros", "inf", "-inf", "nan", "huge values", "tiny values")

WAYS = ("forward", "inside grad", "outside grad", "inside jvp", "outside jvp", "frozen")


class Program(NamedTuple):
    """`fn(fixed, traced)` takes two lists of arrays. Use it inside `with program.types():`."""

    seed: int
    text: str
    fn: Callable[[list[Array], list[Array]], Array]
    operands: tuple[list[Operand], list[Operand]]
    dtype: np.dtype
    # The coarsest type that it computes in.
    rounding: np.dtype
    # Those of WAYS that it can be taken through, and the one that was drawn for it.
    ways: tuple[str, ...]
    way: str
    # Otherwise it is too large to run, and is only for compiling.
    is_runnable: bool
    # Each run appends its calls of the host.
    events: list[Event]

    def types(self) -> contextlib.AbstractContextManager[Any]:
        return jax.enable_x64(self.dtype == np.float64)

    def specs(self) -> Any:
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), self.operands)

    def arrays(self) -> Any:
        rng = np.random.default_rng(self.seed)
        return jax.tree.map(lambda x: _filled(x, rng), self.operands)

    def build(self, way: str, rewrite: Callable[..., Any] = lambda fn: fn) -> Callable[..., Any]:
        """Returns a function like `fn`, with `rewrite` on one side of the way's derivative."""
        side, _, name = way.partition(" ")
        derivative = {"grad": _with_gradients, "jvp": _with_tangent, "": lambda fn: fn}[name]
        return derivative(rewrite(self.fn)) if side == "inside" else rewrite(derivative(self.fn))


def program(seed: int, depth: int = 1) -> Program:
    """Draws a program, and puts `depth` copies of it in a row, each with its own weights."""
    draw = Draw(seed)
    draw.largest = draw.choice([8, 64, 256, 256, 1024, 4096, 10**6, 10**6])
    dtype = jnp.dtype(draw.choice(["float32"] * 5 + ["bfloat16", "float16", "float64"]))
    if dtype == jnp.bfloat16:
        # At each step of a scan, XLA converts the whole of a bfloat16 stack.
        draw.most_steps = 64
    has_gradient, must_run = draw.random() < 0.7, draw.largest < 10**6 or draw.random() < 0.2
    levels = draw.choice([0, 1, 1, 1, 2, 2, 2, 3, 3])
    rows, width = ((least,) for least in draw.choice([(1, 2), (1, 32), (32, 32), (128, 16)]))
    make = functools.partial(_nested, draw, levels)
    if not must_run and draw.random() < 0.5:
        rows, width, make = (1, 16), (2, 256), functools.partial(_bounding_memory, draw)
    if seed % 10 in (0, 4):
        rows, width, make = random_simulations.sizes_and_loop(draw, (scan, scan, loop, mapped))
        must_run = True
    while True:
        draw.rounds_to_float32 = False
        scope = Scope(draw.size(*rows), draw.size(*width))
        block = make(scope.inside("grad") if has_gradient else scope)
        x = normal(scope.rows, scope.width)
        elements = sum(math.prod(a.shape) for a in jax.tree.leaves((x, block.operands)))
        work = block.multiply_adds + ELEMENT * scope.rows * scope.width
        is_runnable = elements <= MOST_ELEMENTS and work <= MOST_MULTIPLY_ADDS
        if is_runnable if must_run else not is_runnable and elements < 2**30 and work < 2**38:
            break

    ways = tuple(way for way in WAYS if has_gradient or "grad" not in way)
    # `freeze` needs the values of the weights.
    ways = tuple(way for way in ways if way != "frozen" or elements <= MOST_ELEMENTS)
    way, special = draw.choice(ways), draw.choice(SPECIAL_VALUES) if draw.random() < 0.3 else None
    deep = chained(*[block] * depth)
    operands, structure = jax.tree.flatten((x, deep.operands))
    if special:
        count = len(jax.tree.leaves((x, block.operands)))
        place = draw.choice([i for i in range(count) if operands[i].dtype is None])
        operands[place] = _with_special_values(operands[place], special, dtype)
    operands = [dataclasses.replace(a, dtype=jnp.dtype(a.dtype or dtype)) for a in operands]
    roles = ["traced", *(_role(draw, operand) for operand in operands[1:])]
    having = lambda role: [a for a, r in zip(operands, roles, strict=True) if r == role]  # noqa: E731
    rng = np.random.default_rng([seed, 1])
    constants = [_filled(operand, rng) for operand in having("constant")]

    def fn(fixed: list[Array], traced: list[Array]) -> Array:
        # The constants follow x into a wider type.
        own = [jnp.asarray(a, traced[0].dtype if a.dtype == dtype else None) for a in constants]
        sources = {"fixed": iter(fixed), "traced": iter(traced), "constant": iter(own)}
        x, arrays = jax.tree.unflatten(structure, [next(sources[role]) for role in roles])
        return deep.fn(arrays, x)

    text = f"{block.text}; {scope.rows}x{scope.width} {dtype}{f', {special}' * bool(special)}"
    text += f"{f', {depth} times' * (depth > 1)}{', only planned' * (not is_runnable)}"
    rounding = np.dtype("float32") if draw.rounds_to_float32 and dtype.itemsize > 4 else dtype
    split = having("fixed"), having("traced")
    return Program(seed, text, fn, split, dtype, rounding, ways, way, is_runnable, draw.events)


def _role(draw: Draw, operand: Operand) -> str:
    may_be_constant = math.prod(operand.shape) <= 4096
    return draw.choice(["fixed"] * 7 + ["traced"] * 2 + ["constant"] * may_be_constant)


def _filled(operand: Operand, rng: np.random.Generator) -> np.ndarray:
    return np.asarray(operand.fill(rng, operand.shape)).astype(operand.dtype)


def _of_floats(fn: Callable[..., Array], args: Any) -> tuple[Callable[..., Array], list[Array]]:
    """Returns `fn` as a function of the floats among `args`, and those."""
    leaves, structure = jax.tree.flatten(args)
    places = [i for i, x in enumerate(leaves) if jnp.issubdtype(x.dtype, jnp.floating)]

    def partial(floats: list[Array]) -> Array:
        given = dict(zip(places, floats, strict=True))
        return fn(*jax.tree.unflatten(structure, [given.get(i, x) for i, x in enumerate(leaves)]))

    return partial, [leaves[i] for i in places]


def _with_gradients(fn: Callable[..., Array]) -> Callable[..., Any]:
    def gradients(*args: Any) -> Any:
        y, pull_back = jax.vjp(*_of_floats(fn, args))
        return y, pull_back(_direction(y))

    return gradients


def _with_tangent(fn: Callable[..., Array]) -> Callable[..., Any]:
    def tangent(*args: Any) -> Any:
        partial, floats = _of_floats(fn, args)
        return jax.jvp(partial, (floats,), ([x * _direction(x) for x in floats],))

    return tangent


def _direction(x: Array) -> Array:
    """Values that every float type holds exactly, and that no norm or softmax cancels."""
    steps = jnp.arange(x.size, dtype=np.uint32).reshape(x.shape) * np.uint32(2654435761) >> 28
    return (steps.astype(x.dtype) - 7.5) / 8
