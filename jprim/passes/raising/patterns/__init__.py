"""The patterns that `recompose` looks for.

Each is an example in plain JAX and a replacement, which returns the op's result and its layout.
"""

from jprim.passes.raising.patterns import (
    activations,
    attention,
    convolution,
    dropout,
    layers,
    losses,
    norms,
    pooling,
    resize,
    solvers,
    sorting,
)

# These register rules for single equations, which need no example.
__all__ = ["PATTERNS", "solvers", "sorting"]

PATTERNS = (
    activations.exact_gelu,
    activations.tanh_gelu,
    activations.silu,
    activations.swiglu,
    activations.steeper_silu,
    activations.softmax,
    activations.log_softmax,
    activations.logsumexp,
    attention.dot_product_attention,
    dropout.dropout,
    convolution.convolution,
    resize.resize_linear,
    resize.resize_nearest,
    layers.embedding,
    layers.linear,
    layers.matmul,
    losses.cross_entropy,
    losses.log_likelihood,
    losses.one_hot_log_likelihood,
    norms.layer_norm,
    norms.batch_norm,
    norms.rms_norm,
    pooling.avg_pool,
    pooling.max_pool,
)
