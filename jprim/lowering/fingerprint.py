"""A digest of traced code, for JAX's persistent cache to know it by."""

import functools
import hashlib
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from jprim import _compat
from jprim.core import dtypes, jaxprs
from jprim.core.call import call_of
from jprim.core.jaxprs import Jaxpr


def of(traced: Iterable[Jaxpr], text: str) -> np.ndarray[Any, Any]:
    """Eight integers that change with the jaxprs, with `text`, and with jprim itself."""
    digest = hashlib.sha256(_own_source() + text.encode())
    # An array among an equation's parameters is known by its text, which must be whole.
    with np.printoptions(threshold=sys.maxsize, floatmode="unique"):
        for jaxpr in traced:
            digest.update(b"".join(_contents(jaxpr)))
    return np.frombuffer(digest.digest(), np.uint32)


def _contents(jaxpr: Jaxpr) -> Iterator[bytes]:
    """A jaxpr's text, and what that leaves out: its arrays, contexts and the bodies of its ops."""
    body = _compat.opened(jaxpr)
    yield re.sub(r" at 0x\w+", "", str(body)).encode()
    atoms = (*body.outvars, *(atom for equation in body.eqns for atom in equation.invars))
    for x in (*_compat.constants(jaxpr), *(a.val for a in atoms if isinstance(a, Literal))):
        yield np.asarray(
            jax.random.key_data(x) if dtypes.is_key(jax.typeof(x).dtype) else x
        ).tobytes()
    for equation in body.eqns:
        yield re.sub(r" at 0x\w+", "", repr(equation.ctx)).encode()
        call = call_of(equation)
        for inner in [call.jaxpr] if call else jaxprs.inner_jaxprs(equation):
            yield from _contents(inner)


@functools.cache
def _own_source() -> bytes:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).digest()
