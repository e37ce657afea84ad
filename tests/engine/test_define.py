"""`@op` and its hooks, as a user meets them."""

import copy
import inspect
import pickle
from typing import NamedTuple

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jprim
from tests import harness
from tests.harness import assert_close, ops_in
from tests.optional import nnx

X = np.linspace(0.5, 2, 6, dtype=np.float32).reshape(2, 3)


@jprim.op
def scaled_sine(x, *, factor=2.0):
    """A user's op."""
    return factor * jnp.sin(x)


def test_the_body_alone_is_enough():
    name = "tests.engine.test_define.scaled_sine"
    assert name in jprim.list_ops()
    assert ops_in(jax.grad(lambda x: scaled_sine(x).sum()), X) == [name, f"{name}_grad"]
    assert_close(jax.vmap(scaled_sine, 1, 1)(X), 2 * np.sin(X))
    derivative = scaled_sine
    for wanted in (np.cos(1), -np.sin(1), -np.cos(1), np.sin(1)):
        derivative = jax.grad(derivative)
        assert_close(derivative(1.0), 2 * wanted)


def test_an_op_looks_like_its_function():
    assert (scaled_sine.__name__, scaled_sine.__doc__) == ("scaled_sine", "A user's op.")
    assert str(inspect.signature(scaled_sine)) == "(x, *, factor=2.0)"
    assert list(inspect.signature(jprim.dropout).parameters)[:3] == ["x", "key", "p"]
    assert_close(jax.jit(scaled_sine, static_argnames="factor")(X, factor=3), 3 * np.sin(X))
    with pytest.raises(TypeError, match=r"scaled_sine: .*'scale'"):
        scaled_sine(X, scale=2)


def test_operands_and_outputs_are_pytrees():
    @jprim.op(static="power")
    def combine(pair, power, *rest, absent=None):
        return {
            "sum": pair["a"] + pair["b"] ** power + sum(rest),
            "count": jnp.int32(len(rest)),
            "none": absent,
        }

    out = combine({"a": X, "b": X, "c": None}, 2, X, 1.0)
    assert_close(out, {"sum": 2 * X + X**2 + 1, "count": 2, "none": None})
    gradient = jax.grad(lambda pair: combine(pair, 2)["sum"].sum())({"a": X, "b": X})
    assert_close(gradient, {"a": np.ones_like(X), "b": 2 * X})


def test_an_unused_output_does_not_spoil_the_gradient():
    both = jprim.op(lambda x: (2 * x, jnp.sqrt(x)))
    assert jax.grad(lambda x: both(x)[0])(0.0) == 2


def test_half_types_are_widened_unless_that_is_turned_off():
    def cancel(x):
        return (x + 1024) - 1024, jnp.asarray(x.dtype == jnp.float32)

    x = jnp.bfloat16(1)
    y, was_wide = jprim.op(cancel)(x)
    assert (y, y.dtype, was_wide) == (1, jnp.bfloat16, True)
    assert not jprim.op(cancel, widen=False)(x)[1]


def test_defining_an_op_again_replaces_it():
    first = jprim.op(lambda x: x + 1, name="cell")
    second = jprim.op(lambda x: x + 2, name="cell")
    assert (first(0), second(0), jprim.list_ops().count("cell")) == (1, 2, 1)
    assert pickle.loads(pickle.dumps(second)) is second


@pytest.mark.parametrize(
    "define, error, message",
    [
        (lambda: jprim.op(lambda x: x, name="gelu"), ValueError, "built-in op"),
        (lambda: jprim.op(lambda x: x, static=["y"]), ValueError, "static is 'y'"),
        (lambda: jprim.op(lambda x, **options: x), TypeError, r"\*\*options"),
        (lambda: jprim.op("name"), TypeError, "must be a function"),
        (lambda: scaled_sine.def_kernel(jnp.sin, platform="npu"), ValueError, "platform is 'npu'"),
        (lambda: scaled_sine.grad, AttributeError, "def_backward"),
        (lambda: jprim.implementation("fast"), ValueError, "name is 'fast'"),
    ],
)
def test_bad_definitions_raise(define, error, message):
    with pytest.raises(error, match=message):
        define()


# Options


def test_options_are_compared_by_type_and_value():
    times = jprim.op(lambda x, *, c: x * jax.tree.leaves(c)[0])
    one = jnp.int32(1)
    assert [times(one, c=c).dtype for c in (2, 2.0, [2], [2.0])] == [jnp.int32, jnp.float32] * 2
    assert [bool(jnp.signbit(times(one, c=c))) for c in (0.0, -0.0)] == [False, True]


def test_options_must_be_static():
    with pytest.raises(TypeError, match="scaled_sine: factor is traced"):
        jax.jit(lambda factor: scaled_sine(X, factor=factor))(2.0)
    with pytest.raises(TypeError, match=r"factor is .*must be hashable"):
        scaled_sine(X, factor=np.ones(3))


# What a body may not do


@pytest.mark.parametrize(
    "transform", [jax.grad, jax.jit, lambda f: lambda w: jax.vmap(f)(jnp.ones(2))]
)
def test_a_body_may_not_close_over_a_tracer(transform):
    with pytest.raises(TypeError, match="closes over a traced value"):
        transform(lambda w: jprim.op(lambda x: x * w)(1.0))(2.0)


def test_a_body_may_close_over_constants():
    weighted = jprim.op(lambda x: x * jnp.asarray(X))
    assert_close(jax.jit(jax.grad(lambda x: weighted(x).sum()))(X), X)
    assert_close(jax.jit(jprim.decompose(jax.jit(weighted)))(X), X * X)


def test_a_body_may_not_have_effects():
    with pytest.raises(TypeError, match="effect"):
        jprim.op(lambda x: (jax.debug.print("{}", x), x)[1])(X)


@pytest.mark.parametrize("body", [lambda x: lax.pmean(x, "i"), lambda x: x + lax.axis_index("i")])
def test_a_body_may_not_have_collectives(body):
    mesh = jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Auto,))
    spec = jax.P("i")
    for wrap in (
        lambda f: f,
        lambda f: jax.vmap(f, axis_name="i"),
        lambda f: jax.jit(jax.shard_map(f, mesh=mesh, in_specs=spec, out_specs=spec)),
    ):
        with pytest.raises(TypeError, match="collective"):
            wrap(jprim.op(body))(X)


# Hooks


def test_the_shape_rule_owns_the_errors_and_must_agree_with_the_body():
    total = jprim.op(lambda x: x.sum(0), name="total")
    assert total(X).shape == (3,)

    @total.def_shape
    def _(x):
        if x.ndim != 2:
            raise ValueError("x must be a matrix.")
        return jax.ShapeDtypeStruct(x.shape[:1], x.dtype)

    with pytest.raises(ValueError, match=r"^total: x must be a matrix"):
        total(X[0])
    with pytest.raises(
        ValueError, match=r"^total: the shape rule gives float32\[2\].*float32\[3\]"
    ):
        total(X)


class Product(NamedTuple):
    y: jax.Array
    exp_x: jax.Array


def exp_product():
    return jprim.op(lambda x, w: Product(jnp.exp(x) * w, jnp.exp(x)), name="exp_product")


def test_the_backward_rule_gets_what_it_saves_and_is_told_what_is_needed():
    product, seen = exp_product(), []

    @product.def_backward(saves=("w", "exp_x"))
    def _(grad, x, w, *, exp_x, needs):
        seen.append((type(x), needs))
        return {"x": 100 * (grad.y * w + grad.exp_x) * exp_x}

    loss = lambda x, w: product(x, w).y.sum()
    assert_close(jax.grad(loss)(X, X), 100 * np.exp(X) * X)
    assert_close(jax.grad(loss, (0, 1))(X, X), (100 * np.exp(X) * X, np.exp(X)))
    assert seen == [(jax.ShapeDtypeStruct, {"x"}), (jax.ShapeDtypeStruct, {"x", "w"})]
    assert_close(
        jax.grad(lambda x: jax.vmap(loss, (None, 0))(x, X).sum())(X[0]),
        100 * np.exp(X[0]) * X.sum(0),
    )
    assert_close(jax.grad(jax.grad(loss))(0.5, 2.0), 100 * 100 * 2 * np.exp(0.5))


@pytest.mark.parametrize(
    "result, saves, error, message",
    [
        (lambda g: (g.y, g.y), None, TypeError, "must return a dict"),
        (lambda g: {"z": g.y}, None, TypeError, r"the keys \['z'\]"),
        (lambda g: {"x": g.y[0]}, None, ValueError, r"gradient of x has shape \(3,\)"),
        (lambda g: {}, ["exp"], ValueError, "saves is 'exp'"),
    ],
)
def test_a_wrong_backward_rule_raises(result, saves, error, message):
    product = exp_product()
    product.def_backward(lambda grad, *_, **__: result(grad), saves=saves)
    with pytest.raises(error, match=f"exp_product.*{message}"):
        jax.grad(lambda x: product(x, X).y.sum())(X)


def marked_op():
    """An op whose kernel gives itself away. It fits matrices, and wins from 4 elements."""
    marked = jprim.op(lambda x: x, name="marked")
    marked.def_kernel(
        lambda x: x + 100,
        fits=lambda x: None if x.ndim == 2 else "x is no matrix",
        wins=lambda x: None if x.size >= 4 else "x is small",
    )
    marked.def_kernel(lambda x: x - 1, platform="gpu")
    return marked


@pytest.mark.parametrize(
    "implementation, shape, uses_kernel",
    [
        ("auto", (2, 2), True),
        ("auto", (1, 1), False),
        ("auto", (4,), False),
        ("native", (1, 1), True),
        ("decomposition", (2, 2), False),
    ],
)
def test_the_choice_of_kernel(implementation, shape, uses_kernel):
    marked, x = marked_op(), np.zeros(shape, np.float32)
    with jprim.implementation(implementation):
        assert (marked(x) == 100 * uses_kernel).all()
        assert (jax.vmap(marked)(x[None]) == 100 * uses_kernel).all()
        with jax.disable_jit():
            assert (marked(x) == 100 * uses_kernel).all()
        assert (jprim.explain(marked, x).rows[0].implementation == "native") == uses_kernel


def test_the_choice_is_made_at_the_call_and_is_part_of_the_cache_key():
    marked = marked_op()

    @jax.jit
    def both(x):
        with jprim.implementation("decomposition"):
            plain = marked(x)
        return plain.max(), marked(x).max()

    x = np.zeros((2, 2), np.float32)
    assert both(x) == (0, 100)
    with jprim.implementation("decomposition"):
        assert both(x) == (0, 0)
    with (
        jprim.implementation("native"),
        pytest.raises(ValueError, match=r"^marked: .*x is no matrix"),
    ):
        both(x[0])


def test_a_gradient_keeps_the_choice_of_its_op():
    def loss(x):
        with jprim.implementation("decomposition"):
            y = jprim.layer_norm(x)
        with jprim.implementation("native"):
            return jprim.gelu(y).sum()

    assert harness.run(jax.value_and_grad(loss), np.ones((64, 256), np.float32))[1] == {
        "gelu",
        "gelu_grad",
    }


def test_a_wrong_kernel_raises():
    wrong = jprim.op(lambda x: x, name="wrong")
    wrong.def_kernel(lambda x: x[0])
    with pytest.raises(ValueError, match=r"^wrong: the kernel gives float32\[3\]"):
        wrong(X)
    wrong.def_kernel(lambda x: x, fits=lambda x: True)
    with pytest.raises(TypeError, match="returned True"):
        wrong(X)


def test_a_kernel_without_a_batching_rule_gives_way_under_vmap():
    unbatched = jprim.op(lambda x: 2 * x)
    unbatched.def_kernel(lambda x: jax.pure_callback(lambda x: 2 * x, x, x))
    assert_close(jax.vmap(unbatched)(X), 2 * X)
    assert "vmap" in jprim.explain(jax.vmap(unbatched), X).rows[0].reason


def test_ops_in_a_body_keep_their_kernels():
    block = jprim.op(lambda x: jprim.gelu(jprim.layer_norm(x)), name="block")
    with jprim.implementation("native"):
        _, kernels = harness.run(jax.value_and_grad(lambda x: block(x).sum()), X)
    assert kernels == {"gelu", "gelu_grad", "layer_norm", "layer_norm_grad"}


# Living with the rest of JAX


def test_contexts_entered_inside_jit_reach_the_body_and_its_derivatives():
    level = jax.make_user_context(1.0)
    scaled = jprim.op(lambda x: x * level.value)

    def loss(x):
        with level(5.0), jax.default_matmul_precision("highest"):
            return jprim.linear(scaled(x), X.T).sum()

    both = jax.jit(jax.value_and_grad(loss))
    assert_close(both(X)[1], np.tile(5 * X.sum(0), (2, 1)))
    products = [line for line in both.lower(X).as_text().splitlines() if "dot_general" in line]
    assert len(products) == 2 and all("HIGHEST" in line for line in products)


def test_ops_apply_to_tangents():
    @jax.custom_jvp
    def doubled(x):
        return 2 * x

    doubled.defjvp(lambda x, t: (2 * x[0], jprim.add(t[0], t[0])))
    assert jax.grad(doubled)(1.0) == 2

    matrix, b = np.float32([[3, 1], [0, 2]]), np.float32([1, 2])
    solve = lambda b: jax.scipy.sparse.linalg.gmres(lambda x: jprim.linear(x, matrix), b)[0]
    assert_close(jax.jit(jax.jacrev(solve))(b), np.linalg.inv(matrix).T)


def test_backward_ops_transpose():
    _, pullback = jax.vjp(jprim.softmax, X)
    (pushed,) = jax.linear_transpose(pullback, X)((X,))
    assert_close(pushed, jax.jvp(jax.nn.softmax, (X,), (X,))[1])


def test_hessians_see_saved_outputs():
    for ours, theirs in ((jprim.softmax, jax.nn.softmax), (jprim.layer_norm, jax.nn.standardize)):
        a, b = (
            jax.jit(jax.hessian(lambda x, f=f: jnp.sin(3 * f(x)).sum()))(X[0] ** 2)
            for f in (ours, theirs)
        )
        assert_close(a, b)


def test_scan_stores_only_what_gradients_need():
    def loss(x):
        step = lambda x, _: (jprim.mean(jprim.subtract(x, 1.0), ()), None)
        return lax.scan(step, x, length=1000)[0].sum()

    assert "1000x2x3" not in jax.jit(jax.grad(loss)).lower(X).as_text()


def test_a_checkpoint_policy_can_name_an_op():
    def counts(policy):
        fn = jax.checkpoint(lambda x: jnp.sin(jprim.gelu(x)).sum(), policy=policy)
        return ops_in(jax.grad(fn), X).count("gelu")

    assert (
        counts(None),
        counts(lambda primitive, *_, **__: primitive is jprim.gelu.primitive),
    ) == (2, 1)


@pytest.mark.parametrize("op", [jprim.sqrt, jprim.softmax], ids=repr)
def test_debug_nans(op):
    x = np.full((4, 64), -np.inf, np.float32)
    with jax.debug_nans(True):
        for fn in (op, jax.jit(op)):
            with pytest.raises(FloatingPointError):
                fn(x)


def test_weak_types_and_memory_spaces_survive():
    assert jax.typeof(jprim.add(1.0, 2.0)).weak_type
    assert jprim.add(jnp.ones(2, jnp.bfloat16), 2.0).dtype == jnp.bfloat16
    spaces = lambda fn: (
        jax.make_jaxpr(lambda x: fn(jax.device_put(x, jax.memory.Space.Host)))(X)
        .out_avals[0]
        .memory_space
    )
    assert spaces(jprim.sqrt) == spaces(jnp.sqrt) == jax.memory.Space.Host


def test_flax_variables_are_operands():
    assert_close(jprim.layer_norm(X, nnx.Param(jnp.full(3, 2.0))), 2 * jprim.layer_norm(X))
    assert_close(jprim.embedding(1, nnx.Param(jnp.asarray(X))), X[1])


@pytest.mark.parametrize("op", [jprim.gelu, jprim.dropout, scaled_sine], ids=repr)
def test_copies_are_the_op_itself(op):
    assert copy.deepcopy({"activation": op})["activation"] is op
    assert pickle.loads(pickle.dumps(op)) is pickle.loads(cloudpickle.dumps(op)) is op


@pytest.mark.slow
def test_importing_starts_no_backend_and_the_environment_sets_the_default():
    script = (
        "import jax, jprim; jax.config.update('jax_num_cpu_devices', 3);"
        "x = jax.numpy.ones((99, 99));"
        "print(jax.device_count(), jprim.explain(jprim.softmax, x).rows[0].reason)"
    )
    output = harness.python(script, JPRIM_IMPLEMENTATION="decomposition")
    assert output.stdout == '3 implementation("decomposition") is set\n'


def test_an_op_that_reads_a_linear_operand_transposes_if_it_says_so():
    query = X.reshape(3, 1, 2)
    attend = lambda value: jprim.dot_product_attention(query, query, value, is_causal=True)
    theirs = lambda value: jax.nn.dot_product_attention(query, query, value, is_causal=True)
    assert_close(jax.linear_transpose(attend, query)(query), jax.vjp(theirs, query)[1](query))


def test_a_python_integer_that_is_too_large_raises():
    with pytest.raises(ValueError, match=f"^add: y is {2**70}, too large"):
        jprim.add(X, 2**70)
