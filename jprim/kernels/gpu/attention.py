"""Flash attention on a GPU: cuDNN's, or else the Triton kernel that older versions of JAX have."""

import math
from typing import Any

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
# The widest head that cuDNN takes on any GPU but Hopper.
_WIDEST_ELSEWHERE = 128


def _cudnn(
    query: Array,
    key: Array,
    value: Array,
    *,
    is_causal: bool,
    scale: float,
    key_lengths: Array | None = None,
) -> Array:
    lengths: dict[str, Any] = {}
    if key_lengths is not None:
        # Under vmap, JAX 0.10 needs both lengths to be mapped wherever the query is.
        zeros = 0 * (query[:, 0, 0, 0] > 0).astype(key_lengths.dtype)
        lengths["query_seq_lengths"] = zeros + query.shape[1]
        lengths["key_value_seq_lengths"] = zeros + key_lengths
    return jax.nn.dot_product_attention(
        query, key, value, scale=scale, is_causal=is_causal, implementation="cudnn", **lengths
    )


def _cudnn_refusal(query: Spec) -> str | None:
    # JAX lets wider heads through on later GPUs too, without asking whether they have a gradient.
    if query.shape[-1] > _WIDEST_ELSEWHERE and _compute_capability() != 9:
        return f"a padded head has {query.shape[-1]} features, which needs compute capability 9.0"
    return _too_old()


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
    if (capability := _compute_capability()) and capability < 8:
        return f"the GPU has compute capability {capability}, and it needs 8.0"
    return None


def _compute_capability() -> float | None:
    """That of an NVIDIA GPU."""
    capability = str(getattr(jax.local_devices()[0], "compute_capability", ""))
    return float(capability) if capability[:1].isdigit() else None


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
    widest=256,
    refusal=_cudnn_refusal,
    takes_lengths=True,
)

register(TRITON)
register(CUDNN)
