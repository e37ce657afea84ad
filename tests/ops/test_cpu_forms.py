"""The forms that try plain JAX's formula first. Here they take arrays of any size."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jprim
from jprim.ops.forms import optimistic
from tests.ops import cases, test_hard_inputs, test_values
from tests.ops.hard_inputs import test_lost_digits, test_normalization, test_reduction
from tests.ops.test_forms import STANDARDIZE, assert_standardized, compute, each_run, hard_rows

ROW_WISE = STANDARDIZE | {"softmax": jprim.softmax, "p_norm": lambda x: jprim.p_norm(x, axis=-1)}


@pytest.fixture(scope="module", autouse=True)
def at_any_size():
    # Compiled programs are cached without regard to the patch.
    jax.clear_caches()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(optimistic, "LEAST_SIZE", 1)
        yield
    jax.clear_caches()


@pytest.fixture(autouse=True)
def without_kernels():
    with jprim.implementation("decomposition"):
        yield


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "name", ["layer_norm", "group_norm", "instance_norm", "batch_norm", "softmax", "p_norm"]
)
def test_values_and_gradients(name, dtype):
    test_values.check_samples(cases.ALL[name], cases.ALL[name].samples, jnp.dtype(dtype))


@pytest.mark.thorough
@pytest.mark.parametrize(
    "run",
    [
        *each_run(test_hard_inputs, "layer_norm", "softmax"),
        *each_run(test_normalization, "any_mean", "constant_row", "half", "spoil"),
        *each_run(test_reduction, "p_norm"),
        *each_run(test_lost_digits, "confident_class", "outlier"),
    ],
)
def test_hard_inputs_of_the_bodies(run):
    run()


@pytest.mark.parametrize("norm", STANDARDIZE.values(), ids=STANDARDIZE)
def test_an_outlier_anywhere_costs_no_digits(norm):
    assert_standardized(compute(norm, hard_rows()), hard_rows())


@pytest.mark.parametrize("fn", ROW_WISE.values(), ids=ROW_WISE)
def test_a_hard_row_changes_no_bit_of_the_others(fn):
    easy = np.random.default_rng(0).standard_normal((8, 256), np.float32)
    mixed = np.concatenate([np.full((1, 256), np.inf, np.float32), easy[1:]])
    program = jax.jit(fn).lower(easy).compile()
    assert " conditional(" in program.as_text()
    np.testing.assert_array_equal(program(mixed)[1:], program(easy)[1:])


@pytest.mark.parametrize("gap", [5, 12, 17, 30])
def test_a_confident_slope_keeps_its_digits(gap):
    x, grad = np.float32([0, gap, 0]), np.float32([0.1, 0.7, -0.7])
    other = np.exp(-gap) / (1 + 2 * np.exp(-gap))
    slopes = compute(lambda x, grad: jax.vjp(jprim.softmax, x)[1](grad * 3)[0], x, grad)
    np.testing.assert_allclose(slopes[1], (1 - 2 * other) * other * 6, 1e-5)
