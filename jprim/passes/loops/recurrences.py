"""Takes out of a scan the products that need not wait for the step before.

A step of a recurrent network multiplies a few rows, which reads all the weights for little work.
So the steps are taken in runs. Products with a scanned input are done for a whole run before it.
Products that only feed a stacked output, and the weights' gradients, are done after it. Unlike one
product for the whole loop, that needs memory for one run only.

In `h = tanh(x @ a + h @ b); y = h @ c`, `x @ a` is early, `y` is late, and `h` is saved for it.
In the backward scan, `total + outer(h, grad)` keeps the term `total` and moves the other.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jprim.core import dtypes, jaxprs, settings
from jprim.core.call import Call, call_of, pick
from jprim.core.jaxprs import Equation, Parts
from jprim.graph import FLOATS, Graph, Node, Value, ancestors, descendants, equations
from jprim.ops.linear_algebra import linear
from jprim.ops.row_program import empty
from jprim.passes.loops.read_ahead import NO_WRAP
from jprim.passes.raising.raised import opened
from jprim.passes.rows.translation import may_fit, rows_of

# The most rows of a step's products and of a run's, and the fewest steps that make a run.
_FEW_ROWS, _ROWS, _FEWEST_STEPS = 64, 512, 4
# What a run may hold.
_MOST_BYTES = 7 * 2**19
# With fewer multiply-adds in a step's product, XLA's own loop is as fast. A row program gains even
# on a single row, from so many inputs and outputs.
_LEAST_WORK, _LEAST_WIDTH = 2**17, 128

_PRODUCT, _TANGENT, _GRADIENT = (f"jprim.linear{end}" for end in ("", "_jvp", "_grad"))
KINDS = frozenset({_PRODUCT, _TANGENT, _GRADIENT})
_SUMS = ("add", "add_any")
# Each is linear in its one operand.
_COPIES = ("convert_element_type", "reshape", "slice", "split", "squeeze", "transpose")
_OTHER_LINEAR = ("broadcast_in_dim", "concatenate", "pad", "reduce_sum")


class Body:
    """A scan's body, with ops for its recurrent layers.

    Attributes:
        layers: The nodes that multiply a few rows by weights that the loop does not change.
        may_be_one_program: Whether its equations are all of kinds that a row program can hold.
    """

    def __init__(self, scan: Equation, graph: Graph) -> None:
        self.graph, self.inputs = graph, Parts.of(scan, graph.inputs)
        self.varying = descendants([*self.inputs.carried, *self.inputs.stacked], graph.nodes)
        steps = (x for x in graph.live_nodes if not self.varying.isdisjoint(x.inputs))
        self.may_be_one_program = all(x.kind in KINDS or may_fit(x) for x in steps)
        self.layers = [node for node in graph.live_nodes if self.is_layer(node, self.varying)]

    def is_layer(self, node: Node, varying: set[Value]) -> bool:
        return _is_layer(node, varying, self.may_be_one_program)

    @classmethod
    def of(cls, scan: Equation) -> "Body | None":
        """None unless the scan is recurrent, and long enough to matter."""
        length = scan.params["length"]
        if scan.effects or type(length) is not int or length < _FEWEST_STEPS:
            return None
        graph = Graph(scan.params["jaxpr"], inlines=equations.is_region_or_jaxs_own_jit)
        body = cls(scan, graph)
        for node in (x for x in graph.live_nodes if x.kind in KINDS and not call_of(x.equation)):
            ops = Graph(node.params["call"].rewritten)
            varying = descendants(
                pick(ops.inputs, (x in body.varying for x in node.inputs)), ops.nodes
            )
            if any(body.is_layer(op, varying) for op in ops.nodes):
                graph.replace(node.outputs, opened(graph, node))
        body = cls(scan, graph.edited())
        return body if body.layers else None

    @property
    def weights(self) -> list[Value]:
        return list(dict.fromkeys(x.inputs[1 + (x.kind == _GRADIENT)] for x in self.layers))


def _is_layer(node: Node, varying: set[Value], in_program: bool) -> bool:
    call = call_of(node.equation)
    if node.kind not in KINDS or call is None or call.mapped:
        return False
    if node.kind == _GRADIENT and not (call.convention and len(call.op.lineage()) == 2):
        return False
    # A tangent stays where it is, but its loop is about to be transposed. A bias may vary, since
    # what is added to a single row is taken for one.
    count = 1 + (node.kind == _GRADIENT)
    rows, weights = node.inputs[:count], node.inputs[count : 2 if count == 1 else None]
    arguments: Any = call.original.convention
    is_plain = arguments.options["out_sharding"] is None and call.settings.is_automatic
    is_recurrent = varying.issuperset(rows) and varying.isdisjoint(weights)
    return is_plain and is_recurrent and _is_worth_batching(node, weights[0].shape, in_program)


def _is_worth_batching(layer: Node, kernel: Sequence[Any], in_program: bool) -> bool:
    rows, dtype = rows_of(layer), layer.inputs[0].dtype
    work = rows * math.prod(kernel)
    is_float = dtype in FLOATS and dtype != np.float64
    if not (is_float and type(work) is int and 0 < rows <= _FEW_ROWS):
        return False
    return work >= _LEAST_WORK or (in_program and min(kernel) >= _LEAST_WIDTH)


def move_products(graph: Graph, node: Node) -> None:
    """Splices runs of steps in for a scan, if any product can leave its steps."""
    if body := Body.of(node.equation):
        loop = _Loop(node.equation, _with_gradients_apart(node.equation, body))
        if loop.longest_run >= _FEWEST_STEPS and (loop.early or loop.late or loop.gradients):
            graph.splice(loop.run, node.inputs, node)


def _with_gradients_apart(scan: Equation, body: Body) -> Body:
    """The body, with the gradient of a layer's input as a product of its own."""

    def apart(call: Call, grad: Any, x: Any, kernel: Any) -> list[Any]:
        options = call.original.convention.options  # type: ignore[union-attr]
        flipped = options | {"transposed": not options["transposed"]}
        with call.settings.restored(), jax.numpy_dtype_promotion("standard"):
            grad_x = dtypes.cast(linear(grad, kernel, **flipped), x.dtype)
        return [grad_x, *_gradients_of_weights(call, grad, x, kernel)]

    for node in body.layers:
        if node.kind == _GRADIENT and "x" in (call := node.params["call"]).convention.needs:
            body.graph.splice(functools.partial(apart, call), node.inputs, node)
    return Body(scan, body.graph.edited())


def _gradients_of_weights(call: Call, grad: Any, x: Any, kernel: Any) -> list[Any]:
    """Those of the kernel and the bias that a call of `linear_grad` gives, for any rows."""
    arguments: Any = call.original.convention
    needs = call.convention.needs  # type: ignore[union-attr]
    bias = [jnp.zeros(spec.shape, spec.dtype) for spec in call.original.specs[2:]]
    given = dict(zip(("kernel", "bias"), [kernel, *bias], strict=False))
    varied = [name for name in given if name in needs]

    def gradients(grad: Any, x: Any, given: dict[str, Any]) -> list[Any]:
        def layer(*weights: Any) -> Any:
            return linear(x, **given | dict(zip(varied, weights, strict=True)), **arguments.options)

        return list(jax.vjp(layer, *(given[name] for name in varied))[1](grad))

    with call.settings.restored():
        jaxpr = jaxprs.without_dead_code(jax.make_jaxpr(gradients)(grad, x, given))
    return jaxprs.evaluate(jaxpr, *jax.tree.leaves((grad, x, given)))


def _summed_over_rows(x: Any, grad: Any, *, precision: Any) -> Any:
    kernel = jnp.zeros((x.shape[-1], grad.shape[-1]), x.dtype)
    return jax.vjp(lambda kernel: linear(x, kernel, precision=precision), kernel)[1](grad)[0]


class _Loop:
    """A scan, sorted into what happens before a run, in each step, and after the run.

    Attributes:
        early: The results of the products that come before a run.
        gradients: The nodes whose results are summed over the steps, and computed after a run.
        kept, moved: For each carried value, the terms that a step adds, and the others.
        late: The stacked outputs that are computed after a run.
        saved: What those and the gradients need of each step.
        longest_run: The most steps whose values fit the budget.
    """

    def __init__(self, scan: Equation, body: Body) -> None:
        self.scan, self.body, self.inputs = scan, body, body.inputs
        self.stacks = body.graph.outputs[len(body.inputs.carried) :]
        self.products = {node for node in body.layers if node.kind == _PRODUCT}
        self.early = [
            node.outputs[0]
            for node in body.layers
            if node in self.products and _original(node.inputs[0]) in body.inputs.stacked
            if body.varying.isdisjoint(node.inputs[1:])
        ]
        summed = self._made_of_gradients()
        self.kept, self.moved = [], []
        for carried, output in zip(body.inputs.carried, body.graph.outputs, strict=False):
            terms = _terms(output) if len(carried.live_users) == 1 else []
            moved = [x for x in terms if x in summed] if carried in terms else []
            self.kept.append([x for x in terms if x not in summed] if moved else [output])
            self.moved.append(moved)
        sources = ancestors(
            (x.node for terms in self.moved for x in terms if x.node),
            inputs_of=lambda node: [] if self._is_gradient(node) else node.inputs,
        )
        self.gradients = [x for x in body.graph.nodes if x in sources and self._is_gradient(x)]

        kept = (x.node for terms in self.kept for x in terms if x.node)
        self.in_step = ancestors(kept) | {x.node for x in self.early}
        needs = {y: self._needs_if_late(y) for y in self.stacks}
        self.late = [y for y, needed in needs.items() if needed]
        saved = [x for y in self.late for x in needs[y]]
        self.saved = list(dict.fromkeys(saved + [x for g in self.gradients for x in g.inputs[:2]]))

        late = ancestors(filter(None, (y.node for y in self.late)), self.saved)
        held = {*self.saved, *(y for node in late for y in node.outputs if y in body.varying)}
        held |= {*self.early, *(y.node.inputs[0] for y in self.early if y.node)}
        rows = max(map(rows_of, [*body.layers, *self.gradients]), default=1)
        by_bytes = _MOST_BYTES // max(1, sum(x.bytes for x in held))
        self.longest_run = min(scan.params["length"], _ROWS // rows, by_bytes)

    def _made_of_gradients(self) -> set[Value]:
        """The values that are put together from gradients of weights, and hold nothing else."""
        found: set[Value] = set()
        for node in self.body.graph.live_nodes:
            parts = [x for x in node.inputs if x.constant is None or x.constant != 0]
            is_linear = node.kind in (*_COPIES, *_SUMS, *_OTHER_LINEAR)
            is_sum = is_linear and parts and found.issuperset(parts)
            if self._is_gradient(node) or (is_sum and node.outputs[0].dtype in FLOATS):
                found.update(node.outputs)
        return found

    def _is_gradient(self, node: Node) -> bool:
        """Whether a node is a weight's gradient: a layer's, or one in plain JAX that has none."""
        if node.kind == "reduce_sum":
            (x,), rows = node.inputs, set(map(rows_of, self.body.layers))
            is_by_rows = x.dtype == np.float32 and len(x.shape) == 2 and x.shape[0] in rows
            return is_by_rows and node.params["axes"] == (0,) and x in self.body.varying
        if node.kind != "dot_general":
            return node.kind == _GRADIENT and self.body.is_layer(node, self.body.varying)
        sums_rows = node.params["dimension_numbers"] == (((0,), (0,)), ((), ()))
        arrays = (*node.inputs, *node.outputs)
        if not (sums_rows and all(len(x.shape) == 2 and x.dtype == np.float32 for x in arrays)):
            return False
        return self.body.varying.issuperset(node.inputs) and 0 < rows_of(node) <= _FEW_ROWS

    def _needs_if_late(self, output: Value) -> list[Value]:
        """What an output is made from, if by products and sums that no step needs."""
        pending, needed, seen = [output], [], set()
        while pending:
            node = (value := pending.pop()).node
            is_movable = node in self.products or value.kind in (*_SUMS, *_COPIES)
            if value not in self.body.varying or node in seen:
                continue
            if node and is_movable and node not in self.in_step:
                seen.add(node)
                pending += node.inputs
            else:
                needed.append(value)
        return [] if self.products.isdisjoint(seen) else needed

    def _computed(self, values: list[Value], arrays: dict[Value, Any]) -> list[Any]:
        return self.body.graph.part(list(arrays), values)(*arrays.values())

    def run(self, *operands: Any) -> list[Any]:
        given, length = Parts.of(self.scan, operands), self.scan.params["length"]
        # A last, shorter run would be compiled on its own.
        sizes = range(self.longest_run, self.longest_run // 2, -1)
        size = next((size for size in sizes if length % size == 0), self.longest_run)
        (runs, rest), is_reversed = divmod(length, size), self.scan.params["reverse"]
        run = functools.partial(self._run, given)
        state = given.carried, self._empty_stacks(given)
        if runs == 1:
            state = run(size, state, rest * is_reversed)
        else:
            starts = size * lax.iota("int32", runs) + rest * is_reversed
            state, _ = lax.scan(
                lambda *xs: (run(size, *xs), None), state, starts, reverse=is_reversed
            )
        if rest:
            state = run(rest, state, 0 if is_reversed else length - rest)
        return [*state[0], *state[1]]

    def _empty_stacks(self, given: Parts) -> list[Any]:
        outputs = self.scan.outvars[len(given.carried) :]
        types = tuple(jax.core.ShapedArray(y.aval.shape, y.aval.dtype) for y in outputs)
        if not (types and all(x.dtype in FLOATS and x.size for x in types)):
            return [lax.empty(x.shape, x.dtype) for x in types]
        with settings.default_semantics():
            return empty([x for x in given.stacked if x.dtype in FLOATS][:1], types=types)

    def _run(self, given: Parts, size: int, state: Any, start: Any) -> Any:
        constants = dict(zip(self.inputs.constants, given.constants, strict=True))
        stacked = dict(zip(self.inputs.stacked, given.stacked, strict=True))
        in_run = {
            x: lax.dynamic_slice_in_dim(y, start, size, **NO_WRAP) for x, y in stacked.items()
        }
        saved = [x for x in self.saved if x not in stacked]
        each_step = [place for place, y in enumerate(self.stacks) if y not in self.late]

        def for_run(values: list[Value], arrays: dict[Value, Any]) -> list[Any]:
            def one(*rows: Any) -> list[Any]:
                return self._computed(values, constants | dict(zip(arrays, rows, strict=True)))

            return jax.vmap(one)(*arrays.values()) if values else []

        def step(state: Any, slices: Any) -> Any:
            (carry, stacks), (index, early) = state, slices
            arrays = {
                x: lax.dynamic_index_in_dim(y, index, 0, False, **NO_WRAP)
                for x, y in stacked.items()
            }
            arrays |= zip([*self.inputs.carried, *self.early], [*carry, *early], strict=True)
            wanted = [*(x for terms in self.kept for x in terms), *saved]
            wanted += [self.stacks[place] for place in each_step]
            results = dict(zip(wanted, self._computed(wanted, constants | arrays), strict=True))
            for place in each_step:
                row = jnp.asarray(results[self.stacks[place]], stacks[place].dtype)
                stacks[place] = lax.dynamic_update_index_in_dim(
                    stacks[place], row, index, 0, **NO_WRAP
                )
            carry = [functools.reduce(lax.add, (results[x] for x in terms)) for terms in self.kept]
            return (carry, stacks), [results[x] for x in saved]

        slices = start + lax.iota("int32", size), for_run(self.early, in_run)
        options = {name: self.scan.params[name] for name in ("reverse", "unroll")}
        (carry, stacks), results = lax.scan(step, state, slices, **options)

        in_run |= zip(saved, results, strict=True)
        for y, rows in zip(self.late, for_run(self.late, in_run), strict=True):
            for place in (place for place, other in enumerate(self.stacks) if other is y):
                stacks[place] = lax.dynamic_update_slice_in_dim(
                    stacks[place], rows, start, 0, **NO_WRAP
                )
        sums = dict(constants)
        for node in self.gradients:
            operands = (
                *map(in_run.get, node.inputs[:2]),
                *self._computed(node.inputs[2:], constants),
            )
            if node.kind == _GRADIENT:
                results = _gradients_of_weights(node.params["call"], *operands)
            elif node.kind == "reduce_sum":
                results = [in_run[node.inputs[0]].sum((0, 1))]
            else:
                results = [_summed_over_rows(*operands, precision=node.params["precision"])]
            sums |= zip(node.outputs, results, strict=True)
        totals = zip(carry, (self._computed(terms, sums) for terms in self.moved), strict=True)
        return [functools.reduce(lax.add, terms, total) for total, terms in totals], stacks


def _original(value: Value) -> Value:
    while value.node and value.kind in _COPIES:
        value = value.node.inputs[0]
    return value


def _terms(total: Value) -> list[Value]:
    """The terms of a sum, short of any partial sum that has another use."""
    terms, pending = [], [total]
    while pending:
        node = (term := pending.pop()).node
        is_sum = node and node.kind in _SUMS and len(term.live_users) == 1
        if node and is_sum and all(x.shape == term.shape for x in node.inputs):
            pending += node.inputs[::-1]
        else:
            terms.append(term)
    return terms
