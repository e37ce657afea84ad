"""A frozen function's weights: their store, their formats, and the constants of each program."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jprim.graph import Value
from jprim.lowering.target import Placement
from jprim.ops.fused import Format, Matrix
from jprim.passes.raising import misses
from jprim.serving.narrowing import Narrowing, Precision, StoredMatrix
from jprim.serving.store import Store


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Constants:
    """What `prepare` gave. Programs that read the same arrays share one, and so its number."""

    arrays: list[Any]
    number: int = dataclasses.field(metadata={"static": True})


class Weights:
    """A call reads one of `constants` and nothing else, so it needs no lock. All else takes `lock`.

    Attributes:
        names: Those of the store's inputs that are weights, and not mere constants.
        values: For each of `constants`, the fixed values that it holds.
        formats: What measuring chose for each matrix that a program may narrow.
        closed_over: Gives the input for an array that a trace closes over.
    """

    def __init__(self, precision: Precision) -> None:
        self.precision, self.lock = precision, threading.RLock()
        self.closed_over: Callable[[Value], Value | None] = lambda _: None
        self.store = Store(lambda x: self.closed_over(x), spills=precision.weights is not None)
        self.names: dict[Value, str] = {}
        self.constants, self.values = [Constants([], 0)], [list[Value]()]
        self.formats: dict[tuple[Value, Matrix], Format | None] = {}
        self.placement, self.are_updated = Placement.expected(), False
        self._narrowing = Narrowing(precision, self.store, self.names)
        self._added: dict[int, Value] | None = None

    @contextlib.contextmanager
    def sharing_inputs(self) -> Iterator[None]:
        """Inside it the first weights are added, and an array that is added twice is one input."""
        self._added = {}
        yield
        self._added = None
        self.placement = Placement.of_arrays(self.store.weights)

    def add(self, array: Any, name: str | None) -> Value:
        added = {} if self._added is None else self._added
        if id(array) not in added:
            added[id(array)] = self.store.add(array)
        if name:
            self.names.setdefault(added[id(array)], name)
        return added[id(array)]

    def format_of(self, value: Value, matrix: Matrix, why_exact: str | None) -> Format | None:
        held = self.store.narrow.get(value)
        format: Format | None
        if held and held.matrix == matrix and not why_exact:
            format, stored = held.format, np.dtype(held.format.dtype).name
            if log := misses.current_log.value:
                reason = "it was saved so"
                log.weights.append(StoredMatrix(self.names[value], matrix.shape, stored, reason))
        else:
            format = self._narrowing(value, matrix, why_exact)
        if self.precision.weights and not why_exact:
            self.formats[value, matrix] = format
        return format

    def prepared(self, values: list[Value]) -> tuple[int, list[int]]:
        """The number of the constants that hold `values`, and the place of each among them."""
        wanted = set(values)
        number = next((i for i, held in enumerate(self.values) if set(held) == wanted), None)
        if number is None:
            number, held = len(self.values), list(dict.fromkeys(values))
            self.constants.append(Constants(self.store.keep(held), number))
            self.values.append(held)
        places = {x: place for place, x in enumerate(self.values[number])}
        return number, [places[x] for x in values]

    def update(self, arrays: Mapping[Value, Any]) -> bool:
        """Changes nothing unless all goes well. Returns whether each matrix keeps its format."""
        store = self.store.with_weights(arrays, self.values)
        narrowing = Narrowing(self.precision, store, self.names)
        formats = {
            key: format if key[0] in store.narrow else narrowing(*key, None)
            for key, format in self.formats.items()
        }
        constants = [Constants(store.computed(x), number) for number, x in enumerate(self.values)]
        are_alike = formats == self.formats
        self.store.release()
        self.store, self._narrowing, self.formats = store, narrowing, formats
        self.constants, self.are_updated = constants, True
        return are_alike
