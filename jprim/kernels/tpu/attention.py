"""Flash attention on a TPU: JAX's splash attention."""

import math

import jax
from jax import Array

from jprim.kernels.flash.kernel import register
from jprim.kernels.flash.library import Library

_LARGEST_BLOCK = 512


def _splash(
    query: Array,
    key: Array,
    value: Array,
    *,
    is_causal: bool,
    scale: float,
    interpret: bool = False,
) -> Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    assert scale == 1
    heads, lengths = query.shape[1], (query.shape[2], key.shape[2])
    rows, columns = (math.gcd(length, _LARGEST_BLOCK) for length in lengths)
    blocks = splash.BlockSizes(
        block_q=rows,
        block_kv=columns,
        block_q_dkv=rows,
        block_kv_dkv=columns,
        block_q_dq=rows,
        block_kv_dq=columns,
    )
    mask = splash.CausalMask(lengths) if is_causal else splash.FullMask(lengths)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads), block_sizes=blocks, interpret=interpret
    )
    return jax.vmap(kernel)(query, key, value)


SPLASH = Library(
    "splash attention",
    "tpu",
    _splash,
    ("float32", "bfloat16"),
    length_step=128,
    width_step=64,
    widest=256,
    takes_scale=False,
    heads_first=True,
)

register(SPLASH)
