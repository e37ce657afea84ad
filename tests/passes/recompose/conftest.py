import pytest

from jprim.lowering import choice
from jprim.passes.loops import recurrences


@pytest.fixture(autouse=True)
def rewrite_at_any_size(monkeypatch):
    """These programs are tiny, and would run as written. tests/passes/judge has the defaults."""
    monkeypatch.setattr(choice, "loses_to_plain_jax", lambda call, placement: None)
    monkeypatch.setattr(choice, "FEWEST_ELEMENTS", 0)
    monkeypatch.setattr(recurrences, "_LEAST_WORK", 0)
