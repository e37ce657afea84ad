"""Kernels for TPUs. Only `implementation("experimental")` chooses them."""

from jprim.kernels.tpu import attention

__all__ = ["attention"]
