"""`load`: a frozen function from a file, which is data and runs no code of its own."""

import contextlib
import hashlib
import itertools
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from jprim.core import jaxprs, settings
from jprim.graph import Value, views
from jprim.passes import tracing
from jprim.serving.arguments import Places
from jprim.serving.frozen import Frozen
from jprim.serving.function import Function, Identity
from jprim.serving.narrowing import Precision
from jprim.serving.saved import container, reader, signature, statics
from jprim.serving.saved.narrow import Narrow
from jprim.serving.saved.values import Json, tree_builder
from jprim.serving.store import outside_traces
from jprim.serving.weights import Weights

# What a document of another structure makes the code that reads it raise.
_MALFORMED = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    LookupError,
    RecursionError,
    StopIteration,
    TypeError,
    ValueError,
)


def load(path: str | os.PathLike[str]) -> Frozen:
    """Reads a file that `frozen.save` wrote, and returns a frozen function for this processor.

    It needs neither the model's code nor its library. Each shape is compiled on its first call, or
    by `compile`. A file that is truncated, altered, foreign or of a later format gets a ValueError.

    >>> import numpy as np, jprim, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 2"), np.float32)
    ...     jprim.freeze(lambda kernel, x: x @ kernel, 3 * np.eye(2)).save(f"{folder}/f", batch)
    ...     print(load(f"{folder}/f")(np.ones((1, 2))))
    [[3. 3.]]
    """
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"load: path is {path!r:.80}, but must be the path of a file.")
    return outside_traces(lambda: _load(Path(path)))


def _load(path: Path) -> Frozen:
    with _blaming(path):
        document, tensors = container.read(path)
        if document["x64"] and not settings.jax_flag("jax_enable_x64"):
            raise container.Refusal("was saved with jax_enable_x64: set that here too")
        reader.check(document["program"], len(document["arrays"]))
        signature.check(document["signature"])
        names = document["signature"]["names"]
        static, donated = (
            Places.of(x, document[x][0], document[x][1], names) for x in ("static", "donated")
        )
        return Frozen(_Loaded(path, document, tensors), names, static, donated)


@contextlib.contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except container.Refusal as error:
        raise ValueError(f"load: {path} {error}.") from None
    except (*_MALFORMED, jax.errors.JaxRuntimeError) as error:
        cause = str(error) if type(error) is ValueError else repr(error)
        raise ValueError(f"load: {path} cannot be used: {cause[:500].rstrip('.')}.") from error


class _Loaded(Function):
    """Its trace is the stored program. It has the file's weights under the names that they had."""

    def __init__(self, path: Path, document: Json, tensors: list[Any]) -> None:
        super().__init__(None, {}, weights := Weights(Precision.of(**document["precision"])))
        self._path, self._document = path, document
        # A weight's input in the store, or else a mere constant, which the program closes over.
        self._stored: list[Any] = []
        with weights.sharing_inputs():
            # Each stays alive in this list, so that no two have one `id`.
            arrays = [_weight(entry, tensors) for entry in document["weights"]]
            for entry, array in zip(document["weights"], arrays, strict=True):
                name = entry["name"] and str(entry["name"])
                self._stored.append(weights.add(array, name) if name else array)
        self.parameters = list(map(str, document["parameters"]))
        self.inputs = [x for x in self._stored if isinstance(x, Value)]
        self.arrays = {name: self._stored[number] for name, number in document["fixed"].items()}
        self.others = dict(document["others"])

    def identity(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Identity:
        """This needs no trace."""
        document = self._document
        order, sizes = signature.bound(document["signature"], args, kwargs)
        given = (views.given(jax.typeof(x), x) for x in self._stored if not isinstance(x, Value))
        constants = [self.capture.value_of(x) or self.weights.add(x.given, None) for x in given]
        with _blaming(self._path):
            parts = [document[name] for name in ("program", "inputs", "arrays", "x64")]
            is_weight = [isinstance(x, Value) for x in self._stored]
            text = json.dumps([parts, document["signature"], is_weight, order, sizes])
            return Identity(
                hashlib.sha256(text.encode()).hexdigest() + self._contents(constants),
                [*self.inputs, *constants],
                reader.steps_in(document["program"]),
                tree_builder(document["result"], sizes, (args, kwargs)),
            )

    def _trace(self, args: Any, kwargs: Any, form: Callable[[Any], Any]) -> tracing.Program:
        document = self._document
        order, sizes = signature.bound(document["signature"], args, kwargs)

        def run(weights: list[Any], given: list[Any]) -> list[Any]:
            traced = dict(zip(self.inputs, weights, strict=True))
            stored = [traced[x] if isinstance(x, Value) else x for x in self._stored]
            fixed, arrays = ([stored[i] for i in document[x]] for x in ("inputs", "arrays"))
            saved = zip(order, document["signature"]["arrays"].values(), strict=True)
            inputs = [_as_weak(given[place], array["weak"]) for place, array in saved]
            with jax.enable_x64(bool(document["x64"])):
                return reader.evaluate(document["program"], arrays, sizes, *fixed, *inputs)

        with _blaming(self._path):
            avals = [x.aval for x in self.inputs], jax.tree.leaves((args, kwargs))
            jaxpr, rebuild = (
                jax.make_jaxpr(run)(*avals),
                tree_builder(document["result"], sizes, (args, kwargs)),
            )
            rebuild(jaxpr.out_avals)
            return tracing.Program(jaxpr, [], rebuild, False)

    def described(self) -> dict[str, Json]:
        return self.others

    def _leaves(self, fixed: Sequence[Any]) -> dict[str, Any]:
        leaves = super()._leaves(fixed)
        for name, tree in zip(self.parameters, fixed, strict=True):
            leaves |= statics.fields_of(name, jax.tree.structure(tree))
        return leaves

    def _check_constants(self, fixed: Sequence[Any], named: Mapping[str, Any]) -> None:
        for name, old in self.others.items():
            new = statics.described(named[name])
            if json.dumps(new) == json.dumps(old):
                continue
            if isinstance(new, list) and isinstance(old, list):
                new, old = next(
                    (x for x in itertools.zip_longest(new, old) if x[0] != x[1]), (new, old)
                )
                raise ValueError(f"{name} holds {new!s:.80}, where it was saved with {old!s:.80}.")
            raise ValueError(f"{name} is {named[name]!r:.80}, but was saved as {old}.")

    def _check_none_is_closed_over(self) -> None:
        """Here a closed-over array is a weight that the program names among its `arrays`."""
        both = set(self._document["arrays"]).intersection(self._document["fixed"].values())
        self._closed_over = {self._stored[number] for number in both}
        super()._check_none_is_closed_over()


def _weight(entry: Json, tensors: list[Any]) -> Any:
    if "narrow" in entry:
        return Narrow.read(entry["narrow"], tensors)
    array = tensors[entry["tensor"]]
    if not (entry["name"] or entry["weak"]):
        return array
    return _as_weak(jax.device_put(array, may_alias=True), entry["weak"])


def _as_weak(x: Any, is_weak: bool) -> Any:
    return jaxprs.as_weak_as(x, jax.typeof(x).update(weak_type=bool(is_weak)))
