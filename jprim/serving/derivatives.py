"""Refuses the derivative of a frozen function, which has lost its custom rules."""

from collections.abc import Callable
from typing import Any, NoReturn

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir
from jax.interpreters.batching import fancy_primitive_batchers

from jprim.core import dtypes, jaxprs
from jprim.core.call import pick, spread


def refusing(run: Callable[..., Any], constants: list[Any], inputs: list[Any]) -> list[Any]:
    """`run(*constants, *inputs)`."""
    floats = [_is_float_array(x) for x in inputs]
    stopped = spread(map(jax.lax.stop_gradient, pick(inputs, floats)), floats, inputs)
    return _without_derivative(run(*constants, *stopped), pick(inputs, floats))


def _is_float_array(x: Any) -> bool:
    return isinstance(jax.typeof(x), jax.core.ShapedArray) and dtypes.is_inexact(x.dtype)


def _without_derivative(outputs: list[Any], inputs: list[Any]) -> list[Any]:
    """`outputs`, whose tangents raise if they are ever used."""

    @jax.custom_jvp
    def guarded(outputs: list[Any], inputs: list[Any]) -> list[Any]:
        return outputs

    @guarded.defjvp
    def guarded_jvp(primals: Any, tangents: Any) -> tuple[list[Any], list[Any]]:
        changes = tangents[1]
        refused = (
            _REFUSE.bind(y, *changes) if dtypes.is_inexact(y.dtype) else y for y in tangents[0]
        )
        return guarded(*primals), list(refused)

    return guarded(list(map(jaxprs.as_array, outputs)), inputs)


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise TypeError("freeze: a frozen function has no derivative: use jprim.recompose(fn).")


def _transpose(cotangent: Any, *operands: Any) -> list[None]:
    return [None] * len(operands) if type(cotangent) is ad.Zero else _refuse()


_REFUSE = Primitive("jprim_no_derivative")
_REFUSE.def_abstract_eval(lambda tangent, *_: tangent)
_REFUSE.def_impl(_refuse)
mlir.register_lowering(_REFUSE, _refuse)
ad.primitive_transposes[_REFUSE] = _transpose
fancy_primitive_batchers[_REFUSE] = lambda _, operands, axes: (_REFUSE.bind(*operands), axes[0])
