import numpy as np
import paddle
import paddle.nn.functional as F

from tests.oracles import product_samples
from tests.oracles.compare import Inexpressible, Oracle


def attention(query, key, value, bias=None, mask=None, *, scale=None, is_causal=False, **others):
    if "dropout_rate" in others or paddle.is_tensor(scale) or query.ndim != 4:
        raise Inexpressible("Paddle draws its own dropout mask, and takes one batch axis")
    if others:
        raise Inexpressible("Paddle takes no lengths, window, offset, soft cap or fill")
    if bias is not None or mask is not None:
        # Paddle takes only one of a bias, a mask and is_causal.
        batch, queries, heads, _ = query.shape
        allowed = np.ones((batch, heads, queries, key.shape[1]), bool)
        allowed = np.tril(allowed) if is_causal else allowed
        allowed &= True if mask is None else mask.numpy()
        if not allowed.any(-1).all():
            raise Inexpressible("Paddle does not average the values for a fully masked query")
        mask = paddle.to_tensor(np.where(allowed, 0, -np.inf))
        mask, is_causal = mask if bias is None else mask + bias, False
    return F.scaled_dot_product_attention(query, key, value, mask, is_causal=is_causal, scale=scale)


ORACLES = {"dot_product_attention": Oracle(attention, product_samples.attention)}
ABSENT = {"rope": "fused_rotary_position_embedding has no CPU kernel"}
