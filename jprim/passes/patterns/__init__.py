"""The patterns that `recompose` looks for.

Each is an example in plain JAX and a replacement, which returns the op's result and its layout.
"""

from jprim.passes.patterns import (
    activations,
    attention,
    convolution,
    dropout,
    layers,
    losses,
    norms,
    pooling,
)

PATTERNS = (
    activations.exact_gelu,
    activations.tanh_gelu,
    activations.silu,
    activations.softmax,
    activations.log_softmax,
    attention.attention,
    dropout.dropout,
    convolution.convolution,
    layers.embedding,
    layers.linear,
    losses.cross_entropy,
    losses.log_likelihood,
    norms.standardization,
    norms.inference_batch_norm,
    norms.rms_norm,
    pooling.average_pool,
    pooling.max_pool,
)
