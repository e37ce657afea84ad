"""Unedited models of other libraries. `make libraries` runs these, in their own environment."""

import functools

import jax
import pytest

import jprim
from benchmarks import timing
from benchmarks.libraries import compared
from jprim.core import jaxprs
from jprim.core.call import call_of
from models import libraries

# What is left of a convolution, a norm, a softmax or a pool that was not raised.
TRACES = {"conv_general_dilated", "rsqrt", "reduce_max", "reduce_window_max", "dot_general"}

load = functools.lru_cache(1)(libraries.load)


@pytest.fixture(scope="module", params=libraries.MODELS)
def name(request):
    timing.keep_compiled_programs()
    return request.param


def outside_ops(jaxpr):
    for equation in getattr(jaxpr, "jaxpr", jaxpr).eqns:
        if not call_of(equation):
            yield equation.primitive.name
            for inner in jaxprs.inner_jaxprs(equation):
                yield from outside_ops(inner)


@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
def test_every_layer_is_raised(name, training):
    fn, arguments = load(name).program(training)
    jaxpr = jaxprs.without_dead_code(jax.make_jaxpr(jprim.recompose(fn))(*arguments))
    left = list(outside_ops(jaxpr))
    assert TRACES.isdisjoint(left)
    # Keras divides some models' images by a stored deviation.
    assert left.count("sqrt") <= name.startswith("Keras")


@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
def test_results_agree_in_no_more_memory(name, training):
    ours, plain = compared(name, load(name), training).values()
    ours, plain = (call.compiled.memory_analysis().temp_size_in_bytes for call in (ours, plain))
    assert ours <= 1.25 * plain + 8e6
