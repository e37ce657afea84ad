import numpy as np

import jprim


def split_heads(x, heads):
    """ONNX's [batch, heads, length, dim] or [batch, length, heads * dim] in jprim's layout."""
    return x.swapaxes(1, 2) if x.ndim == 4 else x.reshape(*x.shape[:2], heads, -1)


def join_heads(y, rank):
    return y.swapaxes(1, 2) if rank == 4 else y.reshape(*y.shape[:2], -1)


def attention(
    q,
    k,
    v,
    attn_mask=None,
    past_key=None,
    past_value=None,
    key_counts=None,
    *,
    scale=None,
    is_causal=0,
    softcap=0,
    q_num_heads=None,
    kv_num_heads=None,
    left_window_size=-1,
    right_window_size=-1,
):
    query = split_heads(q, q_num_heads)
    key, value = split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    # How many keys come before the first query.
    offset, cache, mask, bias = None, [], None, None
    if past_key is not None:
        offset = past_key.shape[2]
        key = np.concatenate([past_key.swapaxes(1, 2), key], 1)
        value = np.concatenate([past_value.swapaxes(1, 2), value], 1)
        cache = [key.swapaxes(1, 2), value.swapaxes(1, 2)]
    queries, keys = query.shape[1], key.shape[1]
    if key_counts is not None:
        offset = key_counts - queries
    if attn_mask is not None:
        mask = np.arange(keys) < attn_mask.shape[-1]
        padding = [(0, 0)] * (attn_mask.ndim - 1) + [(0, keys - attn_mask.shape[-1])]
        if attn_mask.dtype == bool:
            mask = np.pad(attn_mask, padding)
        else:
            bias = np.pad(attn_mask, padding)

    # A side of -1 is unbounded.
    window = [n if n >= 0 else queries + keys for n in (left_window_size, right_window_size)]
    options = {
        "scale": scale,
        "is_causal": bool(is_causal),
        "key_value_seq_lengths": key_counts,
        "local_window_size": window if max(left_window_size, right_window_size) >= 0 else None,
        "query_offset": offset,
        "logits_soft_cap": softcap or None,
    }
    # ONNX's float16 results are off by their whole tolerance, which leaves none for our rounding
    # of the weights. The case record holds that to float64 instead.
    query = query.astype(np.float32) if q.dtype == np.float16 else query
    y = jprim.dot_product_attention(query, key, value, bias, mask, **options)
    return [join_heads(y.astype(q.dtype), q.ndim), *cache]


def rotary_embedding(
    x, cos, sin, position_ids=None, *, interleaved=0, rotary_embedding_dim=0, num_heads=None
):
    """ONNX's tables are arbitrary, so each pair gets the position that turns it by their angle."""
    heads = split_heads(x, num_heads)
    dim = rotary_embedding_dim or heads.shape[-1]
    table = (cos + 1j * sin)[... if position_ids is None else position_ids]
    y = heads.copy()
    for pair in range(dim // 2):
        positions = np.angle(table[..., pair]) * 2.0 ** (2 * pair / dim)
        turned = jprim.rope(heads[..., :dim], positions, base=2, interleaved=bool(interleaved))
        features = [2 * pair, 2 * pair + 1] if interleaved else [pair, pair + dim // 2]
        y[..., features] = np.asarray(turned)[..., features] * abs(table[..., pair, None, None])
    return join_heads(y, x.ndim)


NODES = {"Attention": attention, "RotaryEmbedding": rotary_embedding}
ZEROS = "zeros for a fully masked query, which in jprim averages the values"
NOT_OFFERED = {
    "test_attention_*qk_matmul*": "the logits or the weights as an output",
    "test_attention_local_window_gqa_rank4_mask": "the logits or the weights as an output",
    "test_attention_*boolmask*_nan_robustness": ZEROS,
    "test_attention_4d_causal_padded_kv_bf16": ZEROS,
    "test_attention_*_structural_empty": ZEROS,
}
