"""The tables of docs/migration.md, as code to run."""

import re

import jax
import numpy as np
import pytest

import jprim
from tests import harness

PAGE = harness.ROOT / "docs/migration.md"


def for_each_row(library):
    """Gives a test `theirs` and `ours`, the first two cells."""
    section = PAGE.read_text("utf-8").split(f"## From {library}\n")[1].split("\n## ")[0]
    _, _, *lines = (line for line in section.splitlines() if line.startswith("|"))
    rows = [re.match(r"\| `(.+?)` \| `(.+?)` \|", line).groups() for line in lines]
    return pytest.mark.parametrize("theirs, ours", rows, ids=[theirs for theirs, _ in rows])


def arrays():
    """The names that the cells use. `x` has 6 channels in either layout."""
    rng = np.random.default_rng(0)
    shapes = {
        "x": (3, 6, 5, 6),
        "w": (6, 6, 3, 3),
        "weight": (6, 6),
        "logits": (4, 6),
        **dict.fromkeys(("scale", "bias", "running_mean"), (6,)),
        **dict.fromkeys("qkv", (2, 5, 3, 4)),
    }
    named = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    return named | {
        # The small example lets a wrong epsilon show.
        "x": named["x"] * np.float32([0.03, 1, 3]).reshape(3, 1, 1, 1),
        "running_var": np.float32(rng.uniform(0.5, 2, 6)),
        "targets": np.float32(rng.dirichlet(np.ones(6), 4)),
        "ids": rng.integers(0, 6, (6, 3)),
        "labels": rng.integers(0, 6, 4),
        "mask": np.tri(5, dtype=bool)[None, None],
    }


def check(ours, names, wanted):
    """Holds a cell of the jprim column to the other library's result."""
    names = {name: getattr(jprim, name) for name in jprim.__all__} | names
    results = eval(ours, {"key": jax.random.key(0), **names})
    for result, other in zip(jax.tree.leaves(results), jax.tree.leaves(wanted), strict=True):
        assert result.shape == other.shape
        np.testing.assert_allclose(result, other, rtol=1e-4, atol=2e-5)


def check_tensors(theirs, ours, tensor, **modules):
    """For PyTorch and Paddle, whose dropout has its own generator."""
    wanted = eval(theirs, {name: tensor(x) for name, x in arrays().items()} | modules)
    wanted = [x.numpy() for x in (wanted if isinstance(wanted, tuple) else [wanted])]
    if "key" not in ours:
        return check(ours, arrays(), wanted)
    result = np.asarray(eval(ours, {"dropout": jprim.dropout, "key": jax.random.key(0)} | arrays()))
    kept = result != 0, wanted[0] != 0
    both = np.logical_and(*kept)
    assert both.any() and not both.all()
    np.testing.assert_allclose(result[both], wanted[0][both], rtol=1e-6)
    for axis in range(result.ndim):
        is_shared = [(mask == mask.take([0], axis)).all() for mask in kept]
        assert is_shared[0] == is_shared[1]
