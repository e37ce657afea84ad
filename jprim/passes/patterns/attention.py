"""Dot-product attention, with a bias, masks and dropout."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jprim.ops.attention import dot_product_attention
from jprim.passes.matching.layout import Axis, Layout, merged, require
from jprim.passes.matching.pattern import CONSTANT, either, key, named, parameter, replaces
from jprim.passes.matching.site import Site
from jprim.passes.patterns.activations import unmasked_softmax
from jprim.passes.patterns.dropout import drawn_axes
from jprim.passes.patterns.layers import precision_of

# What `jax.nn` asks for with half types, and what the op always does with them.
_ACCUMULATED_IN_FLOAT32 = {
    lax.DotAlgorithmPreset.BF16_BF16_F32: jnp.bfloat16,
    lax.DotAlgorithmPreset.F16_F16_F32: jnp.float16,
}


def _causal(queries: int, keys: int) -> Array:
    ordered = lax.iota(int, queries)[:, None] >= lax.iota(int, keys)
    return named("causal", either(jnp.tril(jnp.ones((queries, keys), bool)), ordered))


def _attention(
    query: Array,
    key: Array,
    value: Array,
    bias: Array,
    mask: Array,
    dropout_key: Array,
    **numbers: Array,
) -> Array:
    query = either(query / numbers["query_divisor"], query * numbers["query_factor"], query)
    logits = lax.dot_general(query, key, (([3], [2]), ([0], [0])))
    logits = either(logits * numbers["factor"], logits / numbers["divisor"], logits)
    logits = either(logits + bias, logits)
    causal = jnp.broadcast_to(_causal(query.shape[1], key.shape[1])[:, None], logits.shape)
    # Flax keeps its masks as floats.
    causal = either(causal, causal.astype(float) != 0)
    allowed = either(causal, mask & causal, mask)
    weights = unmasked_softmax(either(jnp.where(allowed, logits, numbers["fill"]), logits))

    keep = numbers["keep"]
    kept = jax.random.bernoulli(dropout_key, keep, weights.shape)
    dropped = weights * (kept.astype(float) / keep), jnp.where(kept, weights / keep, 0.0)
    return lax.dot_general(either(*dropped, weights), value, (([3], [1]), ([0], [0])))


_NUMBERS = ("query_divisor", "query_factor", "divisor", "factor", "fill", "keep")


# h stands for the batch and the key's heads, and g for the query heads that share one of those.
@replaces(
    _attention,
    "exp custom_jvp_call",
    query="hqgd",
    key="hkd",
    value="hke",
    bias=parameter("hqgk"),
    mask=parameter("hqgk", bool),
    dropout_key=key(""),
    **dict.fromkeys(_NUMBERS, CONSTANT),
)
def attention(site: Site) -> tuple[Array, Layout]:
    batch, heads, groups, queries, keys = _axes(site)
    depth, features = merged(site.part("query", "d")), merged(site.part("value", "e"))
    query = site.array("query", [*batch, queries, heads + groups, depth])
    key = site.array("key", [*batch, keys, heads, depth])
    value = site.array("value", [*batch, keys, heads, features])
    logits = [*batch, heads + groups, queries, keys]
    numbers = {name: float(number) for name, number in site.constants.items()}
    divisor = numbers.get("query_divisor", 1.0) * numbers.get("divisor", 1.0)
    require(divisor)
    y = dot_product_attention(
        query,
        key,
        value,
        **_masking(site, logits),
        scale=numbers.get("query_factor", 1.0) * numbers.get("factor", 1.0) / divisor,
        **_dropout(site, logits),
        precision=_precision(site, query, key, value),
    )
    y = _nan_without_a_key(site, logits, y)
    return y, [*batch, queries, heads + groups, features]


def _axes(site: Site) -> tuple[Layout, Axis, Axis, Axis, Axis]:
    """The batch, the key's heads, the query heads for each of those, the queries and the keys."""
    keys, order = merged(site.part("key", "k")), site.operands["key"].factors
    require(keys)
    shared = site.part("key", "h")
    batch = [axis for axis in shared if order.index(axis[0]) < order.index(keys[0])]
    own = site.part("query", "q")
    queries, groups = merged(own[:1]), merged([*own[1:], *site.part("query", "g")])
    # An operand that lacks an axis of its own has been repeated along it.
    found = {*merged(shared), *groups, *queries, *merged(site.part("value", "e"))}
    require(found == set(site.result.factors))
    if "causal" in site.inner:
        require(len(merged(own)) <= 1 and len(keys) == 1)
    return batch or [()], merged(shared[len(batch) :]), groups, queries, keys


def _masking(site: Site, logits: Layout) -> dict[str, Any]:
    bias, mask = site.compact("bias", logits), site.compact("mask", logits)
    is_causal, fill = "causal" in site.inner, site.constants.get("fill")
    if fill is None:
        return {"bias": bias}
    # A masked key gets no weight only if no logit can be as low as the fill.
    least = max(float(jnp.finfo(fill.dtype).min), float(np.finfo(np.float32).min))
    require(float(fill) <= least / 2)
    if bias is None or np.isinf(fill):
        return {"bias": bias, "mask": mask, "is_causal": is_causal}

    # A bias can be, though. Where it is that low at every allowed key, the masked keys compete.
    require(not is_causal)
    is_sunk = mask.any(-1, keepdims=True) & ~(mask & (bias > least / 4)).any(-1, keepdims=True)
    return {"bias": jnp.where(mask, bias, fill), "mask": mask | is_sunk}


def _nan_without_a_key(site: Site, logits: Layout, y: Array) -> Array:
    """A query whose logits are all -inf gets NaN in the program, and an average from the op."""
    bias, mask = site.compact("bias", logits), site.compact("mask", logits)
    is_finite = np.isfinite(site.constants.get("fill", 0))
    if bias is None and (mask is None or is_finite):
        return y
    require("causal" not in site.inner)
    has_weight = True if bias is None else bias != -jnp.inf
    if mask is not None:
        has_weight = jnp.where(mask, has_weight, is_finite)
    return jnp.where(jnp.any(has_weight, -1, keepdims=True).swapaxes(-2, -3), y, jnp.nan)


def _dropout(site: Site, logits: Layout) -> dict[str, Any]:
    if "keep" not in site.constants:
        return {}
    keep, drawn = float(site.constants["keep"]), merged(drawn_axes(site))
    require(0 < keep == 1 - (1 - keep) and drawn in (merged(logits), merged(logits[-2:])))
    return {
        "dropout_rate": 1 - keep,
        "dropout_key": site.array("dropout_key", []),
        "broadcast_dropout": drawn != merged(logits),
    }


def _precision(site: Site, *operands: Array) -> Any:
    precisions = {precision_of(product.node, *operands) for product in site.inner["dot_general"]}
    dtype = jnp.result_type(*operands)
    (precision, *others) = {
        None if _ACCUMULATED_IN_FLOAT32.get(p) == dtype else p for p in precisions
    }
    require(not others and (not isinstance(precision, tuple) or precision[0] == precision[1]))
    return precision
