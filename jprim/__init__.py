"""Neural-network ops that stay whole JAX primitives, with tuned kernels where those win."""

import importlib
import typing

from jprim import kernels, shapes
from jprim.core.call import Cost, list_ops
from jprim.core.settings import implementation
from jprim.define import Op, op
from jprim.kernels import gpu as _gpu  # noqa: F401
from jprim.kernels import tpu as _tpu  # noqa: F401
from jprim.kernels.cpu import load_kernels
from jprim.kernels.cpu.allocator import keep_freed_memory
from jprim.ops import forms as _forms  # noqa: F401
from jprim.ops.activation import (
    elu,
    gelu,
    hard_sigmoid,
    hard_swish,
    leaky_relu,
    relu,
    relu6,
    sigmoid,
    silu,
    soft_sign,
    swiglu,
)
from jprim.ops.arithmetic import add, add_n, divide, multiply, rsqrt, sqrt, subtract
from jprim.ops.attention import dot_product_attention
from jprim.ops.batch_norm import batch_norm
from jprim.ops.conv_transpose import conv_transpose1d, conv_transpose2d, conv_transpose3d
from jprim.ops.convolution import conv1d, conv2d, conv3d
from jprim.ops.dropout import dropout
from jprim.ops.elementwise import clip, heaviside, lerp, masked_fill, reciprocal, square
from jprim.ops.indexing import embedding, index_sample, index_select, one_hot
from jprim.ops.layout import flatten, squeeze, stack, unsqueeze, unstack
from jprim.ops.linear_algebra import addmm, cross, linear, matmul, vecdot
from jprim.ops.logsumexp import logsumexp
from jprim.ops.loss import cross_entropy
from jprim.ops.normalization import group_norm, instance_norm, layer_norm, rms_norm
from jprim.ops.pointwise_loss import (
    bce_loss,
    huber_loss,
    kl_div,
    log_loss,
    sigmoid_cross_entropy_with_logits,
)
from jprim.ops.pooling import (
    adaptive_avg_pool2d,
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    max_pool1d,
    max_pool2d,
    max_pool3d,
)
from jprim.ops.reduction import any, equal_all, mean, p_norm, squared_l2_norm
from jprim.ops.resize import resize
from jprim.ops.rope import rope
from jprim.ops.running import cumprod, cumsum, logcumsumexp
from jprim.ops.softmax import log_softmax, softmax
from jprim.ops.solvers import cholesky, det, inv, slogdet, solve, solve_triangular
from jprim.ops.sorting import argmax, argmin, argsort, median, quantile, sort, top_k
from jprim.passes.decompose import decompose
from jprim.passes.recompose import recompose
from jprim.reports.explain import explain
from jprim.reports.profile import profile
from jprim.serving.freeze import freeze
from jprim.serving.loading import load

__version__ = "0.3.0"

if typing.TYPE_CHECKING:
    from jprim import keras as keras
    from jprim import linen as linen
    from jprim import nnx as nnx
    from jprim import testing as testing
else:

    def __getattr__(name):
        """Loads on first use the modules that most programs do not need, or cannot import."""
        if name not in ("keras", "linen", "nnx", "testing"):
            raise AttributeError(f"module 'jprim' has no attribute {name!r}")
        return importlib.import_module(f"jprim.{name}")


__all__ = [
    "Cost",
    "Op",
    "adaptive_avg_pool2d",
    "add",
    "add_n",
    "addmm",
    "any",
    "argmax",
    "argmin",
    "argsort",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "batch_norm",
    "bce_loss",
    "cholesky",
    "clip",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "cross",
    "cross_entropy",
    "cumprod",
    "cumsum",
    "decompose",
    "det",
    "divide",
    "dot_product_attention",
    "dropout",
    "elu",
    "embedding",
    "equal_all",
    "explain",
    "flatten",
    "freeze",
    "gelu",
    "group_norm",
    "hard_sigmoid",
    "hard_swish",
    "heaviside",
    "huber_loss",
    "implementation",
    "index_sample",
    "index_select",
    "instance_norm",
    "inv",
    "keep_freed_memory",
    "kernels",
    "kl_div",
    "layer_norm",
    "leaky_relu",
    "lerp",
    "linear",
    "list_ops",
    "load",
    "load_kernels",
    "log_loss",
    "log_softmax",
    "logcumsumexp",
    "logsumexp",
    "masked_fill",
    "matmul",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "mean",
    "median",
    "multiply",
    "one_hot",
    "op",
    "p_norm",
    "profile",
    "quantile",
    "reciprocal",
    "recompose",
    "relu",
    "relu6",
    "resize",
    "rms_norm",
    "rope",
    "rsqrt",
    "shapes",
    "sigmoid",
    "sigmoid_cross_entropy_with_logits",
    "silu",
    "slogdet",
    "soft_sign",
    "softmax",
    "solve",
    "solve_triangular",
    "sort",
    "sqrt",
    "square",
    "squared_l2_norm",
    "squeeze",
    "stack",
    "subtract",
    "swiglu",
    "top_k",
    "unsqueeze",
    "unstack",
    "vecdot",
]
