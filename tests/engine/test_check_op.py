"""`check_op` passes a right op, and names each fault of a wrong one."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jprim
from jprim.testing import check_op
from tests import harness

RNG = np.random.default_rng(0)
X, GAIN = RNG.standard_normal((2, 3), np.float32), RNG.standard_normal(3, np.float32)
CHECKS = ["shape", "values", "gradients", "higher_order", "vmap", "export", "kernel"]


def reference(x, gain, *, shift=0.0):
    return np.tanh(x + shift) * gain


def backward(grad, x, gain, *, needs, shift):
    squashed = jnp.tanh(x + shift)
    rows = tuple(range(x.ndim - 1))
    return {"x": grad * gain * (1 - squashed**2), "gain": (grad * squashed).sum(rows)}


def kernel(x, gain, *, shift):
    return (2 * jax.nn.sigmoid(2 * (x + shift)) - 1) * gain


def squash(shape=lambda x, gain, *, shift: x, rule=backward, forward=kernel, grad=backward):
    @jprim.op(name="squash")
    def op(x, gain, *, shift=0.0):
        return jnp.tanh(x + shift) * gain

    op.def_shape(shape)
    op.def_backward(rule)
    op.def_kernel(forward, wins=lambda *_, **__: "it is never faster")
    op.grad.def_kernel(grad)
    return op


def wrong_shape(x, gain, *, shift):
    return gain


def wrong_backward(*args, **kwargs):
    gradients = backward(*args, **kwargs)
    return gradients | {"gain": 1.001 * gradients["gain"]}


def wrong_kernel(x, gain, *, shift):
    return kernel(x, gain, shift=0.0)


def only(*names):
    return [name for name in CHECKS if name not in names]


def failures(op, args=(X, GAIN), kwargs=None, **options):
    """What the error says of each check that it lists."""
    with pytest.raises(AssertionError, match=f"^{op.name} failed") as caught:
        check_op(op, args, {"shift": 0.5} if kwargs is None else kwargs, **options)
    _, *parts = re.split(r"^- (\w+): ", str(caught.value), flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def test_a_right_op_passes_every_check():
    assert check_op(squash(), (X,), {"gain": GAIN, "shift": 0.5}, reference=reference) == CHECKS


def test_three_faults_are_all_reported_and_fail_only_their_own_checks():
    op = squash(wrong_shape, wrong_backward, wrong_kernel, wrong_backward)
    found = failures(op, reference=reference)
    assert list(found) == ["shape", "gradients", "higher_order", "kernel"]
    assert "the shape rule gives float32[3], but the decomposition gives" in found["shape"]
    assert found["gradients"].startswith("the gradient of gain differs from finite differences")
    assert "gradient of x" not in found["gradients"]
    assert "forward over forward" not in found["higher_order"]
    assert "squash's kernel wrong_kernel: 6 of 6 elements are off" in found["kernel"]
    assert "squash_grad" not in found["kernel"]
    with pytest.raises(ValueError, match="the shape rule gives"):
        op(X, GAIN)


@pytest.mark.parametrize(
    "shape",
    [
        lambda x, gain, *, shift: jax.ShapeDtypeStruct((x.shape[0], 3), x.dtype),
        lambda x, gain, *, shift: x.update(shape=tuple(map(int, x.shape))),
    ],
    ids=["a fixed size", "int of a size"],
)
def test_a_shape_rule_that_is_wrong_only_for_other_sizes(shape):
    assert list(failures(squash(shape), skip=only("shape", "export"))) == ["export"]


def test_a_body_that_takes_no_symbol():
    @jprim.op(name="unrolled")
    def unrolled(x):
        return sum(x[i] for i in range(len(x)))

    assert (
        "no size can be symbolic" in failures(unrolled, (GAIN,), {}, skip=only("export"))["export"]
    )
    assert check_op(unrolled, (X,), skip=only("export")) == ["export"]


def test_a_body_that_differs_from_the_reference():
    found = failures(squash(), reference=lambda x, gain, shift: x * gain, skip=only("values"))
    assert found["values"].startswith("the output differs from the reference")


def test_tolerances():
    options = {"reference": lambda x, gain: reference(x, gain) + 1e-3, "skip": only("values")}
    assert list(failures(squash(), kwargs={}, **options)) == ["values"]
    assert check_op(squash(), (X, GAIN), atol=2e-3, **options) == ["values"]
    assert check_op(squash(), (X, GAIN), rtol=0.5, **options) == ["values"]


@pytest.mark.parametrize("check", ["gradients", "kernel"])
def test_a_tiny_gradient_is_held_to_its_own_size(check):
    def faint(factor):
        op = jprim.op(lambda x, gain: jnp.tanh(x) + 1e-7 * jnp.sin(gain), name="faint")

        def rule(grad, x, gain, *, needs, factor=1):
            slope = factor * 1e-7 * jnp.cos(gain)
            return {"x": grad / jnp.cosh(x) ** 2, "gain": grad.sum(0) * slope}

        scaled = functools.partial(rule, factor=factor)
        op.def_backward(scaled if check == "gradients" else rule)
        op.grad.def_kernel(scaled)
        return op

    skip = [*only(check), "form"]
    assert check_op(faint(1), (X, GAIN), skip=skip) == [check]
    assert "gradient of gain" in failures(faint(1.3), kwargs={}, skip=skip)[check]


def test_the_harness_holds_a_small_array_to_its_own_size():
    small, cancelled = np.float32([1e-4, -2e-4]), np.float32([1e-8, 0])
    for compare in harness.assert_close, harness.assert_close_to_scale:
        compare([X, small, -cancelled], [X, small, cancelled])
        with pytest.raises(AssertionError):
            compare([X, 1.01 * small], [X, small])
        with pytest.raises(AssertionError):
            compare(-cancelled, cancelled)


def test_a_wrong_gradient_kernel():
    found = failures(squash(grad=wrong_backward), skip=only("kernel"))["kernel"]
    assert "gradient of gain differs from the decomposition with squash_grad's kernel" in found


@pytest.mark.thorough
def test_a_gradient_that_is_wrong_only_when_no_other_is_needed():
    def forgetful(*args, needs, shift):
        return (backward if "x" in needs else wrong_backward)(*args, needs=needs, shift=shift)

    for name, op in {"gradients": squash(rule=forgetful), "kernel": squash(grad=forgetful)}.items():
        found = failures(op, skip=only(name))[name]
        assert re.match("the gradient of gain differs .* when it is the only one needed", found)


def test_faults_are_found_however_small_the_values():
    op = squash(rule=wrong_backward, forward=wrong_kernel)
    found = failures(op, (X, 1e-8 * GAIN), skip=only("kernel"))
    assert "wrong_kernel" in found["kernel"]
    faint = jprim.op(lambda x: 1e-8 * jnp.sin(x), name="faint")
    faint.def_backward(lambda grad, x, needs: {"x": 1.001e-8 * grad * jnp.cos(x)})
    assert list(failures(faint, (X,), {}, skip=only("gradients"))) == ["gradients"]


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("body", "x"),
    [(jnp.log, 1e-7 * np.abs(X)), (lambda x: jnp.sin(x) + 1e4, X), (jnp.sqrt, 1e8 * np.abs(X))],
    ids=["small operands", "a large offset", "large operands"],
)
def test_differences_suit_the_size_of_the_values(body, x):
    derivatives = ["gradients", "higher_order"]
    op = jprim.op(lambda x: body(x), name="scaled")
    assert check_op(op, (x,), skip=only(*derivatives)) == derivatives


def test_a_kernel_that_raises_hides_no_other():
    op = squash(forward=lambda x, gain, *, shift: gain)
    op.def_kernel(wrong_kernel)
    found = failures(op, skip=only("kernel"))["kernel"]
    assert "raises ValueError: squash: the kernel gives float32[3]" in found
    assert "wrong_kernel" in found


def test_a_kernel_that_does_not_fit_is_not_counted_as_checked():
    assert check_op(jprim.add, (np.int32(X), np.int32(GAIN)), skip=only("kernel")) == []


@pytest.mark.thorough
def test_a_kernel_that_is_wrong_only_under_vmap():
    def flat(x, gain, *, shift):
        first_axis = lambda x, gain: np.tanh(x + shift) * gain.reshape(-1, 3)[0]
        return jax.pure_callback(first_axis, x, x, gain, vmap_method="broadcast_all")

    found = failures(squash(forward=flat), skip=only("kernel", "vmap"))
    assert list(found) == ["kernel"]
    assert "kernel flat under vmap" in found["kernel"]


def test_a_wrong_fold_rule():
    @jprim.op(name="centered")
    def centered(x):
        return x - x.mean(0)

    centered.def_fold(lambda mapped, x: {})
    assert "when x is mapped" in failures(centered, (X,), {}, skip=only("vmap"))["vmap"]


@pytest.mark.thorough
def test_a_wrong_custom_jvp_in_the_body():
    inner = jax.custom_jvp(jnp.sin)
    inner.defjvps(lambda tangent, y, x: tangent * y)
    op = jprim.op(lambda x: inner(x), name="sine")
    found = failures(op, (X,), {}, skip=only("gradients", "higher_order"))
    assert "differs in its tangent" in found["higher_order"]
    assert "gradient of x" in found["gradients"]


@pytest.mark.thorough
def test_an_op_without_float64_is_held_to_autodiff():
    @jprim.op(name="single")
    def single(x):
        return jnp.sin(x.astype(jnp.float32))

    derivatives = ["gradients", "higher_order"]
    single.def_backward(lambda grad, x, needs: {"x": grad * jnp.cos(x)})
    assert check_op(single, (X,), skip=only(*derivatives)) == derivatives
    single.def_backward(lambda grad, x, needs: {"x": grad * jnp.sin(x)})
    assert list(failures(single, (X,), {}, skip=only(*derivatives))) == derivatives


@pytest.mark.thorough
def test_pytrees_keys_integers_half_types_and_a_detached_output():
    @jprim.op(name="mixed")
    def mixed(layer, rows, key):
        y = jnp.exp(layer["x"][rows]) * layer["gain"]
        return {"y": y, "mean": lax.stop_gradient(y.mean()), "bits": jax.random.key_data(key)}

    layer = {"x": X.astype(jnp.bfloat16), "gain": jnp.asarray(GAIN, jnp.bfloat16)}
    ran = check_op(mixed, (layer, np.array([1, 0, 1, 1]), jax.random.key(0)))
    assert ran == only("values", "kernel")


@pytest.mark.thorough
def test_an_op_without_gradients():
    assert check_op(jprim.any, (X > 0,), reference=np.any) == ["shape", "values", "vmap", "export"]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: check_op(jnp.tanh, (X,)), TypeError, "check_op: op is .* decorate it"),
        (lambda: check_op(jprim.sqrt, X), TypeError, r"check_op: args is a ndarray.* \(x,\)"),
        (lambda: check_op(jprim.sqrt, (2.0,)), ValueError, "check_op: the arguments hold no array"),
        (lambda: check_op(jprim.sqrt, (X,), skip="grad"), ValueError, "skip is 'grad'.*gradients"),
        (lambda: check_op(jprim.sqrt, (X,), rtol=-1), ValueError, "check_op: rtol is -1"),
        (lambda: check_op(jprim.sqrt, (X,), symbolic_shapes=[]), ValueError, "one for each"),
        (lambda: check_op(jprim.add, (X, X.T)), ValueError, "^add: "),
        (lambda: check_op(squash(wrong_shape), (X, GAIN), skip="shape"), ValueError, "shape rule"),
        (lambda: check_op(jprim.sqrt, (X,), reference=np.add), TypeError, "^add"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
