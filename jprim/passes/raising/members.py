"""Sites that `vmap` has given an axis which their op lacks, such as an ensemble's members."""

import dataclasses
from collections.abc import Callable

import jax
from jax import Array

from jprim.core import dtypes
from jprim.graph import graph as graphs
from jprim.graph.graph import Value
from jprim.passes.raising.layout import Factor, Layout, arranged, require, settled
from jprim.passes.raising.site import Placed, Site

Replace = Callable[[Site], tuple[Array, Layout]]


def each_member(site: Site, members: Factor, replace: Replace) -> tuple[Array, Layout]:
    """`replace` under `vmap`, on the site without one of its factors."""

    def without(placed: Placed) -> Placed:
        axes = (axis for axis in placed.layout if axis != (members,))
        return Placed(placed.value, [tuple(f for f in axis if f is not members) for axis in axes])

    operands = {name: without(operand) for name, operand in site.operands.items()}
    mapped = {
        name: arranged(site.arrays[name], operand.layout, [(members,), *operands[name].layout])
        for name, operand in site.operands.items()
        if members in operand.factors
    }
    layouts: dict[str, Layout] = {}

    def one(arrays: dict[str, Array]) -> dict[str, Array]:
        member = dataclasses.replace(
            site,
            result=without(site.result),
            operands=operands,
            letters={f: letter for f, letter in site.letters.items() if f is not members},
            arrays=site.arrays | arrays,
            offers={},
        )
        results = {"": replace(member)} | member.offers
        layouts.update({name: [(members,), *layout] for name, (_, layout) in results.items()})
        return {name: array for name, (array, _) in results.items()}

    results = {name: (x, layouts[name]) for name, x in jax.vmap(one)(mapped).items()}
    result = results.pop("")
    site.offers.update(results)
    return result


def spread(site: Site, port: Value, terms: Value) -> tuple[Placed, Value]:
    """A copy of a shared parameter for each example, and the gradient of those copies.

    Under `vmap(grad(...))` the `terms` of its gradient are summed within each example only.
    """
    (own, *others) = (x.layout for x in site.operands.values() if x.value is port)
    uses = [
        layouts
        for node, layouts in site.input_layouts.items()
        if node.kind == "mul" and port.base in (x.base for x in node.inputs)
    ]
    require(len(uses) == 1 and not others and not terms.aval.sharding.mesh.explicit_axes)
    layout = settled([max(axes, key=len) for axes in zip(*filter(None, uses[0]), strict=True)])
    require(len(layout) == len(terms.shape))
    gradient, users = terms, terms.live_users
    if len(users) == 1 and users[0].kind == "reduce_sum":
        (gradient,), summed = users[0].outputs, users[0].params["axes"]
        layout = [axis for place, axis in enumerate(layout) if place not in summed]
    copies = Placed(Value(gradient.aval), layout)
    require(set(Placed(port, own).factors) < set(copies.factors))

    def copied(array: Array) -> list[Array]:
        return [dtypes.cast(arranged(array, own, layout), gradient.dtype)]

    graphs.replace(site.result.node, copied, [port], [copies.value])
    return copies, gradient
