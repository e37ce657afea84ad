"""Each pattern's own example is a program, in any spelling, with any sizes and under any vmap."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jprim.passes.raising import pattern as patterns
from jprim.passes.raising.patterns import PATTERNS
from tests.passes.recompose.programs import check


def program(pattern, draw, monkeypatch):
    """One spelling of the example, and its arguments."""
    monkeypatch.setattr(patterns.CHOICE, "bind", lambda *spellings, name: draw.choice(spellings))
    monkeypatch.setattr(patterns.PLUS_TERMS, "bind", lambda first, term: first - term)
    rng = np.random.default_rng(draw.getrandbits(32))
    letters = dict.fromkeys("".join(hole.axes for hole in pattern.holes.values()))
    sizes = {letter: draw.choice([1, 2, 3, 3]) for letter in letters}
    holes = {name: hole for name, hole in pattern.holes.items() if hole.axes}
    numbers = dict.fromkeys(pattern.holes.keys() - holes.keys(), jnp.float32(0.75))
    mapped = [draw.choice([None, 0, len(hole.axes)]) for hole in holes.values()]
    mapped = mapped if draw.random() < 0.6 else [None] * len(holes)

    def array(hole, axis):
        shape = [sizes[letter] for letter in hole.axes]
        shape = shape if axis is None else [*shape[:axis], 3, *shape[axis:]]
        if hole.dtype is jax.dtypes.prng_key:
            return jax.random.split(jax.random.key(0), shape)
        values = rng.uniform(0.1, 2, shape)
        return values > 0.5 if hole.dtype is bool else jnp.asarray(values, hole.dtype)

    def example(*arrays):
        return pattern.example(**dict(zip(holes, arrays, strict=True)), **numbers)

    arrays = list(map(array, holes.values(), mapped))
    fn = example if set(mapped) == {None} else jax.vmap(example, tuple(mapped))
    jaxpr = jax.make_jaxpr(fn)(*arrays)
    monkeypatch.undo()
    return jax.extend.core.jaxpr_as_fun(jaxpr), arrays


@pytest.mark.thorough
@pytest.mark.parametrize("pattern", PATTERNS, ids=lambda pattern: pattern.replace.__name__)
def test_a_spelling_keeps_its_value_and_no_pattern_fails_on_it(pattern, monkeypatch):
    for seed in range(max(3 * len(pattern.holes), 6)):
        fn, arrays = program(pattern, random.Random(seed), monkeypatch)
        check(fn, *arrays)
