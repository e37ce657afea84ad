import torch
import torch.nn.functional as F

from tests.ops.cases.attention import allowed_keys
from tests.oracles import product_samples
from tests.oracles.compare import Inexpressible, Oracle


def attention(
    query,
    key,
    value,
    bias=None,
    mask=None,
    *,
    scale=None,
    is_causal=False,
    dropout_rate=0,
    logits_soft_cap=None,
    mask_value=None,
    **masking,
):
    if dropout_rate or torch.is_tensor(scale):
        raise Inexpressible("PyTorch draws its own dropout mask, and takes scale as a number")
    if logits_soft_cap or mask_value is not None:
        raise Inexpressible("PyTorch has no soft cap, and no fill but -inf")
    query, key, value = (x.transpose(-3, -2) for x in (query, key, value))
    if bias is not None or mask is not None or masking:
        # PyTorch takes only one of a bias, a mask and is_causal.
        shape = *query.shape[:-1], key.shape[-2]
        flags = None if mask is None else mask.numpy()
        allowed = torch.from_numpy(allowed_keys(shape, flags, is_causal, **masking))
        mask, is_causal = allowed if bias is None else bias.where(allowed, -torch.inf), False
    options = {"is_causal": is_causal, "scale": scale, "enable_gqa": True}
    y = F.scaled_dot_product_attention(query, key, value, mask, **options)
    if mask is not None:
        # A query with every key masked is zeros in PyTorch, and unmasked equal logits in jprim.
        average = F.scaled_dot_product_attention(0 * query, key, value, enable_gqa=True)
        y = y.where(allowed.any(-1, keepdim=True), average)
    if (lengths := masking.get("query_seq_lengths")) is not None:
        y = y * (torch.arange(y.shape[-2])[:, None] < lengths[..., None, None, None])
    return y.transpose(-3, -2)


ORACLES = {"dot_product_attention": Oracle(attention, product_samples.attention)}
ABSENT = {"rope": "torch.nn has no rotary embedding; test_llama.py holds it to Hugging Face's"}
