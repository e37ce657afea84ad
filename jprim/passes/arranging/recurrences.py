"""Takes out of a scan the products that need not wait for the step before.

A step of a recurrent network multiplies a few rows, which reads all the weights for little work.
So the steps are taken in runs. Products with a scanned input are done for a whole run before it.
Products that only feed a stacked output, and the weights' gradients, are done after it. Unlike one
product for the whole loop, that needs memory for one run only.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import jaxpr_as_fun

from jprim.core import dtypes, jaxprs
from jprim.core.call import Call, call_of, pick, spread
from jprim.core.jaxprs import Equation, Jaxpr, Parts
from jprim.graph.graph import FLOATS, Graph, Node, Value, ancestors
from jprim.ops.linear_algebra import linear
from jprim.passes import evaluation
from jprim.passes.arranging.chains import plain_call
from jprim.passes.evaluation import computed

# The most rows of a step's products and of a run's, and the fewest steps that make a run.
_FEW_ROWS, _ROWS, _FEWEST_STEPS = 64, 512, 4
# A step's input with more elements than this is not worth the copies of reading it ahead.
_LARGEST_GATES = 2**18
_PRODUCT, _TANGENT, _GRADIENT = (f"jprim.linear{end}" for end in ("", "_jvp", "_grad"))
_SUMS = ("add", "add_any")
# Each is linear in its one operand.
_COPIES = ("convert_element_type", "reshape", "slice", "split", "squeeze", "transpose")
_NO_WRAP: Any = {"allow_negative_indices": False}


class _Body:
    def __init__(self, scan: Equation, jaxpr: Jaxpr) -> None:
        self.graph = Graph(jaxpr)
        self.inputs = Parts.of(scan, self.graph.inputs)
        self._varying = {*self.inputs.carried, *self.inputs.stacked}
        for node in self.graph.nodes:
            if not self._varying.isdisjoint(node.inputs):
                self._varying.update(node.outputs)
        self.layers = [node for node in self.graph.nodes if self._is_layer(node)]

    def varies(self, value: Value) -> bool:
        return value in self._varying

    def _is_layer(self, node: Node) -> bool:
        """Whether a node multiplies a few rows by weights that the loop does not change."""
        if node.kind == _PRODUCT and plain_call(node):
            rows, weights = node.inputs[:1], node.inputs[1:]
        elif node.kind == _TANGENT and not node.params["call"].mapped:
            # It stays where it is, but its loop is about to be transposed.
            rows, weights = node.inputs[:1], node.inputs[1:2]
        elif node.kind == _GRADIENT and _by_rule(node):
            rows, weights = node.inputs[:2], node.inputs[2:]
        else:
            return False
        is_plain = node.params["call"].original.convention.options["out_sharding"] is None
        are_few = type(count := _rows(node)) is int and 0 < count <= _FEW_ROWS
        is_recurrent = all(map(self.varies, rows)) and not any(map(self.varies, weights))
        return node.is_live and is_plain and are_few and is_recurrent


def _by_rule(node: Node) -> bool:
    call = call_of(node.equation)
    return bool(
        call and call.convention and call.derivation and call.derivation.primal is call.original
    )


def _rows(layer: Node) -> Any:
    return math.prod(layer.inputs[0].shape[:-1])


def weights_of(scan: Equation) -> list[Value]:
    """The fixed weights that a scan multiplies a few rows by, if it is long enough to matter."""
    length = scan.params["length"]
    if scan.effects or type(length) is not int or length < _FEWEST_STEPS:
        return []
    layers = _Body(scan, scan.params["jaxpr"]).layers
    return list(dict.fromkeys(node.inputs[1 + (node.kind == _GRADIENT)] for node in layers))


def with_products_moved(scan: Equation) -> Jaxpr | None:
    """A jaxpr that does what the scan does, unless no product can be moved."""
    if not weights_of(scan):
        return None
    loop = _Loop(scan, _with_gradients_apart(scan))
    if not (loop.early or loop.late or loop.gradients):
        return None
    return jax.make_jaxpr(loop.run)(*(x.aval for x in scan.invars))


def split_inputs(scan: Equation) -> list[bool]:
    """For each scanned input of a recurrence, whether a step cuts it into gates."""
    if not weights_of(scan):
        return []

    def is_cut(x: Value) -> bool:
        parts = sum(len(node.outputs) for node in x.live_users if node.kind in ("split", "slice"))
        return parts > 1 and x.aval.size <= _LARGEST_GATES

    return list(map(is_cut, _Body(scan, scan.params["jaxpr"]).inputs.stacked))


def scan_reading_ahead(
    ahead: list[bool], step: Any, carry: Any, stacked: list[Any], *, length: int, **options: Any
) -> Any:
    """`lax.scan`, in which each step carries the next slice of the inputs that are `ahead`.

    XLA would fuse the slicing into the gates, and it does not vectorise a loop that reads one
    dynamic slice at several places. That makes the gates several times slower.
    """
    others, order = [not flag for flag in ahead], -1 if options["reverse"] else 1

    def slices_at(index: Any) -> list[Any]:
        # Past either end, the index is clamped.
        return [
            lax.dynamic_index_in_dim(x, index, 0, False, **_NO_WRAP) for x in pick(stacked, ahead)
        ]

    def reading_step(state: Any, slices: list[Any]) -> Any:
        index, read, carry = state
        carry, results = step(carry, spread(read, ahead, spread(slices, others)))
        return (index + order, slices_at(index + order), carry), results

    first = np.int32(length - 1 if options["reverse"] else 0)
    state = first, slices_at(first), carry
    state, stacks = lax.scan(reading_step, state, pick(stacked, others), length, **options)
    return state[-1], stacks


def _with_gradients_apart(scan: Equation) -> _Body:
    """The body, with the gradient of a layer's input as a product of its own."""
    body = _Body(scan, scan.params["jaxpr"])
    gradients = {node for node in body.layers if node.kind == _GRADIENT}

    def rebind(node: Node, operands: Sequence[Any]) -> Sequence[Any]:
        if node not in gradients or "x" not in node.params["call"].convention.needs:
            return evaluation.as_written(node, operands)
        (grad, x, kernel), call = operands, node.params["call"]
        options = call.original.convention.options
        flipped = options | {"transposed": not options["transposed"]}
        with call.settings.restored(), jax.numpy_dtype_promotion("standard"):
            grad_x = dtypes.cast(linear(grad, kernel, **flipped), x.dtype)
        return [grad_x, *_gradients_of_weights(call, *operands)]

    if not gradients:
        return body
    run = evaluation.function_of(body.graph, rebind)
    traced = jax.make_jaxpr(run)(*(x.aval for x in body.graph.inputs))
    return _Body(scan, jaxprs.without_dead_code(traced))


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
    return jaxpr_as_fun(jaxpr)(*jax.tree.leaves((grad, x, given)))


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
    """

    def __init__(self, scan: Equation, body: _Body) -> None:
        self.scan, self.body, self.inputs = scan, body, body.inputs
        count, outputs = len(body.inputs.carried), body.graph.outputs
        self.stacks = outputs[count:]
        self.products = {node for node in body.layers if node.kind == _PRODUCT}
        self.early = [
            node.outputs[0]
            for node in body.layers
            if node in self.products and _original(node.inputs[0]) in body.inputs.stacked
        ]
        self.kept, self.moved = [], []
        for carried, output in zip(body.inputs.carried, outputs, strict=False):
            terms = _terms(output) if len(carried.live_users) == 1 else []
            moved = [x for x in terms if carried in terms and self._gradients_in(x)]
            self.kept.append([x for x in terms if x not in moved] if moved else [output])
            self.moved.append(moved)
        sources = (node for terms in self.moved for x in terms for node in self._gradients_in(x))
        self.gradients = list(dict.fromkeys(sources))

        kept = (x.node for terms in self.kept for x in terms if x.node)
        self.in_step = ancestors(kept) | {x.node for x in self.early}
        needs = {y: self._needs_if_late(y) for y in self.stacks}
        self.late = [y for y, needed in needs.items() if needed]
        saved = [x for y in self.late for x in needs[y]]
        self.saved = list(dict.fromkeys(saved + [x for g in self.gradients for x in g.inputs[:2]]))

    def _gradients_in(self, term: Value) -> list[Node]:
        """The gradients of weights that a term is put together from, if it holds nothing else."""
        if (node := term.node) is None:
            return []
        if (node.kind == _GRADIENT and node in self.body.layers) or self._sums_over_rows(node):
            return [node]
        if node.kind not in (*_COPIES, *_SUMS, "concatenate", "pad") or term.dtype not in FLOATS:
            return []
        parts = [
            self._gradients_in(x) for x in node.inputs if x.constant is None or x.constant != 0
        ]
        return [node for part in parts for node in part] if all(parts) else []

    def _sums_over_rows(self, node: Node) -> bool:
        """Whether a node is a kernel's gradient in plain JAX, whose layer was not found."""
        if node.kind != "dot_general" or node.params["dimension_numbers"] != (
            ((0,), (0,)),
            ((), ()),
        ):
            return False
        is_plain = all(
            len(x.shape) == 2 and x.dtype == np.float32 for x in (*node.inputs, *node.outputs)
        )
        are_few = is_plain and 0 < _rows(node) <= _FEW_ROWS
        return are_few and all(map(self.body.varies, node.inputs))

    def _needs_if_late(self, output: Value) -> list[Value]:
        """What an output is made from, if by products and sums that no step needs."""
        pending, needed, seen = [output], [], set()
        while pending:
            node = (value := pending.pop()).node
            is_movable = node in self.products or value.kind in (*_SUMS, *_COPIES)
            if not self.body.varies(value) or node in seen:
                continue
            if node and is_movable and node not in self.in_step:
                seen.add(node)
                pending += node.inputs
            else:
                needed.append(value)
        return [] if self.products.isdisjoint(seen) else needed

    def run(self, *operands: Any) -> list[Any]:
        given, length = Parts.of(self.scan, operands), self.scan.params["length"]
        longest = min(length, _ROWS // max(map(_rows, [*self.body.layers, *self.gradients])))
        # A last, shorter run would be compiled on its own.
        divisors = (size for size in range(longest, longest // 2, -1) if length % size == 0)
        size, is_reversed = next(divisors, longest), self.scan.params["reverse"]
        runs, rest = divmod(length, size)
        run = functools.partial(self._run, given)
        state = given.carried, [lax.empty((length, *y.shape), y.dtype) for y in self.stacks]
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

    def _run(self, given: Parts, size: int, state: Any, start: Any) -> Any:
        constants = dict(zip(self.inputs.constants, given.constants, strict=True))
        stacked = dict(zip(self.inputs.stacked, given.stacked, strict=True))
        in_run = {
            x: lax.dynamic_slice_in_dim(array, start, size, **_NO_WRAP)
            for x, array in stacked.items()
        }
        saved = [x for x in self.saved if x not in stacked]
        each_step = [place for place, y in enumerate(self.stacks) if y not in self.late]

        def for_run(values: list[Value], arrays: dict[Value, Any]) -> list[Any]:
            def one(*rows: Any) -> list[Any]:
                return computed(values, constants | dict(zip(arrays, rows, strict=True)))

            return jax.vmap(one)(*arrays.values()) if values else []

        def step(state: Any, slices: Any) -> Any:
            (carry, stacks), (index, early) = state, slices
            arrays = {
                x: lax.dynamic_index_in_dim(y, index, 0, False, **_NO_WRAP)
                for x, y in stacked.items()
            }
            arrays |= zip([*self.inputs.carried, *self.early], [*carry, *early], strict=True)
            wanted = [*(x for terms in self.kept for x in terms), *saved]
            wanted += [self.stacks[place] for place in each_step]
            results = dict(zip(wanted, computed(wanted, constants | arrays), strict=True))
            for place in each_step:
                row = jnp.asarray(results[self.stacks[place]], stacks[place].dtype)
                stacks[place] = lax.dynamic_update_index_in_dim(
                    stacks[place], row, index, 0, **_NO_WRAP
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
                    stacks[place], rows, start, 0, **_NO_WRAP
                )
        sums = dict(constants)
        for node in self.gradients:
            operands = *map(in_run.get, node.inputs[:2]), *computed(node.inputs[2:], constants)
            if node.kind == _GRADIENT:
                results = _gradients_of_weights(node.params["call"], *operands)
            else:
                results = [_summed_over_rows(*operands, precision=node.params["precision"])]
            sums |= zip(node.outputs, results, strict=True)
        totals = zip(carry, (computed(terms, sums) for terms in self.moved), strict=True)
        return [functools.reduce(lax.add, terms, total) for total, terms in totals], stacks


def _original(value: Value) -> Value:
    while value.node and value.kind in _COPIES:
        value = value.node.inputs[0]
    return value


def _terms(total: Value) -> list[Value]:
    """The terms of a sum, short of any partial sum that has another use."""
    node = total.node
    if node is None or node.kind not in _SUMS or len(total.live_users) > 1:
        return [total]
    if any(x.shape != total.shape for x in node.inputs):
        return [total]
    return [term for x in node.inputs for term in _terms(x)]
