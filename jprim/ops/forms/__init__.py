"""Cheaper ways to write the ops in `lax`, which run where no kernel does.

An op's body is its definition, and what exports hold. A form keeps the body's promises, and is
written for what a compiler makes of it. Importing this package registers the forms.
"""

from jprim.ops.forms import (
    attention,
    convolution,
    embedding,
    loss,
    normalization,
    optimistic,
    pooling,
    products,
    softmax,
)

__all__ = [
    "attention",
    "convolution",
    "embedding",
    "loss",
    "normalization",
    "optimistic",
    "pooling",
    "products",
    "softmax",
]
