from functools import partial

import numpy as np

import jprim
from tests.kernels.kernel_properties.draws import Property


def attention(draw):
    batch, key_heads, group, dim, value_dim = (draw.size(n, least=1) for n in (3, 3, 3, 40, 40))
    queries, keys = (draw.size(60, least=1) + 400 * draw.is_large for _ in range(2))
    heads = key_heads * group

    def per_logit():
        return [draw.choice([1, n]) for n in (batch, heads, queries, keys)]

    bias = draw.choice([None, draw.floats(*per_logit())])
    mask = draw.choice([None, draw.numpy.random(per_logit()) < 0.7])
    options = {
        "is_causal": draw.flag(),
        "dropout_rate": draw.choice([0, 0.25]),
        "dropout_key": np.uint32([0, draw.getrandbits(32)]),
        "broadcast_dropout": draw.flag(),
    }
    added = {
        "query_seq_lengths": draw.integers(draw.choice([(), batch]), 0, queries + 2),
        "key_value_seq_lengths": draw.integers(draw.choice([(), batch]), 0, keys + 2),
        "query_offset": draw.integers(draw.choice([(), batch]), -2, keys),
        "local_window_size": (draw.size(keys), draw.size(keys)),
        "logits_soft_cap": draw.choice([0.5, 30.0]),
        "mask_value": draw.choice([-3.0, float(np.finfo(np.float32).min), -np.inf]),
    }
    options |= {name: option for name, option in added.items() if draw.random() < 0.4}
    return (
        partial(jprim.dot_product_attention, **options),
        draw.floats(batch, queries, heads, dim),
        draw.floats(batch, keys, key_heads, dim),
        draw.floats(batch, keys, key_heads, value_dim),
        bias,
        mask,
    )


PROPERTIES = {
    "attention": Property(
        attention,
        ("dot_product_attention", "dot_product_attention_grad"),
        skips_zeros=True,
        rounds_inside=True,
        regroups=True,
    )
}
