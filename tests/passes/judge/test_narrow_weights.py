"""Only weights are narrowed, only as far as they bear it, and the same way for every call."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jprim
from tests.passes.judge.helpers import assert_same, for_each, normal

# The error that each type may add to a product, over the product's spread.
ERRORS = {"float16": 0.001, "bfloat16": 0.005, "int8": 0.02}
for_each_type = pytest.mark.parametrize("weights", ERRORS)

RATES = 10000 ** -np.linspace(0, 1, 32, dtype="f")
ANGLES = np.outer(np.arange(2048), RATES).astype("f")
BASIS = np.cos(2 * np.pi * np.outer(np.arange(256), np.arange(128)) / 256).astype("f")
POSITIONS = np.arange(2048)
CONSTANTS = {
    "rotary rates": (
        lambda p: jnp.matmul(p[:, None], RATES[None], precision="highest"),
        POSITIONS / 1,
    ),
    "a table of angles": (lambda p: jnp.asarray(ANGLES)[p], POSITIONS),
    "a computed table": (lambda p: jnp.outer(jnp.arange(2048.0), RATES)[p], POSITIONS),
    "a Fourier basis": (lambda x: x @ BASIS, BASIS.T[10:11]),
    "a computed basis": (lambda x: x @ jnp.sin(jnp.outer(jnp.arange(256.0), RATES)), BASIS.T[:8]),
}


def layer(w, x):
    return x @ w


def relative_error(actual, wanted, axis=None):
    """The root of the mean square, over that of the wanted values; the worst along other axes."""
    squares = np.square(np.float64(actual) - wanted), np.square(np.float64(wanted))
    return np.sqrt(squares[0].mean(axis) / squares[1].mean(axis)).max()


def stored(frozen, *args):
    return [record.stored for record in jprim.explain(frozen, *args).weights]


@for_each_type
@for_each("fn, x", CONSTANTS)
def test_a_constant_that_is_no_weight_stays_exact(fn, x, weights):
    w, features = normal(128, 128), normal(4, 128)
    frozen = jprim.freeze(lambda w, features, x: (features @ w, fn(x)), w, weights=weights)
    product, result = frozen(features, x)
    assert_same(result, jax.jit(fn)(x), 1e-5)
    assert 1e-5 < relative_error(product, features @ w) < ERRORS[weights]


def with_one(w, place, factor):
    w[place] *= factor
    return w


def in_other_units(factor):
    return with_one(normal(128, 128), 0, factor), with_one(normal(16, 128), np.s_[:, 0], 1 / factor)


# The weights, and inputs for them.
MATRICES = {
    "beyond float16": (normal(128, 128, spread=1e5), normal(16, 128)),
    "below float16": (normal(128, 128, spread=1e-8), normal(16, 128)),
    "subnormal in float16": (normal(128, 128, spread=1e-6), normal(16, 128)),
    "beyond bfloat16": (np.full((128, 128), 3.4e38, "f"), abs(normal(16, 128, spread=1e-10))),
    "one huge weight": (
        with_one(normal(128, 128), (0, 0), 1e6),
        with_one(normal(16, 128), np.s_[:, 0], 0),
    ),
    "one input in large units": in_other_units(1e3),
    "one input in tiny units": in_other_units(1e-9),
    "one tiny output": (with_one(normal(128, 128), np.s_[:, 0], 1e-9), normal(16, 128)),
}


@for_each_type
@for_each("w, x", MATRICES)
def test_every_output_of_an_awkward_matrix_stays_accurate(w, x, weights):
    frozen = jprim.freeze(layer, w, weights=weights)
    assert relative_error(frozen(x), np.float64(x) @ w, axis=0) < 2 * ERRORS[weights]
    (record,) = jprim.explain(frozen, x).weights
    assert record.stored == weights or record.reason


@for_each_type
def test_every_feature_of_an_awkward_table_stays_accurate(weights):
    table = with_one(with_one(normal(512, 128), np.s_[:, 0], 1e6), 7, 1e-9)
    rows = jprim.freeze(lambda table, ids: table[ids], table, weights=weights)(np.arange(512))
    assert relative_error(rows, table, axis=0) < 2 * ERRORS[weights]
    # A row's error is measured with each feature in its own units.
    units = abs(table).max(0)
    assert relative_error(rows / units, table / units, axis=1) < 2 * ERRORS[weights]


@for_each_type
def test_zeros_and_weights_that_are_not_finite_stay_what_they_are(weights):
    w, x = with_one(normal(128, 128), np.s_[:, 0], 0), normal(16, 128)
    w[5, 1], w[5, 2] = np.inf, np.nan
    result = jprim.freeze(layer, w, weights=weights)(x)
    assert not result[:, 0].any()
    assert_same(result, jax.jit(layer)(w, x), 2 * ERRORS[weights])


def test_the_report_says_which_matrix_needed_care():
    params = {"ordinary": normal(128, 128), "awkward": with_one(normal(128, 128), 0, 1e6)}
    fn = lambda params, x: (x @ params["ordinary"], x @ params["awkward"])
    records = jprim.explain(jprim.freeze(fn, params, weights="int8"), normal(4, 128)).weights
    ordinary, awkward = (next(x for x in records if name in x.name) for name in params)
    assert ordinary.stored == "int8"
    assert awkward.reason and awkward.reason != ordinary.reason


@pytest.mark.parametrize("weights", [None, "bfloat16", "int8"])
@pytest.mark.slow
def test_a_result_does_not_depend_on_the_calls_before_it(weights):
    def fn(w, x):
        if x.dtype == np.int32:
            return w[x]
        return x @ w if x.ndim == 2 else x * w[0]

    w, inputs = normal(128, 128), [normal(4, 128), normal(128), np.arange(4, dtype=np.int32)]
    fresh = [jprim.freeze(fn, w, weights=weights)(x) for x in inputs]
    for order in (0, 1, 2), (2, 1, 0):
        frozen = jprim.freeze(fn, w, weights=weights)
        for i in order:
            np.testing.assert_array_equal(frozen(inputs[i]), fresh[i])


def equinox_layer(w, x):
    linear = eqx.nn.Linear(256, 48, use_bias=False, key=jax.random.key(0))
    return jax.vmap(eqx.tree_at(lambda layer: layer.weight, linear, w))(x)


SPELLINGS = {
    "Equinox under vmap": equinox_layer,
    "weights on the left": lambda w, x: (w @ x.T).T,
    "einsum": lambda w, x: jnp.einsum("oi,bi->bo", w, x),
    "a map of vectors": lambda w, x: lax.map(lambda row: w @ row, x),
}


@for_each("fn", SPELLINGS)
@pytest.mark.parametrize("rows", [16, 300])
@pytest.mark.slow
def test_the_fixed_operand_of_a_product_is_its_weight(fn, rows):
    w, x = normal(48, 256), normal(rows, 256)
    frozen = jprim.freeze(fn, w, weights="int8")
    assert 1e-4 < relative_error(frozen(x), np.float64(x) @ w.T) < ERRORS["int8"]
    assert stored(frozen, x) == ["int8"]
    (row,) = [row for row in jprim.explain(frozen, x).rows if row.op == "linear"]
    assert row.shapes[0] != w.shape
