"""Flash attention on a GPU: cuDNN's, or else the Triton kernel that older versions of JAX have."""

import math

import jax
from jax import Array

from jprim import _compat
from jprim.core.checks import Spec
from jprim.kernels.flash.kernel import register
from jprim.kernels.flash.library import Library

# CUDA's limit on the second and third axes of a grid.
_LARGEST_GRID = 65535
# The bytes of a block of queries. With the keys and values in flight, a kernel then needs 96 KiB of
# shared memory, which every GPU since Ampere has.
_BLOCK_BYTES = 32768


def _cudnn(query: Array, key: Array, value: Array, *, is_causal: bool, scale: float) -> Array:
    return jax.nn.dot_product_attention(
        query, key, value, scale=scale, is_causal=is_causal, implementation="cudnn"
    )


def _triton(
    query: Array,
    key: Array,
    value: Array,
    *,
    is_causal: bool,
    scale: float,
    interpret: bool = False,
) -> Array:
    attention = _compat.triton_attention()
    _, length, _, width = query.shape
    row_bytes = query.dtype.itemsize << (width - 1).bit_length()
    block = min(_BLOCK_BYTES // row_bytes, 128)
    forward = math.gcd(block, length), block // 2
    blocks = attention.BlockSizes(*forward, *[min(block // 2, 32)] * 4)
    return attention.mha(query, key, value, None, scale, is_causal, blocks, interpret=interpret)


def _triton_refusal(query: Spec) -> str | None:
    batch, length, heads, _ = query.shape
    if max(batch, heads, length // 16) > _LARGEST_GRID:
        return f"the padded shape {query.shape} is too large for its grid"
    return _too_old()


def _too_old() -> str | None:
    capability = str(getattr(jax.local_devices()[0], "compute_capability", ""))
    if capability[:1].isdigit() and float(capability) < 8:
        return f"the GPU has compute capability {capability}, and it needs 8.0"
    return None


TRITON = Library(
    "the Triton kernel",
    "gpu",
    _triton,
    ("float32", "bfloat16", "float16"),
    length_step=64,
    width_step=16,
    widest=256,
    refusal=_triton_refusal,
    is_square=True,
    takes_groups=False,
    log_base=2,
)
CUDNN = Library(
    "cuDNN",
    "cuda",
    _cudnn,
    ("bfloat16", "float16"),
    length_step=1,
    width_step=8,
    # It has a gradient for wider heads only at some widths, and on some devices.
    widest=128,
    refusal=lambda query: _too_old(),
)

register(TRITON)
register(CUDNN)
