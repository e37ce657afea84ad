"""Checks a stored program, and traces it again for given sizes."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jprim.core import jaxprs, settings
from jprim.serving.saved import exports
from jprim.serving.saved.primitives import STEPS
from jprim.serving.saved.sizes import Sizes
from jprim.serving.saved.values import Json, decoded, dtype_named, tree_builder
from jprim.serving.saved.writer import FLAGS, op_named

_DEEPEST, _MOST_OUTPUTS = 50, 2**16


def check(program: Json, arrays: int, depth: int = 0) -> None:
    """Raises unless each step is known, and reads only what there is."""
    if depth > _DEEPEST:
        raise ValueError(f"its loops and calls are nested over {_DEEPEST} deep")
    count = program["inputs"]
    for step in (*program["steps"], {"step": "identity", "in": program["outputs"], "out": 0}):
        kind = step["step"]
        if kind == "op":
            if op_named(step["name"]) is None:
                raise ValueError(f"it calls the op {step['name']!r:.80}, which this jprim lacks")
        elif kind == "export":
            exports.read(step["bytes"])
        elif kind not in STEPS and kind not in _CONTROL:
            raise ValueError(f"it has the step {kind!r:.80}, which this jprim lacks")
        for atom in step["in"]:
            if not _exists(atom, count, arrays):
                raise ValueError(f"a step {kind} reads a value that there is not")
        if not (0 <= step["out"] <= _MOST_OUTPUTS and set(step.get("flags", ())) <= set(FLAGS)):
            raise ValueError(f"a step {kind} is malformed")
        for body in step.get("bodies", ()):
            check(body, arrays, depth + 1)
        count += step["out"]


def _exists(atom: Json, values: int, arrays: int) -> bool:
    if type(atom) is int:
        return 0 <= atom < values
    return bool(0 <= atom["array"] < arrays) if "array" in atom else _number(atom) is not None


def steps_in(program: Json) -> int:
    return sum(1 + sum(map(steps_in, step.get("bodies", ()))) for step in program["steps"])


def evaluate(program: Json, arrays: Sequence[Any], sizes: Sizes, *inputs: Any) -> list[Any]:
    """`arrays` are those that the program closes over."""
    if len(values := list(inputs)) != program["inputs"]:
        raise ValueError(f"a program of {program['inputs']} inputs is given {len(inputs)}")

    def read(atom: Json) -> Any:
        if type(atom) is int:
            return values[atom]
        return arrays[atom["array"]] if "array" in atom else _literal(atom)

    with settings.default_semantics():
        for step in program["steps"]:
            with contextlib.ExitStack() as stack:
                for name, flag in step.get("flags", {}).items():
                    enter = getattr(jax, name.removeprefix("jax_"))
                    stack.enter_context(enter(decoded(flag, sizes)))
                outputs = jax.tree.leaves(_function(step, arrays, sizes)(*map(read, step["in"])))
            if len(outputs) != step["out"]:
                raise ValueError(f"{step['step']} gives {len(outputs)} arrays, not {step['out']}")
            values += outputs
        return list(map(read, program["outputs"]))


def _number(atom: Json) -> Any:
    (number,) = np.frombuffer(bytes.fromhex(atom["bytes"]), dtype_named(atom["dtype"]))
    return number


def _literal(atom: Json) -> Any:
    number = _number(atom)
    if not atom["weak"]:
        return number
    if jax.dtypes.canonicalize_dtype(type(number.item())) == number.dtype:
        return number.item()
    return jaxprs.as_weak_as(number, jax.core.ShapedArray((), number.dtype, weak_type=True))


def _function(step: Json, arrays: Sequence[Any], sizes: Sizes) -> Callable[..., Any]:
    kind = step["step"]
    if kind == "export":
        return exports.read(step["bytes"]).call
    options = {name: decoded(value, sizes) for name, value in step["options"].items()}
    if kind in STEPS:
        return functools.partial(STEPS[kind].fn, **options)
    if kind in _CONTROL:
        bodies = [functools.partial(evaluate, body, arrays, sizes) for body in step["bodies"]]
        return functools.partial(_CONTROL[kind], bodies, **options)

    binder, operands = op_named(step["name"])._binder, tree_builder(step["operands"], sizes)

    def call(*leaves: Any) -> list[Any]:
        given = operands(leaves) | options
        if unknown := given.keys() - binder.signature.parameters.keys():
            raise ValueError(f"this jprim's {step['name']} has no argument {min(unknown)}")
        bound = inspect.BoundArguments(binder.signature, given)
        return jax.tree.leaves(binder(*bound.args, **bound.kwargs))

    return functools.reduce(jax.vmap, decoded(step["mapped"], sizes)[::-1], call)


def _scan(bodies: list[Any], *operands: Any, constants: int, carried: int, **options: Any) -> Any:
    def step(state: list[Any], slices: list[Any]) -> Any:
        outputs = bodies[0](*operands[:constants], *state, *slices)
        return outputs[:carried], outputs[carried:]

    end = constants + carried
    return lax.scan(step, list(operands[constants:end]), list(operands[end:]), **options)


def _while(bodies: list[Any], *operands: Any, cond_nconsts: int, body_nconsts: int) -> Any:
    (goes_on, step), end = bodies, cond_nconsts + body_nconsts
    return lax.while_loop(
        lambda state: goes_on(*operands[:cond_nconsts], *state)[0],
        lambda state: step(*operands[cond_nconsts:end], *state),
        list(operands[end:]),
    )


def _by_platform(bodies: list[Any], _: Any, *operands: Any, platforms: Any) -> Any:
    pairs = zip(platforms, bodies, strict=True)
    named = {name: body for names, body in pairs for name in names or ("default",)}
    return lax.platform_dependent(*operands, **named)


_CONTROL: dict[str, Callable[..., Any]] = {
    "by_platform": _by_platform,
    "call": lambda bodies, *operands: bodies[0](*operands),
    "cond": lambda bodies, index, *operands: lax.switch(index, bodies, *operands),
    "scan": _scan,
    "while": _while,
}
