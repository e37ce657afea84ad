"""The forms that GPUs run. They are plain `lax`, so the tests of results run on them here."""

import dataclasses
import functools
import inspect
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jprim
from jprim.lowering import choice, execution
from jprim.ops._correlation import Correlation
from jprim.ops.forms import convolution as conv_forms
from tests import harness
from tests.ops import cases, test_hard_inputs, test_values
from tests.ops.hard_inputs import (
    test_attention,
    test_conv_transpose,
    test_normalization,
    test_windows,
)

WITH_FORMS = [
    "linear",
    "matmul",
    "layer_norm",
    "group_norm",
    pytest.param("instance_norm", marks=pytest.mark.thorough),
    "batch_norm",
    "softmax",
    "log_softmax",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    pytest.param("dot_product_attention", marks=pytest.mark.thorough),
]


@pytest.fixture(scope="module")
def forms_run():
    """Lowers for the CPU what a GPU would be given, and collects the names of ops with a form."""
    names = set()

    def in_lax(call, placement):
        fn = choice.in_lax(call, placement._replace(platforms=("cuda",)))
        if fn != call.expand:
            names.add(call.op.name)
        return fn

    # Compiled programs are cached without regard to the patch.
    jax.clear_caches()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(execution, "choose", lambda *_: choice.Choice(None, "it stands for a GPU"))
        patch.setattr(execution, "in_lax", in_lax)
        yield names
    jax.clear_caches()


@pytest.fixture(autouse=True)
def ran(forms_run):
    forms_run.clear()
    return forms_run


@pytest.mark.slow
@pytest.mark.parametrize("name", WITH_FORMS)
def test_values_and_gradients(name, ran):
    case = cases.ALL[name]
    if name == "linear":
        # The product is rounded before the bias.
        case = dataclasses.replace(case, inner_roundings=1)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        test_values.check_samples(case, case.samples, jnp.dtype("bfloat16"))
    assert name in ran or f"{name}_grad" in ran


def compute(fn, *args):
    return jax.jit(lambda *a: fn(*a))(*args)


FIXTURES = {"compute": compute, "each_implementation": None}


def each_run(module, *words):
    """The module's tests whose names have one of the words, with each set of their parameters."""
    for name, test in vars(module).items():
        if not (name.startswith("test_") and any(word in name for word in words)):
            continue
        marks = [mark for mark in getattr(test, "pytestmark", ()) if mark.name == "parametrize"]
        wanted = inspect.signature(test).parameters
        fixtures = {name: FIXTURES[name] for name in wanted if name in FIXTURES}
        for number, parts in enumerate(itertools.product(*map(_parameters, marks))):
            arguments = {key: value for part in parts for key, value in part.items()}
            if arguments.get("implementation") != "native":
                run = functools.partial(test, **arguments, **fixtures)
                yield pytest.param(run, id=f"{name.removeprefix('test_')}-{number}")


def _parameters(mark):
    names, rows = mark.args[0].split(", "), mark.args[1]
    return [dict(zip(names, row if names[1:] else [row], strict=True)) for row in rows]


@pytest.mark.thorough
@pytest.mark.parametrize(
    "run",
    [
        *each_run(test_hard_inputs, "layer_norm", "softmax", "summed_in_float32"),
        *each_run(test_normalization, "any_mean", "constant_row", "half", "spoil", "sharded"),
        *each_run(test_attention, "padding", "nan", "mask", "many_half", "sharded", "all_keys"),
        *each_run(test_attention, "infinite", "bad_value", "dropout", "lengths", "rounded"),
        *each_run(test_windows, "max", "overlapping"),
    ],
)
def test_hard_inputs_of_the_bodies(run):
    run()


STANDARDIZE = {
    "layer_norm": jprim.layer_norm,
    "layer_norm of columns": lambda x: jprim.layer_norm(x.T, axis=0).T,
    "group_norm": lambda x: jprim.group_norm(x.reshape(len(x), -1, 4), 1).reshape(x.shape),
    "batch_norm": lambda x: jprim.batch_norm(x.T, *np.ones((2, len(x))), training=True)[0].T,
}


def hard_rows():
    """Normal values with an outlier at several places, far from 0, and in a shifted first part."""
    rows = np.random.default_rng(0).normal(size=(8, 4096))
    rows[range(5), [0, 1, 255, 256, 4095]] = 3000
    rows[5] += 1e6
    rows[6] += 3000 * (np.arange(4096) != 0)
    rows[7, :256] += 100
    return np.float32(rows)


def assert_standardized(y, x):
    x = np.float64(x)
    wanted = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
    errors = np.abs(y - wanted).max(1) / np.abs(wanted).max(1)
    # The last row is the worst case of a sample, which costs up to four bits of the variance.
    assert (errors < [*[4e-7] * 7, 3e-6]).all(), errors


@pytest.mark.parametrize("norm", STANDARDIZE.values(), ids=STANDARDIZE)
def test_an_outlier_anywhere_costs_no_digits(norm, ran):
    assert_standardized(compute(norm, hard_rows()), hard_rows())
    assert ran


def split(x):
    mesh = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Auto,))
    return jax.device_put(x, jax.NamedSharding(mesh, jax.P("data")))


@pytest.mark.parametrize("shape", [(4096, 8), (16, 256, 8)])
def test_batch_norm_of_a_sharded_batch(shape, ran):
    norm = lambda x: jprim.batch_norm(x, *np.ones((2, 8)), training=True)[0]
    y = compute(norm, split(hard_rows().T.reshape(shape)))
    assert_standardized(np.reshape(y, (4096, 8)).T, hard_rows())
    assert ran == {"batch_norm"}


@pytest.mark.parametrize("gap", [5, 12, 17, 30])
def test_confident_gradients_keep_their_digits(gap, ran):
    x, grad = np.float32([0, gap, 0]), np.float32([0.3, 1.7, -2.1])
    other = np.exp(-gap) / (1 + 2 * np.exp(-gap))
    slopes = compute(
        lambda x: [
            jax.vjp(jprim.softmax, x)[1](grad)[0][1],
            jax.grad(lambda x: jprim.log_softmax(x)[1])(x)[1],
            jax.grad(lambda x: -jprim.cross_entropy(x, 1))(x)[1],
        ],
        x,
    )
    np.testing.assert_allclose(slopes, [(1 - 2 * other) * other * 5.2, 2 * other, 2 * other], 1e-5)
    assert {"softmax_grad", "log_softmax_grad", "cross_entropy_grad"} <= ran


@pytest.mark.parametrize("place", [np.asarray, split], ids=["one device", "four"])
def test_a_half_table_sums_its_gradient_in_float32(place, ran):
    ids = np.resize([7, 7, 7, 3, 7, 7, -1, 5000], (4, 512))
    ids[0, :3] = 4999
    grad = np.ones((4, 512, 2), jnp.bfloat16)

    def gradient(ids, grad):
        look_up = functools.partial(jprim.embedding, ids, padding_idx=3)
        return jax.vjp(look_up, jnp.zeros((5000, 2), grad.dtype))[1](grad)[0]

    wanted = np.zeros((5000, 2))
    wanted[7], wanted[4999] = 5 * 256 - 3, 3
    harness.assert_close(compute(gradient, place(ids), place(grad)), wanted)
    assert "embedding_grad" in ran


CONVOLUTIONS = [f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)]


@pytest.mark.parametrize("name", CONVOLUTIONS)
@pytest.mark.slow
def test_integer_convolutions(name, ran):
    case = cases.ALL[name]
    for sample in case.samples:
        arrays = [np.round(4 * x) for x in sample.arrays(np.dtype(np.float32))]
        y = compute(sample.bind(case.op), *map(np.int32, arrays))
        assert y.dtype == np.int32
        np.testing.assert_array_equal(y, sample.bind(case.reference)(*map(np.float64, arrays)))
    assert name in ran


def test_integers_and_bools_convolve_exactly(ran):
    test_windows.test_integers()
    test_conv_transpose.test_integers_are_exact()


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize(
    "options",
    [{"stride": 3}, {"stride": 2, "dilation": 2}, {"stride": 4, "padding": 1}],
    ids=str,
)
def test_a_kernels_gradient_never_meets_what_no_window_reads(options, dtype, ran, monkeypatch):
    """A GPU may multiply it by the zeros that a dilation stands for, and so does this test."""

    def with_zeros(data, weights, *, rhs_dilation, dimension_numbers, **others):
        gaps = {
            axis: step - 1
            for axis, step in zip(dimension_numbers[1][2:], rhs_dilation, strict=True)
        }
        config = [(0, 0, gaps.get(axis, 0)) for axis in range(weights.ndim)]
        weights = jax.lax.pad(weights, np.zeros((), weights.dtype), config)
        return jax.lax.conv_general_dilated(
            data, weights, dimension_numbers=dimension_numbers, **others
        )

    conv = functools.partial(jprim.conv1d, **options)
    x, kernel = np.arange(1, 13, dtype=np.float32)[:, None], np.ones((2, 1, 1), np.float32)
    reference = functools.partial(cases.ALL["conv1d"].reference, **options)
    wanted = [reference(x, tap[:, None, None]).sum() for tap in np.eye(2)]
    is_read = np.array([reference(one[:, None], kernel).any() for one in np.eye(12)])
    x[~is_read] = np.nan
    monkeypatch.setattr(
        conv_forms, "Correlation", functools.partial(Correlation, convolve=with_zeros)
    )
    gradient = compute(
        jax.grad(lambda *a: conv(*a).sum(), 1), x.astype(dtype), kernel.astype(dtype)
    )
    assert gradient.ravel().tolist() == wanted and not is_read.all() and "conv1d_grad" in ran
