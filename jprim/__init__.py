"""Neural-network ops that stay whole JAX primitives, with tuned kernels where those win."""

from jprim import shapes
from jprim.core import list_ops
from jprim.define import Op, op
from jprim.kernels.cpu import load_kernels
from jprim.ops.activation import gelu
from jprim.ops.arithmetic import add, add_n, divide, multiply, rsqrt, sqrt, subtract
from jprim.ops.dropout import dropout
from jprim.ops.indexing import embedding
from jprim.ops.linear_algebra import linear
from jprim.ops.loss import cross_entropy
from jprim.ops.normalization import layer_norm
from jprim.ops.reduction import mean
from jprim.ops.softmax import log_softmax, softmax
from jprim.passes.decompose import decompose
from jprim.passes.explain import explain
from jprim.settings import implementation

__version__ = "0.1.0"

__all__ = [
    "Op",
    "add",
    "add_n",
    "cross_entropy",
    "decompose",
    "divide",
    "dropout",
    "embedding",
    "explain",
    "gelu",
    "implementation",
    "layer_norm",
    "linear",
    "list_ops",
    "load_kernels",
    "log_softmax",
    "mean",
    "multiply",
    "op",
    "rsqrt",
    "shapes",
    "softmax",
    "sqrt",
    "subtract",
]
