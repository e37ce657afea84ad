"""Random loops of small equations, stencils, sorts and draws, for `random_programs`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from models.random_blocks import ELEMENT, Block, Draw, Scope, chained, integers, matrix, normal

Sizes = tuple[int, int]


def _block(text: str, scope: Scope, fn: Callable[..., Array], *operands: Any) -> Block:
    """`fn(x, *operands)` is bounded, and added to `x`, so that many steps stay well conditioned."""

    def step(arrays: Any, x: Array) -> Array:
        return 0.75 * x + 0.25 * jnp.tanh(fn(x, *arrays)).astype(x.dtype)

    return Block(text, step, operands, 2 * ELEMENT * scope.rows * scope.width)


def linear_system(draw: Draw, scope: Scope) -> Block:
    size, batch = draw.choice([1, 2, 3, 4, 4, 6, 8, 9]), draw.choice([(), (), (), (2,), (9,)])
    kind = draw.choice(["solve", "inv", "det", "slogdet", "cholesky", "triangular", "lu_solve"])
    options = {"trans": draw.choice([0, 1]), "lower": draw.flag(), "unit_diagonal": draw.flag()}

    def fn(x: Array, shift: Array) -> Array:
        wide = jnp.promote_types(x.dtype, "float32")
        a = jnp.tanh(jnp.resize(x, shift.shape) + shift).astype(wide) / (2 * size) + jnp.eye(
            size, dtype=wide
        )
        turned, b = a[..., ::-1, :], shift[..., :2].astype(wide)
        linalg = jax.scipy.linalg
        y = {
            "solve": lambda: jnp.linalg.solve(turned, b),
            "inv": lambda: jnp.linalg.inv(turned),
            "det": lambda: jnp.linalg.det(turned),
            "slogdet": lambda: jnp.linalg.slogdet(turned)[1],
            "cholesky": lambda: jnp.linalg.cholesky(a),
            "triangular": lambda: linalg.solve_triangular(a, b, **options),
            "lu_solve": lambda: linalg.lu_solve(linalg.lu_factor(turned), b),
        }[kind]()
        return jnp.resize(y, x.shape)

    return _block(f"{kind} of {(*batch, size, size)}", scope, fn, normal(*batch, size, size))


def product(draw: Draw, scope: Scope) -> Block:
    is_by_vector = draw.flag()

    def fn(x: Array, weights: Array) -> Array:
        return x + x[0] @ weights if is_by_vector else x @ weights

    return _block(f"product{' by a vector' * is_by_vector}", scope, fn, matrix(*[scope.width] * 2))


def scatter(draw: Draw, scope: Scope) -> Block:
    """Its indices may repeat, or be out of range."""
    how, mode = draw.choice(["add", "add", "set", "subtract"]), draw.choice(["drop", "clip"])
    shape = () if how == "set" else draw.choice([(), (1,), (3,), (70,)])
    is_by_row = draw.flag()

    def fn(x: Array, ids: Array, values: Array) -> Array:
        place, new = ((ids,), values[..., None]) if is_by_row else ((ids, ids), values)
        return getattr(x.at[place], how)(new * x.mean() / 8, mode=mode)

    operands = integers(-2, scope.rows + 2, *shape), normal(*shape)
    return _block(f"{how} at {shape}{' by row' * is_by_row}", scope, fn, *operands)


def ordering(draw: Draw, scope: Scope) -> Block:
    """Rounding would reorder computed values, so it is an operand that is sorted."""
    axis, q = draw.randrange(2), draw.choice([0.25, 1.0])
    k = draw.randint(1, scope.width)
    forms: dict[str, Callable[[Array, Array], Array]] = {
        "sort": lambda x, keys: x + jnp.sort(keys, axis, descending=q < 1),
        "argsort": lambda x, keys: jnp.take_along_axis(x, jnp.argsort(keys, axis), axis),
        "two keys": lambda x, keys: lax.sort((keys > 0, keys, x), axis, num_keys=2)[2],
        "top_k": lambda x, keys: x + jnp.take_along_axis(x, lax.top_k(keys, k)[1], 1).mean(),
        "median": lambda x, keys: x + jnp.median(keys, axis, keepdims=True),
        "quantile": lambda x, keys: x + jnp.quantile(keys, q, axis, keepdims=True),
        "argmax": lambda x, keys: (
            x + jnp.take_along_axis(x, keys.argmax(axis, keepdims=True), axis)
        ),
        "cumsum": lambda x, keys: lax.cumsum(x, axis, q < 1) / x.shape[axis],
        "cumprod": lambda x, keys: jnp.cumprod(1 + jnp.tanh(x) / x.shape[axis], axis),
    }
    name = draw.choice(list(forms))
    return _block(f"{name} along {axis}", scope, forms[name], normal(scope.rows, scope.width))


def noise(draw: Draw, scope: Scope) -> Block:
    name = draw.choice(["normal", "uniform"])

    def fn(x: Array, seed: Array) -> Array:
        key = jax.random.split(jax.random.fold_in(jax.random.key(0), seed))[1]
        return x + getattr(jax.random, name)(key, x.shape, "float32").astype(x.dtype)

    return _block(f"{name} noise", scope, fn, integers(0, 100))


def stencil(draw: Draw, scope: Scope) -> Block:
    kind, reach = draw.choice(["roll", "add", "set", "pad", "twice"]), draw.choice([1, 1, 2])
    has_boundary, inner = draw.flag(), (slice(reach, -reach),) * 2

    def around(u: Array) -> Array:
        far, (rows, columns) = 2 * reach, inner
        return (u[far:, columns] + u[:-far, columns] + u[rows, far:] + u[rows, :-far]) / 4

    def rolled(u: Array) -> Array:
        return (jnp.roll(u, reach, 0) + jnp.roll(u, -1, 1) + jnp.roll(u, (-1, reach), (0, 1))) / 3

    def fn(operands: Any, u: Array) -> Array:
        rate, source = jnp.tanh(operands[0]) / 4, operands[1]
        u = {
            "roll": lambda: u + rate * (rolled(u) - u) + source / 8,
            "add": lambda: u.at[inner].add(rate * (around(u) - u[inner])),
            "set": lambda: u.at[inner].set(jnp.where(source[reach:-reach] > 0, around(u), 0)),
            "pad": lambda: u / 2 + rate * around(jnp.pad(u, reach)),
            "twice": lambda: u / 2 + rate * rolled(rolled(u) - u / 2),
        }[kind]()
        return u.at[0].set(u[1]) if has_boundary else u

    text = f"{kind} stencil of {reach}{' with a boundary' * has_boundary}"
    return Block(text, fn, (normal(), normal(scope.width)), ELEMENT * scope.rows * scope.width // 8)


_SMALL = (linear_system, linear_system, product, scatter, ordering, noise)


def sizes_and_loop(
    draw: Draw, loops: Sequence[Callable[..., Block]]
) -> tuple[Sizes, Sizes, Callable[[Scope], Block]]:
    """The bounds on a program's rows and width, and the function that draws its loop."""
    draw.largest = 256
    rows, width, blocks = draw.choice(
        [
            *[((1, 4), (2, 12), _SMALL)] * 3,
            ((4, 40), (8, 100), _SMALL),
            ((96, 160), (96, 160), [stencil]),
            ((180, 256), (190, 256), [ordering, noise]),
        ]
    )

    def body(levels: int, scope: Scope) -> Block:
        if levels:
            inner = functools.partial(body, levels - 1)
            # A stencil's grid must stay whole.
            around = loops[:-1] if stencil in blocks or levels == 1 else loops
            return draw.choice(around)(draw, scope, inner, draw.choice([4, 5, 9]))
        return chained(*(draw.choice(blocks)(draw, scope) for _ in range(draw.randint(1, 3))))

    return rows, width, functools.partial(body, draw.choice([1, 1, 2]))
