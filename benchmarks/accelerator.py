"""Times the experimental attention kernels against `lax`, and writes their crossovers as TOML."""

import argparse
import functools
import itertools
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

import jprim
from benchmarks import timing
from jprim.kernels.flash import kernel, passes
from jprim.kernels.flash.library import Library
from jprim.kernels.gpu.attention import CUDNN, TRITON
from jprim.kernels.tpu.attention import SPLASH
from jprim.lowering.choice import PLATFORMS
from jprim.lowering.target import Placement

LIBRARIES = (CUDNN, TRITON, SPLASH)
HEADS, KEY_HEADS = 8, 2
OPTIONS = {"is_causal": True, "broadcast_dropout": False, "precision": None}
# The bias, the mask, the scale, and dropout's rate and key.
ABSENT = (None,) * 5
# The difference allowed from `lax`, over the largest element. By default an accelerator multiplies
# float32 with as few bits as a half type has.
TOLERANCE = 0.03

Row = dict[str, Any]


def as_it_runs_here(library: Library) -> Library | None:
    """The library, if its hardware is JAX's default. On a CPU, Pallas's kernels are interpreted."""
    (platform,) = Placement.of_arrays([]).platforms
    if platform != "cpu":
        return library if platform in PLATFORMS[library.platform] else None
    if library is CUDNN:
        return None
    return library._replace(
        platform="cpu", attend=functools.partial(library.attend, interpret=True)
    )


def kernel_step(library: Library, query: Any, key: Any, value: Any, grad: Any) -> list[Any]:
    arguments = query, key, value, *ABSENT
    y, saved = passes.forward(library, *arguments, **OPTIONS)
    names = ("query", "key", "value")
    gradients = passes.backward(
        library, grad, *arguments, needs=frozenset(names), residuals=saved, **OPTIONS
    )
    return [y, *(gradients[name].astype(y.dtype) for name in names)]


def lax_step(query: Any, key: Any, value: Any, grad: Any) -> list[Any]:
    with jprim.implementation("decomposition"):
        attend = functools.partial(jprim.dot_product_attention, is_causal=True)
        y, pullback = jax.vjp(attend, query, key, value)
    return [y, *pullback(grad)]


def attempt(step: Callable[..., Any], arrays: Sequence[Any]) -> timing.CompiledCall | str:
    """The step, once it has run, or else why it failed. At the longest lengths `lax` may."""
    try:
        call = timing.compiled_call(step, *arrays)
        call()
    except jax.errors.JaxRuntimeError as error:
        return f"failed: {str(error).splitlines()[0]}"
    return call


def agree(ours: Sequence[Any], theirs: Sequence[Any]) -> bool:
    pairs = zip(ours, theirs, strict=True)
    return all(jnp.abs(a - b).max() <= TOLERANCE * jnp.abs(b).max() for a, b in pairs)


def measure(dtype: str, dim: int, length: int, tokens: int, rounds: int) -> Row:
    """Each contestant's milliseconds for a forward and a backward pass, or why it has none."""
    batch = max(tokens // length, 1)
    arrays = [
        jax.random.normal(jax.random.key(seed), (batch, length, heads, dim), dtype)
        for seed, heads in enumerate((HEADS, KEY_HEADS, KEY_HEADS, HEADS))
    ]
    outcomes = {"lax": attempt(lax_step, arrays)}
    for library in filter(None, map(as_it_runs_here, LIBRARIES)):
        refusal = kernel.refusal(library, *arrays[:3], *ABSENT, **OPTIONS)
        outcomes[library.name] = refusal or attempt(functools.partial(kernel_step, library), arrays)
    for name, call in outcomes.items():
        if callable(call) and callable(wanted := outcomes["lax"]) and not agree(call(), wanted()):
            outcomes[name] = "failed: its results differ from those of lax"
    calls = {name: call for name, call in outcomes.items() if callable(call)}
    times = {name: round(1000 * x, 4) for name, x in timing.race(calls, rounds).items()}
    return {"dtype": dtype, "dim": dim, "length": length, "batch": batch} | outcomes | times


def crossover(rows: Sequence[Row], name: str) -> int | None:
    """The length from which a kernel is always faster than `lax`, or alone in running."""

    def wins(row: Row) -> bool:
        ours, theirs = row[name], row["lax"]
        return not isinstance(ours, str) and (isinstance(theirs, str) or ours < theirs)

    won = list(itertools.takewhile(wins, sorted(rows, key=lambda row: -row["length"])))
    return won[-1]["length"] if won else None


def as_toml(rows: Sequence[Row]) -> str:
    def pairs(row: Row, separator: str = ", ") -> str:
        return separator.join(f"{json.dumps(k)} = {json.dumps(v)}" for k, v in row.items())

    names = [library.name for library in LIBRARIES if library.name in rows[0]]
    crossovers = []
    for (dtype, dim), group in itertools.groupby(rows, lambda row: (row["dtype"], row["dim"])):
        timed = list(group)
        crossovers += [
            {"kernel": name, "dtype": dtype, "dim": dim, "length": length}
            for name in names
            if (length := crossover(timed, name))
        ]
    device = {
        "device": jax.devices()[0].device_kind,
        "jax": jax.__version__,
        "interpreted": jax.default_backend() == "cpu",
    }
    lines = [f"# Causal attention and its gradient; {HEADS} heads, {KEY_HEADS} key heads."]
    lines.append(pairs(device, "\n"))
    for name, table in (("crossovers", crossovers), ("milliseconds", rows)):
        lines += [f"\n{name} = [", *(f"  {{ {pairs(row)} }}," for row in table), "]"]
    return "\n".join(lines) + "\n"


def main(argv: Sequence[str] | None = None) -> None:
    is_interpreted = jax.default_backend() == "cpu"
    lengths = [128] if is_interpreted else [128, 256, 512, 1024, 2048, 4096, 8192]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accelerator", description=__doc__)
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float16", "float32"])
    parser.add_argument("--dims", nargs="+", type=int, default=[64, 128])
    parser.add_argument("--lengths", nargs="+", type=int, default=lengths)
    parser.add_argument("--tokens", type=int, default=max(lengths), help="batch times length")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--output", type=Path, default=Path("build/attention_crossovers.toml"))
    args = parser.parse_args(argv)

    args.output.parent.mkdir(parents=True, exist_ok=True)
    rows = []
    for sizes in itertools.product(args.dtypes, args.dims, args.lengths):
        rows.append(measure(*sizes, args.tokens, args.rounds))
        print(rows[-1], flush=True)
        # A crash at a later size leaves the table so far.
        args.output.write_text(as_toml(rows))
    print(f"Wrote {args.output}")


if __name__ == "__main__":
    main()
