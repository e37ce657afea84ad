"""Every op and its gradient, lowered for the platforms that the tests cannot run on."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jprim
from tests import harness
from tests.harness import for_each_case
from tests.ops.cases.records import Key

PLATFORMS = ("cuda", "tpu")
TYPES = {"float32": "f32", "bfloat16": "bf16"}
# Kernels and callbacks are custom calls, but for a TPU's callbacks, which send and receive.
LEAVES_STABLEHLO = re.compile(
    r"stablehlo\.(?:custom_call @\"?([\w$.]+)|(send|recv|infeed|outfeed))"
)
# What the calls of each platform's own kernels start with: Pallas's, and cuDNN's.
OWN_KERNELS = {
    "cuda": ("__gpu$xla.gpu.triton", "triton_kernel_call", "mosaic_gpu", "__cudnn$"),
    "tpu": ("tpu_custom_call",),
}


def calls_out(module):
    return {target or operation for target, operation in LEAVES_STABLEHLO.findall(module)}


def accelerator_kernels(case):
    return [kernel for kernel in case.op._definition.kernels if kernel.platform != "cpu"]


def strictest(case):
    """The implementation that takes any stray CPU kernel, if it takes no accelerator's."""
    return "native" if all(k.experimental for k in accelerator_kernels(case)) else "decomposition"


def lowered(fn, inputs):
    """The modules that jit and `jax.export` make for each platform."""
    jitted = jax.jit(lambda inputs: fn(inputs))
    traced = jitted.trace(inputs)
    modules = [traced.lower(lowering_platforms=(platform,)).as_text() for platform in PLATFORMS]
    return modules, jax.export.export(jitted, platforms=PLATFORMS)(inputs).mlir_module()


def product_operand_types(module):
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).* : \((.*)\) ->", module)
    return {dtype for operands in products for dtype in re.findall(r"[<x]([a-z]+\d+)>", operands)}


def float64_shapes(module):
    """A single number does not count: a Python float is float64 until it meets an array."""
    shapes = re.findall(r"tensor<([\dx]+)xf64>", module)
    return {shape for shape in shapes if set(shape.split("x")) != {"1"}}


def on_every_sample(case, dtype):
    """A function that gives each sample's outputs and gradients, and its argument."""

    def evaluate(inputs):
        return [
            harness.outputs_and_gradients(case, sample, call(sample))(*arrays)
            for sample, arrays in zip(case.samples, inputs, strict=True)
        ]

    def call(sample):
        return lambda *arrays: jax.tree.leaves(sample.bind(narrow(case, sample, dtype))(*arrays))

    return evaluate, [sample.arrays(jnp.dtype(dtype)) for sample in case.samples]


def narrow(case, sample, dtype):
    """The op, with a type given where JAX's own default is float64 under `jax_enable_x64`.

    That is the result of `jax.nn.one_hot`, and what `bernoulli` draws for a Python rate.
    """
    if case.op is jprim.one_hot:
        return functools.partial(case.op, dtype=dtype)
    if case.op is jprim.quantile:
        return lambda a, q, *args, **kwargs: case.op(a, jnp.float32(q), *args, **kwargs)
    if not any(isinstance(operand, Key) for operand in sample.operands):
        return case.op

    def with_float32_rate(*args, **kwargs):
        if case.op is jprim.dropout:
            x, key, rate = (*args, 0.5)[:3]
            return case.op(x, key, jnp.float32(rate), **kwargs)
        return case.op(*args, **kwargs | {"dropout_rate": jnp.float32(kwargs["dropout_rate"])})

    return with_float32_rate


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", TYPES)
@for_each_case()
def test_lowers_to_plain_stablehlo(case, dtype):
    # float64 can stray in only where it is enabled.
    with jprim.implementation(strictest(case)), jax.enable_x64():
        modules, exported = lowered(*on_every_sample(case, dtype))
    for module in (*modules, exported):
        if case.calls_lapack:
            # Those routines take no half types.
            assert not any(call.startswith("jprim") for call in calls_out(module))
            continue
        assert not calls_out(module)
        assert product_operand_types(module) <= {TYPES[dtype]}
        assert not float64_shapes(module)


@pytest.mark.thorough
@for_each_case(accelerator_kernels)
def test_an_accelerator_calls_only_its_own_kernels_and_an_export_none(case):
    with jprim.implementation("experimental"), jax.enable_x64():
        modules, exported = lowered(*on_every_sample(case, "bfloat16"))
    assert any(map(calls_out, modules)) and not calls_out(exported)
    for platform, module in zip(PLATFORMS, modules, strict=True):
        assert all(call.startswith(OWN_KERNELS[platform]) for call in calls_out(module))
        assert not float64_shapes(module)


@pytest.mark.thorough
@for_each_case(lambda case: case.kernel and strictest(case) == "native")
def test_a_cpu_kernel_changes_nothing_on_other_platforms(case):
    """A kernel need not be a custom call, so the whole text is compared."""
    sample = case.samples[0]
    evaluate = harness.outputs_and_gradients(case, sample, harness.flat(case, sample))
    texts = []
    for implementation in ("native", "decomposition"):
        with jprim.implementation(implementation):
            modules, exported = lowered(lambda arrays: evaluate(*arrays), sample.arrays())
        texts.append([*modules, re.findall(r"stablehlo\.\w+", exported)])
    assert texts[0] == texts[1]


def test_the_checks_see_each_kind_of_fault():
    def faulty(x):
        wide = jnp.dot(x.astype(jnp.float32), x) * np.ones(3)
        return jax.pure_callback(np.sin, jax.ShapeDtypeStruct(wide.shape, wide.dtype), wide)

    with jax.enable_x64():
        module = jax.jit(faulty).lower(jnp.ones((3, 3), jnp.bfloat16)).as_text()
    assert calls_out(module)
    assert "f32" in product_operand_types(module)
    assert "3x3" in float64_shapes(module)


@pytest.mark.parametrize("platform, chosen", [("gpu", "cuda"), ("tpu", "tpu")])
def test_a_kernel_reaches_its_own_platform_alone(platform, chosen):
    doubled = jprim.op(lambda x: x + x, name="doubled")
    doubled.def_kernel(lambda x: 2 * x, platform=platform)
    traced = jax.jit(doubled).trace(np.ones(3, np.float32))
    for target in ("cpu", *PLATFORMS):
        module = traced.lower(lowering_platforms=(target,)).as_text()
        assert ("stablehlo.multiply" in module) == (target == chosen)
