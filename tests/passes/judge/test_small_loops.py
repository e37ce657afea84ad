"""Loops of small equations and stencils: their values, and what they are compiled to."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jprim
from jprim.passes.loops import one_kernel
from models.simulations import by_hand, with_libraries
from tests import harness
from tests.passes.judge.helpers import (
    assert_no_more_memory,
    assert_same,
    compiled,
    for_each,
    instructions,
    normal,
)

slow = lambda *values: pytest.param(*values, marks=pytest.mark.slow)


def looped(step, steps=4):
    """`step` in a loop, on operands that change in no step, although the loop cannot know that."""

    def fn(*operands):
        stacked = jax.tree.map(lambda x: jnp.stack([x] * steps), operands)
        return jax.tree.map(lambda y: y[-1], lax.map(lambda xs: step(*xs), stacked))

    return fn


def loops_outside_kernels(program):
    """Those in the entry computation, but for the hash that splits the steps' keys beforehand."""
    lines = program.as_text().partition("\nENTRY ")[2].splitlines()
    return sum(" while(" in line and "threefry" not in line for line in lines)


def in_one_kernel(fn, *args):
    program = compiled(jprim.recompose(fn), *args)
    assert one_kernel.NAME in program.as_text() and not loops_outside_kernels(program)
    assert not {"custom-call", "sort", "scatter"} & set(instructions(program))
    return program(*args)


@pytest.mark.parametrize(
    "name",
    ["newton", "q_learning", *map(slow, ["kalman", "metropolis", "cartpole", "neural_ode"])],
)
def test_a_simulation_is_one_kernel(name):
    fn, args = getattr(by_hand, name)(steps=20)
    assert_same(in_one_kernel(fn, *args), jax.jit(fn)(*args))


def test_xla_still_compiles_a_marked_call_as_one_function():
    """That of JAX 0.10 would not do so by itself for this loop, which moves too many bytes."""
    step = lambda _, xs: [jnp.sin(x) + y for x, y in zip(xs, xs[::-1], strict=True)]
    fn, xs = lambda xs: lax.fori_loop(0, 9, step, xs), list(normal(24, 2048))
    assert loops_outside_kernels(compiled(fn, xs)) or jax.__version_info__ >= (0, 11)
    assert_same(in_one_kernel(fn, xs), jax.jit(fn)(xs))


WAYS = {
    "grad": lambda f: jax.grad(lambda *args: f(*args).sum(), (0, 1)),
    "jvp": lambda f: lambda *args: jax.jvp(f, args, (args[0].T, args[1])),
    "vmap": lambda f: lambda a, b: jax.vmap(f, (None, 0))(a, jnp.stack([b, -b])),
    "grad of remat": lambda f: jax.grad(lambda *args: jax.checkpoint(f)(*args).sum()),
}


@pytest.mark.parametrize("way", ["grad", *map(slow, list(WAYS)[1:])])
def test_a_loop_stays_one_kernel_under_a_transformation(way):
    fn, args = by_hand.newton(6)
    program = compiled(WAYS[way](jprim.recompose(fn)), *args)
    assert not loops_outside_kernels(program)
    assert_same(program(*args), jax.jit(WAYS[way](fn))(*args))


def hilbert(size, dtype):
    return (1 / (1 + np.add.outer(np.arange(size), np.arange(size)))).astype(dtype)


def batched(fn):
    """Runs `fn` on a batch, through the kernels."""

    def run(*arrays):
        batch = [np.stack([x] * 5) for x in arrays]
        results, kernels = harness.run(jprim.recompose(jax.vmap(fn)), *batch)
        assert kernels
        return jax.tree.map(lambda y: y[-1], results)

    return run


PLACES = {"in a loop": lambda fn: lambda *xs: in_one_kernel(looped(fn), *xs), "in a batch": batched}


@for_each("place", PLACES)
@pytest.mark.parametrize("size, dtype", [(4, "float32"), slow(6, "float32"), slow(8, "float64")])
def test_pivots_are_lapacks_and_ill_conditioned_systems_as_accurate(place, size, dtype):
    def fn(a, hard, b):
        return lax.linalg.lu(a)[1:], jnp.linalg.solve(hard, b), jnp.linalg.cholesky(hard)

    a, hard = normal(size, size).astype(dtype), hilbert(size, dtype)
    # Among equals the first is the pivot.
    a[:, 0], b = [1, -2, 2, *[0] * (size - 3)], hard.sum(1)
    with jax.enable_x64(dtype == "float64"):
        pivots, x, factor = jax.device_get(place(fn)(a, hard, b))
        np.testing.assert_array_equal(pivots, jax.jit(lax.linalg.lu)(a)[1:])
    rounding, wide = size * np.finfo(dtype).eps, np.longdouble
    assert np.abs(wide(hard) @ x - b).max() <= rounding * np.abs(x).max()
    assert np.abs(wide(factor) @ factor.T - hard).max() <= rounding


@for_each("place", PLACES)
@pytest.mark.parametrize("size", [4, slow(5)])
def test_singular_and_indefinite_matrices_give_what_jax_gives(place, size):
    def fn(singular, indefinite, b):
        factors = jnp.linalg.cholesky(indefinite), jnp.linalg.cholesky(0 * singular)
        determinants = jnp.linalg.det(singular), *jnp.linalg.slogdet(singular)
        return jnp.isfinite(jnp.linalg.solve(singular, b)), *factors, *determinants

    singular, indefinite = np.triu(normal(size, size)), np.eye(size, dtype="float32")
    singular[1, 1], indefinite[2, 2] = 0, -1
    args = singular, indefinite, normal(size)
    jax.tree.map(np.testing.assert_array_equal, place(fn)(*args), jax.jit(fn)(*args))


SPECIAL = np.float32([1, np.nan, -0.0, 0, -np.inf, 1, -np.nan, 1e-40, -3])
IDS = np.int32([1, 7, 1, -1, 0])
EXACT = {
    "scatters": (
        lambda x, ids: [
            x.at[ids].set(x[:1] + ids[:, None], mode="drop"),
            x.at[ids].add(1, mode="clip"),
            x.at[ids[1], 1:].max(0),
            jax.vmap(lambda row, i: row.at[i].mul(3))(x, ids[:3]),
        ],
        (normal(3, 4), IDS),
    ),
    "sorts": (
        lambda x: [x.sort(), x.argsort(), *lax.top_k(x, 9), *lax.sort((x > 0, x), num_keys=2)],
        (SPECIAL,),
    ),
    "draws": (
        lambda key: [
            jax.random.bits(jax.random.fold_in(key, 3), (2, 3), "uint8"),
            jax.vmap(jax.random.uniform)(jax.random.split(key, 3)),
            jax.random.normal(key, (40,)),
        ],
        (jax.random.PRNGKey(5),),
    ),
}


@for_each("case", EXACT)
def test_inline_forms_keep_every_bit(case):
    fn, args = case
    for ours, plain in zip(in_one_kernel(looped(fn), *args), jax.jit(fn)(*args), strict=True):
        assert np.asarray(ours).tobytes() == np.asarray(plain).tobytes()


def test_draws_keep_their_bits_under_the_older_counters():
    fn, args = EXACT["draws"]
    with jax.threefry_partitionable(False):
        ours, plain = in_one_kernel(looped(fn), *args), jax.jit(lambda key: fn(key))(*args)
    jax.tree.map(np.testing.assert_array_equal, ours, plain)


LARGEST = one_kernel.LARGEST
# XLA fails to compile a kernel that holds one of these, if they are a little larger.
NEAR_LIMITS = {
    "a sum": (lambda x: x.sum(0), (LARGEST // 8, 8)),
    "a larger sum": (lambda x: x.sum(0), (LARGEST // 4, 8)),
    "a vector by a matrix": (lambda x: x[0] @ x + x @ x[1], (128, 128)),
    "a tall matrix by a vector": (lambda x: x @ x[0], (LARGEST, 8)),
    "a matrix by a matrix": (lambda x: x @ x, (16, 16)),
    "half types": (lambda x: (half := x.astype("bfloat16")) @ half[0] * 0, (16, 16)),
    "an FFT": (lambda x: abs(jnp.fft.fft(x)), (8,)),
    "a convolution": (lambda x: jnp.convolve(x, x), (8,)),
    "special functions": (lambda x: lax.lgamma(x) + lax.igamma(abs(x), abs(x)), (8,)),
    "eigenvalues": (jnp.linalg.eigvalsh, (3, 3)),
    "a running sum": (lambda x: x.cumsum(), (LARGEST,)),
}


@pytest.mark.slow
@for_each("case", NEAR_LIMITS)
def test_a_loop_at_the_limits_of_a_kernel_compiles(case):
    fn, x = looped(case[0]), normal(*case[1])
    assert_same(jax.jit(jprim.recompose(fn))(x), jax.jit(fn)(x))


def test_an_operand_that_xla_finds_unused():
    fn = lambda n, x: lax.fori_loop(0, 5, lambda _, x: (jnp.sin(x[0]), x[1] + n * 0), x)
    args = np.int32(3), (np.float32(1), np.int32(2))
    assert_same(in_one_kernel(fn, *args), jax.jit(fn)(*args))


def test_a_large_carry_whose_first_value_is_never_read():
    def fn(first, rows):
        replace = lambda state, row: ((row, state[1] + row[0]), None)
        unrolled = lax.scan(replace, (first, 0.0), rows, unroll=4)[0]
        once = lambda state: (state[0] + 1, rows[0], state[2] + rows[1, state[0]])
        return unrolled, lax.while_loop(lambda state: state[0] < 1, once, (0, first, 1.0))

    args = normal(5000), normal(9, 5000)
    assert_same(jax.jit(jprim.recompose(fn))(*args), jax.jit(fn)(*args))


def test_a_large_carry_is_updated_in_place():
    def fn(table):
        halve = lambda i, table: lax.cond(table[i] > 0, lambda: table.at[i].mul(0.5), lambda: table)
        return lax.fori_loop(0, 9, halve, table)

    assert_no_more_memory(jprim.recompose(fn), fn, jax.ShapeDtypeStruct((2**24,), "float32"))


def test_operands_that_xla_finds_constant():
    table = normal(3)

    def loop(n, x):
        return lax.fori_loop(0, 5, lambda _, x: jnp.sin(x) * table + n, x)

    ours, plain = (
        jax.jit(lambda f=f: f(jnp.exp(1.0), table + 1))() for f in (jprim.recompose(loop), loop)
    )
    assert_same(ours, plain)


def test_unused_outputs_of_a_loop_are_not_stored():
    def fn(x):
        return lax.scan(lambda x, _: (jnp.sin(x), x), x, length=10**4)

    ours = jprim.recompose(fn)
    assert_no_more_memory(lambda x: ours(x)[0], lambda x: fn(x)[0], normal(1024))


def test_an_output_without_a_tangent_may_go_on_to_code_that_has_no_derivative():
    def loop(x):
        return lax.fori_loop(0, 5, lambda _, state: (state[0] + 1.0, jnp.sin(state[1])), (0.0, x))

    def loss(loop, x):
        time, y = loop(x)
        return y * jax.pure_callback(np.cos, time, time)

    gradients = (
        jax.jit(jax.grad(loss, 1), static_argnums=0)(f, 1.0) for f in (jprim.recompose(loop), loop)
    )
    assert_same(*gradients)


def test_a_derivative_rule_may_be_a_recomposed_loop():
    fn = jax.custom_jvp(plain := lambda x: lax.fori_loop(0, 5, lambda _, x: jnp.sin(x), x))
    fn.defjvp(jprim.recompose(lambda xs, tangents: jax.jvp(plain, xs, tangents)))
    assert_same(jax.grad(fn)(1.0), jax.grad(plain)(1.0))


def test_explain_names_the_line_that_prevents_one_kernel():
    def fn(a):
        def outer(a, _):
            a = lax.fori_loop(0, 5, lambda _, a: jnp.linalg.inv(a), a)
            return jnp.linalg.eigh(a)[1], None

        return lax.scan(outer, a, length=5)[0]

    report, first = jprim.explain(jprim.recompose(fn), normal(3, 3)), fn.__code__.co_firstlineno
    outer, inner = report.loops
    line = lambda offset: f"{__file__}:{first + offset}"
    assert (outer.source, outer.is_one_kernel, outer.obstacle) == (line(5), False, line(3))
    assert "eigh" in outer.reason and "Loops:" in str(report)
    assert (inner.source, inner.is_one_kernel, inner.obstacle) == (line(2), True, None)
    assert not any(loop.is_one_kernel for loop in jprim.explain(fn, normal(3, 3)).loops)


def test_other_platforms_get_the_loop_as_written():
    fn, args = by_hand.newton(6)
    ours, plain = (
        re.findall(
            r"stablehlo\.\w+", jax.jit(f).trace(*args).lower(lowering_platforms=("tpu",)).as_text()
        )
        for f in (jprim.recompose(fn), fn)
    )
    assert sorted(ours) == sorted(plain)


def wave(u):
    """In three dimensions, with two grids, and until a condition holds."""

    def step(state):
        count, before, u = state
        around = sum(jnp.roll(u, shift, axis) for shift in (1, -1) for axis in range(3))
        return count + 1, u, 2 * u - before + 0.1 * (around - 6 * u)

    return lax.while_loop(lambda state: state[0] < 5, step, (0, u, u))[2]


def blur(u, then=lambda u: u):
    """One of its rolls is by nothing."""
    around = lambda u: (jnp.roll(u, (i, j), (0, 1)) for i in (-1, 0, 1) for j in (-1, 0, 1))
    return lax.fori_loop(0, 5, lambda _, u: then(sum(around(u)) / 9), u)


STENCILS = {
    "blur": (blur, (normal(100, 100),)),
    "heat": by_hand.heat(96, 5),
    "rolls": by_hand.gray_scott(96, 4),
    "wave": (wave, (normal(32, 32, 32),)),
}


@pytest.mark.parametrize("name", ["heat", *map(slow, ["rolls", "wave", "blur"])])
def test_a_stencil_stores_no_shifted_grid(name):
    fn, args = STENCILS[name]
    (loop,) = jprim.explain(jprim.recompose(fn), *args).loops
    program = compiled(jprim.recompose(fn), *args)
    shape = ",".join(map(str, args[0].shape))
    assert "stencil" in loop.reason
    assert not re.search(rf"\[{shape}\]\S* (concatenate|scatter)\(", program.as_text())
    assert_same(program(*args), jax.jit(fn)(*args), 1e-5)


NO_GAIN = {
    "a costly function": jnp.sin,
    "a long formula": lambda u: functools.reduce(lambda u, _: u * 0.999 + 0.001, range(200), u),
}


@for_each("then", NO_GAIN)
def test_a_stencil_that_would_not_gain_is_left(then):
    (loop,) = jprim.explain(jprim.recompose(lambda u: blur(u, then)), normal(100, 100)).loops
    assert "stencil" not in loop.reason


@pytest.mark.slow
@pytest.mark.parametrize("name", ["heat", "rolls"])
def test_the_gradient_of_a_stencil(name):
    fn, args = STENCILS[name]
    gradient = lambda fn: jax.grad(
        lambda *u: sum(jnp.sin(y).sum() for y in jax.tree.leaves(fn(*u)))
    )
    for ours in jprim.recompose(gradient(fn)), gradient(jprim.recompose(fn)):
        assert_same(jax.jit(ours)(*args), jax.jit(gradient(fn))(*args), 1e-5)
        assert_no_more_memory(ours, gradient(fn), *args)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["robertson", "optimistix_roots"])
def test_a_librarys_solver_calls_no_lapack_in_its_loops(name):
    with jax.enable_x64(name == "robertson"):
        fn, args = getattr(with_libraries, name)()
        assert jprim.explain(jprim.recompose(fn), *args).loops[-1].is_one_kernel
        program = compiled(jprim.recompose(fn), *args)
        assert 'target="lapack' not in program.as_text()
        assert_same(program(*args), jax.jit(fn)(*args))


@pytest.mark.slow
def test_a_batch_of_lineaxs_solves_and_its_gradient_run_on_kernels():
    import lineax

    def fn(a, b):
        solve = lambda a, b: lineax.linear_solve(lineax.MatrixLinearOperator(a), b).value
        return jnp.sin(jax.vmap(solve)(a, b)).sum()

    args = normal(20, 3, 3) + 5 * np.eye(3, dtype="float32"), normal(20, 3)
    for ours in jprim.recompose(jax.grad(fn)), jax.grad(jprim.recompose(fn)):
        program = compiled(ours, *args)
        assert harness.kernels_in(program) == {"lu", "solve_triangular"}
        assert_same(program(*args), jax.jit(jax.grad(fn))(*args))
