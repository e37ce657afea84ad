"""A table that is read several times gets its gradient from one op, and not a table for each."""

import collections
import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun

from jprim.core import jaxprs
from jprim.core.call import Call, call_of
from jprim.graph import graph as graphs
from jprim.graph.graph import Graph, Value
from jprim.ops.indexing import embedding
from jprim.passes.raising import backward


def merge_gradients(graph: Graph) -> None:
    additions = (node for node in graph.nodes if node.kind == backward.SUM and node.is_live)
    for total in dict.fromkeys(map(backward.total_of, additions)):
        groups = collections.defaultdict(list)
        for term in backward.terms_of(total):
            groups[_look_up_of(term) or term].append(term)
        if any(isinstance(key, tuple) and len(terms) > 1 for key, terms in groups.items()):
            assert total.node
            merged = [x for key, terms in groups.items() for x in _merged(key, terms)]
            graphs.replace(total.node, functools.partial(backward.add, total.node), merged, [total])


def _look_up_of(term: Value) -> Hashable:
    """What the look-ups whose gradients can be merged have in common, if `term` is such a one."""
    if term.node is None or term.kind != embedding.grad.primitive.name or len(term.live_users) > 1:
        return None
    call = call_of(term.node.equation)
    assert call
    if call.mapped or call.convention is None:
        return None
    arguments: Any = call.original.convention
    return (call, term.node.inputs[-1]) if arguments.options["out_sharding"] is None else None


def _merged(key: Any, terms: list[Value]) -> list[Value]:
    if not isinstance(key, tuple) or len(terms) == 1:
        return terms
    (call, table), result = key, Value(terms[0].aval)
    pairs = [x for term in terms if term.node for x in term.node.inputs[:2]]
    graphs.replace(terms[0].node, functools.partial(_gradient, call), [table, *pairs], [result])
    return [result]


def _gradient(call: Call, table: Any, *pairs: Any) -> list[Any]:
    """`pairs` has the cotangent and then the ids of each look-up."""
    arguments: Any = call.original.convention

    def gradient(table: Any, *pairs: Any) -> Any:
        # The new axis goes last, so that a batch that is split across devices stays first.
        grads, ids = jnp.stack(pairs[::2], -2), jnp.stack(pairs[1::2], -1)
        return jax.vjp(lambda rows: embedding(ids, rows, **arguments.options), table)[1](grads)

    with call.settings.restored():
        jaxpr = jaxprs.without_dead_code(jax.make_jaxpr(gradient)(table, *pairs))
    return jaxpr_as_fun(jaxpr)(table, *pairs)
