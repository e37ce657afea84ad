"""`freeze` with `compute=` and with 4-bit weights, against float64 on the same rounded weights."""

import jax.numpy as jnp
import numpy as np
import pytest

import jprim
from jprim.kernels.cpu import library
from tests import harness
from tests.passes.judge.helpers import normal

slow = lambda *values: pytest.param(*values, marks=pytest.mark.slow)
WAYS = [("int8", "int8"), ("int4", "int8"), slow("int4", None)]


def dense(kernel, x):
    return x @ kernel


def reasons(frozen, x):
    return " ".join(row.reason for row in jprim.explain(frozen, x).rows)


def stored_values(frozen, inputs):
    """One-hot rows are rounded to themselves, and so read the weights out."""
    return np.float64(frozen(np.eye(inputs, dtype="float32")))


@pytest.mark.parametrize("weights, compute", WAYS)
def test_products_of_every_size_of_tile(weights, compute):
    kernel = normal(1100, 37)
    frozen = jprim.freeze(dense, kernel, weights=weights, compute=compute)
    stored = stored_values(frozen, len(kernel))
    assert np.linalg.norm(stored - kernel) < {"int8": 0.01, "int4": 0.09}[weights] * np.linalg.norm(
        kernel
    )
    bits = 8 if weights == "int8" and library.multiplies_bytes() else 16
    for rows in 1, 2, 5, 157:
        x = normal(rows, len(kernel))
        y, kernels = harness.run(frozen, x)
        assert kernels == {"linear_fused"}
        step = abs(x).max(1, keepdims=True) / {8: 127, 16: 8191}[bits] if compute else 1e-6
        assert (abs(y - x @ stored) < 2 * step * np.linalg.norm(stored, axis=0)).all()
    arithmetic = f" in integers of {bits} bits" * bool(compute)
    assert f"product{arithmetic} with packed {weights} weights" in reasons(frozen, x)


@pytest.mark.parametrize("weights", ["int8", slow("int4")])
def test_the_largest_sums_do_not_overflow_and_what_is_not_finite_shows(weights):
    x = np.ones((6, 4096), "float32") * np.float32([[1], [-3e30], [0], [1e-30], [1], [1]])
    x[4, 7], x[5, 9] = np.inf, np.nan
    frozen = jprim.freeze(dense, np.ones((4096, 16), "float32"), weights=weights, compute="int8")
    y = np.asarray(frozen(x))
    np.testing.assert_allclose(y[:4], np.broadcast_to(4096 * x[:4, :1], (4, 16)), 4e-3)
    assert np.isnan(y[4:]).all()


@pytest.mark.parametrize("channels", [[3], slow([3, 4, 5, 77, 200, 255])])
def test_outlier_channels_leave_the_others_their_digits(channels):
    kernel, x = normal(256, 64), normal(8, 256)
    kernel[channels], x[:, channels] = 0, 300
    y = jprim.freeze(dense, kernel, compute="int8")(x)
    assert np.linalg.norm(y - x @ kernel) < 0.02 * np.linalg.norm(x @ kernel)


@pytest.mark.parametrize("weights, compute", [slow("int8", "int8"), ("int4", None)])
def test_a_tied_table_is_stored_once_for_both_its_uses(weights, compute):
    def model(table, ids, x):
        return table[ids], x @ table.T

    table, args = normal(90, 72), (np.arange(90), np.eye(72, dtype="float32"))
    frozen = jprim.freeze(model, table, weights=weights, compute=compute)
    rows, columns = frozen(*args)
    assert [matrix.stored for matrix in jprim.explain(frozen, *args).weights] == [weights]
    np.testing.assert_allclose(rows, columns.T, 1e-6)
    assert 0 < abs(rows - table).max() < {"int8": 0.02, "int4": 0.5}[weights]


@pytest.mark.parametrize("has_instructions", [False, True])
def test_bfloat16_goes_to_xla_where_the_processor_has_instructions(monkeypatch, has_instructions):
    monkeypatch.setattr(library, "multiplies_bfloat16", lambda: has_instructions)
    rounded = lambda x: np.float64(x.astype(jnp.bfloat16))
    kernel, many = normal(96, 40), normal(70, 96)
    frozen = jprim.freeze(dense, kernel, compute="bfloat16")
    for x in many, many[:2]:
        y, kernels = harness.run(frozen, x)
        is_xlas = has_instructions and x is many
        assert kernels == (set() if is_xlas else {"linear_fused"})
        assert ("own instructions" if is_xlas else "in float32") in reasons(frozen, x)
        np.testing.assert_allclose(y, (rounded(x) if is_xlas else x) @ rounded(kernel), atol=1e-4)


@pytest.mark.parametrize("weights, compute", [("float16", "int8"), ("int4", "bfloat16")])
def test_an_impossible_combination_lists_the_possible_ones(weights, compute):
    with pytest.raises(ValueError, match="compute='int8' with weights='int4', compute='bfloat16'"):
        jprim.freeze(dense, normal(8, 8), weights=weights, compute=compute)
    with pytest.raises(ValueError, match="compute is 'int4', but must be one of None, 'int8'"):
        jprim.freeze(dense, normal(8, 8), compute="int4")


def test_a_matrix_with_one_outlier_is_still_narrowed():
    kernel, x = normal(512, 128, spread=0.03), normal(4, 512)
    kernel[7] /= 4
    kernel[7, 9] = 4
    frozen = jprim.freeze(dense, kernel, compute="int8")
    assert [matrix.stored for matrix in jprim.explain(frozen, x).weights] == ["int8"]
    assert (
        np.linalg.norm(frozen(x) - x @ kernel, axis=0) < 0.1 * np.linalg.norm(x @ kernel, axis=0)
    ).all()
