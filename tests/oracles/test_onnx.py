"""The node tests that the onnx package generates, for the operators that jprim can compute."""

import fnmatch
import inspect
import warnings

import jax
import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

from tests.oracles import compare, onnx_ops

# By operator: a function from its inputs (None where absent) and attributes to its outputs.
# One with a parameter `output_count` is told how many outputs the node has.
NODES = compare.gather(onnx_ops, "NODES")
# From a pattern of test names to the ONNX feature that jprim does not offer.
NOT_OFFERED = compare.gather(onnx_ops, "NOT_OFFERED")

with warnings.catch_warnings(action="ignore"):
    RELEVANT = {
        test.name: test
        for test in collect_testcases(None)
        if len(test.model.graph.node) == 1
        and test.model.graph.node[0].op_type in NODES
        and "_expanded" not in test.name
    }
LISTED = {name for pattern in NOT_OFFERED for name in fnmatch.filter(RELEVANT, pattern)}


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def attribute_value(attribute):
    value = onnx.helper.get_attribute_value(attribute)
    return value.decode() if isinstance(value, bytes) else value


@pytest.mark.parametrize("name", sorted(set(RELEVANT) - LISTED))
def test_node(name):
    test = RELEVANT[name]
    (node,) = test.model.graph.node
    attributes = {attribute.name: attribute_value(attribute) for attribute in node.attribute}
    if "output_count" in inspect.signature(NODES[node.op_type]).parameters:
        attributes["output_count"] = len(node.output)
    for inputs, outputs in test.data_sets:
        given = dict(zip((i.name for i in test.model.graph.input), inputs, strict=True))
        operands = [np.asarray(as_array(given[i])) if i else None for i in node.input]
        with jax.enable_x64():
            results = jax.tree.leaves(NODES[node.op_type](*operands, **attributes))
        assert len(results) >= len(outputs)
        for result, wanted in zip(results, map(as_array, outputs), strict=False):
            assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
            # ONNX's own runner allows bfloat16 two units in the last place.
            rtol = max(test.rtol, 2**-6) if wanted.dtype.name == "bfloat16" else test.rtol
            np.testing.assert_allclose(np.float64(result), np.float64(wanted), rtol, test.atol)


def test_the_lists_are_current():
    assert {test.model.graph.node[0].op_type for test in RELEVANT.values()} == set(NODES)
    assert [pattern for pattern in NOT_OFFERED if not fnmatch.filter(RELEVANT, pattern)] == []
