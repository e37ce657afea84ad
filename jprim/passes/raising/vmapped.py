"""Matches that `vmap` has given an axis which their op lacks, such as an ensemble's members."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
from jax import Array

from jprim.core import dtypes
from jprim.graph import Graph, Value
from jprim.passes.raising.layout import Factor, Layout, arranged, merged, require, settled
from jprim.passes.raising.match import Match, Placed

Replace = Callable[[Match], tuple[Array, Layout]]


def each_member(match: Match, members: Factor, replace: Replace) -> tuple[Array, Layout]:
    """`replace` under `vmap`, on the match without one of its factors."""

    def without(placed: Placed) -> Placed:
        axes = (axis for axis in placed.layout if axis != (members,))
        return Placed(placed.value, [tuple(f for f in axis if f is not members) for axis in axes])

    operands = {name: without(operand) for name, operand in match.operands.items()}
    mapped = {
        name: arranged(match.arrays[name], operand.layout, [(members,), *operands[name].layout])
        for name, operand in match.operands.items()
        if members in operand.factors
    }
    layouts: dict[str, Layout] = {}

    def one(arrays: dict[str, Array]) -> dict[str, Array]:
        member = dataclasses.replace(
            match,
            result=without(match.result),
            operands=operands,
            letters={f: letter for f, letter in match.letters.items() if f is not members},
            arrays=match.arrays | arrays,
            offers={},
        )
        results = {"": replace(member)} | member.offers
        match.wins_on = member.wins_on
        layouts.update({name: [(members,), *layout] for name, (_, layout) in results.items()})
        return {name: array for name, (array, _) in results.items()}

    results = {name: (x, layouts[name]) for name, x in jax.vmap(one)(mapped).items()}
    result = results.pop("")
    match.offers.update(results)
    return result


class Copies(NamedTuple):
    """A copy of a shared parameter for each example.

    Attributes:
        gradient: The program's gradient of the copies.
        use: The view of the parameter that the program multiplies by.
        as_used: Makes the copies take the place of that view.
    """

    placed: Placed
    gradient: Value
    use: Value
    as_used: Callable[[Array], Array]


def spread(graph: Graph, match: Match, port: Value, terms: Value) -> Copies:
    """Under `vmap(grad(...))` the `terms` of its gradient are summed within each example only."""
    (own, *others) = (x.layout for x in match.operands.values() if x.value is port)
    uses = [
        (x, layouts)
        for node, layouts in match.input_layouts.items()
        for x in node.inputs
        if node.kind == "mul" and x.base is port.base
    ]
    require(len(uses) == 1 and not others and not terms.aval.sharding.mesh.explicit_axes)
    ((use, layouts),) = uses
    layout = whole = settled([max(x, key=len) for x in zip(*filter(None, layouts), strict=True)])
    require(len(layout) == len(terms.shape))
    gradient, users = terms, terms.live_users
    if len(users) == 1 and users[0].kind == "reduce_sum":
        (gradient,), summed = users[0].outputs, users[0].params["axes"]
        layout = [axis for place, axis in enumerate(layout) if place not in summed]
    require(set(Placed(port, own).factors) < set(merged(layout)))

    def copied(array: Array) -> list[Array]:
        return [dtypes.cast(arranged(array, own, layout), gradient.dtype)]

    def as_used(copies: Array) -> Array:
        return dtypes.cast(arranged(copies, layout, whole), use.dtype)

    (copies,) = graph.add(copied, [port], match.result.node)
    return Copies(Placed(copies, layout), gradient, use, as_used)
