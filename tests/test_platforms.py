"""Every op and its gradient, lowered for the platforms that the tests cannot run on."""

import re

import jax
import jax.numpy as jnp
import pytest

import jprim
from tests import harness
from tests.harness import for_each_case

PLATFORMS = ("cuda", "tpu")


def lowered(case, sample, dtype):
    """The module for each platform."""
    fn = jax.jit(harness.outputs_and_gradients(case, sample, harness.flat(case, sample)))
    traced = fn.trace(*sample.arrays(dtype))
    return [traced.lower(lowering_platforms=(platform,)).as_text() for platform in PLATFORMS]


def product_operand_types(module):
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).* : \((.*)\) ->", module)
    return {dtype for operands in products for dtype in re.findall(r"[<x]([a-z]+\d+)>", operands)}


def float64_shapes(module):
    return set(re.findall(r"tensor<([\dx]+)xf64>", module))


@pytest.mark.thorough
@pytest.mark.parametrize("dtype, name", [(jnp.float32, "f32"), (jnp.bfloat16, "bf16")])
@for_each_case()
def test_lowers_to_plain_stablehlo(case, dtype, name):
    # "native" would take any CPU kernel that was not kept from these platforms, and float64 can
    # stray in only where it is enabled.
    with jprim.implementation("native"), jax.enable_x64():
        modules = lowered(case, case.samples[0], dtype)
    for module in modules:
        assert not re.search(r"stablehlo\.(custom_call|send|recv|infeed|outfeed)", module)
        assert product_operand_types(module) <= {name}
        assert not float64_shapes(module)
