"""Exported models, compiled and run by IREE, which knows nothing of jprim."""

import iree.compiler
import iree.runtime
import jax
import numpy as np
import pytest

import jprim
from tests import harness


def transformer(ids, table, scale, projection, expansion):
    x = jprim.embedding(ids, table)
    heads = jprim.linear(jprim.layer_norm(x, scale), projection).reshape(*ids.shape, 2, -1)
    rotated = jprim.rope(heads, np.arange(ids.shape[1]))
    attended = jprim.dot_product_attention(rotated, rotated, heads, is_causal=True)
    x = jprim.add(x, jprim.dropout(attended.reshape(x.shape), jax.random.key(0), 0.25))
    x = jprim.matmul(jprim.gelu(jprim.linear(jprim.rms_norm(x), expansion)), expansion.T)
    return jprim.cross_entropy(jprim.linear(x, table.T), ids)


def convolutional(labels, images, kernel, scale, head):
    x = jprim.conv2d(images, kernel, padding="SAME")
    x, *_ = jprim.batch_norm(x, scale, scale * scale, scale, training=True)
    x = jprim.adaptive_avg_pool2d(jprim.relu(x), 2)
    return jprim.cross_entropy(jprim.linear(jprim.flatten(x, start_axis=1), head), labels)


MODELS = {
    "transformer": (transformer, (2, 5), [(7, 8), (8,), (8, 8), (8, 12)], "dot_product_attention"),
    "convolutional": (convolutional, (2,), [(2, 6, 6, 3), (3, 3, 3, 4), (4,), (16, 7)], "conv2d"),
}


@pytest.mark.parametrize("name", MODELS)
def test_iree_computes_the_loss_and_its_gradients(name):
    loss, ids_shape, shapes, op = MODELS[name]
    rng = np.random.default_rng(0)
    arrays = [rng.integers(0, 7, ids_shape, np.int32)]
    arrays += [rng.normal(0, 0.5, shape).astype(np.float32) for shape in shapes]
    step = jax.jit(jax.value_and_grad(loss, range(1, len(arrays))))

    module = jax.export.export(step)(*arrays).mlir_module()
    assert f'composite "jprim.{op}"' in module and f'composite "jprim.{op}_grad"' in module
    binary = iree.compiler.compile_str(
        module,
        input_type="stablehlo",
        target_backends=["llvm-cpu"],
        extra_args=["--iree-llvmcpu-target-cpu=generic"],
    )
    results = iree.runtime.load_vm_flatbuffer(binary, driver="local-sync").main(*arrays)
    harness.assert_close([result.to_host() for result in results], step(*arrays))
