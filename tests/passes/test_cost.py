"""`explain` as a cost model."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jprim
from examples import minilm, resnet
from tests import harness
from tests.ops import cases


def spec(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def with_gradients(fn, count):
    return jax.value_and_grad(lambda *args: fn(*args).sum(), range(count))


def test_every_op_has_a_formula():
    assert [name for name, case in cases.ALL.items() if not case.op._definition.cost] == []


@pytest.mark.slow
@harness.for_each_case()
def test_cost_is_the_same_with_and_without_kernels_and_grows_with_vmap(case):
    sample = case.samples[0]
    fn = harness.outputs_and_gradients(case, sample, harness.flat(case, sample))
    arrays = sample.arrays()
    with jprim.implementation("decomposition"):
        plain = jprim.explain(fn, *arrays)
        mapped = jprim.explain(jax.vmap(fn), *(np.stack([x] * 3) for x in arrays))
    assert plain.bytes > 0
    assert (mapped.flops, mapped.product_flops) == (3 * plain.flops, 3 * plain.product_flops)
    if case.kernel:
        with jprim.implementation("native"):
            native = jprim.explain(fn, *arrays)
        assert (native.flops, native.bytes) == (plain.flops, plain.bytes)


@pytest.mark.parametrize(
    "fn, flops",
    [
        (jprim.relu, 240),
        (jprim.layer_norm, 7 * 240),
        (lambda x: jprim.layer_norm(x.astype(jnp.bfloat16)), 7 * 240),
        (lambda x: jprim.max_pool2d(x, (2, 3)), 240),
        (lambda x: jprim.add_n([x, x, x]), 2 * 240),
        (lambda x: jprim.linear(x, x[0, 0, :5], x[0, 0, 0]), (2 * 5 + 1) * 240),
        (lambda x: jprim.dot_product_attention(x, x, x), (4 * 5 + 6) * 2 * 6 * 4 * 4),
    ],
)
def test_flops_follow_the_formula(fn, flops):
    assert jprim.explain(fn, spec(2, 4, 6, 5)).flops == flops


def test_a_look_up_reads_only_its_rows():
    report = jprim.explain(jprim.embedding, np.arange(3, dtype=np.int32), spec(1000, 8))
    assert (report.flops, report.bytes) == (0, 4 * (3 + 2 * 3 * 8))


def test_plain_products_through_scan_vmap_grad_and_shard_map():
    def layers(x, kernels):
        return lax.scan(lambda x, kernel: (jnp.tanh(x @ kernel), None), x, kernels)[0]

    x, kernels, once = spec(4, 8), spec(5, 8, 8), 2 * 4 * 8 * 8
    (row,) = jprim.explain(layers, x, kernels).rows
    assert (row.op, row.count, row.flops, row.bytes) == ("dot_general", 5, 5 * once, 5 * 4 * 128)
    assert jprim.explain(with_gradients(layers, 2), x, kernels).flops == 15 * once
    batched = with_gradients(jax.vmap(layers, (0, None)), 2)
    assert jprim.explain(batched, spec(7, 4, 8), kernels).flops == 7 * 15 * once

    mesh = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Auto,))
    specs = {"in_specs": (jax.P("data"), jax.P()), "out_specs": jax.P("data")}
    assert jprim.explain(jax.shard_map(layers, mesh=mesh, **specs), x, kernels).flops == 5 * once


@pytest.mark.parametrize("channel_axis", [1, -1])
@pytest.mark.parametrize(
    "size, stride, padding, dilation, groups",
    [(9, 1, 0, 1, 1), (9, 2, 1, 1, 1), (10, 3, 0, 2, 2), (2, 1, 1, 1, 4), (1, 2, 1, 1, 1)],
)
def test_each_gradient_of_a_convolution_costs_what_it_does(
    channel_axis, size, stride, padding, dilation, groups
):
    if channel_axis == 1:
        layout, operands = (
            ("NCHW", "OIHW", "NCHW"),
            (spec(2, 4, size, size), spec(8, 4 // groups, 3, 3)),
        )
    else:
        layout, operands = (
            ("NHWC", "HWIO", "NHWC"),
            (spec(2, size, size, 4), spec(3, 3, 4 // groups, 8)),
        )

    def ours(x, kernel):
        options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        return jprim.conv2d(x, kernel, channel_axis=channel_axis, **options)

    def plain(x, kernel):
        geometry = [stride] * 2, [(padding, padding)] * 2, None, [dilation] * 2
        return lax.conv_general_dilated(x, kernel, *geometry, layout, groups)

    forward = 2 * jax.eval_shape(plain, *operands).size * 9 * (4 // groups)
    for conv in (ours, plain):
        for count in (0, 1, 2):
            fn = with_gradients(conv, count) if count else conv
            assert jprim.explain(fn, *operands).flops == (1 + count) * forward


@pytest.mark.parametrize("transpose_kernel", [False, True])
@pytest.mark.parametrize("stride, padding", [(2, "SAME"), (2, "VALID"), (3, "SAME")])
def test_each_gradient_of_a_transposed_convolution_costs_what_it_does(
    stride, padding, transpose_kernel
):
    def conv(x, kernel):
        return (
            lax.conv_transpose(x, kernel, (stride,) * 2, padding, transpose_kernel=transpose_kernel)
            ** 2
        )

    operands = spec(8, 16, 16, 64), spec(4, 4, *((32, 64) if transpose_kernel else (64, 32)))
    assert jprim.explain(with_gradients(conv, 2), *operands).flops == 402_653_184


def test_symbolic_sizes():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 8"), np.float32)
    report = jprim.explain(lambda x, w: jprim.relu(jprim.linear(x, w)), x, spec(8, 2))
    assert report.flops == (2 * 8 * 2 + 2) * x.shape[0]


def assert_counts_match_pytorch(ours, weights, theirs, recomputed=0):
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter:
        total = theirs().sum()
        forward = counter.get_total_flops()
        total.backward()
    both_ways = counter.get_total_flops() + recomputed
    for fn, flops in ((ours, forward), (with_gradients(ours, 1), both_ways)):
        report = jprim.explain(fn, weights)
        assert report.product_flops == flops
        # PyTorch counts nothing but products, which are nearly all of the work.
        assert flops < report.flops < 1.02 * flops


@pytest.mark.torch
@pytest.mark.thorough
def test_resnet_against_pytorchs_counter():
    import torch
    import transformers

    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=1000
    )
    model = transformers.ResNetForImageClassification(config).eval()
    assert_counts_match_pytorch(
        lambda weights: resnet.classify(weights, jnp.zeros((2, 224, 224, 3))),
        resnet.load()[0],
        lambda: model(torch.zeros(2, 3, 224, 224)).logits,
    )


@pytest.mark.torch
@pytest.mark.thorough
def test_minilm_against_pytorchs_counter():
    import torch
    import transformers

    weights, config, _ = minilm.load()
    ids = np.ones((2, 32), np.int32)
    # The counter does not see PyTorch's fused attention on the CPU.
    options = {"attn_implementation": "eager", "add_pooling_layer": False}
    model = transformers.BertModel.from_pretrained(minilm.REPOSITORY, **options)
    assert_counts_match_pytorch(
        lambda weights: minilm.embed(weights, config, ids, ids > 0),
        weights,
        lambda: model(torch.tensor(ids))[0],
        # Attention's gradient computes the scores again, where PyTorch's eager form stores them.
        recomputed=config.num_hidden_layers * 2 * ids.size * 32 * config.hidden_size,
    )
