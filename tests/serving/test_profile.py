"""What a profile attributes to whom. No test here holds a time to a figure."""

import inspect
import re

import jax
import pytest

import jprim
from jprim.reports import profile_trace
from tests.passes.judge.helpers import compiled, normal, spec

W, X = normal(256, 256) / 16, normal(128, 256)


def model(w, x):
    x = jax.nn.softmax(x)
    return jax.lax.scan(lambda x, _: (jax.nn.gelu(x @ w), None), x, length=3)[0]


@pytest.mark.parametrize(
    "fn, args, ops",
    [
        (jprim.freeze(model, W), [X], {"softmax": 1, "linear + gelu": 3}),
        pytest.param(jax.jit(model), [W, X], {"dot_general": 3}, marks=pytest.mark.slow),
        pytest.param(
            jax.jit(jprim.recompose(model), donate_argnums=1),
            [W, jax.numpy.array(X)],
            {"softmax": 1, "linear + gelu": 3},
            marks=pytest.mark.slow,
        ),
    ],
    ids=["frozen", "jitted", "recomposed"],
)
def test_each_op_has_its_count_its_line_and_some_time(fn, args, ops):
    report, first = jprim.profile(fn, *args), inspect.getsourcelines(model)[1]
    assert {row.op: row.count for row in report.rows} == ops
    for row in report.rows:
        assert row.source == f"{__file__}:{first + (1 if row.op == 'softmax' else 2)}"
        assert 0 < row.seconds < report.seconds
    assert sum(
        row.seconds for row in report.rows
    ) / report.seconds + report.outside == pytest.approx(1)
    assert "outside ops" in repr(report) and "test_profile.py" in report.table()


@pytest.mark.slow
def test_a_small_loop_is_one_row():
    fn = lambda x: jax.lax.fori_loop(0, 2000, lambda _, x: jax.numpy.sin(x), x)
    (row,) = jprim.profile(jprim.freeze(fn), normal(4)).rows
    assert row.op == "loop" and row.seconds > 0 and row.source.startswith(__file__)


def test_ops_that_overlap_share_the_time_and_a_loop_takes_none_of_it():
    spans = [(0, 10e9, None), (1e9, 4e9, 0), (1e9, 2e9, 0), (3e9, 6e9, 1)]
    assert profile_trace._seconds_by_mark(spans) == {0: 2.5, 1: 2.5}


def test_a_users_names_stay_text():
    op = jprim.op(lambda x: jax.numpy.sin(x), name="<script>alert(1)</script>")
    page = jprim.profile(op, X)._repr_html_()
    assert "&lt;script&gt;" in page and "<script>" not in page and "<div style=" in page


def test_it_needs_values():
    with pytest.raises(TypeError, match="profile: it runs fn, so the arguments need values"):
        jprim.profile(jprim.softmax, spec(4, 4))


def test_a_frozen_functions_kernels_have_their_ops_names_in_a_trace():
    text = compiled(jprim.freeze(model, W), X).as_text()
    names = re.findall(r"%(\S+) = .* custom-call\(", text)
    assert {name[6:].rstrip(".0123456789") for name in names} == {"softmax", "fused_linear"}
