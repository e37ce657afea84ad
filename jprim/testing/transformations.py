"""Checks of shapes and values: as they are, under vmap, and exported."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import InconclusiveDimensionOperation

from jprim.core.settings import implementation
from jprim.shapes import Shape
from jprim.testing.numerics import is_key
from jprim.testing.subject import Subject, error_in, fresh

_EXAMPLES = 3
# Odd, so that a size that is halved is tried both with and without a remainder.
_GROWTH = 3


def check_shape(subject: Subject) -> bool:
    """Tracing has held the shape rule to the body. This holds the body to the reference."""
    shapes = [y.shape for y in subject.trace()]
    if subject.reference and shapes != (
        wanted := [y.shape for y in subject.referred(*subject.arrays)]
    ):
        raise AssertionError(
            f"the outputs have shapes {shapes}, but the reference's have {wanted}."
        )
    return True


def check_values(subject: Subject) -> bool:
    if subject.reference is None:
        return False
    outputs = jax.jit(fresh(subject.outputs))(*subject.arrays)
    subject.compare_outputs(outputs, subject.referred(*subject.arrays), "from the reference")
    return True


def check_vmap(subject: Subject) -> bool:
    """Maps all the operands, and then each alone, along their last axis."""
    everything = tuple(range(len(subject.arrays)))
    subsets = list(dict.fromkeys([everything, *((i,) for i in everything)]))
    variants = [subject.varied(number) for number in range(_EXAMPLES)]
    examples = {
        subset: [
            [variant[i] if i in subset else subject.arrays[i] for i in everything]
            for variant in variants
        ]
        for subset in subsets
    }

    def batch(subset: tuple[int, ...]) -> list[Any]:
        columns = zip(*examples[subset], strict=True)
        return [stack(parts, -1) if i in subset else parts[0] for i, parts in enumerate(columns)]

    def mapped(subset: tuple[int, ...], arrays: Sequence[Any]) -> Any:
        axes = [-1 if i in subset else None for i in everything]
        total = jax.vmap(subject.score, axes)
        gradients = subject.gradients_of(lambda *a: total(*a).sum())
        return jax.vmap(subject.outputs, axes)(*arrays), gradients(*arrays)

    results = jax.jit(lambda batches: list(map(mapped, subsets, batches)))(
        list(map(batch, subsets))
    )
    one = jax.jit(fresh(subject.gradients))
    truth = subject.referred if subject.reference else jax.jit(fresh(subject.outputs))
    for subset, (outputs, gradients) in zip(subsets, results, strict=True):
        context = f"from a loop when {' and '.join(subject.names[i] for i in subset)} is mapped"
        looped = zip(*(truth(*example) for example in examples[subset]), strict=True)
        subject.compare_outputs(outputs, [stack(parts, 0) for parts in looped], context)
        each = zip(*(one(*example) for example in examples[subset]), strict=True)
        joined = [
            np.stack(parts, -1) if i in subset else np.sum(parts, 0, np.float64)
            for i, parts in zip(subject.floats, each, strict=False)
        ]
        subject.compare_gradients(gradients, joined, context)
    return True


def stack(parts: Sequence[Any], axis: int) -> Any:
    return jnp.stack(parts, axis) if is_key(parts[0]) else np.stack(parts, axis)


def check_export(subject: Subject) -> bool:
    """Exports once with symbolic sizes, and calls the result on the given sizes and larger ones."""
    shapes = subject.symbolic_shapes or _symbolic_shapes(subject)
    with implementation("auto"):
        export = jax.export.export(
            jax.jit(lambda *a: (subject.outputs(*a), subject.gradients(*a))),
            platforms=("cpu", "cuda", "rocm", "tpu"),
        )
        exported = export(*_specs(subject, shapes))
    larger = list(map(_grown, subject.arrays, shapes))
    wanted = jax.jit(lambda *a: (subject.outputs(*a), subject.gradients(*a)))(*larger)
    for arrays in (subject.arrays, larger) if subject.reference else (larger,):
        outputs, gradients = exported.call(*arrays)
        context = f"once exported, on shapes {[x.shape for x in arrays]}"
        subject.compare_outputs(
            outputs, subject.referred(*arrays) if subject.reference else wanted[0], context
        )
    subject.compare_gradients(gradients, wanted[1], context)
    return True


def _specs(subject: Subject, shapes: Sequence[Shape]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(s, x.dtype) for s, x in zip(shapes, subject.arrays, strict=True)]


def _grown(x: Any, shape: Shape) -> Any:
    """`x`, repeated to be larger along each symbolic axis."""
    sizes = [
        n + _GROWTH * jax.export.is_symbolic_dim(s) for n, s in zip(x.shape, shape, strict=True)
    ]
    return (jnp if is_key(x) else np).resize(x, tuple(sizes))


def _symbolic_shapes(subject: Subject) -> list[Shape]:
    """Tries each size above 1 as a symbol, and keeps those that the op takes."""

    def shapes_with(sizes: Sequence[int]) -> list[Shape]:
        scope = jax.export.SymbolicScope([f"n{n} >= {n}" for n in sizes])
        symbols = {n: jax.export.symbolic_shape(f"n{n}", scope=scope)[0] for n in sizes}
        return [tuple(symbols.get(n, n) for n in x.shape) for x in subject.arrays]

    taken: list[int] = []
    refusal = None
    for size in sorted({n for x in subject.arrays for n in x.shape if n > 1}):
        specs = _specs(subject, shapes_with([*taken, size]))
        error = error_in(subject.outputs, specs)
        if error is None:
            taken.append(size)
        elif _is_a_slip_of_the_rule(subject, specs, error):
            raise error
        refusal = refusal or error
    if refusal and not taken:
        raise AssertionError(
            f"no size can be symbolic: {refusal}\nIf every size here must be fixed, pass arrays "
            "with another axis, or skip this check."
        ) from refusal
    return shapes_with(taken)


def _is_a_slip_of_the_rule(subject: Subject, specs: Sequence[Any], error: Exception) -> bool:
    """Whether the body takes these symbols, and the shape rule did not mean to refuse them."""
    if not (
        isinstance(error, InconclusiveDimensionOperation) or "the shape rule gives" in str(error)
    ):
        return False
    with subject.without_shape_rule():
        return error_in(subject.outputs, specs) is None
