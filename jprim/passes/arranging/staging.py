"""Evaluates a jaxpr for a known target, with its chains as kernels and its fixed values apart.

What depends only on fixed inputs leaves the loops that it is in, and under `freeze` the call.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jprim import _compat
from jprim.core import jaxprs, settings
from jprim.core.call import call_of
from jprim.core.jaxprs import Equation, Jaxpr, Parts
from jprim.graph import graph as graphs
from jprim.graph.graph import FLOATS, Graph, Node, Value, holds
from jprim.kernels.cpu import library
from jprim.lowering.target import Placement
from jprim.ops.indexing import embedding
from jprim.passes import evaluation, walk
from jprim.passes.arranging import chains, fusion, packing, recurrences
from jprim.passes.arranging.chains import Chain
from jprim.passes.arranging.fixed import Fixed, Store, at_hand
from jprim.passes.arranging.packing import Matrix
from jprim.reports import cost

# A fixed value of fewer bytes is kept, even if it is larger than what it is made from.
_SMALL = 2**16
# A scan over layers with fixed weights is written out, if there are no more than this.
_MOST_LAYERS = 128


@dataclasses.dataclass
class Staging:
    """One evaluation.

    Attributes:
        weights: The type that fixed dense layers and tables are stored in, or None for their own.
        tied: The shapes of the tables that a dense layer may read too.
    """

    store: Store
    placement: Placement
    weights: Any = None
    tied: frozenset[tuple[int, ...]] = frozenset()

    def arrays(self, jaxpr: Jaxpr, *inputs: Any) -> list[Any]:
        """Each input is an array or a Fixed."""
        return [walk.as_array(at_hand(y)) for y in self._evaluate(jaxpr, *inputs)]

    def _evaluate(self, jaxpr: Jaxpr, *inputs: Any) -> list[Any]:
        graph = Graph(jaxpr)
        values, cheap = dict(zip(graph.inputs, inputs, strict=True)), dict[Fixed, Any]()
        found = {chain.result: chain for chain in chains.found_in(graph)}
        for chain in found.values():
            graphs.replace(chain.nodes[-1], self._chain, chain.inputs, [chain.result])

        def read(x: Value) -> Any:
            return values[x] if x in values else self._given(x)

        for node in graph.schedule():
            operands = list(map(read, node.inputs))
            outputs: Sequence[Any]
            with evaluation.written_at(node):
                if node.run:
                    outputs = [self._chain(found[node.outputs[0]], operands)]
                else:
                    outputs = self._node(node, operands, cheap)
            values.update(zip(node.outputs, outputs, strict=True))
        return list(map(read, graph.outputs))

    def _given(self, x: Value) -> Any:
        given = x.given
        if x.constant is not None:
            return self.store.recipe((x.aval, x.constant.tobytes()), lambda: given, is_cheap=True)
        if isinstance(given, jax.core.Tracer) or not isinstance(x.aval, jax.core.ShapedArray):
            return given
        size = cost.size_in_bytes([x.aval])
        return self.store.recipe(id(given), functools.partial(walk.as_array, given), size=size)

    def _node(self, node: Node, operands: list[Any], cheap: dict[Fixed, Any]) -> Sequence[Any]:
        equation, fixed = node.equation, [x for x in operands if isinstance(x, Fixed)]
        if len(fixed) == len(operands) and not equation.effects:
            return self._recipes(node, fixed)
        if any(x.size for x in fixed) and (outputs := self._entered(node, operands)) is not None:
            return outputs
        return evaluation.as_written(node, [at_hand(x, cheap) for x in operands])

    def _entered(self, node: Node, operands: list[Any]) -> Sequence[Any] | None:
        """The outputs of a node that has a use for its operands' being fixed, or else None."""
        params = node.params
        if node.kind == "scan":
            return self.scan(node.equation, operands)
        if node.kind == "while" and not params["cond_jaxpr"].out_avals[0].shape:
            first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
            return lax.while_loop(
                lambda carry: self.arrays(params["cond_jaxpr"], *operands[:first], *carry)[0],
                lambda carry: self.arrays(params["body_jaxpr"], *operands[first:second], *carry),
                list(map(at_hand, operands[second:])),
            )
        if node.kind == "cond" and not params.get("branches_platforms"):
            branches = [
                functools.partial(self.arrays, x, *operands[1:]) for x in params["branches"]
            ]
            return lax.switch(at_hand(operands[0]), branches)
        if node.kind in _compat.WRAPPERS and node.kind != "jit":
            return self._evaluate(params[_compat.WRAPPERS[node.kind]], *operands)
        if node.kind == "jprim.embedding" and chains.plain_call(node):
            return self._look_up(node, *operands)
        return None

    def scan(self, equation: Equation, operands: Sequence[Any]) -> Sequence[Any]:
        body, length = equation.params["jaxpr"], equation.params["length"]
        constants, carried, stacked = Parts.of(equation, operands)
        weights = sum(x.size for x in stacked if isinstance(x, Fixed))
        if isinstance(length, int) and 0 < length <= _MOST_LAYERS and weights > length * _SMALL:
            return self._unrolled(equation, operands)
        if self.placement.is_one_cpu and (moved := recurrences.with_products_moved(equation)):
            return self._evaluate(moved, *operands)

        def step(carry: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
            outputs = self.arrays(body, *constants, *carry, *slices)
            return outputs[: len(carry)], outputs[len(carry) :]

        options = {name: equation.params[name] for name in ("length", "reverse", "unroll")}
        scan = lax.scan
        if self.placement.is_one_cpu and any(early := recurrences.split_inputs(equation)):
            scan = functools.partial(recurrences.scan_reading_ahead, early)
        carry, stacks = scan(step, *jax.tree.map(at_hand, (carried, stacked)), **options)
        return [*carry, *stacks]

    def _unrolled(self, equation: Equation, operands: Sequence[Any]) -> list[Any]:
        """A loop would copy each layer's weights out of their stack, on every call."""
        length, order = equation.params["length"], -1 if equation.params["reverse"] else 1
        constants, carry, stacked = Parts.of(equation, operands)
        rows = [self.store.rows(x, length) if isinstance(x, Fixed) else x for x in stacked]
        results = []
        for i in range(length)[::order]:
            slices = (x[i] for x in rows)
            outputs = self._evaluate(equation.params["jaxpr"], *constants, *carry, *slices)
            carry = outputs[: len(carry)]
            results.append(list(map(at_hand, outputs[len(carry) :])))
        return [*carry, *map(jax.numpy.stack, zip(*results[::order], strict=True))]

    def _recipes(self, node: Node, operands: list[Fixed]) -> list[Fixed]:
        needed = sum(x.size for x in operands)
        size = cost.size_in_bytes(y.aval for y in node.outputs)
        is_light = not (call_of(node.equation) or node.kind in (*cost.PRODUCTS, "scan", "while"))
        is_cheap = needed == 0 or (is_light and size > max(1.5 * needed, _SMALL))
        traits: Any = {"size": needed if is_cheap else size, "is_cheap": is_cheap}
        run, name = functools.partial(_applied, node.equation), _name_of(node)
        if len(node.outputs) == 1:
            return [self.store.recipe(name, run, *operands, inverse=self._inverse(node), **traits)]
        whole = self.store.recipe(name, run, *operands, **traits)
        places = range(len(node.outputs))
        return [self.store.recipe(i, operator.itemgetter(i), whole, **traits) for i in places]

    def _inverse(self, node: Node) -> Callable[[Any], Any] | None:
        if node.kind == "transpose":
            order = np.argsort(node.params["permutation"]).tolist()
            return functools.partial(lax.transpose, permutation=order)
        if node.kind == "reshape" and node.params["dimensions"] is None:
            return functools.partial(lax.reshape, new_sizes=node.inputs[0].shape)
        is_cast = node.kind == "convert_element_type" and node.outputs[0].source
        # A rounding cannot be undone, which is no loss if narrow weights were asked for.
        if is_cast and (self.weights or holds(node.outputs[0].dtype, node.inputs[0].dtype)):
            return functools.partial(lax.convert_element_type, new_dtype=node.inputs[0].dtype)
        return None

    def _chain(self, chain: Chain, operands: list[Any]) -> Any:
        values = dict(zip(chain.inputs, operands, strict=True))
        if not all(isinstance(x, Fixed) for x in operands):
            with settings.default_semantics():
                if (result := self._fused(chain, values)) is not None:
                    return result
        cheap: dict[Fixed, Any] = {}
        for node in chain.with_copies():
            operands = [values[x] if x in values else self._given(x) for x in node.inputs]
            values.update(zip(node.outputs, self._node(node, operands, cheap), strict=True))
        return values[chain.result]

    def _fused(self, chain: Chain, values: dict[Value, Any]) -> Any:
        """The chain's result. If that is None, `values` has the weights to run its parts with."""
        weights, matrix = values[chain.weights], fusion.matrix_of(chain)
        is_fixed = isinstance(weights, Fixed) and not weights.is_cheap
        dtype = self.weights if chain.layer.kind in chains.DENSE else None
        if fusion.fits(chain, self.placement):
            if is_fixed and matrix and fusion.is_worth_packing(chain, dtype):
                packed = packing.packed(weights, matrix, library.panel(), dtype)
                return fusion.run(chain, values, packed)
            if not chain.is_bare and fusion.wins(chain, self.placement):
                return fusion.run(chain, values, None)
        elif is_fixed and matrix and dtype:
            panel = 1 if matrix.is_transposed else matrix.outputs
            values[chain.weights] = packing.packed(weights, matrix, panel, dtype).restored()
        return None

    def _look_up(self, node: Node, ids: Any, table: Any) -> list[Any] | None:
        shape, dtype = node.inputs[1].shape, node.inputs[1].dtype
        is_tied = shape in self.tied
        is_plain = dtype in FLOATS and dtype != np.float64 and 0 not in shape
        if not (isinstance(table, Fixed) and is_plain and (is_tied or self.weights)):
            return None
        # A table that is a widened copy is stored as its source is.
        matrix = Matrix(shape, dtype, shape[0], is_transposed=True)
        if table.is_cheap and (source := node.inputs[1].source) and source.shape == shape:
            table, matrix = table.operands[0], matrix._replace(dtype=source.dtype)
        if table.is_cheap:
            return None
        panel = library.panel() if is_tied else 1
        look_up = functools.partial(embedding, padding_idx=chains.arguments_of(node)["padding_idx"])
        with settings.default_semantics():
            rows = packing.packed(table, matrix, panel, self.weights).columns(at_hand(ids), look_up)
        return [rows.astype(dtype)]


def _applied(equation: Equation, *operands: Any) -> Any:
    with equation.ctx.manager:
        outputs = walk.rebind(equation, operands, equation.params)
    return outputs[0] if len(outputs) == 1 else outputs


def _name_of(node: Node) -> Hashable:
    """An equation with a body may hold arrays that its text does not show, so it has no equal."""
    name = node.equation.primitive, tuple(node.params.items())
    try:
        hash(name)
    except TypeError:
        return object()
    return name


def tied_shapes(jaxpr: Jaxpr, placement: Placement) -> frozenset[tuple[int, ...]]:
    """The shapes of the weights that a CPU kernel reads as [out, in]."""
    graph = Graph(jaxpr)
    found = (x for x in chains.found_in(graph) if x.is_transposed and fusion.fits(x, placement))
    inner = (body for node in graph.nodes for body in jaxprs.inner_jaxprs(node.equation))
    shapes = frozenset(chain.weights.shape for chain in found)
    return shapes.union(*(tied_shapes(body, placement) for body in inner))
