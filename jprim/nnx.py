"""Flax NNX's layers, computed by jprim."""

import copyreg
import functools
import types
from typing import Any, TypeVar

import jax
from flax import nnx
from jax import Array

from jprim import _flax
from jprim._flax import require

__all__ = ["convert"]

M = TypeVar("M")


def convert(model: M) -> M:
    """Returns a copy of `model` whose layers are computed with jprim's ops.

    Its state has the same paths, values and RNG streams, so checkpoints load in both directions.
    Any option that jprim lacks runs Flax's own code.

    >>> import jax, jprim
    >>> from flax import nnx
    >>> model = jprim.nnx.convert(nnx.Linear(3, 2, rngs=nnx.Rngs(0)))
    >>> [row.op for row in jprim.explain(model, jax.numpy.ones(3)).rows]
    ['linear']
    """
    if not isinstance(model, nnx.Module):
        raise TypeError(
            f"convert: model is {model!r:.80}, but must be an instance of nnx.Module. Use "
            "jprim.linen.interceptor for a linen module, and jprim.recompose for a function."
        )
    converted = nnx.clone(model)
    for _, layer in list(nnx.iter_modules(converted)):
        if isinstance(layer, nnx.MultiHeadAttention):
            if layer.attention_fn is nnx.dot_product_attention:
                layer.attention_fn = _attention_fn
        elif isinstance(layer, tuple(_STAND_INS)) and not isinstance(layer, _StandIn):
            is_pytree = not jax.tree_util.all_leaves([layer])
            object.__setattr__(layer, "__class__", _stand_in_for(type(layer), is_pytree))
    return converted


@functools.cache
def _stand_in_for(layer_type: type, is_pytree: bool) -> type:
    if layer_type in _STAND_INS:
        return _STAND_INS[layer_type]
    # In this order the methods of a user's subclass come first, and their `super()` finds ours.
    ours = next(_STAND_INS[base] for base in layer_type.__mro__ if base in _STAND_INS)
    options: dict[str, Any] = {"pytree": is_pytree}
    if issubclass(_MadeOnDemand, type(layer_type)):
        options["metaclass"] = _MadeOnDemand
    members = {"_made_from": (layer_type, is_pytree), "__reduce_ex__": _reduce_layer}
    return types.new_class(
        layer_type.__name__, (layer_type, ours), options, lambda body: body.update(members)
    )


# Pickle finds a class by its name, and those made above have none of their own. So they, and their
# instances, are stored as the call that makes them: keep the names `_stand_in_for` and `_blank`.


class _MadeOnDemand(type(nnx.Module)):  # type: ignore[misc]
    """Lets the class itself be pickled, as it is in a GraphDef."""


def _reduce_class(made: Any) -> Any:
    return _stand_in_for, made._made_from


copyreg.pickle(_MadeOnDemand, _reduce_class)


def _reduce_layer(layer: Any, protocol: int) -> Any:
    make, arguments, *state = super(type(layer), layer).__reduce_ex__(max(protocol, 2))
    if make.__name__ == "__newobj__" and len(arguments) == 1:
        return _blank, layer._made_from, *state
    return make, arguments, *state


def _blank(layer_type: type, is_pytree: bool) -> Any:
    return object.__new__(_stand_in_for(layer_type, is_pytree))


def _attention_fn(*args: Any, **kwargs: Any) -> Array:
    return _flax.run(_flax.attend, nnx.dot_product_attention, args, kwargs)


class _StandIn(nnx.Module):
    """Goes in front of a Flax layer among a class's bases, and overrides only its call."""

    promote_dtype: Any
    dtype: Any

    def __call__(self, *args: Any, **kwargs: Any) -> Array:
        flax = super().__call__
        return _flax.run(type(self)._with_ops, flax, args, kwargs, self)  # type: ignore[attr-defined]

    def _promoted(self, *arrays: Any) -> Any:
        return self.promote_dtype(arrays, dtype=self.dtype)


def _value(variable: Any) -> Any:
    return None if variable is None else variable[...]


def _flag(argument: bool | None, attribute: bool | None) -> bool:
    flag = attribute if argument is None else argument
    require(flag is not None)
    return bool(flag)


class Linear(_StandIn, nnx.Linear):
    def _with_ops(self, inputs: Array, out_sharding: Any = None) -> Array:
        x, kernel, bias = self._promoted(inputs, _value(self.kernel), _value(self.bias))
        return _flax.dense(self, x, kernel, bias, out_sharding=out_sharding)


class LinearGeneral(_StandIn, nnx.LinearGeneral):
    def _with_ops(self, inputs: Array, out_sharding: Any = None) -> Array:
        require(not self.batch_axis)
        x, kernel, bias = self._promoted(inputs, _value(self.kernel), _value(self.bias))
        return _flax.dense(self, x, kernel, bias, self.axis, out_sharding)


class Conv(_StandIn, nnx.Conv):
    def _with_ops(self, inputs: Array, out_sharding: Any = None) -> Array:
        kernel = _flax.masked_kernel(self, _value(self.kernel))
        x, kernel, bias = self._promoted(inputs, kernel, _value(self.bias))
        return _flax.conv(self, x, kernel, bias, out_sharding)


class Embed(_StandIn, nnx.Embed):
    def _with_ops(self, inputs: Array, out_sharding: Any = None) -> Array:
        (table,) = self.promote_dtype((_value(self.embedding),), dtype=self.dtype, inexact=False)
        return _flax.embed(inputs, table, out_sharding)


class Dropout(_StandIn, nnx.Dropout):
    def _with_ops(
        self, inputs: Array, *, deterministic: bool | None = None, rngs: Any = None
    ) -> Array:
        require(not _flag(deterministic, self.deterministic))
        source = self.rngs if rngs is None else rngs
        require(isinstance(source, (nnx.Rngs, nnx.RngStream, Array)))

        def draw_key() -> Array:
            stream = source[self.rng_collection] if isinstance(source, nnx.Rngs) else source
            return stream if isinstance(stream, Array) else stream()

        return _flax.dropout(self, inputs, draw_key)


class LayerNorm(_StandIn, nnx.LayerNorm):
    def _with_ops(self, x: Array, *, mask: Any = None) -> Array:
        x, scale, bias = self._promoted(x, _value(self.scale), _value(self.bias))
        return _flax.layer_norm(self, x, scale, bias, mask)


class RMSNorm(_StandIn, nnx.RMSNorm):
    def _with_ops(self, x: Array, mask: Any = None) -> Array:
        x, scale = self._promoted(x, _value(self.scale))
        return _flax.rms_norm(self, x, scale, mask)


class GroupNorm(_StandIn, nnx.GroupNorm):
    def _with_ops(self, x: Array, *, mask: Any = None) -> Array:
        require(x.shape[-1:] == (self.num_groups * self.group_size,))
        x, scale, bias = self._promoted(x, _value(self.scale), _value(self.bias))
        return _flax.group_norm(self, x, self.num_groups, scale, bias, mask)


class BatchNorm(_StandIn, nnx.BatchNorm):
    def _with_ops(
        self, x: Array, use_running_average: bool | None = None, *, mask: Any = None
    ) -> Array:
        training = not _flag(use_running_average, self.use_running_average)
        stored = _value(self.mean), _value(self.var)
        x, *promoted, scale, bias = self._promoted(
            x, *stored, _value(self.scale), _value(self.bias)
        )
        # Flax normalizes with the statistics rounded to `dtype`, but updates the stored ones.
        running = stored if training else promoted
        y, updated = _flax.normalize_batch(self, x, running, scale, bias, mask, training)
        if training:
            self.mean[...], self.var[...] = jax.lax.stop_gradient(updated)
        return y


_STAND_INS: dict[type, type] = {ours.__bases__[1]: ours for ours in _StandIn.__subclasses__()}
