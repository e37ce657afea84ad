"""Has each step of a scan carry the next slice of some inputs. It works around XLA.

XLA would fuse the slicing into a cell's gates, and it does not vectorise a loop that reads one
dynamic slice at several places. That makes the gates several times slower.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax

from jprim.core.call import pick, spread
from jprim.core.jaxprs import Equation, Parts
from jprim.graph import Value, bodies

# A step's input with more elements than this is not worth the copies.
_LARGEST = 2**18


def is_cut_apart(x: Value) -> bool:
    parts = sum(len(node.outputs) for node in x.live_users if node.kind in ("split", "slice"))
    return parts > 1 and x.aval.size <= _LARGEST


def scan(
    like: Equation, step: Callable[..., Sequence[Any]], given: Parts, ahead: list[bool]
) -> list[Any]:
    """`bodies.scan_like`, which reads the stacks that are flagged a step `ahead`."""
    early, others = pick(given.stacked, ahead), [not flag for flag in ahead]
    order, count = -1 if like.params["reverse"] else 1, len(given.carried)

    def slices_at(index: Any) -> list[Any]:
        # Past either end, the index is clamped.
        return [lax.dynamic_index_in_dim(x, index, 0, False, **NO_WRAP) for x in early]

    def reading_step(index: Any, *arrays: Any) -> list[Any]:
        read, carried, slices = (
            arrays[: len(early)],
            arrays[len(early) :],
            arrays[len(early) + count :],
        )
        inputs = spread(read, ahead, spread(slices, others))
        outputs = step(*given.constants, *carried[:count], *inputs)
        return [index + order, *slices_at(index + order), *outputs]

    first = np.int32(like.params["length"] - 1 if like.params["reverse"] else 0)
    carried = [first, *slices_at(first), *given.carried]
    outputs = bodies.scan_like(like, reading_step, Parts([], carried, pick(given.stacked, others)))
    return outputs[1 + len(early) :]


NO_WRAP: Any = {"allow_negative_indices": False}
