"""A frozen function's weights and the constants that are made of them, which all shapes share."""

import contextlib
import copy
import functools
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jprim.core import dtypes, jaxprs, settings
from jprim.core.settings import Settings
from jprim.graph import Graph, Node, Value, ancestors, descendants, holds
from jprim.graph.sharing import shared
from jprim.lowering import fingerprint
from jprim.ops.fused import Packed, pack, unpacked
from jprim.passes.fixed import FixedValues
from jprim.passes.fusion.ops import arguments_of
from jprim.serving import executables
from jprim.serving.saved.container import aligned_bytes
from jprim.serving.saved.narrow import Narrow

T = TypeVar("T")

# A smaller array stays in memory, whether or not a program reads it.
_SMALL = 2**12
_THREAD = "jprim-prepare"


class Store:
    """Holds an array for each fixed value that a program reads.

    A weight that none reads is let go if it can be had again, bit for bit, should a later one.

    Args:
        spills: Whether a weight that cannot be had again moves to a temporary file.

    Attributes:
        narrow: The weights that were loaded in a narrow type, and have no other values.
    """

    def __init__(self, closed_over: Callable[[Value], Value | None], spills: bool) -> None:
        self.table, self._spills = FixedValues(runs_once=True, closed_over=closed_over), spills
        self._arrays: dict[Value, Any] = {}
        self._read: set[Value] = set()
        self._file: Any = None
        self._spilled: dict[Value, tuple[int, Any]] = {}
        self._places: dict[Value, Any] = {}
        self.narrow: dict[Value, Narrow] = {}

    def add(self, array: Any) -> Value:
        """Makes an input of `array` as it is now, whatever its owner does to it later."""
        if isinstance(array, Narrow):
            value = self.table.input(jax.core.ShapedArray(array.matrix.shape, array.matrix.dtype))
            self.narrow[value] = array
            return value
        owned = outside_traces(functools.partial(_owned, array))
        self._arrays[value := self.table.input(jax.typeof(owned))] = owned
        self._places[value] = owned.sharding if owned.committed else None
        return value

    def with_weights(self, arrays: Mapping[Value, Any], kept: Sequence[list[Value]]) -> "Store":
        """A store of the same table, in which some inputs have new arrays.

        `kept` has what `keep` was given. Made in those steps, the constants need no new compile.
        """
        new, stale = copy.copy(self), descendants(arrays, self.table.graph.nodes)
        new._arrays = {x: array for x, array in self._arrays.items() if x not in stale}
        new.narrow = {x: narrow for x, narrow in self.narrow.items() if x not in stale}
        new._read, new._file, new._spilled = set(), None, {}

        def fill() -> None:
            for x in self.table.graph.inputs:
                if x in arrays:
                    placed = _placed(arrays[x], self._places.get(x))
                    new._arrays[x] = jaxprs.as_weak_as(_owned(placed), x.aval)
                elif x not in new.narrow:
                    new._arrays[x] = self._array(x)

        outside_traces(fill)
        for values in kept:
            new._arrays.update(zip(values, new.computed(values), strict=True))
        new.keep(list(self._read))
        return new

    def release(self) -> None:
        """Lets go of all that it holds, without waiting for the garbage collector."""
        self._arrays, self.narrow = {}, {}
        if self._file:
            self._file.close()

    @property
    def weights(self) -> list[Any]:
        return [self._arrays[x] for x in self.table.graph.inputs if x in self._arrays]

    @property
    def are_uncommitted(self) -> bool:
        """Whether the weights leave the choice of device to a program."""
        return not any(self._places.values())

    def keep(self, values: Sequence[Value]) -> list[Any]:
        """The arrays of a program's constants, which stay from now on."""
        self._arrays.update(zip(values, self.computed(values), strict=True))
        self._read.update(values)
        for weight in self.table.graph.inputs:
            is_idle = weight in self._arrays and weight not in self._read and weight.bytes > _SMALL
            if is_idle and (self._way_back(weight) or self._spill(weight)):
                del self._arrays[weight]
        return [self._arrays[x] for x in values]

    def computed(self, values: Sequence[Value]) -> list[Any]:
        """Runs `prepare`: the graph from the arrays that are held to `values`."""

        def prepare() -> list[Any]:
            arrays: dict[Value, Any] = {}
            self._lay_out_narrow(values)
            device = executables.device()
            for inputs, outputs in self._independent_parts(values):
                graph, inputs = _in_order_of_use(self.table.graph.part(inputs, outputs), inputs)
                part = _compiled(graph, device)
                # Waiting for each part frees its operands before the next is started.
                results = jax.block_until_ready(part(*map(self._array, inputs)))
                arrays.update(zip(outputs, results, strict=True))
            return [arrays[x] if x in arrays else self._array(x) for x in values]

        return outside_traces(prepare)

    def _lay_out_narrow(self, values: Sequence[Value]) -> None:
        """A narrow weight that is to be packed in its own format only needs other panels."""
        nodes = (x.node for x in values if x.node and x not in self._arrays)
        for node in ancestors(nodes, self._arrays) if self.narrow else ():
            if node.kind == pack.primitive.name and (held := self.narrow.get(node.inputs[0])):
                wanted = arguments_of(node)
                if (wanted["matrix"], wanted["format"]) == (held.matrix, held.format):
                    self.narrow[node.inputs[0]] = held = held.at_width(wanted["width"])
                    leaves = jax.tree.leaves(held.packed)
                    self._arrays.update(zip(node.outputs, leaves, strict=True))

    def _independent_parts(self, values: Sequence[Value]) -> Iterator[tuple[list[Any], list[Any]]]:
        """The inputs and outputs of parts that share no node. Equal ones are compiled once."""
        missing = [x for x in dict.fromkeys(values) if x.node and x not in self._arrays]
        left = ancestors(filter(None, (x.node for x in missing)), self._arrays)
        while missing:
            part = [missing[0].node]
            left -= set(part)
            for node in filter(None, part):
                users = (user for y in node.outputs for user in y.users)
                neighbours = left.intersection([*(x.node for x in node.inputs), *users])
                left -= neighbours
                part += sorted(neighbours, key=lambda node: node.position)
            read = dict.fromkeys(x for node in filter(None, part) for x in node.inputs)
            inputs = [x for x in read if x in self._arrays or (x.node is None and x.given is None)]
            yield inputs, [x for x in missing if x.node not in left]
            missing = [x for x in missing if x.node in left]

    def _array(self, value: Value) -> Any:
        if value in self._arrays:
            return self._arrays[value]
        if value in self.narrow:
            return self.narrow[value].widened()
        if value in self._spilled:
            offset, sharding = self._spilled[value]
            self._file.seek(offset)
            stored = np.frombuffer(self._file.read(value.bytes), value.dtype)
            return jax.device_put(stored.reshape(value.shape), sharding)
        node = self._way_back(value)
        assert node
        return _undone(node, value, list(map(self._array, node.outputs)))

    def _way_back(self, value: Value) -> Node | None:
        """A node that only rearranges `value`, into constants that are held."""
        for node in filter(_can_be_undone, value.users):
            if all(y in self._read or self._way_back(y) for y in node.outputs):
                return node
        return None

    def _spill(self, weight: Value) -> bool:
        is_used_up = weight.users and dtypes.is_inexact(weight.dtype)
        if self._spills and is_used_up and weight not in self._spilled:
            array = self._arrays[weight]
            # Without a disk to write to, the weight stays in memory.
            with contextlib.suppress(OSError):
                if self._file is None:
                    self._file = tempfile.TemporaryFile()  # noqa: SIM115
                    weakref.finalize(self, self._file.close)
                offset = self._file.seek(0, os.SEEK_END)
                self._file.write(np.asarray(array).tobytes())
                self._file.flush()
                self._spilled[weight] = offset, array.sharding if array.committed else None
        return weight in self._spilled


def outside_traces(fn: Callable[[], T]) -> T:
    """Runs `fn` in a thread of its own, which is inside no trace and no mesh."""
    if threading.current_thread().name == _THREAD:
        return fn()
    current, device = Settings.current(), settings.jax_flag("jax_default_device")

    future = Future[T]()

    def run() -> None:
        # The user's function is checked as a whole, and may well discard a NaN.
        contexts = jax.default_device(device), jax.debug_nans(False), jax.debug_infs(False)
        with contextlib.ExitStack() as stack:
            for context in current.restored(), settings.default_semantics(), *contexts:
                stack.enter_context(context)
            try:
                future.set_result(fn())
            except BaseException as error:
                future.set_exception(error)

    # A pool would refuse the work once the main thread has returned, as a server's may.
    threading.Thread(target=run, name=_THREAD).start()
    return future.result()


def _owned(array: Any) -> Any:
    if not isinstance(array, jax.Array):
        # Unlike `jnp.array`, this compiles nothing.
        source = np.asarray(array)
        dtype = jax.dtypes.canonicalize_dtype(source.dtype)
        own = aligned_bytes(source.size * dtype.itemsize).view(dtype).reshape(source.shape)
        np.copyto(own, source, casting="unsafe")
        return jax.device_put(own)
    (device, *others), place = array.devices(), array.sharding if array.committed else None
    if device.platform == "cpu" and not others and dtypes.is_inexact(array.dtype) and array.ndim:
        # This shares the memory, which JAX then neither frees nor lets a donation write to.
        shared = jax.device_put(np.asarray(array), place, may_alias=True)
        if jax.typeof(shared) == jax.typeof(array):
            return shared
    return jax.device_put(array, place, may_alias=False)


def _placed(array: Any, place: Any) -> Any:
    """`array`, where its forerunner was. Anywhere else the programs would be compiled again."""
    if place is not None:
        return jax.device_put(array, place)
    if not getattr(array, "committed", False):
        return array
    if dtypes.is_key(array.dtype):
        data: Any = np.asarray(jax.random.key_data(array))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(array))
    return np.asarray(array)


def _in_order_of_use(part: Graph, inputs: list[Value]) -> tuple[Graph, list[Value]]:
    """Orders a part's nodes and operands by their use, and not by when the table got them.

    Another process then traces the same program, and finds it compiled in the cache.
    """
    seen: dict[Value, None] = {}
    pending = part.outputs[::-1]
    while pending:
        node = (value := pending.pop()).node
        if node and value not in seen:
            node.position = -len(seen)
            pending += node.inputs
        seen.setdefault(value)
    operands = dict(zip(part.inputs, inputs, strict=True))
    used = [x for x in seen if x in operands]
    return part.part(used, part.outputs), [operands[x] for x in used]


@shared(maxsize=256)
def _compiled(part: Graph, cached_for: Any) -> Callable[..., list[Any]]:
    """`cached_for` is the device whose programs are kept on disk, if any."""

    @jax.jit
    def prepare(*arrays: Any) -> list[Any]:
        return part(*arrays)

    @functools.cache
    def kept() -> Callable[..., list[Any]]:
        path = executables.path_for(fingerprint.of([part.jaxpr()], "").tobytes().hex())
        if found := executables.read(path):
            return found[0]
        executables.write(path, made := executables.compiled(part, [x.aval for x in part.inputs]))
        return made

    if cached_for is None or executables.has_users_kernels():
        return prepare
    return lambda *arrays: (kept() if executables.may_take(arrays) else prepare)(*arrays)


def _can_be_undone(node: Node) -> bool:
    x, y = node.inputs[0], node.outputs[0]
    if node.kind == pack.primitive.name:
        return len(node.outputs) == 1 and y.dtype == x.dtype
    if node.kind == "convert_element_type":
        return y.source is not None and holds(y.dtype, x.dtype)
    is_reshape = node.kind in ("reshape", "squeeze") and y.source is not None
    return is_reshape or node.kind in ("concatenate", "split", "transpose")


def _undone(node: Node, x: Value, outputs: list[Any]) -> Any:
    """The operand `x` of a node, from its outputs."""
    if node.kind == pack.primitive.name:
        return unpacked(Packed(*outputs), arguments_of(node)["matrix"])
    if node.kind == "transpose":
        return outputs[0].transpose(np.argsort(node.params["permutation"]).tolist())
    if node.kind == "split":
        return jnp.concatenate(outputs, node.params["axis"])
    if node.kind == "concatenate":
        sizes = [part.shape[node.params["dimension"]] for part in node.inputs]
        return jax.lax.split(outputs[0], sizes, node.params["dimension"])[node.inputs.index(x)]
    return outputs[0].reshape(x.shape).astype(x.dtype)
