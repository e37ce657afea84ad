"""Times the programs of `benchmarks.h100` on JAX's default device, against plain JAX."""

import argparse
import collections
import functools
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import timing
from benchmarks.h100 import comparison
from benchmarks.h100.comparison import Row

# Calls are queued so many at a time, so that a short one is not timed by its dispatch.
QUEUED = 10
# How far apart two programs' results may be, over the norm of all of them. Deep networks in
# bfloat16 differ most, and by default a GPU multiplies float32 with as few bits as float16 has.
TOLERANCE = {"float32": 0.05, "bfloat16": 0.3}


@functools.cache
def _array(shape: tuple[int, ...], dtype: Any, seed: int) -> Any:
    if jnp.issubdtype(dtype, jax.dtypes.prng_key):
        return jax.random.key(seed)
    random = np.random.default_rng(seed)
    if not jnp.issubdtype(dtype, jnp.floating):
        return jnp.asarray(random.integers(0, 10 if shape else 1, shape).astype(dtype))
    # A vector may be a variance.
    values = random.standard_normal(shape, np.float32)
    return jnp.asarray(0.05 * values if len(shape) > 1 else 0.5 + 0.05 * abs(values), dtype)


def arrays_for(specs: Any) -> Any:
    seen: collections.Counter[Any] = collections.Counter()

    def array(spec: Any) -> Any:
        seen[spec.shape] += 1
        return _array(spec.shape, spec.dtype, seen[spec.shape] % 3)

    return jax.tree.map(array, specs)


def distance(ours: Any, theirs: Any) -> float:
    """Over the floats among the results: one token that differs changes all that follow it."""
    pairs = [
        (np.asarray(a, np.float32), np.asarray(b, np.float32))
        for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True)
        if jnp.issubdtype(a.dtype, jnp.floating)
    ]
    error = np.linalg.norm([np.linalg.norm(a - b) for a, b in pairs])
    return float(error / np.linalg.norm([np.linalg.norm(b) for _, b in pairs]))


def cells(row: Row, ours: Any, plain: Any, arrays: Sequence[Any], rounds: int) -> list[str]:
    error = distance(ours(*arrays), plain(*arrays))
    if not error <= TOLERANCE[row.dtype] and row.subject != "decoding":
        return [str(row), f"the results differ by {error:.2g} of their norm", "", "", ""]

    def queued(compiled: Any) -> Any:
        for _ in range(QUEUED - 1):
            compiled(*arrays)
        return jax.block_until_ready(compiled(*arrays))

    calls = {"ours": functools.partial(queued, ours), "plain": functools.partial(queued, plain)}
    times = timing.race(calls, rounds)
    return [
        str(row),
        *(timing.milliseconds(times[name] / QUEUED) for name in calls),
        timing.ratio(times["plain"], times["ours"]),
        " / ".join(map(timing.peak_megabytes, (ours, plain))),
    ]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("only", nargs="?", default="", metavar="REGEX", help="the rows")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args(argv)

    rows = [row for row in comparison.rows() if not row.split and re.search(args.only, str(row))]
    # Nothing is timed until all is compiled, since the compiler tries its kernels on the device.
    with ThreadPoolExecutor() as pool:
        pending, plains = {}, {}
        for row in rows:
            (ours, *specs), (plain, *_) = comparison.programs(row)
            if (baseline := comparison.baseline(row)) not in plains:
                plains[baseline] = pool.submit(jax.jit(plain).lower(*specs).compile)
            pending[row] = pool.submit(jax.jit(ours).lower(*specs).compile), plains[baseline], specs
    timing.print_table(
        f"JAX {jax.__version__} on {jax.devices()[0].device_kind}",
        ("program", "jprim, ms", "plain JAX, ms", "speed-up", "peak MB, jprim / plain"),
        (
            cells(row, ours.result(), plain.result(), arrays_for(specs), args.rounds)
            for row, (ours, plain, specs) in pending.items()
        ),
    )


if __name__ == "__main__":
    main()
