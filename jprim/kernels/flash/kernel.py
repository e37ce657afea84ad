"""Makes a library an experimental kernel of attention, and says which calls it takes."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jprim.kernels.cpu import limits
from jprim.kernels.cpu.attention import batch_operands
from jprim.kernels.flash import passes
from jprim.kernels.flash.library import Library
from jprim.kernels.flash.local import on_this_device
from jprim.kernels.flash.padding import Padding
from jprim.ops._attention_call import Attention
from jprim.ops._common import Names
from jprim.ops._products import is_algorithm
from jprim.ops.attention import dot_product_attention

_NOT_TAKEN = (
    "bias",
    "dropout_rate",
    "query_offset",
    "local_window_size",
    "logits_soft_cap",
    "logits_dtype",
)
# How many times as long as the queries or the keys the other of the two may be, if both are padded
# to one length.
_MOST_PADDING = 4


def register(library: Library) -> None:
    """Libraries that are registered later are tried first."""
    fits, wins = (functools.partial(predicate, library) for predicate in (refusal, _wins))
    shared: dict[str, Any] = {
        "platform": library.platform,
        "batch": batch_operands,
        "residuals": True,
        "experimental": True,
    }
    dot_product_attention.def_kernel(
        on_this_device(functools.partial(passes.forward, library)), fits=fits, wins=wins, **shared
    )
    dot_product_attention.grad.def_kernel(
        on_this_device(functools.partial(passes.backward, library)),
        fits=limits.of_forward(fits),
        wins=limits.of_forward(wins),
        **shared,
    )


def refusal(library: Library, *args: Any, needs: Names = frozenset(), **kwargs: Any) -> str | None:
    """Why a library cannot compute a call, or None."""
    a = Attention(*args, **kwargs)
    dtype = jnp.result_type(a.query, a.key, a.value)
    if 0 in (a.query.size, a.key.size, a.value.size):
        return "an array is empty"
    if given := [name for name in _NOT_TAKEN if getattr(a, name) is not None]:
        return f"flash attention takes no {' and no '.join(given)}"
    if a.mask is not None and any(size != 1 for size in a.mask.shape[-3:-1]):
        return f"mask has shape {a.mask.shape}, and flash attention takes one row for each example"
    if dtype.name not in library.dtypes:
        return f"{library.name} takes {' or '.join(library.dtypes)}, not {dtype}"
    if a.mask_value is not None and a.mask_value > float(jnp.finfo(dtype).min) / 2:
        return f"mask_value is {a.mask_value}, and flash attention gives masked keys no weight"
    if isinstance(precision := passes.precision_of(a), tuple) or is_algorithm(precision):
        return "precision is a pair or an algorithm, and flash attention takes one level"
    padding = Padding.of(library, a)
    if (width := padding.query.shape[-1]) > library.widest:
        return f"a padded head has {width} features, and {library.name} takes {library.widest}"
    reason = library.refusal(padding.query) or _failure(library, a, padding)
    return reason and f"{library.name} cannot run: {reason}"


def _failure(library: Library, a: Attention, padding: Padding) -> str | None:
    """JAX says that a kernel is missing, or unfit for the device, only when that is traced."""
    forward = on_this_device(functools.partial(library.forward, **passes.options(a, padding)))
    try:
        jax.eval_shape(forward, [padding.query, padding.key, padding.key])
    except (ImportError, RuntimeError) as error:
        return str(error).rstrip(".")
    return None


def _wins(library: Library, *args: Any, needs: Names = frozenset(), **kwargs: Any) -> str | None:
    a = Attention(*args, **kwargs)
    if a.queries == 1:
        return "the logits of a single query take little memory"
    shorter, longer = sorted((a.queries, a.keys))
    if (library.is_square or a.is_causal) and longer > _MOST_PADDING * shorter:
        return f"{library.name} would pad a length of {shorter} to {longer}"
    return None
