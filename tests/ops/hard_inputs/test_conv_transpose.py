"""Transposed convolutions: their definition, half types, symbolic sizes, sharding and cost."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jprim
from tests import harness
from tests.harness import assert_close
from tests.ops.cases import convolution
from tests.ops.hard_inputs.test_windows import (
    HALF_TYPES,
    gradients_of_sum,
    normal,
    square_mesh,
    with_gradients,
)


@pytest.mark.parametrize("padding, output_padding", [("SAME", 0), ([(2, 0), 1], (2, 0))])
def test_it_is_the_transpose_of_the_convolution(padding, output_padding):
    options = {"stride": (3, 2), "padding": padding, "dilation": (1, 2), "groups": 2}
    x, kernel = normal(2, 3, 4, 6), normal(2, 3, 2, 6)
    y = jprim.conv_transpose2d(x, kernel, output_padding=output_padding, **options)
    transposed = jax.linear_transpose(partial(jprim.conv2d, kernel=kernel, **options), y)
    assert_close([y], transposed(x))


@HALF_TYPES
def test_half_types_accumulate_in_float32(dtype):
    ones, op = partial(np.ones, dtype=dtype), partial(jprim.conv_transpose1d, stride=2)
    assert op(ones((1, 4096)), ones((1, 1, 4096))) == 4096
    _, kernel, bias = gradients_of_sum(op, ones((4096, 1, 1)), ones((1, 1, 1)), ones(1))
    assert kernel == bias == 4096
    assert gradients_of_sum(op, ones((1, 1)), ones((1, 4096, 1)))[0] == 4096


@pytest.mark.parametrize("implementation", ["native", "decomposition"])
def test_it_rounds_after_the_bias(implementation):
    x, kernel, bias = np.float16([[300]]), np.float16([[[300]]]), np.float16([-60000])
    with jprim.implementation(implementation):
        assert jprim.conv_transpose1d(x, kernel, bias) == 30000


def test_integers_are_exact():
    y = jprim.conv_transpose1d(np.int32([[2**24], [1]]), np.ones((3, 1, 1), np.int32), stride=2)
    assert y.dtype == np.int32 and y.ravel().tolist() == [2**24, 2**24, 2**24 + 1, 1, 1]


@pytest.mark.parametrize("op", [jprim.conv2d, jprim.conv_transpose2d], ids=lambda op: op.name)
def test_the_gpu_forms_are_the_op(op):
    # Small whole numbers, so that an extra rounding changes nothing.
    arrays = [np.round(normal(*shape)) for shape in [(2, 3, 3, 2), (2, 2, 2, 2), (2,)]]
    operands = [x.astype(jnp.bfloat16) for x in arrays]
    skip = set(jprim.testing._CHECKS) - {"form"}
    assert "form" in jprim.testing.check_op(op, operands, {"stride": 2, "padding": 1}, skip=skip)


@pytest.mark.parametrize("stride, groups", [(1, 1), (2, 1), (3, 2)])
def test_each_gradient_costs_what_the_op_does(stride, groups):
    op = partial(jprim.conv_transpose2d, stride=stride, padding=1, groups=groups)
    x, kernel = normal(2, 5, 6, 8), normal(4, 4, 3, 8)
    flops = 2 * 2 * 5 * 6 * kernel.size
    assert jprim.explain(op, x, kernel).flops == flops
    assert jprim.explain(with_gradients(op), x, kernel).flops == 3 * flops


@pytest.mark.thorough
@pytest.mark.parametrize("padding", ["SAME", [(0, 0), (1, 0)]], ids=str)
def test_it_exports_with_unconstrained_sizes(padding):
    options = {"stride": 2, "padding": padding, "dilation": (1, 2), "groups": 2}
    fn = with_gradients(partial(jprim.conv_transpose2d, **options))
    b, h, w, k = jax.export.symbolic_shape("b, h, w, k")
    specs = [jax.ShapeDtypeStruct(shape, np.float32) for shape in [(b, h, w, 2), (k, 3, 2, 2)]]
    exported = jax.export.export(fn)(*specs)
    for shape, taps in [((1, 1, 1, 2), 1), ((2, 5, 4, 2), 5)]:
        x, kernel = normal(*shape), normal(taps, 3, 2, 2)
        y, gradients = exported.call(x, kernel)
        assert_close(y, convolution.conv_transpose(*harness.as_float64([x, kernel]), **options))
        assert_close(gradients, fn(x, kernel)[1])


@pytest.mark.thorough
def test_out_sharding_settles_a_sharded_kernel():
    x, kernel, bias = normal(2, 2, 5, 2), normal(3, 4, 2), normal(4)
    op, wanted = partial(jprim.conv_transpose1d, stride=2), P(None, "data", None, "model")
    single = with_gradients(op)(x, kernel, bias)
    with jax.set_mesh(square_mesh()):
        sharded = jax.device_put((x, kernel, bias), (P(None, "data"), P(None, "model"), P("model")))
        results = with_gradients(partial(op, out_sharding=wanted))(*sharded)
    assert_close(results, single)
    assert results[0].sharding.spec == wanted
