"""A region is some equations that a pass rewrites, if they come to be compiled for one CPU.

Anywhere else, and in an export, they are lowered as written.
"""

import abc
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Primitive
from jax.interpreters import partial_eval

from jprim import _compat
from jprim.core import jaxprs
from jprim.core.call import Flags, avals_of, pick
from jprim.core.jaxprs import Equation, Jaxpr
from jprim.core.rewrite import Rewrite
from jprim.core.settings import Settings
from jprim.define import register_rules
from jprim.graph import Graph, Node, Value, ancestors, equations
from jprim.graph.graph import traced
from jprim.graph.sharing import shared
from jprim.lowering.target import Placement
from jprim.passes import derivatives
from jprim.passes.derivatives import Function

_REGION = Primitive(equations.REGION)
register_rules(_REGION)


class Kind(NamedTuple):
    """What a pass does with its regions.

    Attributes:
        rewrite: The pass itself, on the region's graph.
        enclose: Finds the regions again, after a transformation has dissolved one.
        helps_gradients: Whether that is worth doing in the halves of a derivative too.
        is_transparent: As for a `Rewrite`.
    """

    rewrite: Callable[[Graph], Graph]
    enclose: Callable[[Graph], Graph] = lambda graph: graph
    helps_gradients: bool = False
    is_transparent: bool = False


class FoundAgain(Rewrite):
    """A rewrite that a transformation dissolves. Its pass then runs on the result."""

    helps_gradients = True

    @abc.abstractmethod
    def found_again(self, graph: Graph) -> Graph: ...

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        def halves(perturbed: Flags) -> Function:
            both = derivatives.differentiated(self.written, perturbed, True)
            return self._in(both, ("halves", perturbed))

        if not self.helps_gradients:
            return derivatives.jvp_rule(self, primals, tangents)
        return derivatives.jvp_rule(self, primals, tangents, halves, self.found_again)

    def transpose(self, cotangents: Sequence[Any], *operands: Any) -> list[Any]:
        def transposed(linear: Flags, reached: Flags) -> Function:
            fn = derivatives.transposed(self.written, linear, reached)
            return self._in(fn, ("transposed", linear, reached))

        return derivatives.transpose_rule(cotangents, operands, transposed)

    def batch(self, axis_data: Any, operands: Sequence[Any], axes: Sequence[Any]) -> Any:
        if all(axis is None for axis in axes):
            return self.bind(*operands), [None] * len(self.out_avals)
        jaxpr, places = derivatives.mapped(self.written, axes, avals_of(operands))
        graph = Graph(jaxpr, inlines=equations.is_jaxs_own_jit)
        return self.found_again(graph)(*operands), places

    def _in(self, fn: Function, name: Hashable) -> Function:
        def run(*inputs: Any) -> Any:
            key = name, (avals := avals_of(inputs)), Settings.current()
            return self.memoized(key, lambda: self.found_again(traced(fn, avals)))(*inputs)

        return run


class Region(FoundAgain):
    def __init__(self, written: Jaxpr, kind: Kind, settings: Settings) -> None:
        super().__init__(_REGION, written)
        self.kind, self.settings = kind, settings
        self.helps_gradients, self.is_transparent = kind.helps_gradients, kind.is_transparent

    @functools.cached_property
    def rewritten(self) -> Jaxpr:
        with self.settings.restored(), jax.disable_jit(False):
            return self.kind.rewrite(Graph(self.written, inlines=equations.is_jaxs_own_jit)).jaxpr()

    def refusal(self, placement: Placement) -> str | None:
        return None if placement.is_one_cpu else "the program is not for one CPU"

    def found_again(self, graph: Graph) -> Graph:
        return self.kind.enclose(graph)


def _without_dead_code(used: list[bool], equation: Equation) -> tuple[list[bool], Equation | None]:
    """XLA cannot drop an unused output of a loop that is one kernel, so JAX must."""
    region: Region = equation.params["call"]
    if not (any(used) and (region.is_transparent or not all(used))):
        return [any(used)] * len(equation.invars), equation if any(used) else None

    def pruned() -> tuple[Region, list[bool]]:
        written, read = jaxprs.without_unused_inputs(region.written, used_outputs=used)
        return Region(written, region.kind, region.settings), read

    smaller, read = region.memoized(("used", *used), pruned)
    return read, equation.replace(
        invars=pick(equation.invars, read),
        outvars=pick(equation.outvars, used),
        params={"call": smaller, "jaxpr": smaller.shown},
    )


def _separate(trace: Any, *tracers: Any, **params: Any) -> Sequence[Any]:
    """A loop may give values beside their tangents. If JAX separates the two, it is dissolved."""
    region: Region = params["call"]
    if region.is_transparent and any(map(derivatives.is_unknown, tracers)):
        with jax.extend.core.set_current_trace(trace):
            outputs = region.expand(*tracers)
        if not all(map(derivatives.is_unknown, outputs)):
            return outputs
    return trace.default_process_primitive(_REGION, tracers, params)


_compat.set_dce_rule(_REGION, _without_dead_code)
partial_eval.custom_partial_eval_rules[_REGION] = _separate


def enclose(graph: Graph, nodes: Sequence[Node], kind: Kind, first: Sequence[Value] = ()) -> None:
    """Puts a region in the place of the last of `nodes`, with these `first` among its inputs."""
    # A number stays inside, where it can be seen to be a clamp's limit.
    numbers = [x.node for node in nodes for x in node.inputs if x.node and x.constant is not None]
    inside = dict.fromkeys([*sorted(ancestors(numbers), key=lambda node: node.position), *nodes])
    read = (x for node in inside for x in node.inputs if x.node not in inside)
    others = (x for x in read if x not in first and (x.given is None or x.constant is None))
    inputs = [*first, *dict.fromkeys(others)]
    if all(map(is_off_meshes, (*inputs, *nodes[-1].outputs))):
        region = _region(graph.part(inputs, nodes[-1].outputs), kind, Settings.current())
        graph.splice(region.bind, inputs, nodes[-1])


def may_be_rewritten() -> bool:
    """Whether the program seems bound for one CPU. A wrong guess costs speed, and nothing else."""
    return Settings.current().is_automatic and Placement.expected().is_one_cpu


@shared(maxsize=256)
def _region(written: Graph, kind: Kind, settings: Settings) -> Region:
    return Region(written.jaxpr(), kind, settings)


def is_off_meshes(value: Value) -> bool:
    return isinstance(value.aval, jax.core.ShapedArray) and value.aval.sharding.mesh.empty
