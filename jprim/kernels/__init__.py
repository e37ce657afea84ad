"""The built-in kernels, by platform, and what a kernel of your own may use."""

from jprim.lowering.batch import Coupled, current_shard
from jprim.lowering.target import Target

__all__ = ["Coupled", "Target", "current_shard"]
