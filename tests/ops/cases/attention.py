import jax
import numpy as np

import jprim
from tests.ops.cases.dropout import bernoulli
from tests.ops.cases.records import Bools, Case, Floats, Ints, Key, Rejected, Sample


def per_example(count):
    return np.asarray(count)[..., None, None, None]


def allowed_keys(
    shape,
    mask=None,
    is_causal=False,
    query_seq_lengths=None,
    key_value_seq_lengths=None,
    local_window_size=None,
    query_offset=0,
):
    """Whether each query may attend to each key, in the shape of the logits."""
    rows, keys = np.arange(shape[-2])[:, None], np.arange(shape[-1])
    ahead = keys - (rows + per_example(query_offset))
    allowed = np.ones(shape, bool) & (True if mask is None else mask)
    if is_causal:
        allowed = allowed & (ahead <= 0)
    if local_window_size is not None:
        left, right = np.broadcast_to(local_window_size, 2)
        allowed = allowed & (-left <= ahead) & (ahead <= right)
    if query_seq_lengths is not None:
        allowed = allowed & (rows < per_example(query_seq_lengths))
    if key_value_seq_lengths is not None:
        allowed = allowed & (keys < per_example(key_value_seq_lengths))
    return allowed.reshape(shape)


def attention(
    query,
    key,
    value,
    bias=None,
    mask=None,
    *,
    scale=None,
    dropout_rate=0.0,
    dropout_key=None,
    broadcast_dropout=False,
    logits_soft_cap=None,
    mask_value=None,
    **masking,
):
    key, value = (np.repeat(x, query.shape[-2] // x.shape[-2], -2) for x in (key, value))
    logits = np.einsum("...qhd,...khd->...hqk", query, key)
    shape = logits.shape
    logits = logits * (max(query.shape[-1], 1) ** -0.5 if scale is None else scale)
    if logits_soft_cap is not None:
        logits = logits_soft_cap * np.tanh(logits / logits_soft_cap)
    logits = logits + (0 if bias is None else bias)
    allowed = allowed_keys(shape, mask, **masking)
    if mask_value is None:
        mask_value = np.where(allowed.any(-1, keepdims=True), -np.inf, 0)
    logits = np.where(allowed, logits, mask_value)
    weights = np.exp(logits - logits.max(-1, keepdims=True, initial=-np.inf)).reshape(shape)
    weights /= weights.sum(-1, keepdims=True)
    if dropout_rate:
        drawn = shape[-2:] if broadcast_dropout else shape
        keep = bernoulli(tuple(dropout_key), 1 - dropout_rate, drawn, jax.config.jax_enable_x64)
        weights = np.where(keep, weights / (1 - dropout_rate), 0)
    if (lengths := masking.get("query_seq_lengths")) is not None:
        weights = np.where(np.arange(shape[-2])[:, None] < per_example(lengths), weights, 0)
    return np.einsum("...hqk,...khd->...qhd", weights.reshape(shape), value)


def rope(x, positions, *, base=10000.0, interleaved=False):
    dim = x.shape[-1]
    angles = np.asarray(positions)[..., None, None] * base ** (-np.arange(0, dim, 2) / dim)
    real = np.s_[..., ::2] if interleaved else np.s_[..., : dim // 2]
    imaginary = np.s_[..., 1::2] if interleaved else np.s_[..., dim // 2 :]
    turned = (x[real] + 1j * x[imaginary]) * np.exp(1j * angles)
    y = np.empty_like(x)
    y[real], y[imaginary] = turned.real, turned.imag
    return y


def heads(*shape):
    """A query, a key and a value of one shape."""
    return Floats(*shape), Floats(*shape), Floats(*shape)


QUERY, KEY = Floats(2, 3, 4, 2), Floats(2, 5, 2, 2)

CASES = [
    Case(
        jprim.dot_product_attention,
        attention,
        [
            Sample(
                Floats("b", "m", 4, 2),
                Floats("b", "n", 2, 2),
                Floats("b", "n", 2, "k"),
                Floats(4, 1, "n"),
                Bools("b", 1, "m", "n"),
                is_causal=True,
            ),
            Sample(*heads(2, "m", "k", 3)),
            Sample(*heads(2, "m", 2, 2), dropout_rate=0.25, dropout_key=Key(), scale=0.3),
            Sample(
                *heads(2, "m", 2, 2), dropout_rate=0.4, dropout_key=Key(), broadcast_dropout=True
            ),
            Sample(
                Floats("n", 2, 3),
                Floats("m", 1, 3),
                Floats("m", 1, 3),
                Floats(1, 2, "n", "m"),
                scale=Floats(between=(0.2, 0.6)),
                is_causal=True,
            ),
            Sample(*heads(2, 1, "k", 1, 2), mask=Bools("k", 1)),
            Sample(
                Floats("b", "m", 2, 2),
                Floats("b", "n", 1, 2),
                Floats("b", "n", 1, 2),
                query_seq_lengths=Ints("b", below=5),
                key_value_seq_lengths=Ints("b", below=7),
                query_offset=Ints("b", below=3),
                local_window_size=(1, 2),
            ),
            Sample(
                *heads("m", 2, 2),
                Floats("m", 1),
                is_causal=True,
                logits_soft_cap=1.5,
                mask_value=-2.0,
            ),
            Sample(Floats(2, 1, 2), Floats(0, 1, 2), Floats(0, 1, 2), is_causal=True).no_kernel(),
            Sample(Floats(2, 1, 0), Floats(3, 1, 0), Floats(3, 1, 2)).no_kernel(),
        ],
        [
            Rejected(Sample(*heads(3, 4)), ValueError, "rank 3 or more"),
            Rejected(Sample(QUERY, Floats(2, 5, 2, 3), KEY), ValueError, "key has shape"),
            Rejected(Sample(QUERY, KEY, Floats(2, 4, 2, 2)), ValueError, "value has shape"),
            Rejected(Sample(Floats(2, 3, 3, 2), KEY, KEY), ValueError, "query has 3 heads"),
            Rejected(Sample(QUERY, KEY, KEY, Floats(5, 3)), ValueError, "bias has shape"),
            Rejected(Sample(QUERY, KEY, KEY, Bools(3, 5)), TypeError, "bias has dtype bool"),
            Rejected(Sample(QUERY, KEY, KEY, mask=Floats(5)), TypeError, "mask has dtype float32"),
            Rejected(Sample(QUERY, KEY, KEY, scale="1"), ValueError, "scale is '1'"),
            Rejected(Sample(QUERY, KEY, KEY, scale=Floats(4)), ValueError, "scale has shape"),
            Rejected(Sample(QUERY, KEY, KEY, is_causal=1), ValueError, "is_causal is 1"),
            Rejected(Sample(QUERY, KEY, KEY, dropout_rate=1.5), ValueError, "dropout_rate is 1.5"),
            Rejected(Sample(QUERY, KEY, KEY, dropout_rate=0.1), ValueError, "dropout_key is None"),
            *(
                Rejected(Sample(QUERY, KEY, KEY, **{name: bad}), error, f"{name} {message}")
                for name, bad, error, message in [
                    ("query_seq_lengths", Floats(2), TypeError, "has dtype float32"),
                    ("key_value_seq_lengths", Ints(3, below=5), ValueError, "has shape"),
                    ("query_offset", Ints(2, 1, below=5), ValueError, "has shape"),
                    ("local_window_size", -1, ValueError, "is -1"),
                    ("local_window_size", (1, 2, 3), ValueError, "is"),
                    ("logits_soft_cap", 0, ValueError, "is 0"),
                    ("mask_value", np.nan, ValueError, "is nan"),
                    ("mask_value", np.inf, ValueError, "is inf"),
                ]
            ),
        ],
        inner_roundings=2,
        kernel=True,
    ),
    Case(
        jprim.rope,
        rope,
        [
            Sample(Floats("b", "m", "k", 4), Ints("b", "m", below=1000)),
            Sample(Floats(2, "m", 1, 6), Ints("m", below=50), base=100, interleaved=True),
            Sample(Floats("m", 2, 4), Floats("m", between=(-9, 9))),
            Sample(Floats(1, 2, 2), 7),
            Sample(Floats(0, 2, 4), Ints(0, below=9)),
            Sample(Floats(3, 2, 0), Ints(3, below=9)),
        ],
        [
            Rejected(Sample(Floats(3, 4), Ints(3, below=9)), ValueError, "rank 3 or more"),
            Rejected(Sample(Floats(3, 2, 5), Ints(3, below=9)), ValueError, "even number"),
            Rejected(Sample(Floats(3, 2, 4), Ints(2, below=9)), ValueError, "positions has shape"),
            Rejected(Sample(Floats(3, 2, 4), Bools(3)), TypeError, "positions has dtype bool"),
            Rejected(Sample(Floats(3, 2, 4), 0, base=0), ValueError, "base is 0"),
            Rejected(Sample(Floats(3, 2, 4), 0, interleaved=1), ValueError, "interleaved is 1"),
            Rejected(Sample(Ints(3, 2, 4, below=9), 0), TypeError, "x has dtype int32"),
        ],
        linear_in=(0,),
    ),
]
