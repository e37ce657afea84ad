"""Tracing a function, reading its jaxpr and rewriting it: what all passes share."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from jprim import _compat
from jprim.core import jaxprs
from jprim.core.call import pick, spread
from jprim.core.jaxprs import Equation, Jaxpr

# Given an equation, a function of its operands to put in its place, or None to keep it.
Replacement: TypeAlias = Callable[[Equation], Callable[..., Sequence[Any]] | None]

_ARRAY_TYPES = (jax.Array, jax.core.Tracer, np.ndarray, np.generic, jax.ShapeDtypeStruct)


class Program(NamedTuple):
    """A function's jaxpr on given arguments. Only arrays are traced; all else stays as it is."""

    jaxpr: Jaxpr
    inputs: list[Any]
    rebuild_result: Callable[[Sequence[Any]], Any]
    # The function ran on a copy of its arguments, so the caller has not seen such a change.
    changes_arguments: bool


def trace(fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Program:
    inputs, rebuild_arguments = _split_arrays((args, kwargs), is_traced)
    found: dict[str, Any] = {}

    def flat_fn(*tracers: Any) -> list[Any]:
        args, kwargs = rebuild_arguments(tracers)
        have_changed = watch(*args, *kwargs.values())
        outputs, found["rebuild_result"] = _split_arrays(fn(*args, **kwargs), _is_array)
        found["changes_arguments"] = have_changed()
        return outputs

    return Program(jax.make_jaxpr(flat_fn)(*inputs), inputs, **found)


def _is_array(x: Any) -> bool:
    return isinstance(x, _ARRAY_TYPES)


def is_traced(x: Any) -> bool:
    """A number whose value is at hand may be meant as an axis or a size, as a Python one may."""
    if isinstance(x, (jax.core.Tracer, jax.ShapeDtypeStruct)):
        return True
    is_integer = _is_array(x) and x.ndim == 0 and getattr(x.dtype, "kind", "f") in "biu"
    return _is_array(x) and not (is_integer or isinstance(x, np.generic))


def watch(*trees: Any, is_leaf: Callable[[Any], bool] | None = None) -> Callable[[], bool]:
    """A function that says whether any of `trees` has since been changed in place."""

    def has_changed(tree: Any, first: list[Any], second: list[Any]) -> bool:
        try:
            now = jax.tree.leaves(tree, is_leaf)
        except Exception:
            # It has been used up, as Equinox's State is by an update, and holds nothing to lose.
            return False
        # A leaf that flattening computes is new each time.
        stored = [a is b for a, b in zip(first, second, strict=True)]
        return len(now) != len(first) or not are_same(pick(now, stored), pick(first, stored))

    before = [(x, jax.tree.leaves(x, is_leaf), jax.tree.leaves(x, is_leaf)) for x in trees]
    return lambda: any(itertools.starmap(has_changed, before))


def as_array(x: Any) -> Any:
    """A jaxpr's constant as the array that a jit call would have made of it."""
    return jnp.asarray(x) if isinstance(x, (np.ndarray, np.generic, int, float, complex)) else x


def are_same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return list(map(id, first)) == list(map(id, second))


def _split_arrays(
    tree: Any, is_array: Callable[[Any], bool]
) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """The arrays in a pytree, and a function that rebuilds it around others."""
    leaves, structure = jax.tree.flatten(tree)
    flags = list(map(is_array, leaves))
    others = [None if flag else leaf for leaf, flag in zip(leaves, flags, strict=True)]
    return pick(leaves, flags), lambda arrays: jax.tree.unflatten(
        structure, spread(arrays, flags, others)
    )


def equations(jaxpr: Jaxpr) -> Iterator[Equation]:
    """Every equation, at any depth. An op counts as one, and is not entered."""
    for equation in _compat.opened(jaxpr).eqns:
        yield equation
        for inner in jaxprs.inner_jaxprs(equation):
            yield from equations(inner)


def rewrite(jaxpr: Jaxpr, replacement: Replacement, *inputs: Any) -> list[Any]:
    """Evaluates `jaxpr` with some equations replaced, at any depth."""
    body = _compat.opened(jaxpr)
    variables = [*body.constvars, *body.invars]
    values = dict(zip(variables, [*_compat.constants(jaxpr), *inputs], strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for equation in body.eqns:
        evaluate = replacement(equation) or functools.partial(
            _rewrite_inside, equation, replacement
        )
        with equation.ctx.manager:
            outputs = evaluate(*map(read, equation.invars))
        values.update(zip(equation.outvars, outputs, strict=True))
    return [read(atom) for atom in body.outvars]


def _rewrite_inside(equation: Equation, replacement: Replacement, *operands: Any) -> Sequence[Any]:
    def evaluate(body: Jaxpr, *inputs: Any) -> list[Any]:
        return rewrite(body, replacement, *inputs)

    def rewritten(body: Jaxpr) -> Jaxpr:
        is_affected = any(map(replacement, equations(body)))
        return retraced(body, functools.partial(evaluate, body)) if is_affected else body

    return with_new_bodies(equation, operands, rewritten, evaluate)


def with_new_bodies(
    equation: Equation,
    operands: Sequence[Any],
    rewritten: Callable[[Jaxpr], Jaxpr],
    evaluate: Callable[..., Sequence[Any]],
) -> Sequence[Any]:
    """Applies an equation with its jaxprs `rewritten`, or run by `evaluate(jaxpr, *inputs)`."""

    def new(param: Any) -> Any:
        if type(param) is tuple:
            return tuple(map(new, param))
        if isinstance(param, jax.stages.Traced):
            return _traced_again(param, evaluate)
        return rewritten(param) if _compat.is_jaxpr(param) else param

    if equation.primitive.name == "shard_map":
        # Its body can be traced only inside its own mesh.
        (body,) = jaxprs.inner_jaxprs(equation)
        return _shard_map_like(equation, functools.partial(evaluate, body))(*operands)
    params = {name: new(value) for name, value in equation.params.items()}
    if (hijax := params.get("_prim")) and any(jaxprs.inner_jaxprs(equation)):
        params["_prim"] = changed = copy.copy(hijax)
        changed.params = {name: new(value) for name, value in hijax.params.items()}
        vars(changed).update(changed.params)
    return rebind(equation, operands, params)


def rebind(equation: Equation, operands: Sequence[Any], params: dict[str, Any]) -> list[Any]:
    if any(jaxprs.inner_jaxprs(equation)):
        # A custom derivative's rule is handed these, and may index them with a tracer.
        operands = list(map(as_array, operands))
    return jaxprs.rebind(equation, operands, params)


def _traced_again(traced: Any, evaluate: Callable[..., Sequence[Any]]) -> Any:
    """The function that a hijax primitive holds, run by `evaluate`."""

    def fn(*args: Any) -> Any:
        jaxpr, result = jax.make_jaxpr(traced, return_shape=True)(*args)
        return jax.tree.unflatten(
            jax.tree.structure(result), evaluate(jaxpr, *jax.tree.leaves(args))
        )

    return jax.jit(fn).trace(*traced.in_avals[0])


def retraced(body: Jaxpr, fn: Callable[..., Any], prunes: bool = False) -> Jaxpr:
    """`fn` as a jaxpr that can take the place of an equation's `body`."""
    avals = [variable.aval for variable in _compat.opened(body).invars]
    closed = jax.make_jaxpr(fn)(*avals)
    if _compat.constants(closed) and not _compat.constants(body):
        # Some primitives, such as remat, cannot hold constants. An inner jit can.
        closed = jax.make_jaxpr(jax.jit(fn))(*avals)
    return _compat.in_same_form(body, jaxprs.without_dead_code(closed) if prunes else closed)


def _shard_map_like(equation: Equation, body: Callable[..., Any]) -> Callable[..., Any]:
    """`body` under the mesh and specs of a shard_map equation."""
    params = equation.params
    return jax.shard_map(
        lambda *shards: tuple(body(*shards)),
        mesh=params["mesh"],
        in_specs=tuple(params["in_specs"]),
        out_specs=tuple(params["out_specs"]),
        axis_names=_compat.newly_manual_axes(equation),
        check_vma=params["check_vma"],
    )
