"""Kernels for GPUs. Only `implementation("experimental")` chooses them."""

from jprim.kernels.gpu import attention

__all__ = ["attention"]
