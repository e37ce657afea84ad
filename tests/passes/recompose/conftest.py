import pytest

from jprim.kernels.cpu import crossovers, fused, products
from jprim.lowering import choice
from jprim.passes.loops import recurrences
from jprim.passes.raising.raised import Raised


@pytest.fixture(autouse=True)
def rewrite_at_any_size(monkeypatch):
    """These programs are tiny, and would run as written. tests/passes/judge has the defaults."""
    monkeypatch.setattr(Raised, "refusal", lambda self, placement: None)
    monkeypatch.setattr(choice, "loses_to_plain_jax", lambda call, placement: None)
    monkeypatch.setattr(fused, "_MUCH_WORK", 0)
    monkeypatch.setattr(products, "_SMALL_LAYER", 0)
    monkeypatch.setattr(products, "_SMALL_WITH_FEW_ROWS", 0)
    few_rows = crossovers._table("avx512")["linear_few_rows"]
    monkeypatch.setitem(few_rows, "weights_in_rows", few_rows["weights"])
    monkeypatch.setattr(choice, "FEWEST_ELEMENTS", 0)
    monkeypatch.setattr(recurrences, "_LEAST_WORK", 0)
