"""Dot-product attention, with a bias, masks and dropout."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jprim.core import dtypes
from jprim.ops.attention import attention_op
from jprim.ops.dropout import Rate
from jprim.passes.raising.layout import Axis, Layout, merged, require, size_of
from jprim.passes.raising.match import Match
from jprim.passes.raising.pattern import (
    CONSTANT,
    Hole,
    either,
    key,
    named,
    parameter,
    plus_terms,
    replaces,
)
from jprim.passes.raising.patterns.activations import unmasked_softmax
from jprim.passes.raising.patterns.dropout import drawn_axes, dropped
from jprim.passes.raising.patterns.layers import as_stored, precision_of
from jprim.passes.raising.vmapped import each_member

# The kernel spreads the keys over a vector's lanes, which fewer than this leave idle.
_FEWEST_KEYS = 8
# What `jax.nn` asks for with half types, and what the op always does with them.
_ACCUMULATED_IN_FLOAT32 = {
    lax.DotAlgorithmPreset.BF16_BF16_F32: jnp.bfloat16,
    lax.DotAlgorithmPreset.F16_F16_F32: jnp.float16,
}


def _causal(queries: int, keys: int) -> tuple[Array, Array]:
    """The keys up to each query, and those after it."""
    rows, columns = lax.iota(int, queries)[:, None], lax.iota(int, keys)
    ones = jnp.ones((queries, keys), bool)
    earlier = either(jnp.tril(ones), rows >= columns)
    later = either(~earlier, jnp.triu(ones, 1), rows < columns)
    return named("causal", earlier), named("causal", later)


def _attention(
    query: Array,
    key: Array,
    value: Array,
    bias: Array,
    mask: Array,
    negated_mask: Array,
    dropout_key: Array,
    **numbers: Array,
) -> Array:
    query, key = query * numbers["query_scale"], key * numbers["key_scale"]
    products = lax.dot_general(query, key, (([3], [2]), ([0], [0]))) * numbers["scale"]
    logits = either(numbers["cap"] * lax.tanh(products), products)
    logits = either(named("biased", plus_terms(logits, bias)), logits)
    causal, later = (
        jnp.broadcast_to(x[:, None], logits.shape) for x in _causal(query.shape[1], key.shape[1])
    )
    # Flax keeps its masks as floats.
    causal = either(causal, causal.astype(float) != 0)
    allowed = named("allowed", either(causal, mask & causal, mask))
    hidden = named("hidden", either(later, negated_mask | later, negated_mask))

    def masked(x: Array, fill: Any) -> Array:
        return either(jnp.where(allowed, x, fill), jnp.where(hidden, fill, x))

    with_fill = unmasked_softmax(masked(logits, numbers["fill"]))
    masked_again = either(masked(with_fill, 0.0), with_fill * allowed)
    zeroed = either(jax.nn.softmax(logits, where=allowed), masked_again)
    weights = either(named("where", zeroed), with_fill, unmasked_softmax(logits))

    draw = functools.partial(jax.random.bernoulli, p=numbers["keep"], shape=weights.shape[1:])
    kept = jax.vmap(draw)(dropout_key)
    weights = either(dropped(weights, kept, numbers["keep"]), weights)
    return lax.dot_general(weights, value, (([3], [1]), ([0], [0])))


_NUMBERS = ("query_scale", "key_scale", "scale", "cap", "fill", "keep")


# h stands for the batch and the key's heads, and g for the query heads that share one of those.
@replaces(
    _attention,
    "exp",
    query="hqgd",
    key=Hole("hkd", may_be_repeated=True),
    value=Hole("hke", may_be_repeated=True),
    bias=parameter("hqgk"),
    **dict.fromkeys(("mask", "negated_mask"), parameter("hqgk", bool)),
    dropout_key=key("h"),
    **dict.fromkeys(_NUMBERS, CONSTANT),
)
def dot_product_attention(match: Match) -> tuple[Array, Layout]:
    # Under vmap, each example or each head has a dropout key of its own.
    if (dropout_key := match.operands.get("dropout_key")) and dropout_key.factors:
        return each_member(match, dropout_key.factors[0], dot_product_attention.replace)
    batch, heads, groups, queries, keys = _axes(match)
    depth, features = merged(match.part("query", "d")), merged(match.part("value", "e"))
    query = match.array("query", [*batch, queries, heads + groups, depth])
    key = match.array("key", [*batch, keys, heads, depth])
    value = match.array("value", [*batch, keys, heads, features])
    logits = [*batch, heads + groups, queries, keys]
    numbers = {name: float(number) for name, number in match.constants.items()}
    cap = numbers.get("cap")
    scale = numbers["query_scale"] * numbers["key_scale"] * numbers["scale"] * (cap or 1)
    require(math.isfinite(scale) and (cap is None or 0 < cap < math.inf))
    if "where" in match.inner and "fill" in numbers:
        # Masking again must change nothing else, so no logit may come near the fill.
        require(
            numbers["fill"] <= -1e9 and "biased" not in match.inner, "the mask is applied twice"
        )
        require(math.isfinite(numbers["fill"]))
    require("allowed" not in match.inner or "hidden" not in match.inner, "it has two masks")
    if type(key.shape[-3]) is int and key.shape[-3] < _FEWEST_KEYS:
        match.wins_on = ()
    y = attention_op(
        query,
        key,
        value,
        **_masking(match, logits, jnp.result_type(query, key, value)),
        scale=scale,
        **_dropout(match, logits),
        precision=_precision(match, query, key, value),
        logits_soft_cap=cap,
    )
    if "where" in match.inner and (mask := _mask(match, logits)) is not None:
        # There a query with every key masked has no weights.
        require("causal" not in match.inner)
        y = jnp.where(mask.any(-1, keepdims=True).swapaxes(-2, -3), y, 0)
    return y, [*batch, queries, heads + groups, features]


def _axes(match: Match) -> tuple[Layout, Axis, Axis, Axis, Axis]:
    """The batch, the key's heads, the query heads for each of those, the queries and the keys."""
    # In the order of the stored keys, XLA cancels the program's transposes against the op's.
    keys, order = merged(match.part("key", "k")), as_stored(match.operands["key"])
    require(keys)
    shared = match.part("key", "h")
    batch = [axis for axis in shared if order.index(axis[0]) < order.index(keys[0])]
    # Any of the query's own axes would do as the queries. The longest makes the largest products.
    own = sorted(match.part("query", "q"), key=_preference(match), reverse=True)
    queries, groups = merged(own[:1]), _in_order(match, [*own[1:], *match.part("query", "g")])
    # An operand that lacks an axis of its own has been repeated along it.
    found = {*merged(shared), *groups, *queries, *merged(match.part("value", "e"))}
    require(found == set(match.result.factors))
    if "causal" in match.inner:
        require(len(merged(own)) <= 1 and len(keys) == 1)
    return batch or [()], merged(shared[len(batch) :]), groups, queries, keys


def _preference(match: Match) -> Callable[[Axis], Any]:
    if "keep" in match.constants:
        # Dropout's numbers are drawn with the queries just before the keys.
        drawn = merged(drawn_axes(match))
        return lambda axis: drawn.index(axis[0]) if axis[0] in drawn else -1
    return lambda axis: math.inf if jax.export.is_symbolic_dim(size_of(axis)) else size_of(axis)


def _in_order(match: Match, axes: Layout) -> Axis:
    return tuple(sorted(merged(axes), key=match.operands["query"].factors.index))


def _mask(match: Match, logits: Layout) -> Array | None:
    negated = match.compact("negated_mask", logits)
    return match.compact("mask", logits) if negated is None else ~negated


def _bias(match: Match, logits: Layout) -> Array | None:
    terms = [match.compact(name, logits) for name in match.terms]
    if len(terms) > 1:
        # Two lowest numbers of a half type overflow in it, though not in wider logits.
        terms = list(map(dtypes.widened, terms))
    signed = [x if sign > 0 else -x for x, sign in zip(terms, match.terms.values(), strict=True)]
    # The terms are listed from the last to be added to the first.
    return functools.reduce(jnp.add, signed[::-1]) if signed else None


def _masking(match: Match, logits: Layout, dtype: Any) -> dict[str, Any]:
    bias, fill = _bias(match, logits), match.constants.get("fill")
    if fill is not None:
        require(fill == -np.inf or abs(float(fill)) <= jnp.finfo(dtypes.compute_dtype(dtype)).max)
    elif bias is not None:
        # A query whose logits are all -inf then gets NaN, as it does in the program.
        fill = -np.inf
    return {
        "bias": bias,
        "mask": _mask(match, logits),
        "is_causal": "causal" in match.inner,
        "mask_value": None if fill is None else float(fill),
        "logits_dtype": None if bias is None else _rounding_after_bias(match),
    }


def _rounding_after_bias(match: Match) -> str | None:
    """A half type that the biased logits pass through. There a large bias absorbs the products."""
    first, last = (match.inner[name][0].value.position for name in ("biased", "reduce_max"))
    between = (x.dtype for x in match.computed if first <= x.position <= last)
    return next((dtype.name for dtype in between if dtypes.is_half(dtype)), None)


def _dropout(match: Match, logits: Layout) -> dict[str, Any]:
    if "keep" not in match.constants:
        return {"dropout_rate": None, "dropout_key": None, "broadcast_dropout": False}
    keep, drawn = float(match.constants["keep"]), merged(drawn_axes(match))
    require(
        0 < keep <= 1 and drawn in (merged(logits), merged(logits[-2:])),
        "dropout shares its mask along other axes",
    )
    return {
        "dropout_rate": Rate(keep=keep),
        "dropout_key": match.array("dropout_key", []),
        "broadcast_dropout": drawn != merged(logits),
    }


def _precision(match: Match, *operands: Array) -> Any:
    precisions = {precision_of(product.node, *operands) for product in match.inner["dot_general"]}
    dtype = jnp.result_type(*operands)
    (precision, *others) = {
        None if _ACCUMULATED_IN_FLOAT32.get(p) == dtype else p for p in precisions
    }
    require(
        not others and (not isinstance(precision, tuple) or precision[0] == precision[1]),
        "the two products have different precisions",
    )
    return precision
