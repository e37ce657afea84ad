"""The demo, and the code in the README and the docs."""

import re
import sys

import jax
import pytest

import jprim
from jprim import __main__ as command
from tests import harness
from tests.examples import pages

ROOT = harness.ROOT


@pytest.mark.slow
def test_the_demo_trains_on_kernels_and_agrees_with_plain_jax(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["jprim", "--steps", "5"])
    command.main()
    output = capsys.readouterr().out
    assert re.search(r"^layer_norm_grad .* native$", output, re.MULTILINE)
    first, last = (
        tuple(map(float, pair)) for pair in re.findall(r"loss (\S+)  \(plain JAX (\S+)\)", output)
    )
    assert last[0] < first[0] / 2
    assert last[0] == pytest.approx(last[1], abs=1e-3)


def test_info_says_what_a_bug_report_needs(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["jprim", "--info"])
    command.main()
    lines = dict(re.findall(r"^(.{15}) (.*)$", capsys.readouterr().out, re.MULTILINE))
    lines = {name.strip(): value for name, value in lines.items()}
    assert (lines["jprim"], lines["jax"]) == (jprim.__version__, jax.__version__)
    assert (lines["kernels"], lines["instruction set"]) == ("loaded", jprim.load_kernels())
    assert int(lines["threads"]) >= 1


PROGRAMS = pages.programs()


@pytest.mark.slow
@pytest.mark.parametrize("page", PROGRAMS)
def test_the_code_in_the_docs_runs(page):
    pages.run(PROGRAMS[page])
