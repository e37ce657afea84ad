"""C++ kernels for the CPU. Each module says when its family's kernels fit, and when they win."""

from jprim.kernels.cpu import (
    activation,
    arithmetic,
    attention,
    batch_norm,
    convolution,
    dropout,
    fused,
    group_norm,
    loss,
    normalization,
    pooling,
    products,
    random,
    running,
    softmax,
    solvers,
    sorting,
)
from jprim.kernels.cpu.library import load_kernels

__all__ = [
    "activation",
    "arithmetic",
    "attention",
    "batch_norm",
    "convolution",
    "dropout",
    "fused",
    "group_norm",
    "load_kernels",
    "loss",
    "normalization",
    "pooling",
    "products",
    "random",
    "running",
    "softmax",
    "solvers",
    "sorting",
]
